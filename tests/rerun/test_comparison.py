"""`watch` names a culprit only if the second run of a step took the path of the first."""

import pytest
from running import diagnose, line_of, replay

pytestmark = [pytest.mark.usefixtures("scratch"), pytest.mark.filterwarnings("ignore")]

# Every path overflows at step 3. `choose` picks the one that runs.
PATHS = """
import collections, itertools, random, types, numpy as np
{state}
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.paths = nn.ModuleList(nn.Linear(4, 1) for _ in range(50))
        self.seen, self.counts, self.rng = [], dict(calls=0), np.random.default_rng(3)
    def forward(self, x):
        global calls
        {choose}
        print(f"paths.{{chosen}}")
        return self.paths[chosen](x)
model = Net()
for weight in model.parameters(): nn.init.constant_(weight, 2)
opt = torch.optim.SGD(model.parameters(), lr=1e-4)
for step in range(4):
    loss = model(torch.full((2, 4), 1e38 if step == 3 else 1.0)).sum()
    opt.zero_grad(); loss.backward(); opt.step()
"""
RESTORED = {
    "torch": ("own = [torch.Generator()]", "chosen = int(torch.randint(50, (1,), generator=own[0]))"),
    "numpy": ("own = np.random.RandomState(1)", "chosen = own.randint(50)"),
    "python": ("own = random.Random(1); draw = lambda: own.randrange(50)", "chosen = draw()"),
    "an attribute's generator": ("", "chosen = int(self.rng.integers(50))"),
    "a dict": ("", "self.counts['calls'] += 1; chosen = self.counts['calls']"),
    "a list": ("", "self.seen.append(1); chosen = len(self.seen)"),
    "a global dict": ("counts = collections.Counter()", "counts[0] += 1; chosen = counts[0]"),
    "a global number": ("calls = 0", "calls += 1; chosen = calls"),
    "an object": ("state = types.SimpleNamespace(n=0)", "state.n += 1; chosen = state.n"),
}  # fmt: skip


@pytest.mark.parametrize("kind", RESTORED)
def test_the_models_own_state_is_restored(kind, capsys):
    state, choose = RESTORED[kind]
    fault = diagnose(PATHS.format(state=state, choose=choose), "watch").fault
    assert fault.confirmed and fault.origin.layer == capsys.readouterr().out.split()[-1]


def test_it_is_left_as_the_script_had_it_if_training_goes_on(capsys):
    choose = "self.seen.append(1); chosen = int(self.rng.integers(25)) + len(self.seen)"
    text = PATHS.format(state="", choose=choose).replace("range(4):", "range(7):")
    diagnose(text.replace("1e38", "1.0"), "watch")
    healthy = capsys.readouterr().out
    assert diagnose(text, "watch", on_fault="skip").fault.confirmed
    assert capsys.readouterr().out == healthy


HIDDEN = """
import itertools
turns = itertools.count()
class Net(nn.Module):
    def __init__(self): super().__init__(); self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)
    def forward(self, x):
        first = next(turns) < 4
        return {}
model = Net(); opt = torch.optim.SGD(model.parameters(), lr=1e-4)
for step in range(4):
    x = torch.tensor([[1.0, 1.0, 1.0, 1.0], [1.0, 1.0, 1.0, -1.0 if step == 3 else 1.0]])
    {}
"""
TRAINING = "opt.zero_grad(); model(x).sum().backward(); opt.step()"
EVALUATION = "with torch.no_grad(): model(x)"


@pytest.mark.parametrize(
    ("forward", "loop", "difference"),
    [
        ("(self.a if first else self.b)(x.log())", TRAINING, "called other layers"),
        ("(self.a if first else self.b)(x.log())", EVALUATION, "called other layers"),
        ("(self.a if first else self.b).bias * x.log()[1, 3]", TRAINING, "from other weights"),
        (
            "(torch.log if first else torch.sqrt)(x * self.a.bias.abs())[1, 3]",
            TRAINING,
            "other ops",
        ),
        ("self.a((x * (2 + 9 * first)).log())", TRAINING, "returned other values"),
        ("self.a((x * (2 + 9 * (first or x.min() > 0))).log())", EVALUATION, "had other values"),
    ],
)
def test_another_path_names_no_culprit(forward, loop, difference):
    found = diagnose(HIDDEN.format(forward, loop), "watch")
    assert (found.verdict, found.fault.origin, found.fault.confirmed) == ("nonfinite", None, False)
    assert "took another path" in found.notes[0] and difference in found.notes[0]


def test_a_batch_from_the_scripts_own_generator_is_drawn_again():
    text = """
    own = torch.Generator().manual_seed(4)
    model = nn.Linear(4, 1); opt = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(200):
        x = (torch.randn(2, 4, generator=own) + 2.5).log()
        opt.zero_grad(); model(x).sum().backward(); opt.step()
    """
    ran, watched = (diagnose(text, command).fault for command in ("run", "watch"))
    assert ran.step > 0 and watched.confirmed
    assert (watched.origin.step, watched.origin.element) == (ran.origin.step, ran.origin.element)


CARRIED = """
class Net(nn.Linear):
    def forward(self, x, rows):
        out = super().forward(x) + {read}
        new = out.detach()[:rows].mean(0)
        {write}
        return out, new
model = Net(4, 4); opt = torch.optim.SGD(model.parameters(), lr=0.01)
model.kept, model.memory, carried = torch.zeros(4), [torch.zeros(4)], torch.zeros(4)
for step in range(6):
    out, new = model(torch.randn(8, 4), 0 if step == 3 else 8)
    opt.zero_grad(); (out + carried).square().mean().backward(); opt.step()
    {after}
"""


@pytest.mark.parametrize(
    "how",
    [
        {"read": "self.kept", "write": "self.kept = new", "after": ""},
        {"read": "self.memory[0]", "write": "self.memory[0] = new", "after": ""},
        {"read": "0", "write": "", "after": "carried = new"},
        {"read": "0", "write": "", "after": "carried = 0.9 * carried + 0.1 * new"},
        {"read": "0", "write": "", "after": "carried.lerp_(new, 0.1)"},
    ],
)  # fmt: skip
def test_a_value_from_the_step_before(how):
    found = diagnose(CARRIED.format(**how), "watch")
    origin = found.fault.origin
    assert (found.fault.step, origin.step, origin.line) == (4, 3, line_of(".mean(0)"))
    assert not found.fault.confirmed  # Step 3 could only run again on the weights of step 4.
    again = replay()
    assert (again.replay.outcome, again.fault.confirmed) == ("reproduced", False)


# The idle optimizer may yet update, so no update is known to end its step.
IDLE_OPTIMIZER = """
model = nn.Linear(4, 1)
idle = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=0.1)
idle.step()
opt, total = torch.optim.SGD(model.parameters(), lr=1.0), torch.zeros(())
for step in range(4):
    scores = model(torch.ones(2, 4))
    loss = scores.exp().mean() - 1000 * (step == 1) * scores.mean()
    opt.zero_grad(); loss.backward(); opt.step()
    {log}
"""


@pytest.mark.parametrize(
    "log", ["loss.item()", "total += loss.detach()", "(scores > 0).float().mean().item()"]
)
def test_logging_a_result_does_not_bring_back_the_step_before(log):
    text = IDLE_OPTIMIZER.format(log=log)
    watched, traced = (diagnose(text, command).fault for command in ("watch", "run"))
    assert watched.confirmed and watched.origin.op == "aten.exp.default"
    assert watched.origin.step == traced.origin.step


# As in fastai: no optimizer of torch's, and a subclass of Tensor between the model and the loss.
SUBCLASSED = """
class Marked(torch.Tensor): pass
model = nn.Linear(4, 1, bias=False)
for step in range(4):
    scores = model(torch.full((2, 4), {value} if step == 2 else 1.0)).as_subclass(Marked)
    loss = scores.square().sum().sqrt().as_subclass(torch.Tensor)
    logged = loss.clone()
    loss.backward()
    model.weight.data.add_(model.weight.grad, alpha=-0.01); model.zero_grad()
"""


@pytest.mark.parametrize(("value", "phase"), [("1e30", "forward"), ("0.0", "backward")])
def test_a_result_that_was_cast_to_a_subclass(value, phase):
    fault = diagnose(SUBCLASSED.format(value=value), "watch").fault
    assert fault.confirmed and (fault.origin.step, fault.origin.phase) == (2, phase)


@pytest.mark.parametrize("on_fault", ["stop", "skip"])
@pytest.mark.parametrize("call", ["model(prepare(x))", "model(x, prepare)"])
def test_a_batch_that_is_reshaped_in_place_gets_its_shape_back(call, on_fault, capsys):
    script = f"""
        prepare = lambda x: x.t_().sub_(1).sqrt()
        class Net(nn.Linear):
            def forward(self, x, first=lambda x: x): return super().forward(first(x))
        model = Net(3, 1)
        opt = torch.optim.SGD(model.parameters(), lr=0.01)
        batches = [torch.full((3, 2), value) for value in (2.0, 2.0, 0.5, 2.0)]
        for x in batches:
            loss = {call}.sum()
            opt.zero_grad(); loss.backward(); opt.step()
        print(batches[2].tolist())
    """
    fault = diagnose(script, "watch", on_fault=on_fault).fault
    assert fault.confirmed and (fault.origin.step, fault.origin.op) == (2, "aten.sqrt.default")
    if on_fault == "skip":
        assert capsys.readouterr().out == f"{[[-0.5] * 3] * 2}\n"
