"""No ruined run is called clean, no healthy one is blamed, and both commands name the same op."""

import sys
from pathlib import Path

import pytest
from running import diagnose, line_of, replay, replay_script, write

pytestmark = [pytest.mark.usefixtures("scratch"), pytest.mark.filterwarnings("ignore")]

SETUP = """
model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
def loss_of(bad):
    return (model(torch.randn(8, 4)) * (not bad)).square().sum().sqrt()
def train(steps=2):
    for _ in range(steps):
        model.train(); opt.zero_grad(); loss_of(False).backward(); opt.step()
def finite():
    return all(p.grad.isfinite().all() for p in model.parameters())
"""


def run(text, command, **options):
    return diagnose(SETUP + text, command, **options)


def blames(found, step, text):
    origin = found.fault and found.fault.origin
    assert origin, (found.verdict, found.message, found.notes)
    assert (origin.step, origin.line) == (step, line_of(text))


# Updates that the script skips.

GUARDED = {
    "cleared after": "loss_of(bad(step)).backward(); finite() and opt.step(); opt.zero_grad()",
    "cleared before": "model.zero_grad(); loss_of(bad(step)).backward(); finite() and opt.step()",
    "cleared between": "loss = loss_of(bad(step)); opt.zero_grad(); loss.backward(); finite() and opt.step()",
    "cleared in place": "loss_of(bad(step)).backward(); finite() and opt.step(); opt.zero_grad(False)",
    "cleared by hand": "loss_of(bad(step)).backward(); finite() and opt.step()\n    for p in model.parameters(): p.grad = None",
    "with micro-batches": "[loss_of(bad(step) and i == 1).backward() for i in range(3)]; finite() and opt.step(); opt.zero_grad()",
    "inside the optimizer": "opt.zero_grad(); loss_of(bad(step)).backward(); opt.step()",
}  # fmt: skip
CAREFUL = """
class Careful(torch.optim.SGD):
    def step(self):
        if all(p.grad.isfinite().all() for p in model.parameters()): super().step()
opt = Careful(model.parameters(), lr=0.01)
"""


def guarded(loop, bad, steps=30):
    own = CAREFUL if loop == "inside the optimizer" else ""
    return f"{own}bad = lambda step: {bad}\nfor step in range({steps}):\n    {GUARDED[loop]}\n"


@pytest.mark.parametrize("loop", GUARDED)
def test_a_skipped_update_is_a_step_and_ten_in_a_row_are_harm(loop, command):
    found = run(guarded(loop, "3 <= step < 12 or step == 20"), command)
    assert (found.verdict, found.steps_run, found.skipped_updates) == ("clean", 30, 10)
    assert found.warnings == (
        "The script skipped 10 of 30 updates, since their gradients were not finite (first at step 3).",
    )
    found = run(guarded(loop, "step in (1, 2) or step >= 5"), command)
    blames(found, 5, ".sqrt()")
    assert (found.fault.step, found.fault.reached, found.fault.confirmed) == (5, "gradient", True)
    assert replay().replay.outcome == replay_script().replay.outcome == "reproduced"
    write(SETUP + guarded(loop, "step in (1, 2)"))
    assert replay_script().verdict == "clean"


def test_a_run_that_only_skips_is_not_clean(command):
    assert run(guarded("cleared after", "True", steps=4), command).verdict == "inconclusive"


@pytest.mark.parametrize("steps", [6, 40])
def test_bad_gradients_that_are_never_cleared(steps, command):
    loop = f"for step in range({steps}):\n    loss_of(step == 3).backward()\n    if finite(): opt.step(); opt.zero_grad()"
    blames(run(loop, command), 3, ".sqrt()")


SCALED = """
scale = 2.0 ** {start}
for step in range(60):
    opt.zero_grad(); loss = loss_of(step >= {bad_from})
    loss.register_hook(lambda g: g.half().float())
    (loss * scale).backward()
    if finite():
        for p in model.parameters(): p.grad /= scale
        opt.step()
    else: scale = max(1.0, scale / 2)
"""


def test_a_loss_scale_of_the_scripts_own_may_fall_until_it_is_one(command):
    found = run(SCALED.format(start=32, bad_from=99), command)
    assert (found.verdict, found.skipped_updates) == ("clean", 17)
    blames(run(SCALED.format(start=15, bad_from=5), command), 5, ".sqrt()")


def test_gradients_that_are_discarded_on_purpose_are_no_skips(command):
    saliency = (
        "train(); model.eval()\nfor _ in range(12): model.zero_grad(); loss_of(True).backward()"
    )
    attack = "for step in range(16):\n    loss_of(step > 2).backward(); opt.zero_grad(); train(1)"
    for text, steps in ((saliency, 2), (attack, 16)):
        found = run(text, command)
        assert (found.verdict, found.steps_run, found.warnings) == ("clean", steps, ())


# Evaluation.

EVALUATION = """
import math
x, y = torch.randn(8, 4), torch.randn(8, 2); y[5] = torch.nan
class Criterion(nn.Module):
    def forward(self, out, y): return 2 * F.l1_loss(out, y)
def keep(value): return 0.0 if math.isnan(value) else value
train(); model.eval()
with torch.{mode}():
    {text}
train(3); print("went on")
"""


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode", "enable_grad"])
@pytest.mark.parametrize("loss", ["F.mse_loss", "nn.HuberLoss()", "Criterion()"])
def test_a_nan_from_torchs_loss_in_evaluation_is_harm(loss, mode, command, device, capsys):
    found = run(EVALUATION.format(mode=mode, text=f"total = {loss}(model(x), y).item()"), command)
    fault = found.fault
    assert (fault.step, fault.reached, fault.origin.phase) == (2, "loss", "input")
    assert ("went on" in capsys.readouterr().out) == (command == "watch")


@pytest.mark.parametrize(
    "text",
    [
        "loss = F.mse_loss(model(x), y); total = 0 if loss.isnan() else loss.item()",
        "value = F.mse_loss(model(x), y).item(); ok = math.isfinite(value)",
        "values = [F.mse_loss(model(x), y).item()]; values = [v for v in values if v == v]",
        "total = keep(F.mse_loss(model(x), y).item())",
        "total = Criterion()(model(x), y).nan_to_num().item()",
        'total = F.mse_loss(model(x), y, reduction="none").nanmean().item()',
    ],
)
def test_one_that_the_script_tests_is_none(text, command):
    found = run(EVALUATION.format(mode="no_grad", text=text), command)
    assert (found.verdict, found.warnings) == ("clean", ())


@pytest.mark.parametrize("shown", ["{}.item()", "f'{{{}:.3f}}'"])
def test_any_other_nan_that_evaluation_reads_out_is_a_warning(shown, command):
    text = "error = " + shown.format("(model(x) - y).abs().mean()")
    found = run(EVALUATION.format(mode="no_grad", text=text), command)
    assert found.verdict == "clean"
    assert found.warnings == (
        f"Evaluation read out a NaN (train.py:{line_of('error =')}, first at step 2).",
    )


def test_a_loss_that_is_only_logged_in_training_is_no_harm(command):
    text = """
for step in range(3):
    out = model(torch.randn(8, 4))
    with torch.no_grad(): model(torch.randn(8, 4)); print(F.l1_loss(out[:0], out[:0]))
    opt.zero_grad(); out.sum().backward(); opt.step()
    with torch.no_grad(): print(F.l1_loss(out[:0], out[:0]))
"""
    assert run(text, command).verdict == "clean"


def test_watch_still_stops_at_a_later_fault():
    text = EVALUATION.format(mode="no_grad", text="F.mse_loss(model(x), y)")
    found = run(text + "loss_of(True).backward(); opt.step(); open('after', 'w')", "watch")
    assert (found.fault.step, found.later_faults[0].origin.step) == (2, 5)
    assert not Path("after").exists()


def test_an_overflow_in_an_output_is_a_warning_and_a_mask_is_not(command, device):
    text = """
class Head(nn.Linear):
    def forward(self, x, mask): return super().forward(x).exp().masked_fill(mask, -torch.inf)
head = Head(4, 2).eval(); nn.init.ones_(head.weight)
with torch.no_grad(): head(torch.full((2, 4), {}), torch.eye(2) > 0)
"""
    assert diagnose(text.format(1.0), command).warnings == ()
    (warning,) = diagnose(text.format(100.0), command).warnings
    assert warning.startswith("In evaluation, a model's output held Inf (train.py:5")


@pytest.mark.parametrize("slots", ["pass", "__slots__ = ('logits',)"])
def test_an_output_in_a_plain_object(slots, command):
    text = f"""
class Result: {slots}
class Net(nn.Linear):
    def forward(self, x):
        result = Result(); result.logits = (super().forward(x) - 100).log()
        return torch.ones(1), result
with torch.no_grad(): Net(3, 2)(torch.ones(2, 3))
"""
    found = diagnose(text, command)
    blames(found, 0, ".log()")
    assert found.fault.harmed == ("output[1].logits",)


@pytest.mark.parametrize("before", [True, False])
@pytest.mark.parametrize("memory", ["torch.empty(2, 4)", "torch.empty(2, 4).double().float()"])
def test_a_flop_counter_may_feed_unwritten_memory(memory, before, command):
    counting = (
        f"torch.use_deterministic_algorithms(True)\nwith torch.no_grad(): model.eval()({memory})\n"
    )
    assert (
        run(counting + "train()" if before else "train()\n" + counting, command).verdict == "clean"
    )
    blames(
        run(counting + "model.train(); loss_of(True).backward(); opt.step()", command), 0, "sqrt"
    )


def test_memory_that_is_written_only_in_part_is_no_flop_count(command):
    text = "train(); torch.use_deterministic_algorithms(True); x = torch.empty(2, 4); x[0] = 1\nwith torch.no_grad(): model.eval()(x)"
    assert run(text, command).fault.reached == "output"


def test_an_empty_batch_is_a_warning_and_an_empty_selection_is_harm(command, device):
    loop = "for rows in (3, 0, 2):\n    opt.zero_grad(); {}.mean().backward(); opt.step()"
    found = run(loop.format("model(torch.randn(rows, 4))"), command)
    assert (found.verdict, len(found.warnings)) == ("clean", 1)
    assert "had no rows" in found.warnings[0] and "step 1" in found.warnings[0]
    blames(run(loop.format("model(torch.randn(3, 4))[:rows]"), command), 1, ".mean()")


# Weights that are saved.

AVERAGE = """
import copy, gc, safetensors.torch
train()
average = {k: v * 0 / 0 if k == "1.bias" else v.clone() for k, v in model.state_dict().items()}
train()
"""


@pytest.mark.parametrize(
    "save",
    [
        "torch.save(average, 'own')",
        "torch.save({'ema': {f'module.{k}': v for k, v in average.items()}, 'epoch': 3}, 'own')",
        "torch.save({'shadow': list(average.values())}, 'own')",
        "safetensors.torch.save_file(average, 'own')",
        "twin = copy.deepcopy(model); twin.load_state_dict(average); torch.save(twin, 'own')",
        "twin = copy.deepcopy(model); twin.load_state_dict(average); gc.freeze(); torch.save(twin.state_dict(), 'own')",
    ],
)
def test_a_ruined_copy_of_the_weights_is_not_saved(save, command):
    found = run(AVERAGE + save, command)
    assert found.fault.reached == "saved" and not Path("own").exists()
    if command == "run":
        assert found.fault.origin.line == line_of("0 / 0")


def test_any_other_saved_nan_is_no_harm(command):
    save = "torch.save({'model': model.state_dict(), 'recall': average['1.bias']}, 'own')"
    assert run(AVERAGE + save, command).verdict == "clean" and Path("own").exists()


def test_a_frozen_model_that_is_never_called_is_still_watched(command):
    text = """
import copy, gc
average = copy.deepcopy(model).requires_grad_(False); gc.freeze()
for step in range(4):
    train(1)
    for mean in average.parameters(): mean.mul_(0).div_(float(step != 2))
"""
    assert run(text, command).fault.origin.line == line_of("div_")


@pytest.mark.parametrize("bad", [2, 4])
def test_weights_that_are_replaced_and_never_written(bad, command):
    text = f"""
def main():
    weight = torch.randn(4, 1, requires_grad=True)
    for step in range(5):
        loss = ((torch.randn(8, 4) @ weight).square().mean() * (step != {bad})).sqrt()
        (gradient,) = torch.autograd.grad(loss, weight)
        GUARD
        weight = (weight - 0.1 * gradient).detach().requires_grad_()
main()
"""
    blames(diagnose(text.replace("GUARD", ""), command), bad, ".sqrt()")
    guard = "if gradient.isnan().any(): continue"
    assert diagnose(text.replace("GUARD", guard), command).verdict == "clean"


# Steps and names.


SOLVER = """
layer = nn.Linear(1, 1)
def advance(size, other):
    if not torch.isfinite(size):
        size = torch.zeros(())
    size = size.clamp(max=1)
    assert {tested} > 0
for sign in {signs}:
    advance((layer(torch.ones(1)).square().sum() * sign).sqrt(), torch.tensor(sign))
"""


def test_a_crash_over_what_replaced_a_nan_is_blamed_on_the_nan(command):
    found = diagnose(SOLVER.format(tested="size", signs=[1, -1]), command)
    assert (found.fault.reached, found.fault.origin.cause) == ("crash", "sqrt_of_negative")


@pytest.mark.parametrize(("tested", "signs"), [("other", [1, -1]), ("size + (other < 0)", [-1, 0])])
def test_a_crash_beside_or_after_a_replaced_nan_is_not(tested, signs, command):
    assert diagnose(SOLVER.format(tested=tested, signs=signs), command).verdict == "script_error"


def test_per_sample_gradients_are_not_taken_for_leftovers(command):
    text = """
layer = nn.Linear(2, 1); optimizer = torch.optim.SGD(layer.parameters(), 0.1)
for step in range(4):
    optimizer.zero_grad()
    out = layer(torch.ones(3, 2))
    out.register_hook(lambda gradient: setattr(layer.bias, "per_sample", gradient.clone()))
    (out.abs() * (step != 2)).log().sum().backward()
    layer.bias.grad = layer.bias.per_sample.clamp(-1, 1).sum(0)
    optimizer.step()
"""
    found = diagnose(text, command)
    blames(found, 2, ".log()")
    assert found.fault.confirmed


def test_calls_before_the_first_backward_pass_are_no_steps(command):
    text = """
layer = nn.Linear(2, 1)
for _ in range(3): layer(torch.ones(2))
(layer(torch.ones(2)) * 0).log().backward()
"""
    found = diagnose(text, command)
    blames(found, 0, ".log()")
    assert found.fault.step == 0


def test_hooks_that_a_first_call_registers_run_once(command):
    text = """
class Net(nn.Module):
    def __init__(self): super().__init__(); self.layer = nn.Linear(2, 1); self.hooked = False
    def forward(self, x):
        if not self.hooked:
            self.layer.register_forward_hook(lambda _, args, out: out.exp() + 1); self.hooked = True
        return self.layer(x)
net = Net(); optimizer = torch.optim.SGD(net.parameters(), 0.1)
(net(torch.ones(2)) * 0).sqrt().sum().backward(); optimizer.step()
"""
    found = diagnose(text, command)
    blames(found, 0, ".sqrt()")
    assert found.fault.confirmed


@pytest.mark.parametrize("bad", [0, 2])
def test_one_optimizer_for_each_parameter(bad, command):
    text = f"""
weights = [torch.ones(1, requires_grad=True) for _ in range(9)]; optimizers = {{}}
for step in range(5):
    loss = sum(weights) + (weights[7] - weights[7].item() * (step == {bad})).abs().sqrt()
    loss.backward()
    for weight in weights:
        if weight not in optimizers: optimizers[weight] = torch.optim.Adam([weight], lr=0.01)
        optimizers[weight].step(); weight.grad = None
"""
    found = diagnose(text, command)
    blames(found, bad, ".sqrt()")
    assert found.fault.confirmed
    assert diagnose(text.replace(f"== {bad}", "> 9"), command, steps=3).steps_run == 3


@pytest.mark.parametrize("wrapper", ["", "nn.DataParallel", "torch.optim.swa_utils.AveragedModel"])
def test_a_submodule_may_be_called_module(wrapper, command):
    text = f"""
class Log(nn.Module):
    def forward(self, x): return (-x.abs() - 1).log()
class Residual(nn.Module):
    def __init__(self, module): super().__init__(); self.module = module
    def forward(self, x): return x + self.module(x)
net = {wrapper}(Residual(nn.Sequential(nn.Linear(3, 3), Residual(Log()))))
with torch.no_grad(): net(torch.ones(2, 3))
"""
    assert diagnose(text, command).fault.origin.layer == "module.1.module"
    assert diagnose(text, command, ignore=("1",)).verdict == "clean"  # As older configs name it.


def test_a_row_of_a_weight_is_no_sample(command):
    text = """
class Normalised(nn.Linear):
    def forward(self, x): return F.linear(x, self.weight / self.weight.norm(dim=1, keepdim=True))
net = Normalised(10, 32); net.weight.data[7] = 0
net(torch.randn(32, 10)).square().mean().backward()
"""
    fault = diagnose(text, command).fault
    assert fault.origin.op == "aten.div.Tensor" and fault.sample is None


def test_python_numbers_that_overflow_are_no_bad_data(command):
    text = "train()\nloss_of(False); returns = torch.tensor([1.0, {}])\n(loss_of(False) * returns).sum().backward(); opt.step()"
    found = run(text.format("1e50"), command)
    blames(found, 2, "returns =")
    assert found.fault.origin.op == "aten._to_copy.default"
    assert run(text.format("1e999"), command).fault.origin.op is None


def test_a_weight_that_starts_as_nan(command):
    text = """
import numpy as np
bias = np.array([1, np.nan], dtype=np.float32)
model.load_state_dict({"1.bias": torch.from_numpy(bias)}, strict=False); train()
"""
    origin = run(text, command).fault.origin
    assert (origin.step, origin.phase, origin.tensor) == (0, "state", "1.bias")


def test_a_thread_that_evaluates_beside_the_training(command):
    text = """
import threading
served, done, x = nn.Linear(4, 1).eval(), threading.Event(), torch.ones(3, 4) * {}
def serve():
    with torch.no_grad():
        while not done.is_set(): served(x)
train(1); thread = threading.Thread(target=serve); thread.start()
try: train(30); opt.zero_grad(); loss_of({}).backward(); opt.step()
finally: done.set(); thread.join()
"""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        found = run(text.format(1, True), command)
    finally:
        sys.setswitchinterval(interval)
    blames(found, 31, ".sqrt()")
    assert found.fault.confirmed


# Crashes.

NAN = "x = torch.ones(8, 2); x = (x - x.mean(0)) / x.std(0)\n"
RAISES = {
    "an equality": "if not torch.equal(x, x.clone()): raise RuntimeError('changed')",
    "a closeness": "assert torch.allclose(x, x)",
    "a loop that gives up": "def factor(a):\n    for jitter in (0, 1):\n        if not torch.linalg.cholesky_ex(a + jitter).info.any(): return\n    raise RuntimeError('not positive')\nfactor(x.T @ x)",
    "a helper": "def check(size):\n    if not size > 0: raise RuntimeError(f'underflow in {size}')\nsize = x.sum().item()\ncheck(size)",
}  # fmt: skip
UNRELATED = {
    "a missing file": "print(x.sum().item())\nopen('configs/inf.yaml')",
    "a raise after a print": "print(x.sum().item())\nraise RuntimeError('nan and inf')",
    "another test": "if x.sum() > 0: print('high')\nif len(x) < 100:\n    raise RuntimeError('too few')",
}  # fmt: skip


@pytest.mark.parametrize("before", ["", "train()\n"])
@pytest.mark.parametrize("ending", RAISES)
def test_a_raise_right_after_reading_a_nan_is_harm(ending, before, command):
    fault = run(before + NAN + RAISES[ending], command).fault
    assert (fault.reached, fault.origin.line) == ("crash", line_of("x.std(0)"))


@pytest.mark.parametrize("ending", UNRELATED)
def test_any_other_crash_names_the_nan_as_a_possible_cause(ending, command):
    found = run("train()\n" + NAN + UNRELATED[ending], command)
    assert (found.verdict, found.absorbed) == ("script_error", ())
    assert f"train.py:{line_of('x.std(0)')}, which may have caused" in found.warnings[0]


def test_a_crash_with_no_nan_in_sight_names_none(command):
    found = run("train()\n" + NAN + "del x\nopen('inf')", command)
    assert (found.verdict, found.warnings) == ("script_error", ())
