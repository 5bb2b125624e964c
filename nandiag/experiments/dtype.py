"""Run the step in float64, and then the fewest layers or lines in float32 that keep it finite."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from nandiag import harm, words
from nandiag.causes.phrases import dtype_name, is_narrow, number
from nandiag.diagnosis import Blame, Cure
from nandiag.experiments.bench import Bench
from nandiag.experiments.running import Call, Results, Run
from nandiag.experiments.sites import is_called_directly
from nandiag.tape.ops import Op
from nandiag.tensors import stats
from nandiag.tensors.stats import HALF, REAL

_FLOAT32 = dict.fromkeys(HALF, torch.float32)
_MOST_SEARCHES = 3
_MOST_NAMED = 6  # In words. The code has them all.
# They refuse operands of two dtypes, and autocast gives them 16 bits.
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "convolution")
_LAYERS = """\
def in_float32(layer):
    forward = torch.autocast({device!r}, enabled=False)(layer.float().forward)
    up = lambda x: x.float() if torch.is_tensor(x) and x.is_floating_point() else x
    layer.forward = lambda *a, **k: forward(*map(up, a), **{{n: up(x) for n, x in k.items()}})"""
_LINES = "with torch.autocast({device!r}, enabled=False):  # And x.float() for each operand."
_AUTOCAST = "{model}.forward = torch.autocast({device!r}, {dtype})({model}.forward)"


class Part(NamedTuple):
    """What a script can run in float32: a layer with all inside it, or else one line."""

    model: str | None
    layer: str | None
    line: tuple[str | None, int | None] | None = None

    @staticmethod
    def of(op: Op) -> Part:
        site = op.site
        is_library_model = site.layer == "" and not is_called_directly(op)
        is_bare_layer = site.layer == "" and site.function != "forward"
        is_a_whole_layer = site.layer or is_library_model or is_bare_layer
        if is_a_whole_layer:
            return Part(site.model, site.layer)
        return Part(site.model, site.layer, (site.file, site.line))

    @property
    def family(self) -> tuple[str | None, str]:
        """What it shares with the same layer in the model's other blocks."""
        return self.model, re.sub(r"\b\d+\b", "*", self.layer or "")

    def holds(self, other: Part) -> bool:
        if self.line or other.layer is None or self.model != other.model:
            return self == other
        return not self.layer or f"{other.layer}.".startswith(f"{self.layer}.")


class Widening:
    """The change that runs some parts in float32. Their results stay so, as they do in a script."""

    def __init__(self, bench: Bench, parts: Iterable[Part], searches: bool = False) -> None:
        """If it `searches`, it also takes in each part in which a 16-bit result overflows."""
        self.parts = dict.fromkeys(parts)
        # The models in which a product outside these parts was given float32. None is no model.
        self.need_autocast: dict[str | None, None] = {}
        self.near_overflow: dict[Part, None] = {}  # As a search has found.
        self._leaves = bench.subject.tape.leaves
        self._phases = {"forward", bench.culprit.site.phase} if searches else set()
        self._ran_wide: set[int] = set()

    def __call__(self, call: Call) -> Results:
        op = call.op
        if not any(view.dtype in HALF for view in op.reads + op.outputs):
            return call.run()
        part = Part.of(op)
        if not any(own.holds(part) for own in self.parts):
            if not self._must_follow(call):
                return self._outside(call)
            self.parts[part] = None
        self._ran_wide.add(call.entry)
        return call.converted(_FLOAT32).run()

    def _is_given_float32(self, call: Call) -> bool:
        return any(call.interpreter.tensor(view).dtype != view.dtype for view in call.op.reads)

    def _must_follow(self, call: Call) -> bool:
        """Whether it meets float32 with 16-bit weights that it can't mix, as a layer norm does."""
        op = call.op
        can_mix = op.traits.pointwise or op.traits.moves or _is_product(op)
        must_match = not can_mix and op.site.phase == "forward"
        if not (must_match and self._is_given_float32(call)):
            return False
        halves = (self._leaves.get(view.storage) for view in op.reads if view.dtype in HALF)
        return any(leaf and leaf.arrival.phase == "state" for leaf in halves)

    def _outside(self, call: Call) -> Results:
        """Run an op of another part, in the dtype that torch would choose for it."""
        op = call.op
        if op.forward in self._ran_wide:
            return call.converted(_FLOAT32).run()
        if self._is_given_float32(call):
            if op.forward is not None or _is_product(op):
                if op.forward is None:
                    self.need_autocast[op.site.model] = None
                call = call.as_recorded()
            else:
                self._ran_wide.add(call.entry)
                keeps_its_dtype = op.written or op.traits.base == "_to_copy"
                call = call if keeps_its_dtype else call.converted(_FLOAT32)
        return self._searching(call) if op.site.phase in self._phases else call.run()

    def _searching(self, call: Call) -> Results:
        wide = call.converted(_FLOAT32) if call.op.written else None  # Before it overwrites them.
        results = call.run()
        narrow = [own for own in results if own is not None and own.dtype in HALF]
        peaks = [(stats.peak_of(own.detach()), own.dtype) for own in narrow]
        if not any(stats.kind_of_number(peak) for peak, _ in peaks):
            if _is_product(call.op) and any(harm.is_near_overflow(*peak) for peak in peaks):
                self.near_overflow[Part.of(call.op)] = None
            return results
        if _adds_a_mask(call):
            return results
        wider = (wide or call.converted(_FLOAT32)).run()
        if _count_bad(wider) >= _count_bad(results):
            return results
        self.parts[Part.of(call.op)] = None
        self._ran_wide.add(call.entry)
        return wider


def _is_product(op: Op) -> bool:
    return op.traits.base in _PRODUCTS or op.traits.base.startswith("_scaled_dot_product")


def _adds_a_mask(call: Call) -> bool:
    """Whether it adds the dtype's lowest value to a score, for which -Inf is as good."""
    mask = call.named.get("other") if call.op.traits.base == "add" else None
    if not isinstance(mask, Tensor) or mask.dtype not in REAL:
        return False
    low, high = map(float, torch.aminmax(mask.detach()))
    return harm.is_fill_value(low / torch.finfo(call.op.outputs[0].dtype).min) and high < -low / 100


def _count_bad(results: Results) -> int:
    floats = (own for own in results if own is not None and own.dtype in REAL)
    return sum(int(stats.bad_elements(own).sum()) for own in floats)


def in_float64(bench: Bench) -> None:
    """Tell the maths from the precision. This run is also what each cure has to agree with."""
    if bench.exact is None:
        return
    dtype = next((view.dtype for view in bench.culprit.outputs if view.dtype in REAL), None)
    if not bench.exact.is_finite:
        # The step may have a second fault, which says nothing of this one.
        if stats.kind_of_number(bench.exact_peak):
            bench.blame = Blame("maths", "These values fail in float64 too.")
    elif dtype and not is_narrow(dtype) and bench.exact_peak > torch.finfo(dtype).max:
        reach = f"The exact result reaches {number(bench.exact_peak)}"
        bench.blame = Blame("maths", f"{reach}, so more precision would only put it off.")
    else:
        bench.blame = Blame("precision", "In float64, this step is finite.")


def experiment(bench: Bench) -> None:
    has_hope = bench.blame is None or bench.blame.kind == "precision"
    may_help = has_hope and bench.culprit.site.phase != "optimizer"
    if not (bench.half and may_help):
        return
    found = _where_it_overflows(bench) or _where_it_rounds(bench)
    if found:
        bench.offer(_cure(bench, found[0]), found[1])
    elif bench.half == torch.float16:
        _in_bfloat16(bench)
    if bench.is_cured:
        bench.blame = bench.blame or Blame("precision", "In a wider dtype, this step is finite.")


def _with_tied_layers(bench: Bench, parts: list[Part]) -> list[Part]:
    """`layer.float()` also widens a 16-bit weight for every other layer that shares it."""
    readers: dict[object, list[Part]] = {}
    for _, op in bench.values.ops():
        for view in op.reads if op.site.phase == "forward" and op.site.layer is not None else ():
            leaf = bench.subject.tape.leaves.get(view.storage)
            is_state = leaf and leaf.arrival.phase == "state"
            if is_state and view.dtype in HALF:
                readers.setdefault((view.storage, view.span), []).append(Part.of(op))
    layers = [part for part in parts if not part.line]
    tied = (
        own
        for own in readers.values()
        if any(layer.holds(part) for layer in layers for part in own)
    )
    return [*parts, *(p for own in tied for p in own if not any(q.holds(p) for q in parts))]


def _attempt(bench: Bench, parts: Iterable[Part]) -> tuple[Widening, Run] | None:
    widening = Widening(bench, _with_tied_layers(bench, list(parts)))
    run = bench.run(widening)
    if None in widening.need_autocast and not _is_under_autocast(bench):
        return None  # The code to paste can't reach a product in the script's own loop.
    if run:
        bench.record("dtype", f"{_named(widening.parts)} in float32", run.is_finite)
    return (widening, run) if run and run.is_finite and bench.agrees(run) else None


def _where_it_overflows(bench: Bench) -> tuple[Widening, Run] | None:
    """Take in every part that overflows. That changes what later ones get, so look again.

    The same layer in another block comes too if it is close to overflowing, as a later batch would
    have it.
    """
    parts: dict[Part, None] = {}
    for _ in range(_MOST_SEARCHES):
        search = Widening(bench, parts, searches=True)
        if not bench.run(search, with_gradients=False) or search.parts == parts:
            break
        families = {part.family for part in search.parts if not part.line}
        parts = search.parts | {own: None for own in search.near_overflow if own.family in families}
        if found := _attempt(bench, parts):
            return found
    return None


def _where_it_rounds(bench: Bench) -> tuple[Widening, Run] | None:
    """Take in the parts before the culprit, ever more of them, and then drop those not needed."""
    ops = map(bench.values.op, bench.values.ancestors(bench.forward))
    halves = (op for op in ops if any(view.dtype in HALF for view in op.outputs))
    nearest, count, found = list(dict.fromkeys(map(Part.of, halves))), 1, None
    while nearest and not (found := _attempt(bench, nearest[:count])):
        if count >= min(len(nearest), 8):
            return None
        count *= 2
    for part in nearest[:count] if count > 1 else ():
        assert found
        rest = [own for own in found[0].parts if own != part]
        found = (rest and _attempt(bench, rest)) or found
    return found


def _in_bfloat16(bench: Bench) -> None:
    run = bench.attempt(
        "dtype",
        "the whole step in bfloat16",
        lambda call: call.converted({torch.float16: torch.bfloat16}).run(),
    )
    if run:
        change = "Use bfloat16 wherever the script has float16"
        bench.offer(Cure("dtype", change, "torch.bfloat16"), run)


def _outermost(parts: Iterable[Part]) -> list[Part]:
    return [own for own in parts if not any(o != own and o.holds(own) for o in parts)]


def _named(parts: Iterable[Part]) -> str:
    outermost = _outermost(parts)
    groups: dict[str, list[object]] = {
        "layer": [part.layer for part in outermost if part.layer and not part.line],
        "line": [part.line[1] for part in outermost if part.line],
    }
    names = ["the whole model"] * any(not (part.layer or part.line) for part in outermost)
    for noun, own in groups.items():
        if own:
            names.append(f"{noun}{'s' * (len(own) > 1)} {words.listing(own, _MOST_NAMED)}")
    return " and ".join(names)


def _cure(bench: Bench, widening: Widening) -> Cure:
    parts, device = _outermost(widening.parts), bench.device.type
    layers = [part for part in parts if not part.line]
    code = [_LAYERS.format(device=device)] if layers else []
    for part in layers:
        model = _variable(part.model)
        layer = f"{model}.get_submodule({part.layer!r})" if part.layer else model
        code.append(f"in_float32({layer})")
    if len(layers) < len(parts):
        code.append(_LINES.format(device=device))
    change = f"Run {_named(parts)} in float32"
    assert bench.half
    if _has_own_cast(bench, parts):
        change += f", with no cast to {dtype_name(bench.half)} there"
    if widening.need_autocast and not _is_under_autocast(bench):
        change += ", and the rest under autocast"
        for model in map(_variable, widening.need_autocast):
            code.append(_AUTOCAST.format(model=model, device=device, dtype=bench.half))
    return Cure("dtype", change, "\n".join(code), tuple(part.layer or "" for part in layers))


def _variable(model: str | None) -> str:
    """A model is known by its variable's name, or else by its class."""
    return model if model and model.isidentifier() and not model[0].isupper() else "model"


def _is_under_autocast(bench: Bench) -> bool:
    """Whether the step computes in 16 bits with weights that are wider."""
    leaves = bench.subject.tape.leaves.values()
    return not any(leaf.arrival.phase == "state" and leaf.data.dtype in HALF for leaf in leaves)


def _has_own_cast(bench: Bench, parts: list[Part]) -> bool:
    """Whether the user's code in these parts casts down. The tape can't tell what it casts to."""
    for _, op in bench.values.ops():
        casts_down = op.traits.base == "_to_copy" and op.outputs[0].dtype in HALF
        is_own = op.site.phase == "forward" and bool(op.site.stack) and op.site.stack[-1].user
        is_users_cast = casts_down and is_own
        if is_users_cast and any(part.holds(Part.of(op)) for part in parts):
            return True
    return False
