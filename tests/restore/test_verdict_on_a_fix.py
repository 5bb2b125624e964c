"""`replay --script` passes a script only if it put the fix to the test."""

import pytest
from running import diagnose, replay, replay_script, stored, write

pytestmark = [pytest.mark.usefixtures("scratch"), pytest.mark.filterwarnings("ignore")]

LOADER = """
from torch.utils.data import DataLoader
data = torch.rand(64, 4) + 0.1; data[37, 2] = -1
model = nn.Linear(4, 1); opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step, x in enumerate(DataLoader(data, batch_size=8)):
    opt.zero_grad(); model(x.log()).square().mean().backward(); opt.step()
"""


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ("x.log()", "x.abs().log()", "clean"),
        ("DataLoader(data,", "DataLoader(data.clamp(min=0.1),", "clean"),
        ("DataLoader(data,", "DataLoader(data * 2 + 3,", "clean"),
        ("batch_size=8", "batch_size=4", "inconclusive"),
        ("batch_size=8", "batch_size=8, sampler=[*range(40, 64), *range(40)]", "inconclusive"),
        ("DataLoader(data,", "DataLoader(data.roll(16, 0),", "nonfinite"),
    ],
)
def test_a_fix_has_to_meet_the_recorded_batch(old, new, verdict):
    assert diagnose(LOADER).fault.step == 4
    write(LOADER.replace(old, new))
    assert replay_script().verdict == verdict


SETUP = """
from torch.utils.data import DataLoader
data, rows = torch.rand(4000, 4) + 0.1, torch.arange(4000)
data[9, 2] = 0
table = data.log()
model = nn.Linear(4, 1); opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step, i in enumerate(DataLoader(rows, batch_size=8)):
    opt.zero_grad(); model(table[i]).square().mean().backward(); opt.step()
"""


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ("data.log()", "(data + torch.rand(4000, 4)).log()", "clean"),
        ("data.log()", "(data * torch.rand(4000, 4)).log().nan_to_num(neginf=0)", "clean"),
        ("data.log()", "(data * torch.rand(4000, 4)).log()", "inconclusive"),
    ],
)
def test_a_fix_of_what_the_setup_computes_needs_no_particular_batch(old, new, verdict, command):
    assert diagnose(SETUP, command).fault.step == 1
    write(SETUP.replace(old, new).replace("torch.arange(4000)", "torch.arange(4000).flip(0)"))
    assert replay_script().verdict == verdict


SCHEDULED = """
from torch.utils.data import DataLoader
model = nn.Linear(4, 1); opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step, x in enumerate(DataLoader(torch.rand(64, 4), batch_size=8)):
    loss = (model(x) / TEMPERATURE).softmax(0).square().sum()
    opt.zero_grad(); loss.backward(); opt.step()
"""


@pytest.mark.parametrize("edit", ["", "# Only a comment."])
def test_skipping_ahead_does_not_pass_a_schedule_that_it_left_behind(edit):
    text = SCHEDULED.replace("TEMPERATURE", "(1 - step / 5)")
    assert diagnose(text).fault.step == 5
    write(text + edit)
    found = replay_script(skip_ahead=True)
    assert found.verdict == "inconclusive" and "--skip-ahead" in found.message
    assert replay_script().replay.outcome == "reproduced"


def test_skipping_ahead_passes_a_constant_that_was_changed():
    text = LOADER.replace("x.log()", "(x + SHIFT).log()")
    diagnose("SHIFT = 0.0" + text)
    write("SHIFT = 2.0" + text)
    assert replay_script(skip_ahead=True).verdict == "clean"


UNSEEDED = """
import numpy as np, os
seed = int(os.environ["SEED"])  # It stands for the system's entropy.
{setup}
class Net(nn.Linear):
    def forward(self, x): return super().forward(x) * torch.tensor({inside}).log()
model = Net(4, 1); opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(4):
    x = torch.full((2, 4), {outside})
    opt.zero_grad(); model(x.log() if step == 2 else x.abs()).square().mean().backward(); opt.step()
"""


@pytest.mark.parametrize(
    ("setup", "inside", "outside", "edit"),
    [
        ("own = np.random.default_rng(seed)", "1.0 + 2 * own.normal() * (step == 2)", "1.0", "# Edited."),
        ("own = np.random.default_rng(seed)", "2.0", "1.0 + 2 * own.normal()", "# Edited."),
        ("", "2.0", "1.0 + 2 * np.random.default_rng(seed).normal()", ""),
        ("", "[2.0 + seed / 9 - 3 * (step == 2 and seed == 4)]", "1.0", ""),
    ],
)  # fmt: skip
def test_other_randomness_is_no_fix(setup, inside, outside, edit, monkeypatch):
    text = UNSEEDED.format(setup=setup, inside=inside, outside=outside)

    def outcome(seed):
        monkeypatch.setenv("SEED", str(seed))
        return diagnose(text, capture="none").verdict

    healthy, faulty = (
        next(s for s in range(40) if outcome(s) == v) for v in ("clean", "nonfinite")
    )
    monkeypatch.setenv("SEED", str(faulty))
    diagnose(text)
    write(text + edit)
    assert replay_script().replay.outcome == "reproduced"
    monkeypatch.setenv("SEED", str(healthy))
    assert replay_script().verdict == "inconclusive"


FROM_THE_START = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.table = nn.Linear(4, 1), nn.Embedding(8, 4)
        counts = torch.tensor([1.0, 1, 1, 0, 1, 1, 1, 1])
        {}
    def forward(self, i): return self.head(self.table(i)) * getattr(self, "scale", torch.ones(8))[i]
model = Net(); opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(6):
    opt.zero_grad(); model(torch.tensor([step])).sum().backward(); opt.step()
"""


@pytest.mark.parametrize(
    "start",
    [
        'self.register_buffer("scale", counts / counts)',
        "self.scale = counts / counts",
        "self.scale = nn.Parameter(counts / counts)",
        'self.register_buffer("scale", 1 / counts)',
        "self.table.weight.data.numpy()[3] = torch.nan",
        'self.register_buffer("scale", torch.from_numpy(counts.numpy() / counts.numpy()))',
    ],
)
def test_an_unchanged_script_reproduces_a_value_that_it_starts_with(start, command):
    recorded = diagnose(FROM_THE_START.format(start), command).fault.origin
    again = replay_script()
    assert again.replay.outcome == "reproduced"
    assert (again.fault.origin.step, again.fault.origin.op) == (recorded.step, recorded.op)


HALF_ADAM = """
    model = nn.Sequential(nn.Embedding(100, 256), *[nn.Linear(256, 256) for _ in range(5)]).half()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, eps=1e-4)
    for step in range(4):
        optimizer.param_groups[0]["eps"] = {} if step == 2 else 1e-4
        optimizer.zero_grad()
        model(torch.randint(100, (8,))).float().square().mean().backward()
        optimizer.step()
"""


def test_no_verdict_comes_from_the_values_that_stand_in_for_ruined_weights():
    found = diagnose(HALF_ADAM.format(1e-8), "watch")
    assert found.fault.origin.phase == "optimizer" and not found.fault.confirmed
    assert stored().snapshot.models == {}
    assert replay(dtype="float64").verdict == "inconclusive"
    assert replay_script().replay.outcome == "reproduced"
    write(HALF_ADAM.format(1e-4))
    assert replay_script().replay.outcome == "not_reproduced"
    assert replay_script(skip_ahead=True).verdict == "inconclusive"
