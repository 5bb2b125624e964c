"""`--capture small` and `none`: what is stored, and what can still be replayed from it."""

from pathlib import Path

import pytest
from running import diagnose, nandiag, replay, stored

import nandiag as package

pytestmark = pytest.mark.usefixtures("scratch")

SCRIPT = """
model, x = nn.Linear(512, 512), torch.ones(64, 512)
optimizer = torch.optim.Adam(model.parameters())
one = (torch.arange(64) == 5)[:, None]
({loss}).sum().backward()
optimizer.step()
"""


@pytest.mark.parametrize(
    ("loss", "most_values"),
    [
        ("(model(x).square() * (1 - 2 * one)).log()", 1),
        ("(model(x).square() * ~one).sqrt()", 2),
        ("model(x).masked_fill(one, -torch.inf).softmax(1)", 512),
        ("model(x).abs().add(1) @ (one * 1e38).expand(64, 512).T", 1024),
        ("model(torch.from_numpy(x.numpy() * float('nan')))", 16),
        ("model(x).square().add_(1).div_(~one)", 2),
    ],
    ids=["pointwise", "backward", "softmax", "product", "data", "in place"],
)
def test_a_small_capture_holds_only_what_the_element_depends_on(loss, most_values, command):
    found = diagnose(SCRIPT.format(loss=loss), command, capture="small")
    kept = stored()
    assert 0 < sum(leaf.data.numel() for leaf in kept.tape.leaves.values()) <= most_values
    assert Path("checkpoint.pt").stat().st_size < 50_000
    again = replay()
    assert (again.replay.outcome, again.fault.origin) == ("reproduced", found.fault.origin)
    assert found.fault.confirmed and not again.fault.confirmed
    assert not package.operands("checkpoint.pt")["result"].isfinite().all()


def test_a_small_capture_really_runs_its_op_and_runs_no_script():
    diagnose(SCRIPT.format(loss="(model(x) * 0 + 100).exp()"), capture="small")
    assert replay(dtype="float64").replay.outcome == "not_reproduced"
    result = nandiag("replay", "checkpoint.pt", "--script", "train.py")
    assert result.code == 2 and "has no state to run a script on" in result.err


def test_no_capture_still_confirms_the_fault(command):
    found = diagnose(SCRIPT.format(loss="model(x).log()"), command, capture="none")
    assert found.fault.confirmed and not Path("checkpoint.pt").exists()
