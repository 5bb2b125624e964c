"""A second run starts from what the first did, and makes no call that the harm does not need."""

import pytest
from running import diagnose, inside, line_of, write

from nandiag.rerun import call_log

pytestmark = pytest.mark.usefixtures("scratch")

GENERATING = """
class Slot:
    keys = torch.zeros(0)
class Cache:
    def __init__(self): self.layers = [Slot()]
class Model(nn.Linear):
    def forward(self, x, cache):
        slot = cache.layers[0]
        slot.keys = torch.cat([slot.keys, torch.ones(1)])
        room = (LENGTH - slot.keys.sum()).sqrt()
        return super().forward(x) * room + (LENGTH - 0.5 - slot.keys.sum()).log()
model, cache = Model(2, 2).eval(), Cache()
with torch.no_grad():
    for _ in range(LENGTH): model(torch.ones(1, 2), cache)
assert len(cache.layers[0].keys) == LENGTH
"""


@pytest.mark.parametrize("on_fault", ["stop", "continue"])
@pytest.mark.parametrize("length", [1, 3, 7])
def test_the_layers_of_a_cache_are_as_each_call_found_them(length, on_fault):
    found = diagnose(GENERATING.replace("LENGTH", str(length)), "watch", on_fault=on_fault)
    assert (found.fault.origin.op, found.fault.confirmed) == ("aten.log.default", True)
    assert found.message is None


def test_a_cache_that_is_too_large_to_keep_gives_no_origin(monkeypatch):
    monkeypatch.setattr(call_log, "_ONE_BATCH", 8)
    found = diagnose(GENERATING.replace("LENGTH", "7"), "watch")
    assert found.fault.origin is None and "too large to keep" in found.notes[0]


def test_a_gans_earlier_calls_do_not_fail_on_weights_that_they_never_had(command):
    found = diagnose(
        """
        G = nn.Linear(4, 4)
        D = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        opt_g, opt_d = torch.optim.Adam(G.parameters()), torch.optim.Adam(D.parameters(), 1e24)
        for step in range(3):
            D(torch.randn(8, 4)).sigmoid().square().mean().backward()
            fake = G(torch.randn(8, 4))
            D(fake.detach()).sigmoid().square().mean().backward()
            opt_d.step()
            score = D(fake)
            score.sigmoid().mean().backward()
            opt_g.step()
        """,
        command,
    )
    callers = [frame.line for frame in found.fault.origin.stack if frame.file == "train.py"]
    assert (found.fault.origin.layer, callers) == ("1", [line_of("score = ")])


def test_a_metric_that_sums_the_bad_loss_does_not_bring_in_the_step_before():
    found = diagnose(
        """
        class Mean(nn.Module):
            def forward(self, value): self.total += value
        model, mean = nn.Linear(4, 1), Mean(); opt = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(4):
            mean.total = torch.zeros(())
            loss = model(torch.randn(8, 4)).square().mean() / (step != 2)
            mean(loss.detach())
            opt.zero_grad(); loss.backward(); opt.step()
        """,
        "watch",
    )
    assert found.fault.confirmed and not found.notes


def test_logging_a_bad_loss_does_not_cost_the_next_step_its_origin():
    write("""
        model = nn.Linear(4, 1); opt = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(5):
            if step == 2:
                with torch.no_grad(): model(torch.full((8, 4), -1.0).sqrt())
            loss = (model(torch.randn(8, 4)).square().mean() * (1 if step < 2 else -1)).log()
            opt.zero_grad(); loss.backward(); opt.step()
            loss.item()
        """)
    found = inside(command="watch", on_fault="skip")
    assert [fault.origin and fault.origin.op for fault in found.later_faults] == [
        "aten.log.default"
    ]


def test_a_direct_forward_that_returns_its_layers_result(command):
    found = diagnose(
        """
        class Root(nn.Linear):
            def forward(self, x): return super().forward(x).sub(9).sqrt()
        class Model(nn.Module):
            def __init__(self): super().__init__(); self.net = Root(4, 1)
            def forward(self, x): return self.net(x)
        model = Model().eval()
        with torch.no_grad(): model.forward(torch.ones(8, 4))
        """,
        command,
    )
    assert (found.fault.origin.op, found.fault.origin.layer) == ("aten.sqrt.default", "net")


@pytest.mark.parametrize(
    "slots", ["([torch.ones(2)],)", "[collections.deque([torch.ones(2)], maxlen=2)]"]
)
def test_a_cache_may_hold_tuples_and_deques(slots):
    found = diagnose(
        f"""
        import collections
        class Cache:
            slots = None
        class Model(nn.Linear):
            def forward(self, x, cache, sign):
                x = (sign * (super().forward(x) + sum(cache.slots[0])).square()).sqrt()
                cache.slots[0].append(x.detach())
                return x
        model, cache = Model(2, 2), Cache()
        cache.slots = {slots}
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(5):
            model(torch.ones(2), cache, -1 if step == 3 else 1).sum().backward()
            optimizer.step()
        """,
        "watch",
    )
    assert (found.fault.origin.step, found.fault.origin.op) == (3, "aten.sqrt.default")


def test_the_scripts_own_dispatch_mode_sees_only_the_scripts_ops():
    found = diagnose(
        """
        from torch.utils._python_dispatch import TorchDispatchMode
        class Log(TorchDispatchMode):
            def __torch_dispatch__(self, op, types, args, kwargs=None):
                seen.append(op.overloadpacket.__name__)
                return op(*args, **kwargs or {})
        model, x, seen = nn.Linear(2, 2), torch.ones(1, 2), []
        model(x)
        with Log():
            model(x)
        assert seen == ["t", "addmm"], seen
        """,
        "watch",
    )
    assert found.verdict == "clean", found.message
