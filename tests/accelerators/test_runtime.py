"""Device-side asserts, collectives, streams, threads, the driver and cuDNN's random state."""

from contextlib import ExitStack

import cuda_imitation
import pytest
import second_device
import torch
from running import diagnose, line_of, nandiag, on_device, replay, write

from nandiag import devices
from nandiag.tensors.scalars import ScalarQueue

pytestmark = pytest.mark.usefixtures("scratch")
simulated = pytest.mark.skipif(not second_device.SUPPORTED, reason="no simulated device")

ASSERT = """
    import contextlib, cuda_imitation
    asserted = []
    @contextlib.contextmanager
    def fail_once_asserted():
        if asserted: raise RuntimeError("CUDA error: device-side assert triggered")
        yield
    if dev == "cpu": cuda_imitation.around_each_wait(fail_once_asserted)
    net = nn.Linear(4, 3).to(dev); opt = torch.optim.SGD(net.parameters(), lr=0.1)
    for step in range(4):
        out = net(torch.randn(8, 4).to(dev))
        if step == 1: out = out.gather(1, torch.zeros(8, 3, dtype=torch.long, device=dev))
        labels = torch.full((8,), 7 if step == 2 and dev != "cpu" else 0, device=dev)
        loss = F.cross_entropy(out, labels)
        asserted += [1] * (step == 2)
        opt.zero_grad(); loss.backward(); opt.step()
"""


def test_a_device_side_assert_is_the_scripts_error(command, device):
    result = nandiag(command, write(on_device(ASSERT)))
    assert (result.code, result.report["steps_run"]) == (3, 2), result.err
    op = "aten.nll_loss_forward.default" if command == "run" else "cross_entropy"
    assert f"{op} (train.py:{line_of('F.cross_entropy')})" in result.report["notes"][0]
    assert "gather" not in result.report["notes"][0]  # A wait has succeeded since.


@pytest.mark.parametrize(
    "use", ["F.binary_cross_entropy(p, torch.ones_like(p))", "p.sum() * p.T.multinomial(1).sum()"]
)
@pytest.mark.parametrize(
    "where",
    [
        pytest.param(second_device.NAME, marks=simulated),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)
def test_a_nan_that_would_trip_an_assert_is_pinned(use, where, command):
    script = f"""
        import second_device
        if "{where}" != "cuda": second_device.install()
        net = nn.Linear(2, 1).to("{where}"); opt = torch.optim.SGD(net.parameters(), lr=0.1)
        for step in range(4):
            p = net(torch.full((3, 2), 1.5 - step).to("{where}").sqrt()).sigmoid()
            ({use}).backward(); opt.step()
    """
    result = nandiag(command, write(script))
    assert result.code == 1, result.err
    fault = result.report["fault"]
    assert (fault["reached"], fault["origin"]["op"]) == ("crash", "aten.sqrt.default")


TWO_RANKS = """
    import threading, cuda_imitation, torch.distributed as dist
    # NCCL lets two ranks share one GPU only if it takes them for two hosts.
    os.environ.update(NCCL_HOSTID=os.environ["RANK"], NCCL_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo" if dev == "cpu" else "nccl")
    stream = threading.RLock()
    if dev == "cpu": cuda_imitation.around_each_wait(lambda: stream)
    net = nn.parallel.DistributedDataParallel(nn.Linear(4, 1).to(dev))
    opt = torch.optim.SGD(net.parameters(), lr=0.01)
    for step in range(6):
        shift = -9.0 if (step, dist.get_rank()) == (3, 1) else 1.0
        loss = (net(torch.randn(8, 4).to(dev)).abs() + shift).log().mean()
        opt.zero_grad()
        with stream: loss.backward()
        opt.step()
"""


def test_a_rank_that_is_stuck_in_a_collective_does_not_hang_the_job(command, device):
    result = nandiag(command, write(on_device(TWO_RANKS)), "--nproc", 2)
    assert result.code == 1, result.err
    origin = result.report["fault"]["origin"]
    assert (origin["rank"], origin["step"], origin["cause"]) == (1, 3, "log_of_negative")


def test_placing_a_script_on_cuda_does_not_start_the_driver(monkeypatch):
    started = []
    for name in ("is_available", "_lazy_init", "current_device", "set_device"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: started.append(name))
    monkeypatch.setattr(torch.cuda, "_initialized", False)
    monkeypatch.setattr(torch.cuda, "_queued_calls", [])
    with ExitStack() as undo:
        devices.place(torch.device("cuda:1"), undo)
    assert started == []
    for call, _ in torch.cuda._queued_calls:  # As the driver starts.
        call()
    assert started == ["set_device"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "start",
    [
        'os.environ["CUDA_VISIBLE_DEVICES"] = ""; assert not torch.cuda.is_available(); raise SystemExit',
        'child = os.fork() or os._exit(torch.ones(2, device="cuda").sum().item() != 2); assert not os.waitpid(child, 0)[1]',
    ],
    ids=["visible devices", "fork"],
)
def test_a_script_can_use_the_driver_first(start):
    result = nandiag("run", write(f"import os\n{start}\n"), "--device", "cuda")
    assert (result.code, result.report["verdict"]) == (4, "inconclusive"), result.err


REPLICAS = """
    import threading
    class Head(nn.Linear):
        def forward(self, x, shift): return (super().forward(x).abs() + shift).log()
    class Net(nn.Module):
        def __init__(self): super().__init__(); self.head = Head(4, 1)
        def forward(self, x, shift): return self.head(x, shift)
    class OnTheCpu(nn.DataParallel):
        def __init__(self, module): nn.Module.__init__(self); self.module = module
        def forward(self, x, shift):
            results = []
            for part in x.chunk(2):
                twin, head = (m._replicate_for_data_parallel() for m in self.module.modules())
                twin.head, head.weight, head.bias = head, *(p.clone() for p in self.parameters())
                thread = threading.Thread(target=lambda: results.append(twin(part, shift)))
                thread.start(); thread.join()
            return torch.cat(results)
    net = OnTheCpu(Net()) if dev == "cpu" else nn.DataParallel(Net().cuda(), [0, 0])
    opt = torch.optim.SGD(net.parameters(), lr=0.01)
    for step in range(5):
        opt.zero_grad(); net(torch.randn(8, 4).to(dev), -9.0 if step == 3 else 1.0).mean().backward(); opt.step()
"""


def test_data_parallels_replicas_have_their_layers_names(command, device):
    found = diagnose(on_device(REPLICAS), command)
    origin = found.fault.origin
    assert (origin.step, origin.layer, origin.cause) == (3, "head", "log_of_negative")
    assert found.models == ("net",)


def test_a_reading_waits_for_the_stream_that_it_came_from(device, monkeypatch):
    backend, queue = getattr(torch, device), ScalarQueue(defer_on_cpu=True)
    side, value = backend.Stream(), torch.zeros((), device=device)
    value.fill_(0).clone()  # Loading a kernel for the first time would wait by itself.
    torch.stack([value]).tolist()
    with backend.stream(side):
        if device == "cpu":  # The write is still on its way until somebody waits for its stream.
            finish = lambda _, stream: stream is side and value.fill_(1)  # noqa: E731
            monkeypatch.setattr(backend.Stream, "wait_stream", finish)
        else:
            torch.cuda._sleep(500_000_000)
            value.fill_(1)
        reading = queue.scalars([value])
    queue.read()
    assert reading.values == [1]


def test_a_fault_on_a_side_stream(command, device):
    script = """
        backend = getattr(torch, dev); side = backend.Stream()
        class Net(nn.Linear):
            def forward(self, x, shift):
                h = super().forward(x).abs(); side.wait_stream(backend.current_stream())
                with backend.stream(side):
                    if dev == "cuda": torch.cuda._sleep(100_000_000)
                    slow = (h + shift).log()
                fast = h * 2; backend.current_stream().wait_stream(side)
                return slow + fast
        net = Net(4, 4).to(dev); opt = torch.optim.SGD(net.parameters(), lr=0.01)
        for step in range(5):
            opt.zero_grad(); net(torch.randn(8, 4).to(dev), -9.0 if step == 3 else 1.0).mean().backward(); opt.step()
    """
    fault = diagnose(on_device(script), command).fault
    assert (fault.origin.step, fault.origin.op, fault.confirmed) == (3, "aten.log.default", True)


def test_an_output_that_is_overwritten_at_once_is_measured_first(device):
    script = """
        net = nn.Linear(4, 4).to(dev)
        (net(torch.randn(8, 4).to(dev)).abs() - 9).log_().mean().backward()
    """
    assert diagnose(on_device(script)).fault.origin.op == "aten.log_.default"


LSTM_DROPOUT = """
    class Net(nn.Module):
        def __init__(self): super().__init__(); self.lstm = nn.LSTM(8, 8, 2, dropout=0.5)
        def forward(self, x, step):
            out = F.dropout(self.lstm(self.lstm(x)[0])[0], 0.2)
            if step == 3: torch.save(out, "first.pt")
            return (out - 9 * (step == 3) + 5).sqrt()
    net = Net().to(dev).requires_grad_(False); head = nn.Linear(8, 1).to(dev)
    opt = torch.optim.SGD(head.parameters(), lr=0.01)
    for step in range(5):
        opt.zero_grad(); head(net(torch.randn(5, 3, 8).to(dev), step)).mean().backward(); opt.step()
"""


def test_lstm_dropout_draws_the_same_masks_again(command, device):
    import nandiag as api

    with ExitStack() as undo:
        if device == "cpu":
            undo.callback(cuda_imitation.stateful_lstm_dropout()._destroy)
        found = diagnose(on_device(LSTM_DROPOUT), command)
        assert (found.fault.origin.step, found.fault.confirmed) == (3, True)
        assert replay().replay.outcome == "reproduced"
        first = torch.load("first.pt")
        assert torch.equal(api.operands("checkpoint.pt", device=device)["self"], first - 9 + 5)


def test_a_compiled_model_with_lstm_dropout_trains_under_watch(device):
    script = """
        class Net(nn.Module):
            def __init__(self): super().__init__(); self.lstm = nn.LSTM(8, 8, 2, dropout=0.5)
            def forward(self, x): return self.lstm(x * 2)[0].square().mean()
        net = torch.compile(Net().to(dev), backend="eager"); opt = torch.optim.SGD(net.parameters(), lr=0.01)
        for step in range(3): opt.zero_grad(); net(torch.randn(5, 3, 8).to(dev)).backward(); opt.step()
    """
    found = diagnose(on_device(script), "watch")
    assert (found.verdict, found.message) == ("clean", None)


def test_the_rank_at_fault_waits_for_no_other_stream(monkeypatch):
    """One may hold a receive that never ends."""
    monkeypatch.setenv("NANDIAG_DEFER_CHECKS", "1")
    monkeypatch.setattr(torch.cpu, "synchronize", lambda _: pytest.fail("it would hang"))
    found = diagnose("(nn.Linear(2, 2)(torch.ones(2)).abs() - 9).log().mean().backward()")
    assert found.fault.confirmed


@simulated
def test_a_device_whose_infinity_norm_drops_nan():
    """MPS's does."""
    script = """
        import second_device
        dev = second_device.install(); library = torch.library.Library("aten", "IMPL")
        def norms(tensors, order=2, dtype=None):
            drop = (lambda t: t.nan_to_num(0, order, order)) if order == torch.inf else (lambda t: t)
            return [torch.linalg.vector_norm(drop(t), order, dtype=dtype) for t in tensors]
        library.impl("_foreach_norm.Scalar", norms, "PrivateUse1")
        net = nn.Linear(4, 4).to(dev)
        (net(torch.randn(8, 4).to(dev)).abs() - 9).log().mean().backward()
    """
    fault = nandiag("run", write(script)).report["fault"]
    assert (fault["origin"]["op"], fault["confirmed"]) == ("aten.log.default", True)
