"""Objects that torch accepts, in a job or only beside it, neither change it nor hide its fault."""

import runpy

import pytest
from running import diagnose, line_of, write

SETUP = """
import collections, collections.abc, dataclasses, os, unittest.mock
class Net(nn.Linear):
    def forward(self, batch):
        return super().forward(unpack(batch))
model, pack, unpack = Net(3, 1), lambda x: x, lambda x: x
optimizer = torch.optim.SGD(model.parameters(), 0.01)
"""
LOOP = """
for step in range(4):
    loss = (model(pack(torch.rand(8, 3))).square() + (-99 if step == {bad_step} else 1)).sqrt().sum()
    optimizer.zero_grad(); loss.backward(); optimizer.step()
    print(loss.item())
"""
CLEAN_UP = 'if "shard" in globals(): del Shard.__del__  # Or it would run in a later test.'
OBJECTS = {
    "a batch that deletes a file": """
@dataclasses.dataclass
class Shard:
    x: torch.Tensor
    def __del__(self):
        os.remove("shard.bin")
open("shard.bin", "w").close()
shard = Shard(torch.rand(8, 3))
pack, unpack = lambda x: shard, lambda shard: shard.x + os.path.getsize("shard.bin")
""",
    "a dict that augments": """
class Batch(collections.UserDict):
    def __getitem__(self, key):
        return self.data[key] + torch.rand(3)
pack, unpack = lambda x: Batch(x=x), lambda batch: batch["x"]
""",
    "a mapping that augments": """
class Batch(collections.abc.Mapping):
    def __init__(self, x): self.x = x
    def __getitem__(self, key): return self.x + torch.rand(3)
    def __iter__(self): return iter("x")
    def __len__(self): return 1
pack, unpack = Batch, lambda batch: batch["x"]
""",
    "a batch whose attributes raise": """
class Batch:
    __slots__ = ("fields",)
    def __init__(self, x): self.fields = {"x": x}
    def __getattr__(self, name): return self.fields[name]
pack, unpack = Batch, lambda batch: batch.x
""",
    "a model whose attributes raise": """
def get(self, name):
    return self._parameters[name]
Net.__getattr__ = get
""",
    "an unused lazy layer": """
model.head = nn.LazyLinear(2)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
""",
    "a sparse buffer": 'model.register_buffer("edges", torch.eye(3).to_sparse_csr())',
    "a mock": "model.logger = unittest.mock.MagicMock()",
    "freed weights": "old = nn.Linear(300, 300); old.weight.untyped_storage().resize_(0)",
    "a module in itself": "ring = nn.Sequential(); ring.module = ring; top = nn.Sequential(); top.module = ring",
    "an unhashable class": """
class Kind(type):
    def __eq__(self, other): return self is other
thing = Kind("Thing", (), {})()
""",
    "an unhashable optimizer": """
class Own(torch.optim.SGD):
    def __eq__(self, other): return self is other
optimizer = Own(model.parameters(), 0.01)
""",
    "an optimizer without state": """
class Wrapper(torch.optim.Optimizer):
    def __init__(self, inner): self.inner, self.param_groups = inner, list(inner.param_groups)
    def step(self): self.inner.step()
    def zero_grad(self): self.inner.zero_grad()
optimizer = Wrapper(optimizer)
""",
    "an optimizer without weights": """
class Dummy(torch.optim.Optimizer):
    def __init__(self): self.param_groups = [{"lr": 0.1}]
dummy = Dummy()
""",
}


@pytest.mark.parametrize("name", OBJECTS)
def test_a_healthy_job_is_unchanged(name, command, capsys):
    source = SETUP + OBJECTS[name] + LOOP.format(bad_step=None) + CLEAN_UP
    runpy.run_path(write(source))
    plain = capsys.readouterr().out
    found = diagnose(source, command)
    assert (found.verdict, found.steps_run) == ("clean", 4), found.message
    assert capsys.readouterr().out == plain


@pytest.mark.parametrize("name", list(OBJECTS)[1:])
def test_a_fault_is_found(name, command):
    origin = diagnose(SETUP + OBJECTS[name] + LOOP.format(bad_step=2), command).fault.origin
    assert (origin.step, origin.line) == (2, line_of("loss = "))


def test_a_buffer_that_is_registered_in_training_is_checked(command):
    late = """
    if step == 1: model.register_buffer("spread", torch.ones(1))
    if step == 2: model.spread = loss.detach()[None].std(0)
"""
    origin = diagnose(SETUP + LOOP.format(bad_step=None) + late, command).fault.origin
    assert (origin.step, origin.line) == (2, line_of(".std(0)"))


SHARED_LAYERS = {
    "a container": "features = nn.Sequential(*list(full)[:-1]).eval()",
    "a slice in each step": "features = lambda x: full[:-1](x)",
    "the other is gone": "features = full[:-1]; features(torch.ones(1, 3)); del full; first = 1",
}


@pytest.mark.parametrize("bad_step", [None, 0, 2])
@pytest.mark.parametrize("kind", SHARED_LAYERS)
def test_a_model_made_of_the_layers_of_another_is_checked(kind, bad_step, command):
    source = f"""
        class Log(nn.Module):
            def forward(self, x): return x.log()
        full, first = nn.Sequential(Log(), nn.Linear(3, 3), nn.Linear(3, 3)).eval(), 0
        with torch.no_grad():
            {SHARED_LAYERS[kind]}
            for step in range(first, first + 4):
                features(torch.rand(8, 3) + 1 - 3 * (step - first == {bad_step}))
    """
    found, first = diagnose(source, command), int(kind == "the other is gone")
    if bad_step is None:
        assert (found.verdict, found.steps_run) == ("clean", first + 4)
    else:
        origin = found.fault.origin
        assert (origin.step, origin.op) == (first + bad_step, "aten.log.default")


BORROWING = """
def make():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3), nn.BatchNorm1d(3))
other, full = make(), make()
{before}
model = nn.Sequential({layers})
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(4):
    loss = model(torch.rand(8, 3) * {scale}).square().mean()
    optimizer.zero_grad(); loss.backward(); optimizer.step()
    {after}
"""
BORROWED_LAYERS = ["*full[:2], nn.Linear(3, 1)", "other[0], full[1]"]


@pytest.mark.parametrize("layers", BORROWED_LAYERS)
@pytest.mark.parametrize(("ruined", "verdict"), [(1, "nonfinite"), (3, "clean")])
def test_a_nan_in_a_pretrained_model_is_harm_if_its_layer_is_used(layers, ruined, verdict, command):
    before = f"full[{ruined}].running_var.fill_(torch.nan)"
    source = BORROWING.format(before=before, layers=layers, scale=1, after="")
    assert diagnose(source, command).verdict == verdict


@pytest.mark.parametrize("layers", BORROWED_LAYERS)
def test_borrowed_layers_are_checked_after_their_model_is_deleted(layers, command):
    scale = "(1e30 if step == 2 else 1)"
    source = BORROWING.format(before="", layers=layers, scale=scale, after="full = None")
    origin = diagnose(source, command).fault.origin
    assert (origin.step, origin.op) == (2, "aten.native_batch_norm.default")


@pytest.mark.parametrize("name", ["a dict that augments", "a mapping that augments"])
def test_skip_finds_the_origin_with_an_abstract_class_in_use(name, scratch):
    source = SETUP + OBJECTS[name] + LOOP.format(bad_step=2)
    origin = diagnose(source, "watch", on_fault="skip").fault.origin
    assert (origin.step, origin.line) == (2, line_of("loss = "))


def test_skip_puts_back_a_buffer_that_the_first_call_registered(command, capsys):
    source = """
        class Centre(nn.Module):
            def forward(self, x):
                if not hasattr(self, "mean"): self.register_buffer("mean", torch.zeros(3))
                return x - self.mean.lerp_(x.detach().mean(0), 0.1)
        model = nn.Sequential(nn.Linear(3, 3), Centre())
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(5):
            loss = model((torch.rand(8, 3) - 2 * (step == 2)).sqrt()).square().mean()
            optimizer.zero_grad(); loss.backward(); optimizer.step()
        print("finite:", bool(model[1].mean.isfinite().all()))
    """
    assert diagnose(source, command, on_fault="skip").fault.origin.step == 2
    assert "finite: True" in capsys.readouterr().out


def test_nested_transforms_before_the_first_step_leave_one_mode_on_the_stack(scratch):
    source = """
        transform = nn.Sequential(nn.ReLU(), nn.Flatten(0))
        data = [transform(torch.rand(3, 1)) for _ in range(5)]
        assert torch._C._len_torch_function_stack() == 1
        nn.Linear(3, 1)(data[0])
    """
    assert diagnose(source, "watch").verdict == "clean"
