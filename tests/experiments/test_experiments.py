"""Each kind of experiment finds its cure, and a script that is given that cure runs clean."""

import sys
from pathlib import Path

import pytest
import torch
from running import diagnose, replay

import nandiag
from nandiag.diagnosis import Frame
from nandiag.experiments import bench
from nandiag.libraries import setting_for
from nandiag.render import terminal, wording

pytestmark = [
    pytest.mark.usefixtures("scratch"),
    pytest.mark.filterwarnings("ignore:.*degrees of freedom"),
]


def step(loss, setup="", optimizer="SGD(model.parameters(), 0.1)"):
    """One step of a layer without a bias, whose output `y` has a row of zeros."""
    return (
        "model = nn.Linear(4, 3, bias=False); x = torch.randn(5, 4); x[2] = 0\n"
        f"{setup}\n"
        f"opt = torch.optim.{optimizer}\n"
        "y = model(x)\n"
        f"loss = {loss}\n"
        "loss.sum().backward(); opt.step()\n"
    )


def outcomes(fault, kind):
    return [experiment.finite for experiment in fault.experiments if experiment.kind == kind]


HALF = "model.half(); x = x.half()"
BFLOAT = "model.bfloat16(); x = x.bfloat16()"
CTC = "F.ctc_loss(y[:2, None].log_softmax(-1), torch.tensor([[1, 1]]), [2], [2]{})"
IGNORED = "labels = torch.full((5,), -100)"
# The faulty loss, the cure's code, the loss with that code, and the setup.
VALUES = [
    ("y.square().sum(1).sqrt()", "(x + 1e-8).sqrt()", "(y.square().sum(1) + 1e-8).sqrt()", ""),
    ("y.square().sum(1).sqrt()", "(x + 1e-4).sqrt()", "(y.square().sum(1) + 1e-4).sqrt()", HALF),
    (
        "y.cos().acos()",
        "x.clamp(min=-1 + 1e-2, max=1 - 1e-2)",
        "y.cos().clamp(min=-1 + 1e-2, max=1 - 1e-2).acos()",
        BFLOAT,
    ),
    (
        "y / y.abs().sum(1, True)",
        "d.masked_fill(d == 0, 1)",
        "y / (d := y.abs().sum(1, True)).masked_fill(d == 0, 1)",
        "",
    ),
    # A guard on the divisor would leave the root's slope infinite, which only backward shows.
    (
        "y / y.square().sum(1, True).sqrt()",
        "(x + 1e-8).sqrt()",
        "y / (y.square().sum(1, True) + 1e-8).sqrt()",
        "",
    ),
    (
        "y.masked_fill(y == 0, -torch.inf).softmax(1)[:, 0]",
        "-1e9",
        "y.masked_fill(y == 0, -1e9).softmax(1)[:, 0]",
        "",
    ),
    ("y[:1].std(0)", "correction=0", "y[:1].std(0, correction=0)", ""),
    (CTC.format(""), "zero_infinity=True", CTC.format(", zero_infinity=True"), ""),
    (
        "F.cross_entropy(y, labels)",
        "loss / (labels != -100).sum().clamp(min=1)",
        "F.cross_entropy(y, labels, reduction='sum') / (labels != -100).sum().clamp(min=1)",
        IGNORED,
    ),
]


@pytest.mark.parametrize(("faulty", "code", "cured", "setup"), VALUES, ids=[v[1] for v in VALUES])
def test_a_value_that_is_called_tested_cures_the_script(command, faulty, code, cured, setup):
    fault = diagnose(step(faulty, setup), command).fault
    assert (fault.cure.code, fault.cure.hides) == (code, False)
    assert "the gradients stayed finite" in fault.cure.tested
    assert diagnose(step(cured, setup), command).verdict == "clean"


def test_a_bound_that_rounds_to_one_is_moved_but_must_agree_with_float64():
    fault = diagnose(step("y.cos().clamp(max=1 - 1e-6).atanh()", BFLOAT)).fault
    moved = next(own for own in fault.experiments if own.kind == "value")
    assert moved.change.endswith("max=1 - 1e-2") and moved.finite
    # That bound gives other results than float64, so it is not the cure.
    assert fault.cure.change == "Run line 6 in float32"


def test_an_epsilon_of_the_optimizer():
    source = step("y[:, 0]", HALF, "Adam(model.parameters())")
    assert diagnose(source).fault.cure.code == "eps=1e-4"
    trainer = [Frame("/site-packages/transformers/trainer.py", 1, "train")]
    assert setting_for("optimizer eps", trainer) == "adam_epsilon"
    assert setting_for("optimizer eps", [Frame("/project/trainer.py", 1, "train")]) is None


def test_the_maths_is_not_blamed_for_a_nan_that_python_supplied():
    fault = diagnose(step("y * float('nan')")).fault
    assert (fault.origin.cause, fault.confirmed, fault.blame) == ("nonfinite_scalar", True, None)


def test_a_clamp_that_makes_up_values_says_so_and_comes_second():
    fault = diagnose(step("(y - 5).log()")).fault
    first, second, _ = wording.advice(fault)
    assert fault.cure.hides and fault.blame.kind == "maths"
    assert first.endswith("(Untested.)")
    assert second.startswith("This only makes the numbers finite: clamp the input of log")


def test_advice_that_failed_is_not_printed():
    """An epsilon under one root leaves the other at 0."""
    found = diagnose(step("y.square().sqrt()\nloss = loss + y.abs().sqrt()"))
    assert found.fault.cure is None and not any(outcomes(found.fault, "value"))
    assert found.fault.origin.remedy is None
    assert "Try       No change that was tried cured this step." in terminal.text(found)


def test_a_replay_makes_the_same_experiments():
    fault = diagnose(step("y / y.square().sum(1, True).sqrt()")).fault
    again = replay().fault
    assert (again.experiments, again.cure) == (fault.experiments, fault.cure)
    assert replay(dtype="float64").fault.experiments == ()


BLOCKS = """
class Block(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.up.weight.data *= gain; self.down.weight.data *= gain
    def forward(self, x):
        return x + self.down(self.up(self.norm(x)))
model = nn.Sequential(Block(1e3), Block(1), Block(1e3), nn.LayerNorm(8), nn.Linear(8, 1))
x = torch.randn(16, 8)
{setup}
{cure}
with torch.no_grad(), torch.autocast("cpu", torch.float16, enabled={autocast}):
    model(x)
"""


@pytest.mark.parametrize("setup", ["", HALF], ids=["autocast", "half"])
def test_every_layer_that_needs_float32_is_named_and_the_code_runs(command, setup):
    options = {"setup": setup, "autocast": not setup}
    fault = diagnose(BLOCKS.format(cure="", **options), command).fault
    assert {"0.down", "2.down"} <= set(fault.cure.layers)
    assert "1.down" not in fault.cure.layers
    assert fault.cure.tested == "the output stayed finite, and agreed with float64"
    assert diagnose(BLOCKS.format(cure=fault.cure.code, **options), command).verdict == "clean"


@pytest.mark.parametrize("deferred", ["", "1"])
def test_each_overflow_that_a_clamp_hides_is_a_warning(deferred, monkeypatch):
    monkeypatch.setenv("NANDIAG_DEFER_CHECKS", deferred)
    source = BLOCKS.format(setup=HALF, cure="", autocast=False)
    found = diagnose(
        source.replace("x + self.down(", "torch.nan_to_num(self.down(").replace("(x)))", "(x))))")
    )
    assert found.verdict == "clean"
    assert found.warnings[0].startswith("Clamps hid an Inf from each of 0.down, 2.down.")
    assert not diagnose(step("y.detach().abs().log().clamp(min=-9) * y")).warnings


ATTENTION = """
model = nn.Linear(24, 72); opt = torch.optim.SGD(model.parameters(), 0.1)
q, k, v = model(torch.randn(2, 2, 64, 24) * 1e5).chunk(3, -1)
F.scaled_dot_product_attention(q, k, v{}).abs().mean().backward(); opt.step()
"""


@pytest.mark.parametrize("mask", ["", ", torch.zeros(64, 64)"], ids=["random", "real"])
def test_a_kernel_at_fault_gets_its_switch_and_a_script(mask, capsys):
    fault = diagnose(ATTENTION.format(mask)).fault
    if fault is None:
        pytest.skip("this torch's flash attention has no such fault")
    assert (fault.blame.kind, fault.origin.cause) == ("kernel", "kernel_fault")
    assert "SDPBackend.MATH" in fault.cure.code
    if mask:
        torch.save(nandiag.operands("checkpoint.pt"), "operands.pt")
    exec(fault.blame.script, {})
    printed = capsys.readouterr().out
    assert "[False" in printed if mask else printed.split()[3::4] == ["False", "True"]
    cured = ATTENTION.format(mask).replace("F.scaled", f"{fault.cure.code} F.scaled")
    assert diagnose(cured).verdict == "clean"


def test_a_value_that_does_not_recur_is_not_put_down_to_the_data(command):
    found = diagnose(
        """
        import ctypes, os
        def flip(layer, inputs, output):
            if not os.path.exists("flipped"):
                open("flipped", "w").close()
                ctypes.memset(output.data_ptr(), 0xFF, 4)
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
        model[0].register_forward_hook(flip)
        opt = torch.optim.SGD(model.parameters(), 0.1)
        model(torch.randn(3, 4)).sum().backward(); opt.step()
        """,
        command,
    )
    fault = found.fault
    assert (fault.blame.kind, outcomes(fault, "repeat")) == ("unrepeatable", [True])
    assert not fault.confirmed and "on cpu" in fault.blame.why
    if command == "run":
        assert (fault.origin.op, fault.origin.layer) == ("aten.addmm.default", "0")


FILLED = "torch.use_deterministic_algorithms(True)"


def test_memory_that_the_script_leaves_unwritten():
    fault = diagnose(step("y * torch.empty(3)", FILLED)).fault
    assert (fault.blame.kind, outcomes(fault, "memory")) == ("memory", [True, False])
    assert fault.cure.code == "torch.zeros(...)"


@pytest.mark.skipif(torch.__version__ < "2.10", reason="no grouped product on the CPU")
def test_rows_that_a_grouped_product_never_wrote():
    product = "torch._grouped_mm(y.repeat(1, 4), torch.ones(1, 12, 4), torch.tensor([3]).int())"
    fault = diagnose(step(product, FILLED)).fault
    assert (fault.origin.cause, fault.blame.kind) == ("uninitialised_memory", "memory")
    assert "ends at 3 of 5 rows" in fault.origin.why
    assert replay().replay.outcome == "reproduced"  # Although this process fills no memory.


def test_the_compiled_call_and_the_stage_are_named():
    torch.compiler.reset()
    found = diagnose(
        """
        def careless(graph, inputs):
            return lambda *args: [out * torch.nan for out in graph(*args)]
        model = nn.Linear(4, 1); opt = torch.optim.SGD(model.parameters(), 0.1)
        sound = torch.compile(lambda y: y.sin(), backend="eager")
        broken = torch.compile(lambda y: y.cos(), backend=careless)
        y = sound(model(torch.randn(3, 4)))
        broken(y).sum().backward(); opt.step()
        """,
        "watch",
    )
    assert outcomes(found.fault, "compiler") == [True, False, False, True, True]
    assert found.fault.origin.line == 8
    assert "train.py:8 fails, and aot_eager's does not" in found.fault.blame.why


def test_a_job_that_goes_on_is_as_it_would_be_without_experiments(command, monkeypatch, capsys):
    source = """
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
        opt = torch.optim.Adam(model.parameters())
        for step in range(4):
            opt.zero_grad(); y = model(torch.randn(6, 4))
            y[: 1 if step == 1 else 6].std(0).sum().backward(); opt.step()
        print([t.tolist() for t in model.state_dict().values()], torch.rand(1))
        print(torch.are_deterministic_algorithms_enabled(), torch.backends.mkldnn.enabled)
        print(torch.utils.deterministic.fill_uninitialized_memory)
    """
    assert diagnose(source, command, on_fault="skip").fault.cure.code == "correction=0"
    printed = capsys.readouterr().out
    monkeypatch.setattr("nandiag.experiments.conduct.KINDS", ())
    assert diagnose(source, command, on_fault="skip").fault.experiments == ()
    assert capsys.readouterr().out == printed


def test_experiments_give_way_to_time_and_replay_does_not(monkeypatch):
    monkeypatch.setattr(bench, "LEAST_SECONDS", 0.0)
    monkeypatch.setattr(bench, "_STEPS_OF_TIME", 0)
    found = diagnose(step("y.square().sqrt()"))
    assert found.fault.cure is None and "ran out of time" in found.notes[-1]
    assert wording.advice(found.fault)[0].endswith("(Untested.)")
    assert replay().fault.cure.code == "(x + 1e-8).sqrt()"


def test_experiments_give_way_to_memory_and_tell_of_their_progress(monkeypatch, capfd):
    monkeypatch.setattr(bench, "_free_memory", lambda: 1)
    found = diagnose(step("y.square().sqrt()"))
    assert found.fault.confirmed and "memory was short" in found.notes[-1]
    monkeypatch.setattr(bench, "_free_memory", lambda: sys.maxsize)
    monkeypatch.setattr(bench, "_QUIET_SECONDS", -1)
    model = torch.nn.Linear(1, 1)
    with pytest.raises(nandiag.NonFiniteError), nandiag.diagnose():
        (model(torch.ones(1)) * 0).log().backward()
    assert "nandiag: Looking for a cure: 1 tried" in capfd.readouterr().err


TIED = """
    model = nn.Sequential(nn.Embedding(20, 16), nn.Linear(16, 16), nn.Linear(16, 20, bias=False))
    model[2].weight = model[0].weight
    model[0].weight.data *= 130
    model.half()
    exec(open("cure.py").read())
    x = torch.randint(20, (8,))
    (F.cross_entropy(model(x).float(), x) * 1e-3).backward()
"""
OUTSIDE = """
    class Pool(nn.Module):
        def forward(self, x):
            return x.square().mean(-1, keepdim=True).sqrt() * x * 1e-5
    model = nn.Sequential(nn.Linear(16, 16), Pool()).half()
    exec(open("cure.py").read())
    x, prototypes = (torch.randn(8, 16) * 400).half(), torch.randn(16, 5).half()
    F.cross_entropy((model(x) @ prototypes).float(), torch.randint(5, (8,))).backward()
"""


def test_the_code_for_a_tied_layer_runs_as_pasted():
    Path("cure.py").write_text("")
    Path("cure.py").write_text(diagnose(TIED).fault.cure.code)
    assert diagnose(TIED).verdict == "clean"


def test_no_layer_is_widened_if_the_script_itself_would_mix_dtypes():
    Path("cure.py").write_text("")
    assert diagnose(OUTSIDE).fault.cure.code == "torch.bfloat16"
