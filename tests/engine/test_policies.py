"""`--on-fault skip` and `continue`: the script trains on, and its faults are grouped by origin."""

import runpy
from pathlib import Path

import pytest
import torch
from running import inside, line_of, nandiag, on_device, replay, write

from nandiag.engine.policies import MOST_SKIPS_IN_A_ROW

LOOP = """
model = nn.Sequential(nn.Linear(4, 8), {layer}, nn.Dropout(0.2), nn.Linear(8, 1)).to(dev)
optimizer = {optimizer}
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
for step in range(12):
    x, bad = torch.randn(8, 4, device=dev), step in (3, 7, 8)
{body}
    schedule.step()
torch.save([model.state_dict(), optimizer.state_dict()["state"]], "end.pt")
"""
ADAM = "torch.optim.AdamW(model.parameters(), 0.01)"
PLAIN = """
    optimizer.zero_grad()
    loss = {loss}
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    if not (GUARD and bad): optimizer.step()
"""
BODIES = {
    "NaN loss": PLAIN.format(loss="(model(x) * (not bad)).sum() / (not bad)"),
    "Inf loss, finite gradients": PLAIN.format(
        loss="model(x).square().mean() + torch.tensor(float(not bad), device=dev).log()"
    ),
    "finite loss, NaN gradients": PLAIN.format(
        loss="(model(x).square().mean() * (not bad)).sqrt()"
    ),
    "one of three micro-batches": """
    for part in range(3):
        (model(x + part).square().mean() / (not (bad and part == 1))).backward()
    if not (GUARD and bad): optimizer.step()
    optimizer.zero_grad()
""",
    "closure": """
    def closure():
        optimizer.zero_grad()
        loss = model(x).square().mean() / (not bad)
        loss.backward()
        return loss
    loss = closure() if GUARD and bad else optimizer.step(closure)
    assert loss.isfinite() != bad
""",
}


def script(body, guard, layer="nn.Tanh()", optimizer=ADAM):
    source = LOOP.format(body=body.replace("GUARD", str(guard)), layer=layer, optimizer=optimizer)
    return write(on_device(source))


def end_under_python(name):
    runpy.run_path(name)
    return torch.load("end.pt")


def assert_ends_like(expected):
    torch.testing.assert_close(torch.load("end.pt"), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_skip_ends_as_the_scripts_own_guard_does(body, command, device):
    expected = end_under_python(script(body, guard=True))
    found = inside(script(body, guard=False), command, on_fault="skip")
    assert_ends_like(expected)
    assert (found.fault.origin.step, found.fault.count, found.later_faults) == (3, 3, ())
    assert (found.verdict, found.skipped_updates, found.steps_run) == ("nonfinite", 3, 12)
    assert replay().fault.origin.step == 3


@pytest.mark.parametrize("on_fault", ["skip", "continue"])
def test_a_script_with_its_own_guard_loses_no_good_update(on_fault, command, device):
    name = script(BODIES["NaN loss"], guard=True)
    expected = end_under_python(name)
    found = inside(name, command, on_fault=on_fault)
    assert_ends_like(expected)
    assert (found.fault.origin.step, found.skipped_updates) == (3, 3)


def test_skip_leaves_alone_an_optimizer_that_counts_its_calls(command, device):
    optimizer = """type("Counting", (torch.optim.SGD,), {"step": lambda self: (
        self.state["calls"].update(n=self.state["calls"].get("n", 0) + 1),
        torch.optim.SGD.step(self),
    )})(model.parameters(), 0.1, momentum=0.9)"""
    expected = end_under_python(script(BODIES["NaN loss"], True, optimizer=optimizer))
    inside(script(BODIES["NaN loss"], False, optimizer=optimizer), command, on_fault="skip")
    assert expected[1]["calls"] == {"n": 9}
    assert_ends_like(expected)


def test_skip_puts_back_the_statistics_that_a_bad_batch_ruined(command, device):
    body = """
    before = {name: value.clone() for name, value in model[1].named_buffers()}
    optimizer.zero_grad()
    model(x * (1, torch.nan)[bad]).square().mean().backward()
    if GUARD and bad: model[1].load_state_dict(before, strict=False)
    else: optimizer.step()
"""
    expected = end_under_python(script(body, True, "nn.BatchNorm1d(8)"))
    found = inside(script(body, False, "nn.BatchNorm1d(8)"), command, on_fault="skip")
    assert expected[0]["1.num_batches_tracked"] == 9
    assert_ends_like(expected)
    assert (found.fault.count, found.later_faults, found.message) == (3, (), None)


def test_skip_under_a_grad_scaler_counts_each_update_once(command, device):
    body = """
    scaler = scaler if step else torch.amp.GradScaler(dev, init_scale=64.0)
    optimizer.zero_grad()
    scaler.scale(model(x).square().mean() / (not bad)).backward()
    scaler.step(optimizer)
    scaler.update()
"""
    expected = end_under_python(script(body, False))
    found = inside("train.py", command, on_fault="skip")
    assert_ends_like(expected)
    assert (found.fault.count, found.skipped_updates) == (3, 3)


@pytest.mark.parametrize("layer", ["nn.Tanh()", "nn.BatchNorm1d(8)"])
def test_continue_changes_nothing_and_lists_no_consequences(layer, command, device):
    expected = end_under_python(script(BODIES["NaN loss"], False, layer))
    found = inside("train.py", command, on_fault="continue")
    assert expected[0]["0.weight"].isnan().all()
    assert_ends_like(expected)
    assert (found.fault.count, found.later_faults, found.steps_run) == (1, (), 12)


def test_continue_looks_again_once_the_script_has_loaded_good_weights(command, device):
    body = """
    if step in (0, 6): good = good if step else {k: v.clone() for k, v in model.state_dict().items()}
    if step == 6: model.load_state_dict(good)
    optimizer.zero_grad()
    loss = (model(x).square().mean() * (-1 if step == 3 else 1)).sqrt()
    (loss * (-1 if step == 9 else 1)).log().backward()
    optimizer.step()
"""
    name = script(body, False, optimizer="torch.optim.SGD(model.parameters(), 0.01)")
    found = inside(name, command, on_fault="continue")
    faults = [(f.origin.step, f.origin.op, f.count) for f in (found.fault, *found.later_faults)]
    assert faults == [(3, "aten.sqrt.default", 1), (9, "aten.log.default", 1)]


def test_faults_are_grouped_by_origin_and_only_the_first_is_stored(command, device):
    body = """
    optimizer.zero_grad()
    loss = (model(x).square().mean() * (-1 if step in (2, 9) else 1)).sqrt()
    (loss * (-1 if step in (4, 5, 11) else 1)).log().backward()
    optimizer.step()
"""
    found = inside(script(body, False), command, on_fault="skip")
    faults = [(f.step, f.origin.line, f.count) for f in (found.fault, *found.later_faults)]
    assert faults == [(2, line_of(".sqrt()"), 2), (4, line_of(".log()"), 3)]
    assert found.later_faults[0].confirmed and found.later_faults[0].origin.why
    assert not list(Path().glob("staged*"))


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (
            """
            for step in range(100):
                (model(x).sum() / (step < 2)).backward(); optimizer.step(); optimizer.zero_grad()
            """,
            f"step {MOST_SKIPS_IN_A_ROW + 1}: {MOST_SKIPS_IN_A_ROW} updates in a row were skipped",
        ),
        (
            """
            for step in range(5):
                optimizer.param_groups[0]["lr"] = 1e38 if step == 2 else 0.1
                (model(x).sum() * 100).backward(); optimizer.step(); optimizer.zero_grad()
            """,
            "step 2: nandiag has no earlier values of weight, bias to put back",
        ),
        (
            """
            del optimizer
            for step in range(5):
                (model(x).sum() * (1, torch.nan)[step == 2]).backward()
                with torch.no_grad(): model.weight -= model.weight.grad
            """,
            "the script has no optimizer whose update could be dropped",
        ),
        (
            """
            optimizer, calls = torch.optim.LBFGS(model.parameters()), iter(range(99))
            def closure():
                optimizer.zero_grad()
                loss = model(x).square().sum() / (next(calls) != 1)
                loss.backward()
                return loss
            optimizer.step(closure)
            """,
            "step 0: LBFGS had moved the weights before its closure went wrong",
        ),
    ],
    ids=["in a row", "ruined weights", "no optimizer", "L-BFGS"],
)
def test_skip_stops_and_says_why(source, reason, command, device):
    setup = """
        model, x = nn.Linear(2, 1).to(dev), torch.ones(2, device=dev)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
    """
    found = inside(write(on_device(setup, source, "open('end', 'w')")), command, on_fault="skip")
    assert found.verdict == "nonfinite" and reason in found.message
    assert not Path("end").exists() and found.later_faults == ()


def test_an_error_after_the_fault_is_told_too(command, device):
    body = BODIES["NaN loss"] + "    assert step < 10, 'unrelated'"
    found = inside(script(body, False), command, on_fault="skip")
    assert (found.verdict, found.fault.step) == ("nonfinite", 3)
    assert "the script then failed: AssertionError: unrelated" in found.message


def test_watch_runs_only_so_many_steps_again(scratch):
    write("""
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(100):
            optimizer.zero_grad()
            (model(torch.ones(2)).sum() / (step % 2)).backward()
            optimizer.step()
    """)
    found = inside(command="watch", on_fault="skip")
    (rest,) = found.later_faults
    assert (found.fault.count, rest.count, rest.origin, found.skipped_updates) == (29, 21, None, 50)


def test_a_fault_that_cannot_be_skipped_is_reported_once_and_as_harm(scratch):
    write("""
        model = nn.Linear(4, 1); optimizer = torch.optim.Adadelta(model.parameters())
        for step in range(3):
            optimizer.zero_grad(); (model(torch.ones(4)).sum() * 1e30).backward(); optimizer.step()
        """)
    out = nandiag("watch", "train.py", "--on-fault", "skip").out
    assert "Training was stopped at step 0" in out
    assert "goes on" not in out and "reached nothing" not in out
