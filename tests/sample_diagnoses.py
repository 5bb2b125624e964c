"""Diagnoses of every shape, for the renderers' tests."""

import dataclasses
import math
from dataclasses import replace

from nandiag.diagnosis import (
    Absorbed,
    Checked,
    Diagnosis,
    Event,
    Fault,
    Frame,
    History,
    Hop,
    Replay,
    Sample,
    Scan,
    SourceLine,
    TensorSummary,
    Trend,
)

CODE = {
    6: "class EuclideanDistance(nn.Module):",
    7: "    def forward(self, a, b):",
    8: "        squared = (a - b).pow(2).sum(dim=1)",
    9: "        return squared.sqrt()",
    10: "",
    11: "",
}
MODULE_CALL = (
    Frame("/venv/torch/nn/modules/module.py", 1778, "_wrapped_call_impl"),
    Frame("/venv/torch/nn/modules/module.py", 1789, "_call_impl"),
)


def at_line(line):
    return {
        "file": "train.py",
        "line": line,
        "function": "forward",
        "source": tuple(SourceLine(n, CODE[n]) for n in range(line - 2, line + 3)),
        "stack": (
            Frame("train.py", 43, "<module>", "main()", user=True),
            Frame("train.py", 34, "main", "near, far = model(*batch)", user=True),
            *MODULE_CALL,
            Frame("train.py", 20, "forward", "return self.distance(a, p)", user=True),
            *MODULE_CALL,
            Frame("train.py", line, "forward", CODE[line].strip(), user=True),
        ),
    }


SQRT = Event(
    step=7,
    phase="backward",
    kind="inf",
    layer="distance",
    model="model",
    op="aten.div.Tensor",
    grad_fn="SqrtBackward0",
    grad_fn_output=0,
    cause="sqrt_gradient_at_zero",
    why="The slope of sqrt is infinite at 0, and its input at [5] is 0.",
    remedy="Add a small epsilon under the root: (x + 1e-12).sqrt().",
    inputs=(
        TensorSummary("self", (16,), "float32", largest=0.0625, value="0.0625"),
        TensorSummary("other", (16,), "float32", largest=1.5, value="0"),
    ),
    output=TensorSummary("", (16,), "float32", inf=1),
    element=(5,),
    **at_line(9),
)
POW = replace(
    SQRT,
    kind="nan",
    op="aten.mul.Tensor",
    grad_fn="PowBackward0",
    cause="zero_times_inf",
    why="Inf × 0 at [5, 0].",
    remedy="Remove the Inf.",
    inputs=(
        TensorSummary("self", (16, 8), "float32", inf=8),
        TensorSummary("other", (16, 8), "float32"),
    ),
    output=TensorSummary("", (16, 8), "float32", nan=8),
    **at_line(8),
)

BACKWARD = Diagnosis(
    verdict="nonfinite",
    target="train.py",
    steps_run=7,
    step_rule="optimizer updates",
    device="cpu",
    checked=Checked(ops=1840, modules=6, parameters=4),
    models=("model",),
    fault=Fault(
        step=7,
        reached="gradient",
        origin=SQRT,
        first_nan=POW,
        harmed=("tower.0.weight", "tower.0.bias", "tower.2.weight", "tower.2.bias"),
        confirmed=True,
        path=(
            Hop("aten.div.Tensor", "backward", "inf", 1, 16, "distance", "SqrtBackward0"),
            Hop("aten.mul.Tensor", "backward", "nan", 8, 128, "distance", None, "train.py", 8),
            Hop("aten.mm.default", "backward", "nan", 256, 256, "tower.2", "AddmmBackward0"),
        ),
        sample=Sample(rows=(5,), batch_size=16, dataset_indices=(117,)),
        trend=Trend("sudden", "Sudden: no steady climb in the loss led up to it."),
    ),
    history=History(
        steps=tuple(range(8)),
        loss=(4.2, 4.1, 4.3, 4.0, 3.9, 4.0, 3.7, 3.6),
        learning_rate=(1e-3,) * 8,
        gradient_norm=(1.0, 1.1, 0.9, 1.2, 1.0, 1.1, 1.0, math.nan),
        activations={"tower.0": (2.0, 2.5) * 4, "distance": (1.5, None) * 4},
        gradients={"tower.0": (0.5,) * 7 + (math.nan,)},
    ),
    checkpoint="nandiag-out/checkpoint.pt",
    next_command="nandiag replay nandiag-out/checkpoint.pt --pdb",
)


def with_fault(**changes):
    return replace(BACKWARD, fault=replace(BACKWARD.fault, **changes))


def exploding(layers, length):
    """A run whose last 40 steps blow up, starting in its middle layer."""

    def curve(start, level):
        values = [
            level * (1.2 + math.sin(step * level) / 5) * 1.35 ** max(0, step - length + start)
            for step in range(length - 1)
        ]
        return (*values, math.inf if start else values[-1])

    names = [f"encoder.layers.{index}.feed_forward" for index in range(layers)]
    starts = [0 if i < layers // 2 else 40 - 20 * i // layers for i in range(layers)]
    return History(
        steps=tuple(range(length)),
        loss=curve(25, 2.0),
        learning_rate=tuple(0.01 * min(1, step / 100) for step in range(length)),
        loss_scale=(65536.0,) * length,
        gradient_norm=(*curve(30, 0.7)[:-1], math.nan),
        activations={n: curve(starts[i], 1 + i % 7) for i, n in enumerate(names)},
        gradients={n: curve(30, 0.01 * (1 + i % 5)) for i, n in enumerate(names)},
    )


CROWDED = replace(
    with_fault(
        origin=replace(SQRT, rank=1),
        first_nan=replace(POW, rank=1, stack=POW.stack * 12),
        harmed=tuple(f"encoder.layers.{index}.weight" for index in range(300)),
        ruled_out=2,
        received_by=(0, 2, 3),
        sample=Sample(tuple(range(40)), 64, "image", tuple(range(100, 140))),
        trend=Trend(
            "divergence",
            "Divergence since step 96: the loss grew from 2.4 to 3.3e+03.",
            96,
            "encoder.layers.6.feed_forward",
            "Lower the learning rate (it was 0.01).",
        ),
    ),
    checked=Checked(ops=1840, modules=6, ranks=4),
    models=("generator", "model"),
    history=exploding(12, 120),
    notes=tuple(f"Note number {index}." for index in range(9)),
    warnings=("Layer head is near float16's limit.",),
    substitutions=("cuda became cpu.", "pin_memory was switched off."),
)
BAD_DATA = with_fault(
    origin=Event(3, "input", "nan", tensor="target", cause="bad_data", why="The batch held NaN."),
    first_nan=None,
    reached="crash",
    harmed=("RuntimeError: all elements of input should be between 0 and 1",),
    step=3,
)
UNPINNED = with_fault(origin=None, first_nan=None, confirmed=False, path=(), sample=None)
CLEAN = Diagnosis(
    verdict="clean",
    target="train.py",
    steps_run=100,
    step_rule="optimizer updates",
    device="cpu",
    checked=Checked(ops=23000, modules=6, parameters=4),
)
WARNED = replace(
    CLEAN,
    absorbed=(Absorbed("aten.div.Tensor", 3, 2, "head", "train.py", 50),),
    warnings=("Layer head is near float16's limit.",),
)
SCRIPT_ERROR = Diagnosis("script_error", steps_run=1, message="KeyError: 'label'")
INCONCLUSIVE = Diagnosis("inconclusive", message="The script ran no step.")
INTERRUPTED = Diagnosis("interrupted", steps_run=12)
REPRODUCED = replace(
    BACKWARD, command="replay", replay=Replay("reproduced", "tape", "float64", recorded=SQRT)
)
FIXED = replace(
    CLEAN, command="replay", replay=Replay("not_reproduced", "script", None, True, SQRT)
)
SCAN = Diagnosis(
    "nonfinite",
    command="replay",
    target="last.ckpt",
    scan=Scan(
        "Lightning checkpoint",
        40,
        nonfinite=(TensorSummary("head.weight", (10, 32), "float32", nan=300, inf=20),),
        near_overflow=(TensorSummary("head.bias", (10,), "float16", largest=60000.0),),
    ),
)

ALL = {
    "backward": BACKWARD,
    "crowded": CROWDED,
    "bad_data": BAD_DATA,
    "unpinned": UNPINNED,
    "clean": CLEAN,
    "warned": WARNED,
    "script_error": SCRIPT_ERROR,
    "inconclusive": INCONCLUSIVE,
    "interrupted": INTERRUPTED,
    "reproduced": REPRODUCED,
    "fixed": FIXED,
    "scan": SCAN,
}

AWKWARD = (
    "::error::<b>&amp;</b><script>document.title=1</script>[red]100%0A ``` | *a* $x$ ##[group]"
    "\n::warning::\r\x1b[2J\x00\udc80\u2028\uffff\"']]>é"
)
_ENUMS = frozenset({"verdict", "command", "phase", "kind", "reached", "outcome", "source"})


def with_text(value, text):
    """`value` with each free-form string in it replaced by `text`."""
    if isinstance(value, str):
        return text
    if isinstance(value, tuple):
        return tuple(with_text(item, text) for item in value)
    if isinstance(value, dict):
        return {text + key: item for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        free = {k: v for k, v in vars(value).items() if k not in _ENUMS or isinstance(v, tuple)}
        return replace(value, **{name: with_text(item, text) for name, item in free.items()})
    return value
