"""A healthy run is not changed by being followed, and costs the same however much data it has."""

import runpy
import sys
import weakref

import pytest
import torch
from running import diagnose, inside, line_of, nandiag, on_device, write
from small_scripts import needs_torchscript

UPDATE = "optimizer.step(); optimizer.zero_grad()"
MODEL = """
model = nn.Linear(128, 1).to(dev)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
"""


@pytest.mark.parametrize("base", ["collections.UserDict", "dict", "collections.OrderedDict"])
def test_a_mapping_never_sees_anything_but_the_scripts_own_writes(base, command):
    found = diagnose(
        f"""
        import collections
        class Batch({base}):
            __slots__ = ("extra",)
            def __setitem__(self, key, value):
                assert isinstance(value, torch.Tensor) and key not in self
                super().__setitem__(key, value)
        class Loss(nn.Linear):
            def forward(self, batch):
                return (super().forward(batch["x"]).square() * batch.extra).sqrt().sum()
        model = Loss(3, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(4):
            batch = Batch(x=torch.randn(8, 3) * 2)
            batch.extra = torch.ones(1) * (-1 if step == 2 else 1)
            model(batch).backward()
            {UPDATE}
        """,
        command,
    )
    assert (found.fault.origin.step, found.fault.origin.op) == (2, "aten.sqrt.default")


@pytest.mark.parametrize("place", ["model(Closed())", "list(DataLoader([0], collate_fn=Closed))"])
def test_where_observing_fails_the_script_goes_on_and_is_not_clean(place, command):
    found = diagnose(
        f"""
        from torch.utils.data import DataLoader
        class Closed(list):
            def __init__(self, *_): pass
            def __iter__(self): raise NotImplementedError("no listing")
        class Model(nn.Linear):
            def forward(self, batch): return super().forward(torch.ones(1))
        model = Model(1, 1)
        for step in range(3):
            {place}
            model(None).backward()
        """,
        command,
    )
    assert (found.verdict, found.steps_run) == ("inconclusive", 3)
    assert "could not be observed (NotImplementedError: no listing)" in found.notes[0]


def test_a_recursive_model_goes_as_deep_as_under_python(command):
    limit = sys.getrecursionlimit()
    found = diagnose(
        """
        import sys
        class Tree(nn.Linear):
            def forward(self, x, depth):
                return self(super().forward(x), depth - 1) if depth else x
        sys.setrecursionlimit(2000)
        Tree(1, 1)(torch.ones(1), 450).sum().backward()
        assert sys.getrecursionlimit() == 2000
        """,
        command,
    )
    sys.setrecursionlimit(limit)
    assert found.verdict == "clean"


@pytest.mark.parametrize(
    "store",
    [
        "buffer[step] = row",
        "buffer[at] = row",
        "buffer.index_copy_(0, at, row[None])",
        "buffer.index_put_((at,), row)",
    ],
)
def test_watch_reads_only_the_row_of_a_buffer_that_was_written(store, device, scratch, monkeypatch):
    sizes, norms = [], torch._foreach_norm
    monkeypatch.setattr(
        torch,
        "_foreach_norm",
        lambda tensors, *args, **kwargs: (
            sizes.extend(t.numel() for t in tensors) or norms(tensors, *args, **kwargs)
        ),
    )
    source = f"""
        buffer, at = torch.ones(1000, 128, device=dev), torch.zeros(1, dtype=int, device=dev)
        for step in range(5):
            sample = buffer[step : step + 1].clone()
            row = (torch.ones(128, device=dev) * (-1 if step == 3 else 1)).sqrt()
            {store}
            at += 1
            model(sample + buffer[step]).sum().backward()
            {UPDATE}
    """
    assert diagnose(on_device(MODEL, source.replace("(5)", "(3)")), "watch").verdict == "clean"
    assert 0 < max(sizes) < 1000 * 128
    origin = diagnose(on_device(MODEL, source), "watch").fault.origin
    assert (origin.step, origin.line, origin.op) == (3, line_of("row = "), "aten.sqrt.default")


@pytest.fixture
def alive(monkeypatch, scratch):
    """A script calls `builtins.track(tensor)`. Lists how many of those were alive at each call."""
    tracked, counts = weakref.WeakSet(), []

    def track(tensor):
        tracked.add(tensor.untyped_storage())
        counts.append(len(tracked))
        return tensor

    monkeypatch.setattr("builtins.track", track, raising=False)
    return counts


def test_watch_lets_go_of_data_that_streams_past(alive):
    source = """
        import numpy
        model = nn.Linear(1, 1)
        model(torch.ones(1)).sum().backward()
        torch.optim.SGD(model.parameters()).step()
        for chunk in range(200):
            track(torch.from_numpy(numpy.ones((1024, 512), "float32"))).sum().item()
    """
    assert diagnose(source, "watch").verdict == "clean"
    assert max(alive) < 40


@pytest.mark.parametrize("bad", [None, 3, 70])
def test_watch_keeps_only_the_micro_batches_that_it_needs(bad, alive, device):
    source = f"""
        for part in range(150):
            x = track(torch.from_numpy(ones())).to(dev)
            (model(x).square().mean() * (part != {bad})).sqrt().backward()
        {UPDATE}
    """
    ones = 'import numpy; ones = lambda: numpy.ones((8192, 128), "float32")\n'
    found = inside(write(on_device(ones, MODEL, source)), "watch")
    assert max(alive) < (60 if bad is None else 90)
    assert (found.fault and found.fault.origin.grad_fn) == (bad and "SqrtBackward0")


BESIDE_THE_STEP = {
    "a metric": "metric(scores.argmax(1), y)",
    "metrics that share their state": "both.update(scores.argmax(1), y); both.compute()",
    "an integer tensor that is rebound": "count.data = count + 1",
}


@pytest.mark.parametrize("line", BESIDE_THE_STEP.values(), ids=BESIDE_THE_STEP)
def test_work_beside_the_step_leaves_the_check_of_its_gradients_on(line, command):
    pytest.importorskip("torchmetrics")
    found = diagnose(
        f"""
        from torchmetrics import MetricCollection
        from torchmetrics.classification import MulticlassAccuracy, MulticlassRecall
        metric, count = MulticlassAccuracy(3), torch.zeros(2, dtype=torch.long)
        both = MetricCollection([MulticlassAccuracy(3), MulticlassRecall(3)])
        model, y = nn.Linear(4, 3), torch.tensor([0, 1, 2])
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(6):
            scores = model(torch.rand(3, 4))
            loss = (F.cross_entropy(scores, y) * (step != 3)).sqrt()
            {line}
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        assert model.weight.isfinite().all()
        """,
        command,
        on_fault="skip",
    )
    assert (found.fault.origin.step, found.skipped_updates) == (3, 1)
    assert (found.message, found.unobserved) == (None, ())


def test_what_goes_unobserved_is_said_at_once_and_first_and_the_gradients_are_still_checked(
    scratch,
):
    write("""
        import sys
        class Sealed(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                return super().__torch_function__(function, types, args, kwargs)
            @property
            def layout(self):
                raise RuntimeError("sealed")
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(5):
            loss = (model(torch.rand(3, 4)).square().sum() * (step != 3)).sqrt()
            if step == 1:
                model.register_buffer("late", torch.ones(1))
                torch.zeros(2).as_subclass(Sealed).add_(1)
            loss.backward()
            optimizer.step()
            print("step", step, file=sys.stderr)
    """)
    done = nandiag("watch", "train.py")
    (unobserved,) = done.report["unobserved"]
    assert "(RuntimeError: sealed), first at step 1" in unobserved
    assert done.err.index("step 0\n") < done.err.index(unobserved) < done.err.index("step 1\n")
    assert done.report["fault"]["step"] == 3
    assert done.out.index("Unseen") < done.out.index("Op ")


def test_a_method_that_the_script_has_patched_runs_once(command):
    source = """
        calls, original = [], torch.Tensor.sin
        torch.Tensor.sin = lambda self: calls.append(1) or original(self)
        try:
            model = nn.Linear(2, 1)
            for step in range(3):
                model(torch.ones(2)).sin().backward()
        finally:
            del torch.Tensor.sin
        assert len(calls) == 3
    """
    assert diagnose(source, command).verdict == "clean"


UNHASHABLE = """
import dataclasses
@dataclasses.dataclass
class Net(nn.Module):
    width: int = 3
    def __post_init__(self):
        super().__init__()
        self.layer = nn.Linear(self.width, 1)
    def forward(self, x):
        return self.layer(x.sqrt())
net = Net()
"""


@pytest.mark.parametrize("bad_step", [None, 2])
@pytest.mark.parametrize("model", ["net", "nn.Sequential(net)", "nn.Sequential(net.layer)"])
def test_a_module_that_cannot_be_hashed_is_followed_like_any_other(model, bad_step, command):
    """Torch's own `modules` and `parameters` raise for it, also if the script never uses it."""
    source = f"""
model = {model}
optimizer = torch.optim.SGD(net.layer.parameters(), 0.01)
for step in range(4):
    (model(torch.rand(8, 3)).square().sum() - 1e6 * (step == {bad_step})).sqrt().backward()
    {UPDATE}
with torch.no_grad():
    model(torch.rand(8, 3))
"""
    found = diagnose(UNHASHABLE + source, command)
    assert not found.unobserved
    if bad_step is None:
        assert (found.verdict, found.steps_run) == ("clean", 4)
    else:
        assert (found.fault.origin.step, found.fault.origin.op) == (2, "aten.sqrt.default")


DRY_RUNS = {
    "meta": 'torch.device("meta")',
    "fake": "torch._subclasses.FakeTensorMode()",
}


@pytest.mark.parametrize("bad_step", [None, 2])
@pytest.mark.parametrize("update", ["", "torch.optim.AdamW(twin.parameters()).step()"])
@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("scope", DRY_RUNS)
def test_a_pass_without_values_is_no_step(scope, is_first, update, bad_step, command):
    """Tools count FLOPs and estimate memory in this way."""
    dry_run = f"""
with {DRY_RUNS[scope]}:
    twin = nn.Linear(3, 1)
    twin(torch.randn(8, 3)).sum().backward()
    {update}
"""
    setup = "model = nn.Linear(3, 1); optimizer = torch.optim.SGD(model.parameters(), 0.01)\n"
    loop = f"""
for step in range(4):
    (model(torch.rand(8, 3)).square().sum() - 1e6 * (step == {bad_step})).sqrt().backward()
    {UPDATE}
"""
    found = diagnose((dry_run + setup if is_first else setup + dry_run) + loop, command)
    assert not found.unobserved
    if bad_step is None:
        assert (found.verdict, found.steps_run) == ("clean", 4)
    else:
        assert (found.fault.origin.step, found.fault.origin.op) == (2, "aten.sqrt.default")


def test_a_script_that_only_makes_dry_runs_is_not_clean(command):
    source = """
        with torch.device("meta"):
            model = nn.Linear(3, 1); optimizer = torch.optim.SGD(model.parameters())
            model(torch.randn(8, 3)).sum().backward(); optimizer.step()
    """
    assert diagnose(source, command).verdict == "inconclusive"


NOISY = """
class Noisy(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            if isinstance(result, torch.Tensor) and result.is_floating_point():
                result = (result + torch.rand(()) / 100).as_subclass(cls if KEEPS else torch.Tensor)
        return result
model, x = nn.Linear(4, 4), torch.randn(4, 4).as_subclass(Noisy)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(3):
    loss = (model(x) * x).sum()
    assert loss.isfinite()
    loss.as_subclass(torch.Tensor).backward()
    optimizer.step(); optimizer.zero_grad()
    with torch.no_grad():
        model(x)
print(model.weight.tolist(), torch.rand(()).item())
"""
IN_TORCHSCRIPT = """
class Double(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return result * 2 if "relu" in str(function) else result
relu, model = torch.jit.trace(lambda x: x.relu(), torch.ones(2)), nn.Linear(2, 1)
with Double():
    x = relu(torch.ones(2))
model(x).sum().backward()
print(model.weight.grad.tolist())
"""
AHEAD_OF_TIME = """
from functorch.compile import aot_module, nop
model = nn.Linear(4, 1)
aot_module(model, nop)(torch.randn(3, 4)).sum().backward()
print(model.weight.grad.tolist())
"""


@pytest.mark.parametrize(
    "source",
    ["KEEPS = False" + NOISY, "KEEPS = True" + NOISY, IN_TORCHSCRIPT, AHEAD_OF_TIME],
    ids=["subclass", "subclass_in_results", "mode_and_torchscript", "aot_autograd"],
)
def test_code_that_intercepts_torch_computes_what_it_does_under_python(source, command, capsys):
    needs_torchscript(source)
    runpy.run_path(write(source))
    expected = capsys.readouterr().out
    assert inside("train.py", command).verdict == "clean"
    assert capsys.readouterr().out == expected
