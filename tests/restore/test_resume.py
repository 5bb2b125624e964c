"""`replay --script`: an edited script, on the state that failed."""

import pytest
from running import diagnose, replay_script, write

pytestmark = pytest.mark.usefixtures("scratch")

# Unseeded: no later run meets these weights, this order or this dropout by itself.
SCRIPT = """
torch.seed()
rows = torch.arange(64.0)[:, None].repeat(1, 4) / 64 + 1
data = torch.utils.data.TensorDataset(rows)
net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 1))
opt = torch.optim.Adam(net.parameters(), lr={lr})
loader = torch.utils.data.DataLoader(data, 4, shuffle={shuffle})
next(iter(loader))
for step, (x,) in enumerate(loader):
    out = net(x)
    print(step, out.sum().item(), opt.param_groups[0]["lr"])
    loss = (out * ((x[:, :1] - rows[41, 0]).abs() + {eps}).log()).mean()
    opt.zero_grad(); loss.backward(); opt.step()
    print("after", net[0].weight.sum().item(), int(opt.state[net[0].weight]["step"]))
"""


def version(lr=0.01, eps=0, shuffle=False):
    return SCRIPT.format(lr=lr, eps=eps, shuffle=shuffle)


def test_state_is_restored_and_hyperparameters_are_not(capsys):
    assert diagnose(version()).fault.step == 10
    failing_output = capsys.readouterr().out.splitlines()[-1].split()[1]
    found = replay_script(write(version(lr=0.5, eps=1e-3)))
    lines = capsys.readouterr().out.splitlines()
    assert (found.verdict, found.replay.batch_matched, found.steps_run) == ("clean", True, 11)
    assert lines[-2].split() == ["10", failing_output, "0.5"]
    assert lines[-1].endswith(" 11")


def test_skip_ahead_runs_one_step_on_the_recorded_batch(capsys):
    step = diagnose(version(shuffle=True)).fault.step
    failing_output = capsys.readouterr().out.splitlines()[-1].split()[1]
    again = replay_script(skip_ahead=True)
    assert (again.replay.outcome, again.replay.batch_matched) == ("reproduced", True)
    assert again.fault.origin.step == step
    assert capsys.readouterr().out.split()[:2] == ["0", failing_output]
    assert any("counters and schedules were not restored" in note for note in again.notes)
    assert replay_script(write(version(eps=1e-3)), skip_ahead=True).verdict == "clean"


def seeded(text):
    return text.replace("torch.seed()", "")


def test_a_batch_that_the_edit_changed_is_reported():
    diagnose(seeded(version()))
    found = replay_script(write(seeded(version(eps=1e-3)).replace("/ 64", "/ 65")))
    assert (found.verdict, found.replay.batch_matched) == ("clean", False)


def test_a_batch_that_chance_changed_proves_nothing():
    diagnose(version().replace("/ 64 + 1", "/ 64 + torch.rand(())"))
    found = replay_script(write(version(eps=1e-3).replace("/ 64 + 1", "/ 64 + torch.rand(())")))
    assert (found.verdict, found.replay.batch_matched) == ("inconclusive", False)
    assert "--skip-ahead" in found.message


CONSTANTS = """
{seed}
class Net(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.register_buffer("noise", torch.rand(6) + 1)
        self.register_buffer("calls", torch.zeros(()))
        self.noise[{step}] = {noise}
        self.gain = nn.Parameter(torch.tensor({gain}))
    def forward(self, x, step):
        self.calls += {count}
        return super().forward(x) / (self.noise[step] * self.gain)
net = Net(); opt = torch.optim.SGD([net.weight], 0.01)
for step in range(6):
    opt.zero_grad(); net(torch.ones(2, 4), step).mean().backward(); opt.step()
    print(net.calls.item())
"""


def constants(step=3, noise=0, gain=1.0, count=1, seed=""):
    return CONSTANTS.format(**locals())


@pytest.mark.parametrize("step", [0, 3])
def test_a_fix_in_a_constant_buffer_stands(step, capsys):
    assert diagnose(constants(step)).fault.step == step
    unfixed = replay_script()
    assert (unfixed.replay.outcome, unfixed.notes) == ("reproduced", ())
    fixed = replay_script(write(constants(step, noise=1, count=100)))
    assert fixed.verdict == "clean"
    assert fixed.notes == ("Not restored, since the script now sets other constants: noise.",)
    assert float(capsys.readouterr().out.split()[-1]) == step + 100


def test_a_constant_buffer_that_chance_changed_is_restored():
    diagnose(constants(seed="torch.seed()"))
    assert replay_script(write(constants(noise=1, seed="torch.seed()"))).verdict == "nonfinite"


def test_skipping_ahead_cannot_tell_constants_from_state():
    diagnose(constants())
    edited = constants(noise=1).replace("for step in range(6)", "for step in [3]")
    assert replay_script(write(edited), skip_ahead=True).verdict == "nonfinite"


def test_a_fix_that_the_restored_weights_undo_is_pointed_out():
    diagnose(constants(noise=1, gain=0.0))
    found = replay_script(write(constants(noise=1)))
    assert found.replay.outcome == "reproduced"
    assert "replaced the script's own in gain" in found.notes[0]


def test_skipping_ahead_cannot_test_a_fix_in_loading():
    diagnose(version(eps=1).replace("data =", "rows[9] = torch.nan\ndata ="))
    found = replay_script(write(version(eps=1)), skip_ahead=True)
    assert found.replay.outcome == "reproduced"
    assert "without --skip-ahead" in found.notes[0]


def test_a_script_that_ends_too_soon_proves_nothing():
    diagnose(version())
    found = replay_script(write(version().replace("enumerate(loader)", "zip(range(5), loader)")))
    assert (found.verdict, found.replay.outcome) == ("inconclusive", "inconclusive")


def test_skip_ahead_without_a_loader_is_inconclusive():
    text = version().replace("enumerate(loader)", "enumerate(zip(rows.split(4)))")
    diagnose(text)
    found = replay_script(skip_ahead=True)
    assert found.verdict == "inconclusive"
    assert "could not be fed" in found.message


def test_a_fix_that_fails_elsewhere_is_a_different_fault():
    diagnose(version())
    edited = version(eps=1e-3).replace("loss.backward()", "(loss / (step != 10)).backward()")
    assert replay_script(write(edited)).replay.outcome == "different_fault"


def test_a_buffer_that_is_harmed_in_forward_fails_the_unfixed_script():
    diagnose("""
        net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        opt = torch.optim.SGD(net.parameters(), 0.01)
        for step in range(6):
            x = torch.randn(8, 4); x[0, 0] = 1e25 if step == 3 else 1
            opt.zero_grad(); net(x).square().mean().backward(); opt.step()
    """)
    again = replay_script()
    assert (again.replay.outcome, again.fault.reached) == ("reproduced", "buffer")


def test_a_script_that_resumes_elsewhere_proves_nothing():
    source = """
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        start = {start}
        if start: model.load_state_dict(torch.load("last.pt"))
        for step in range(start, 20):
            optimizer.zero_grad()
            (model(torch.full((1,), float(step))).square() * (step != 5)).sqrt().backward()
            optimizer.step()
            torch.save(model.state_dict(), "last.pt")
    """
    assert diagnose(source.format(start=0)).fault.step == 5
    write(source.format(start=4))
    assert replay_script().replay.outcome == "different_fault"
    write(source.format(start=6))
    found = replay_script()
    assert found.verdict == "inconclusive" and "If it resumes" in found.message
