"""`nandiag probe`: what it finds, what it leaves alone, and that its findings replay."""

import json
import os
import runpy
from pathlib import Path
from xml.etree import ElementTree

import pytest
import second_device
import torch
from running import answer_of, line_of, nandiag, replay, replay_script, stored, write

from nandiag.protocol import Search

pytestmark = pytest.mark.usefixtures("scratch")

LOADER = "from torch.utils.data import DataLoader, TensorDataset\n"


def script(loss, data="x, y = torch.randn(64, 6), torch.randn(64, 1)", loop=None, model=None):
    loop = loop or "for a, b in zip(x.split(8), y.split(8)):"
    return write(
        f"{LOADER}{data}\n"
        f"model = {model or 'nn.Linear(6, 1)'}\n"
        "optimizer = torch.optim.SGD(model.parameters(), lr=0.01)\n"
        f"{loop}\n"
        f"    loss = {loss}\n"
        "    optimizer.zero_grad()\n"
        "    loss.backward()\n"
        "    optimizer.step()\n"
    )


def search(steps=3, bold=False, budget=600, **options):
    """Probe `train.py` in this process. The answer has the verdict of the search, and findings."""
    return answer_of(command="probe", steps=steps, search=Search(bold, budget), **options)


def first_finding(words="", **options):
    """The first whose edit has these words. It leaves `checkpoint.pt`."""
    answer = search(**options)
    assert answer.diagnosis.verdict == "clean", answer.diagnosis.message
    for finding in answer.findings:
        if words in finding.diagnosis.fault.edit:
            os.replace(finding.staged, "checkpoint.pt")
            return finding.diagnosis.fault
    return None


STANDARDISED = "model((a - a.mean(1, True)) / a.std(1, keepdim=True)).sub(b).square().mean()"
LABELS = "x, y = torch.randn(64, 6), torch.randint(3, (64,))"
ONE_LEFT = "x, y = torch.randn(65, 6), torch.randn(65, 1)"
TOKENS = """
x = torch.randint(1, 50, (64, 10))
y = torch.arange(10) < torch.randint(3, 10, (64, 1))
x[~y] = 0
"""
POOLED = "((model(a) * b[..., None]).sum(1) / b.sum(1, True)).square().mean()"
WEAKNESSES = {
    "made constant": {"loss": STANDARDISED},
    "made a copy of row": {"loss": "torch.pdist(model(a)).log().mean()"},
    "made equal to that of": {
        "loss": "(model(a) - model(b)).square().sum(1).sqrt().mean()",
        "data": "x, y = torch.randn(2, 64, 6)",
    },
    "own prediction": {"loss": "(model(a) - b).square().sqrt().mean()"},
    "alone": {"loss": "(model(a) - b).std()", "data": ONE_LEFT},
    "absent": {
        "loss": "sum(model(a)[b == c].mean() for c in range(2))",
        "data": "x, y = torch.randn(4, 8, 6), torch.tensor([0, 1, 1, 1, 0, 1, 1, 0]).repeat(4, 1)",
        "loop": "for a, b in zip(x, y):",
    },
    "sample 50 of the data": {
        "loss": "model(a).sub(b).exp().mean()",
        "data": "x, y = torch.randn(64, 6), torch.randn(64, 1); y[50] = -9999",
    },
    "made silent": {
        "loss": "model(a.unflatten(1, (6, 16)).square().sum(2).log()).mean()",
        "data": "x, y = torch.randn(64, 96), torch.randn(64, 1)",
    },
    "drawn anew": {"loss": "model(a).mean() / torch.randint(41, ())"},
    "replaced by others": {
        "loss": "model(a).mean() * (a[:, :3].sum(1) - a[:, 3:].sum(1) + 8).log().mean()",
        "data": "x, y = torch.rand(32, 6) * 4 - 2, torch.randn(32, 1)",
    },
}


@pytest.mark.parametrize("words", WEAKNESSES)
def test_each_kind_of_edit_finds_its_weakness_and_the_finding_replays(words):
    script(**WEAKNESSES[words])
    fault = first_finding(words)
    assert fault.confirmed and fault.origin.line == line_of("loss = ")
    assert replay().fault.edit == fault.edit
    assert replay_script().replay.outcome == "reproduced"
    script(**WEAKNESSES[words] | {"loss": "model(a.flatten(1)[:, :6]).mean() + 0 * b.sum()"})
    assert replay_script().replay.outcome == "not_reproduced"


LOOPS = {
    "loader": "for a, b in DataLoader(TensorDataset(x, y), 8, shuffle=True):",
    "loader with workers": "for a, b in DataLoader(TensorDataset(x, y), 8, num_workers=1):",
    "dicts": "for batch in DataLoader([{'a': a, 'b': b} for a, b in zip(x, y)], 8):\n"
    "    a, b = batch['a'], batch['b']",
    "slices": "for i in range(0, 64, 8):\n    a, b = x[i : i + 8], y[i : i + 8]",
    "indices": "for i in torch.randperm(64).split(8):\n    a, b = x[i], y[i]",
    "numpy": "for i in range(8):\n    a, b = torch.from_numpy(x.numpy()[i::8].copy()), y[:8]",
    "made up": "for _ in range(8):\n    a = torch.randn(8, 6)\n    b = a[:, :1]",
    "full batch": "for _ in range(8):\n    a, b = x, y",
    "changed in place": "for a, b in zip(x.split(8), y.split(8)):\n    a.mul_(2).add_(1)",
    "closure": "for a, b in zip(x.split(8), y.split(8)):\n"
    f"    optimizer.step(lambda: {STANDARDISED}.backward())\n    continue",
    "accumulation": "for a, b, c in zip(x.split(8), y.split(8), x.flip(0).split(8)):\n"
    f"    {STANDARDISED}.backward()\n    model(c).mean().backward()\n"
    "    optimizer.step()\n    continue",
}


@pytest.mark.parametrize("loop", LOOPS)
def test_the_batch_is_found_in_any_loop(loop):
    script(STANDARDISED, loop=LOOPS[loop])
    fault = first_finding()
    assert fault.origin.cause in ("zero_over_zero", "division_by_zero")
    assert fault.edit and fault.step < 3


def test_a_script_without_modules_or_an_optimizer():
    write("""
        w = torch.randn(6, requires_grad=True)
        for a in torch.randn(8, 4, 6):
            ((a / a.std(1, keepdim=True)) @ w).square().mean().backward()
            with torch.no_grad():
                w -= 0.01 * w.grad
            w.grad = None
    """)
    assert "made constant" in first_finding().edit


def test_the_batch_is_edited_on_the_device(device):
    data = f"x, y = torch.randn(64, 6, device={device!r}), torch.randn(64, 1, device={device!r})"
    script(STANDARDISED, data=data, model=f"nn.Linear(6, 1, device={device!r})")
    assert "made constant" in first_finding().edit


def test_one_step_is_enough_if_that_is_asked_for():
    script(STANDARDISED, loop="for a, b in [(x, y)]:", model="nn.Sequential(nn.Linear(6, 1))")
    assert "--steps 1" in search().diagnosis.message
    assert search(steps=1).diagnosis.probe.steps == (0,)


SOUND = {
    "padding": {"loss": POOLED, "data": TOKENS, "model": "nn.Embedding(50, 4)"},
    "columns with their own ranges": {
        "loss": "model(torch.cat([a[:, :3].log(), (1 - a[:, 3:]).log()], 1)).mean()",
        "data": "x = torch.cat([torch.rand(64, 3) * 99 + 9, torch.rand(64, 3) * 0.9], 1); y = x",
    },
    "unit vectors": {
        "loss": "model(a).mean() * (1.01 - a.square().sum(1)).log().mean()",
        "data": "x = F.normalize(torch.randn(64, 6)); y = x",
    },
    "a start before its end": {
        "loss": "model((b - a).sqrt()).mean()",
        "data": "x = torch.rand(64, 6); y = x + torch.rand(64, 6) / 9",
    },
    "a marker for missing values": {
        "loss": "(model(a) * (b != -1)).sum(1).div((b != -1).sum(1)).mean()",
        "data": "x, y = torch.randn(64, 6), torch.rand(64, 4) + 1; y[::2, 0] = y[::3, 1] = -1",
    },
    "the last batch dropped": {
        "loss": "(model(a) - b).std()",
        "data": ONE_LEFT,
        "loop": "for a, b in DataLoader(TensorDataset(x, y), 8, drop_last=True):",
    },
    "only full batches from a loader": {
        "loss": "(model(a) - b).std()",
        "loop": "for a, b in DataLoader(TensorDataset(x, y), 8):",
    },
    "only full batches from a split": {"loss": "(model(a) - b).std()"},
    "a guard on the size": {
        "loss": "(model(a) - b).std()",
        "data": ONE_LEFT,
        "loop": "for i in torch.randperm(65).split(8):\n"
        "    if len(i) < 2: continue\n    a, b = x[i], y[i]",
    },
    "a guard on the shape of a loader's batch": {
        "loss": "(model(a) - b).std()",
        "data": ONE_LEFT,
        "loop": "for a, b in DataLoader(TensorDataset(x, y), 8):\n"
        "    rows = a.shape[0]\n    if rows == 1: continue",
    },
    "a width that equals the batch size": {
        "loss": "model(a).repeat(1, 8).add(torch.arange(8)).reshape(-1, 8).std(1).mean()",
        "data": ONE_LEFT,
    },
    "a guard in a function, on a number": {
        "loss": STANDARDISED,
        "data": "x, y = torch.randn(64, 6), torch.randn(64, 1)\n"
        "def spread(a):\n    least = a.std(1).min().item()\n    return least",
        "loop": "for a, b in DataLoader(TensorDataset(x, y), 8):\n"
        "    if spread(a) < 1e-3: continue",
    },
    "a guard on a number that an object keeps": {
        "loss": STANDARDISED,
        "data": "x, y = torch.randn(64, 6), torch.randn(64, 1)\n"
        "class Meter:\n    def see(self, a):\n        self.least = a.std(1).min().item()",
        "loop": "for a, b in zip(x.split(8), y.split(8)):\n    meter = Meter()\n"
        "    meter.see(a)\n    if meter.least < 1e-3: continue",
    },
    "a guard on a number in a dict": {
        "loss": STANDARDISED,
        "loop": "for a, b in zip(x.split(8), y.split(8)):\n    seen = {}\n"
        "    seen.update(least=a.std(1).min().item())\n    if seen['least'] < 1e-3: continue",
    },
    "a guard that raises, and is caught": {
        "loss": STANDARDISED,
        "loop": f"for a, b in zip(x.split(8), y.split(8)):\n    try:\n"
        f"        if not {STANDARDISED}.isfinite(): raise ValueError\n"
        "    except ValueError: continue",
    },
    "a guard in NumPy": {
        "loss": STANDARDISED,
        "loop": "for a, b in DataLoader(TensorDataset(x, y), 8):\n"
        "    if a.numpy().std(1).min() < 1e-3: continue",
    },
    "a number that is computed with": {
        "loss": "model(a).mean() * (a.std(1) - least + 1e-3).log().mean()",
        "loop": "for a, b in zip(x.split(8), y.split(8)):\n    least = a.std(1).min().item()",
    },
    "a guard on the values": {
        "loss": STANDARDISED,
        "loop": "for a, b in zip(x.split(8), y.split(8)):\n    if a.std(1).min() < 1e-3: continue",
    },
    "balanced classes": {
        "loss": "sum(model(a)[b == c].mean() for c in range(2))",
        "data": "x, y = torch.randn(4, 8, 6), torch.arange(32).view(4, 8) % 2",
        "loop": "for a, b in zip(x, y):",
    },
    "a fixed shape": {"loss": "(model(a).view(2, 4) - b.view(2, 4)).std()"},
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_script_has_no_finding(name):
    script(**SOUND[name])
    assert first_finding() is None


def test_a_guard_that_keeps_an_edit_from_being_a_finding_is_named():
    script(**SOUND["a guard on the values"])
    (warning,) = search().diagnosis.warnings
    assert f"train.py:{line_of('continue')}" in warning and "made constant" in warning


@pytest.mark.parametrize(
    "line",
    ["total = loss.item() * len(a)", "assert loss.isfinite()", "if loss.isnan(): raise ValueError"],
)
def test_logging_the_loss_or_giving_up_over_it_hides_no_finding(line):
    script(f"{STANDARDISED}\n    {line}")
    assert "made constant" in first_finding().edit


MEMORY = """
    class Net(nn.Linear):
        mean = None
        def forward(self, a):
            out = super().forward(a if self.mean is None else a - self.mean)
            self.mean = (a / a.std(1, keepdim=True)).mean(0)
            return out
    model = Net(6, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for a in torch.randn(8, 4, 6):
        {}
        model(a).mean().backward()
        optimizer.step()
"""


def test_a_value_that_harms_the_next_step_is_a_finding_unless_the_script_drops_it():
    write(MEMORY.format("pass"))
    fault = first_finding("made constant")
    assert (fault.origin.line, fault.step) == (line_of("a / a.std"), fault.origin.step + 1)
    assert replay_script().replay.outcome == "reproduced"
    write(MEMORY.format("model.mean = None"))
    assert first_finding() is None


def test_a_kind_of_edit_that_had_no_time_makes_it_inconclusive():
    script("model(a).sub(b).square().mean()")
    found = search(budget=1e-9).diagnosis
    assert found.verdict == "inconclusive" and "duplicate" in found.probe.untried
    assert f"--budget {found.probe.budget_needed}." in found.message


def test_per_sample_gradients_from_a_transform_are_searched():
    write("""
        model = nn.Linear(6, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        def loss_of(weights, a):
            return torch.func.functional_call(model, weights, a / a.std()).square().sum()
        for a in torch.randn(8, 4, 6):
            weights = {name: p.detach() for name, p in model.named_parameters()}
            grads = torch.vmap(torch.func.grad(loss_of), (None, 0))(weights, a)
            for name, p in model.named_parameters():
                p.grad = grads[name].mean(0)
            optimizer.step()
    """)
    assert first_finding("made constant").origin.line == line_of("a / a.std()")


def test_the_steps_that_a_scaler_skips_at_first_do_not_count():
    write("""
        model = nn.Linear(6, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
        for a in torch.randn(40, 8, 6):
            with torch.autocast("cpu", torch.float16):
                loss = model(a).float().square().mean()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    """)
    found = search(steps=None).diagnosis
    assert found.verdict == "clean" and len(found.probe.steps) == 3 and found.skipped_updates > 3
    assert search(steps=3).diagnosis.verdict == "inconclusive"


def test_bold_edits_need_their_flag_and_are_labelled():
    script(**SOUND["padding"])
    assert first_finding(bold=True).edit.startswith("bold edit: row")


NO_TRACE = """
    import random
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            norm = nn.utils.spectral_norm(nn.Linear(6, 6))
            self.body = nn.Sequential(norm, nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 6))
            self.register_buffer("mean", torch.zeros(6))
            self.calls, self.history = 0, []
        def forward(self, a):
            self.calls += 1
            self.mean = 0.9 * self.mean + a.detach().mean(0)
            self.history.append(a.sum().item())
            return self.body(a - self.mean) * (1 + random.random() + self.calls + self.history[-1])
    random.seed(0)
    data, total = torch.randn(48, 6), torch.zeros(6)
    maker, critic = Net(), Net()
    first, second = (torch.optim.Adam(net.parameters()) for net in (maker, critic))
    for real in data.split(8):
        real.mul_(2)
        total += real.sum(0)
        fake = maker(real + torch.randn_like(real))
        second.zero_grad()
        (critic(fake.detach()) - critic(real)).tanh().mean().backward()
        second.step()
        first.zero_grad()
        critic(fake).tanh().mean().backward()
        first.step()
    state = [maker.state_dict(), critic.state_dict(), data, total, torch.rand(1)]
    torch.save([state, maker.history, critic.calls, random.random()], "end.pt")
"""


def test_the_script_goes_on_with_the_numbers_that_it_would_have_had():
    runpy.run_path(write(NO_TRACE))
    plain = torch.load("end.pt")
    os.remove("end.pt")
    found = search(steps=100, bold=True).diagnosis
    assert found.probe.steps == (1, 2, 3, 4, 5)
    torch.testing.assert_close(torch.load("end.pt"), plain, rtol=0, atol=0)


def test_the_same_edits_are_tried_each_time():
    script(**WEAKNESSES["replaced by others"])
    one, other = search(), search()
    assert one.diagnosis.probe == other.diagnosis.probe
    assert one.findings[0].diagnosis.fault.edit == other.findings[0].diagnosis.fault.edit


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("model = nn.Linear(2, 1).eval()\nfor _ in range(9): model(torch.rand(3, 2))", "backward"),
        (
            "w = nn.Parameter(torch.ones(3))\no = torch.optim.SGD([w])\n"
            "for _ in range(5): w.square().sum().backward(); o.step()",
            "No batch was found",
        ),
    ],
)
def test_without_an_edit_it_is_inconclusive(source, message):
    write(source)
    found = search().diagnosis
    assert found.verdict == "inconclusive" and message in found.message


def test_a_fix_that_changes_the_data_is_not_called_tested():
    script(STANDARDISED)
    assert first_finding()
    script(STANDARDISED, data="x, y = torch.rand(64, 6), torch.randn(64, 1)")
    found = replay_script()
    assert found.verdict == "inconclusive" and "nandiag probe" in found.message


# The command.

TWO_WEAKNESSES = """
    import random
    from torch.utils.data import DataLoader
    class Scale(nn.Module):
        def forward(self, a):
            return a / a.std(1, keepdim=True)
    model = nn.Sequential(Scale(), nn.Linear(6, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    data = torch.tensor([[random.random() for _ in range(6)] for _ in range(65)])
    for step, a in enumerate(DataLoader(data, 8)):
        loss = model(a).std()
        loss.backward()
        optimizer.step()
        print("trained", step)
        torch.save(model.state_dict(), f"step-{step}.pt")
"""


def test_the_command_reports_each_origin_with_a_checkpoint_of_its_own():
    write(TWO_WEAKNESSES)
    done = nandiag("probe", "train.py", "--junit", "j.xml", env={"GITHUB_ACTIONS": "true"})
    first, (second,) = done.report["fault"], done.report["later_faults"]
    assert done.code == 1 and done.report["command"] == "probe"
    lines = [first["origin"]["line"], second["origin"]["line"]]
    assert lines == [line_of("a / a.std"), line_of("model(a).std()")]
    assert "made constant" in first["edit"] and "alone" in second["edit"]
    assert done.out.count("trained") == 3
    assert all(f"file=train.py,line={line}::" in done.out for line in lines)
    assert second["edit"] in ElementTree.parse("j.xml").find(".//failure").text
    assert not list(Path().glob(".nandiag*")) and not list(Path("nandiag-out").glob(".*"))
    assert all(t.isfinite().all() for p in Path().glob("step-*") for t in torch.load(p).values())
    assert replay(second["checkpoint"]).fault.edit == second["edit"]
    assert stored("nandiag-out/checkpoint.pt").witness.edit == first["edit"]
    again = nandiag("replay", second["checkpoint"], "--script", "train.py")
    assert again.report["replay"]["outcome"] == "reproduced"
    assert again.report["fault"]["edit"] == second["edit"]


def test_ignored_findings_leave_a_clean_report_of_what_was_tried():
    write(TWO_WEAKNESSES)
    patterns = ["0", f"train.py:{line_of('model(a).std()')}"]
    Path("c.yaml").write_text(f"ignore: {json.dumps(patterns)}\nbudget: 60\nsteps: 2")
    done = nandiag("probe", "train.py", "--config", "c.yaml")
    assert done.code == 0 and done.out.count("A finding was ignored") == 2
    assert "constant row (" in done.out and "aten.div.Tensor at train.py:" in done.out
    assert done.report["probe"]["steps"] == [0, 1]
    assert sorted(path.name for path in Path().glob("step-*")) == ["step-0.pt", "step-1.pt"]
    assert not Path("nandiag-out").exists()


def test_a_fault_of_the_unedited_step_is_reported_as_by_run():
    script(STANDARDISED, data="x, y = torch.randn(64, 6), torch.randn(64, 1); x[9] = 1")
    probed, run = (nandiag(command, "train.py") for command in ("probe", "run"))
    assert probed.code == 1 and probed.report["fault"]["edit"] is None
    assert probed.report["fault"]["origin"] == run.report["fault"]["origin"]


def test_the_script_is_started_once_and_its_records_hold_only_its_own_steps():
    data = """import os; os.mkdir("run"); log = open("run/log", "w")
x = y = torch.randn(64, 6, generator=torch.Generator().manual_seed(os.getpid()))
class Logged(nn.Linear):
    def forward(self, a):
        print("kept open", file=log)
        with open("run/calls", "a") as file:
            print("opened", file=file)
        return super().forward(a)"""
    script(STANDARDISED, data=data, model="Logged(6, 1)")
    done = nandiag("probe", "train.py", "--budget", 3)
    assert done.code == 1 and done.report["fault"]["edit"]
    assert [len(path.read_text().splitlines()) for path in Path("run").iterdir()] == [3, 3]


@pytest.mark.skipif(not second_device.SUPPORTED, reason="no simulated device")
@pytest.mark.parametrize("loop", ["loader", "slices"])
def test_a_batch_that_is_moved_to_another_device(loop):
    data = "import second_device; second_device.install(); x, y = torch.randn(2, 64, 6)"
    move = "\n    a, b = a.to('simulated'), b.to('simulated')"
    script(STANDARDISED, data, LOOPS[loop] + move, "nn.Linear(6, 1).to('simulated')")
    done = nandiag("probe", "train.py", "--budget", 1)
    assert done.report["device"].startswith("simulated")
    assert "made constant" in done.report["fault"]["edit"]


def test_a_framework_gives_the_batch():
    pytest.importorskip("lightning")
    write("""
        import lightning
        class Task(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.head = nn.Linear(6, 1)
            def training_step(self, batch):
                loss = self.head(batch["x"] / batch["x"].std(1, keepdim=True)).square().mean()
                self.log("loss", loss, on_epoch=True)
                return loss
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.01)
        loader = torch.utils.data.DataLoader([{"x": x} for x in torch.randn(64, 6)], 4)
        options = dict(logger=False, enable_checkpointing=False, accumulate_grad_batches=2)
        lightning.Trainer(accelerator="cpu", max_epochs=1, **options).fit(Task(), loader)
    """)
    fault = first_finding()
    assert "batch['x'] made constant" in fault.edit
    assert fault.origin.line == line_of("self.head(batch")
