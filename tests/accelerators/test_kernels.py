"""Kernels that write memory behind torch's back, side outputs, and CUDA graphs."""

import runpy
import sys
from contextlib import ExitStack, suppress

import cuda_imitation
import pytest
import torch
import torch.nn.functional as F
from running import diagnose, line_of, nandiag, on_device, replay, stored, write
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from nandiag.engine.policies import Owner
from nandiag.engine.session import Session
from nandiag.protocol import ScriptRequest

pytestmark = pytest.mark.usefixtures("scratch")

# Each defines `scale(x, out, by)`, which writes x * by into out.
BY_POINTER = {
    "cpu": """
        def scale(x, out, by): out.detach().numpy()[:] = x.detach().numpy() * by
    """,
    "cuda": """
        import triton, triton.language as tl
        @triton.jit
        def kernel(x, out, by):
            tl.store(out + tl.arange(0, 32), tl.load(x + tl.arange(0, 32)) * by)
        def scale(x, out, by): kernel[(1,)](x, out, by)
    """,
}
BY_EXTENSION = """
    from cuda_imitation import unseen
    def scale(x, out, by):
        with unseen(): torch.mul(x, by, out=out)
"""
AROUND_A_KERNEL = """
    def factor(place): return torch.nan if (step, place) == (3, "{place}") else 2.0
    def shift(place): return -9.0 if (step, place) == (3, "{place}") else 1.0
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            out = {result}; scale(x, out, factor("forward")); return out
        @staticmethod
        def backward(ctx, x):
            x = x.contiguous(); out = {result}; scale(x, out, factor("backward")); return out
    class Net(nn.Linear):
        def forward(self, x):
            h = (super().forward(x).abs() + shift("before")).log()
            h = Double.apply(h)
            h = h / h.norm(dim=1, keepdim=True)  # 0 / 0 on a tape that lacks the kernel's values.
            return (h.abs() + shift("after")).log()
    net = nn.Sequential(Net(4, 4)).to(dev); opt = torch.optim.SGD(net.parameters(), lr=0.01)
    for step in range(5):
        opt.zero_grad(); net(torch.randn(8, 4).to(dev)).square().mean().backward(); opt.step()
"""
ORIGINS = {
    "before": ("aten.log.default", "h = (super()", "log_of_negative"),
    "after": ("aten.log.default", "return (h.abs()", "log_of_negative"),
    "forward": ("Double.forward", "Double.apply", "custom_kernel"),
    "backward": ("Double.backward", "Double.apply", "custom_kernel"),
}


def assert_origin(found, place):
    op, text, cause = ORIGINS[place]
    origin = found.fault.origin
    assert (origin.step, origin.op, origin.line, origin.layer) == (3, op, line_of(text), "0")
    assert origin.cause == cause


@pytest.mark.parametrize("place", ORIGINS)
@pytest.mark.parametrize(
    ("way", "result"),
    [
        ("pointer", "torch.empty_like(x)"),
        ("pointer", "torch.zeros_like(x)"),
        ("pointer", "x"),
        ("extension", "torch.empty_like(x)"),
    ],
)
def test_a_fault_around_a_kernel(way, result, place, command, device):
    kernel = BY_POINTER[device] if way == "pointer" else BY_EXTENSION
    found = diagnose(on_device(kernel, AROUND_A_KERNEL.format(result=result, place=place)), command)
    assert_origin(found, place)
    assert found.fault.confirmed and found.fault.origin.output.nan == 32
    assert_origin(replay(device="cpu"), place)


@pytest.mark.parametrize("place", ["before", "after", "forward"])
def test_a_write_that_nothing_shows_gets_no_innocent_op_confirmed(place, device):
    script = AROUND_A_KERNEL.format(result="torch.zeros_like(x)", place=place)
    found = diagnose(on_device(BY_EXTENSION, script))
    origin, (op, text, _) = found.fault.origin, ORIGINS[place]
    assert (origin.op, origin.line, found.fault.confirmed) == (op, line_of(text), False)
    assert "torch does not see" in found.notes[0]
    assert replay().verdict == "inconclusive"


@pytest.mark.parametrize(("bad", "op"), [("x", "aten.sqrt.default"), ("by", "custom kernel")])
def test_a_kernel_outside_any_function(bad, op, device):
    script = f"""
        class Net(nn.Linear):
            def forward(self, x):
                x = (super().forward(x).abs() - 9 * ("{bad}" == "x")).sqrt()
                out = torch.empty_like(x); scale(x, out, torch.nan if "{bad}" == "by" else 2.0)
                return out / out.norm()
        with torch.no_grad(): Net(4, 4).to(dev)(torch.randn(8, 4).to(dev))
    """
    fault = diagnose(on_device(BY_POINTER[device], script)).fault
    assert (fault.origin.op, fault.confirmed) == (op, True)


@pytest.mark.parametrize(
    "use",
    [
        "torch.autograd.functional.jacobian(Twice.apply, w, vectorize=True)",
        "torch.autograd.functional.jacobian(nn.Tanh(), w, vectorize=True, strategy='forward-mode')",
        "Freed.apply(w)",
        "import pickle; assert pickle.loads(pickle.dumps(torch.Tensor.numpy))(w.detach().cpu()).sum() == 3",
    ],
)
def test_the_taps_on_kernels_break_no_script(use, device):
    script = f"""
        class Twice(torch.autograd.Function):
            forward = backward = staticmethod(lambda ctx, x: 2 * x)
        class Freed(Twice):
            @staticmethod
            def forward(ctx, x):
                out = x.new_empty(1 << 22); out.untyped_storage().resize_(0); return out
        w = torch.ones(3, device=dev, requires_grad=True); w.sum().backward()
        {use}
    """
    found = diagnose(on_device(script))
    assert (found.verdict, found.message) == ("clean", None)


def test_memory_that_a_dataset_fills_through_numpy_is_data():
    script = """
        class Rows(torch.utils.data.Dataset):
            def __len__(self): return 8
            def __getitem__(self, i):
                row = torch.empty(4); row.numpy()[:] = torch.nan if i == 5 else 1; return row
        net = nn.Linear(4, 1)
        for x in torch.utils.data.DataLoader(Rows(), 2): net(x).mean().backward()
    """
    fault = diagnose(script).fault
    assert (fault.origin.cause, fault.sample.dataset_indices) == ("nonfinite_input", (5,))


def origins_in(work):
    """The serials of the ops that the tracer finds to give a non-finite value, with new memory full of NaN."""
    session = Session(ScriptRequest(), Owner(sys.exit))
    with ExitStack() as undo:
        torch.use_deterministic_algorithms(True, warn_only=True)
        undo.callback(torch.use_deterministic_algorithms, False)
        session.install(undo)
        session.monitor.steps.work_begins()
        with suppress(SystemExit):  # A loss that is not finite ends the session.
            work().float().sum().backward()
        session.tracer.checker.flush()
    segment = session.tracer.op_buffer.current
    assert segment.entries
    return sorted(segment.nonfinite)


def test_the_padding_of_efficient_attention_is_no_origin(device):
    with ExitStack() as undo:
        if device == "cpu":
            undo.callback(cuda_imitation.padded_attention()._destroy)
        q = torch.randn(2, 2, 20, 16, device=device, requires_grad=True)
        attend = torch.ops.aten._scaled_dot_product_efficient_attention
        assert attend(q, q, q, None, True)[1].isinf().any()
        assert origins_in(lambda: attend(q, q, q, None, True)[0]) == []
        assert origins_in(lambda: attend(q, q, q * torch.inf, None, True)[0])


def attention(backend):
    def work(x):
        q = x.repeat(4, 1, 2).transpose(0, 1)[None].half()
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, q, q, dropout_p=0.1, is_causal=True)

    return work


LABELS = torch.ones(3, 2, dtype=torch.long)
WITH_WORKSPACES = {
    "lstm": lambda x: nn.LSTM(8, 8, 2, dropout=0.3, device=x.device)(x)[0],
    "gru cell": lambda x: nn.GRUCell(8, 8, device=x.device)(x[0]),
    "batch norm": lambda x: nn.BatchNorm2d(3, device=x.device)(x[..., None]),
    "frozen batch norm": lambda x: nn.BatchNorm2d(3, device=x.device).eval()(x[..., None]),
    "ctc": lambda x: F.ctc_loss(x.log_softmax(2), LABELS.to(x.device), [5, 4, 3], [2, 1, 1]),
    "log sigmoid": F.logsigmoid,
    "rrelu": F.rrelu,
    "flash attention": attention(SDPBackend.FLASH_ATTENTION),
    "cudnn attention": attention(SDPBackend.CUDNN_ATTENTION),
}


@pytest.mark.parametrize("name", WITH_WORKSPACES)
def test_workspaces_hold_no_origin(name, device):
    if "attention" in name and device == "cpu":
        pytest.skip("the CPU has no such kernel")
    x = torch.randn(5, 3, 8, device=device, requires_grad=True)
    assert origins_in(lambda: WITH_WORKSPACES[name](x)) == []


@pytest.fixture
def graphs(device, monkeypatch):
    if device == "cpu":
        cuda_imitation.install_graphs(monkeypatch.setattr)


WHOLE_STEP = """
    net = nn.Linear(4, 1).to(dev); opt = torch.optim.SGD(net.parameters(), lr=0.01)
    x, shift = torch.randn(8, 4).to(dev), torch.ones((), device=dev)
    def train():
        loss = (net(x).abs() + shift).log().mean(); loss.backward(); opt.step(); return loss.detach()
    backend = getattr(torch, dev); side = backend.Stream(); side.wait_stream(backend.current_stream())
    with backend.stream(side):
        for step in range(3): opt.zero_grad(); train()
    backend.current_stream().wait_stream(side)
    opt.zero_grad(); graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph): loss = train()
    for step in range(3, 8):
        x.copy_(torch.randn(8, 4) {data})
        {change}
        graph.replay()
        print(loss.item())
"""


def test_a_whole_step_in_a_graph_runs_as_under_python(command, graphs, capsys):
    script = on_device(WHOLE_STEP.format(data="", change=""))
    runpy.run_path(write(script))
    plain = capsys.readouterr().out
    found = diagnose(script, command)
    assert (found.verdict, found.steps_run, capsys.readouterr().out) == ("clean", 8, plain)
    assert "CUDA graph" in found.notes[0]


def test_a_fault_inside_a_graph(command, graphs):
    change = "if step == 5: shift.zero_(); x.zero_(); net.bias.data.zero_()"
    found = diagnose(on_device(WHOLE_STEP.format(data="", change=change)), command)
    assert (found.verdict, found.fault.step, found.fault.reached) == ("nonfinite", 5, "parameter")
    origin = found.fault.origin
    if command == "watch":
        assert origin is None
    else:
        assert (origin.cause, origin.line) == ("inside_cuda_graph", line_of("graph.replay"))


def test_bad_data_is_followed_through_a_graph(graphs):
    script = WHOLE_STEP.format(data=".abs().sub(9 * (step == 5)).sqrt()", change="")
    origin = diagnose(on_device(script)).fault.origin
    assert (origin.step, origin.op, origin.cause) == (5, "aten.sqrt.default", "sqrt_of_negative")


def test_a_loss_that_is_overwritten_before_the_update_is_no_alarm(device):
    """A graph's next replay reuses its outputs' memory."""
    script = """
        from cuda_imitation import unseen
        net = nn.Linear(4, 1).to(dev); opt = torch.optim.SGD(net.parameters(), lr=0.1)
        for step in range(4):
            loss = net(torch.randn(8, 4).to(dev)).square().mean(); loss.backward()
            with unseen(): loss.fill_(torch.nan)
            if step % 2: opt.step(); opt.zero_grad()
    """
    found = diagnose(on_device(script), "watch")
    assert (found.verdict, found.steps_run) == ("clean", 2)


@pytest.mark.gpu
def test_graphed_callables(command):
    script = """
        class Root(nn.Linear):
            def forward(self, x): return (super().forward(x).abs() + x[:, :1]).sqrt()
        root = torch.cuda.make_graphed_callables(Root(4, 4).cuda(), (torch.rand(8, 4).cuda(),))
        net = nn.Sequential(root, nn.Linear(4, 1).cuda()); opt = torch.optim.SGD(net.parameters(), lr=0.01)
        for step in range(5):
            opt.zero_grad(); net(torch.rand(8, 4).cuda() - 99 * (step == 3)).mean().backward(); opt.step()
    """
    fault = diagnose(script, command).fault
    assert (fault.step, fault.reached) == (3, "loss")
    expected = "inside_cuda_graph" if command == "run" else None
    assert (fault.origin and fault.origin.cause) == expected


@pytest.mark.gpu
def test_reduce_overhead_under_watch():
    script = """
        class Net(nn.Linear):
            def forward(self, x, shift): return (super().forward(x).abs() + shift).log().mean()
        net = torch.compile(Net(4, 4).cuda(), mode="reduce-overhead")
        opt = torch.optim.SGD(net.parameters(), lr=0.01)
        for p in net.parameters(): p.grad = torch.zeros_like(p)
        for step in range(8):
            for micro in range(2):
                net(torch.randn(8, 4).cuda(), torch.tensor(-9.0 if step == 6 else 1.0).cuda()).backward()
            opt.step(); opt.zero_grad(set_to_none=False)
    """
    result = nandiag("watch", write(script))
    assert result.code == 1, result.err
    origin = result.report["fault"]["origin"]
    assert (origin["step"], origin["op"]) == (6, "aten.log.default")
    assert stored("nandiag-out/checkpoint.pt").tape.reproduced
