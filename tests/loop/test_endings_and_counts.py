"""The verdict and the step follow from what happened, however the script spells it."""

import runpy
from pathlib import Path

import pytest
import torch
from running import diagnose, inside, line_of, replay_script, write

LOOP = """
import math, sys, types
state = types.SimpleNamespace(stop=False, bad=0)
def diverged(loss): return not torch.isfinite(loss)
def callback(loss): state.stop = not math.isfinite(loss.item())
def check(loss):
    if diverged(loss): raise RuntimeError("diverged")
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
data = [torch.rand(8, 4) + 1 - 2 * ({bad}) for step in range(20)]
for x in torch.utils.data.DataLoader(data, None) if {loader} else data:
    out = model(x.log())
    loss = out.square().mean()
    {guard}
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
GIVING_UP = [
    "if not loss.isfinite(): break",
    "if diverged(loss): break",
    "if diverged(loss): sys.exit()",
    "check(loss)",
    "callback(loss)\n    if state.stop: break",
    "state.stop = bool(out.isnan().any())\n    if state.stop: break",
    "if not loss < 100: break",
    "print(out[:0].mean().item())\n    if diverged(loss): break",
    "value = loss.tolist()\n    bad = not math.isfinite(value)\n    if bad: break",
    "bad = not math.isfinite(loss.detach().numpy())\n    if bad: break",
    "if f'{loss:.3f}' == 'nan': break",
]


@pytest.mark.parametrize("guard", GIVING_UP)
def test_giving_up_is_a_fault(guard, command):
    found = diagnose(LOOP.format(bad="step == 4", guard=guard, loader=False), command)
    origin = found.fault.origin
    assert (found.fault.reached, origin.step, origin.line) == ("crash", 4, line_of("x.log()"))


def test_skipping_every_batch_from_some_step_on_is_a_fault(command):
    source = LOOP.format(bad="step >= 4", guard="if diverged(loss): continue", loader=False)
    assert diagnose(source, command).fault.origin.step == 4


@pytest.mark.parametrize(
    ("guard", "loader"),
    [
        ("if diverged(loss): continue", False),
        ("if diverged(loss): continue\n    if state.stop: break", False),
        ("v = loss.item()\n    if math.isnan(v): continue\n    if state.stop: break", False),
        ("bad = diverged(loss)\n    if state.stop: break\n    if bad: continue", True),
    ],
)
def test_a_skipped_last_batch_is_a_warning(guard, loader, command):
    found = diagnose(LOOP.format(bad="step == 19", guard=guard, loader=loader), command)
    assert found.verdict == "clean" and "made no update after that" in found.warnings[0]


def test_a_metric_that_is_always_nan_is_not_why_a_loop_ends(command):
    guard = "print(out[:0].mean().item()); state.bad += 1\n    if state.bad == 5: break"
    assert diagnose(LOOP.format(bad=False, guard=guard, loader=False), command).verdict == "clean"


def test_a_folder_named_torch_is_the_users(command):
    Path("torch").mkdir()
    source = """
        model = nn.Linear(4, 1)
        with torch.no_grad():
            loss = F.mse_loss(model(torch.rand(8, 4))[:0], torch.zeros(0, 1))
            print(loss.isnan())
    """
    assert inside(write(source, "torch/train.py"), command).verdict == "clean"


COUNTED = """
model = nn.Linear(4, 1)
{before}
optimizer = torch.optim.SGD(model.parameters(), 0.01)
{after}
for step in range(9):
    loss = model((torch.rand(8, 4) + 1 - 2 * (step == 6)).log()).square().mean()
    optimizer.zero_grad()
    loss.backward()
    {update}
"""
STATE_DICT = "from torch.distributed.checkpoint.state_dict import get_state_dict"
COUNTS = {
    "updates by hand beside an optimizer": {
        "update": "for p in model.parameters(): p.data -= 0.01 * p.grad",
        "after": "def unused(): optimizer.step()",
    },
    "a frozen encoder before training": {
        "before": "encoder = nn.Linear(4, 4).eval()\n"
        "with torch.no_grad(): features = [encoder(x) for x in torch.rand(7, 8, 4)]"
    },
    "a checkpoint that makes the optimizer's state": {
        "after": f"{STATE_DICT}; get_state_dict(model, optimizer)",
        "update": "optimizer.step(); optimizer.zero_grad(); get_state_dict(model, optimizer)",
    },
}


@pytest.mark.parametrize("parts", COUNTS.values(), ids=COUNTS)
def test_only_real_steps_count(parts, command):
    source = COUNTED.format(**{"before": "", "after": "", "update": "optimizer.step()"} | parts)
    assert diagnose(source, command).fault.origin.step == 6
    found = diagnose(source, command, steps=5)
    assert (found.verdict, found.steps_run) == ("clean", 5)
    assert found.step_rule != "model calls"


TWO_OPTIMIZERS = """
a, b = nn.Linear(4, 4), nn.Linear(4, 4)
optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (a, b)]
for step in range(6):
    x = torch.rand(8, 4) + 1 - 2 * (step == 3)
    losses = {losses}
    for loss in set(losses): loss.backward()
    for optimizer, loss in zip(optimizers, losses):
        if not {guard} or loss.isfinite(): optimizer.step()
        optimizer.zero_grad()
torch.save([a.weight, b.weight], "end.pt")
"""


@pytest.mark.parametrize(
    "losses", ["a(x.log()).mean(), b(x).mean()", "[b(a(x)).mean() + x.log().mean()] * 2"]
)
def test_skip_drops_the_updates_that_come_from_a_bad_loss_and_no_other(losses, command, device):
    runpy.run_path(write(TWO_OPTIMIZERS.format(losses=losses, guard=True)))
    expected = torch.load("end.pt")
    diagnose(TWO_OPTIMIZERS.format(losses=losses, guard=False), command, on_fault="skip")
    torch.testing.assert_close(torch.load("end.pt"), expected, rtol=0, atol=0)


def test_a_replaced_parameter_is_checked_at_once_and_its_fault_replays(command):
    source = """
        model = nn.Linear(4, 1)
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(9):
            loss = model(torch.rand(8, 4)).sigmoid().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step == 3:
                more = 1 / (loss.detach() * 0).reshape(1)
                model.weight = nn.Parameter(torch.cat([model.weight, torch.ones(1, 4)]).detach())
                model.bias = nn.Parameter(torch.cat([model.bias, more]).detach())
                optimizer.param_groups[0]["params"] = [model.weight, model.bias]
    """
    fault = diagnose(source, command).fault
    assert (fault.reached, fault.origin.step) == ("parameter", 3)
    assert fault.origin.line == line_of("more =")
    assert replay_script().replay.outcome == "reproduced"


@pytest.mark.parametrize(("start", "warns"), [("torch.arange(4.0).log()", True), ("MASK", False)])
def test_a_trained_weight_that_starts_with_a_computed_inf(start, warns, command):
    source = f"""
        MASK = torch.tensor([-torch.inf, 0, 0, 0])
        model = nn.Linear(4, 4)
        model.bias = nn.Parameter({start})
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            model(torch.rand(8, 4)).exp().mean().backward()
            optimizer.step()
    """
    found = diagnose(source, command)
    assert found.verdict == "clean"
    assert ["bias" in text and "aten.log" in text for text in found.warnings] == [True] * warns


DIRECT = """
    class Net(nn.Sequential):
        def forward(self, x):
            return {}
    model = Net(nn.Linear(4, 4), nn.Linear(4, 4)).eval()
    with torch.no_grad():
        model(torch.ones(2, 4))
        for step in range(1, 6):
            model.forward(torch.ones(2, 4) * (step != 3))
"""


@pytest.mark.parametrize("result", ["self[1](self[0](x))", "(x @ self[0].weight)"])
def test_what_a_direct_call_of_forward_returns_is_checked(result, command):
    fault = diagnose(DIRECT.format(f"{result} * x / x.sum()"), command).fault
    assert (fault.reached, fault.origin.line) == ("output", line_of("x.sum()"))
    assert fault.step == 3 or "self[1]" not in result


def test_a_nan_that_a_direct_call_of_forward_repairs_is_no_fault(command):
    assert diagnose(DIRECT.format("self[0](x / x.sum()).nan_to_num()"), command).verdict == "clean"


def test_gradients_that_leak_into_momentum_before_their_test(command):
    source = """
        model = nn.Linear(4, 1, bias=False)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        average = optimizer.state[model.weight]["average"] = torch.zeros(1, 4)
        for step in range(6):
            optimizer.zero_grad()
            (model(torch.rand(8, 4)) * 0 + (step != 3)).sqrt().sum().backward()
            average.lerp_(model.weight.grad, 0.1)
            if model.weight.grad.isfinite().all():
                optimizer.step()
    """
    fault = diagnose(source, command).fault
    assert (fault.reached, fault.origin.step) == ("optimizer_state", 3)
    assert fault.suspects[0].line == line_of("average.lerp_")


def test_an_error_that_the_script_catches_hides_no_origin(command):
    source = COUNTED.format(
        before="",
        after="",
        update="optimizer.step()\n    try: torch.ones(2).view(3)\n    except RuntimeError: pass",
    )
    assert diagnose(source, command).fault.origin.step == 6
