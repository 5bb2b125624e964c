"""The user's GPU is already full: nandiag must let go of tensors, and explain without room."""

import pytest
import second_device
import torch
from running import diagnose, line_of, nandiag, on_device, replay, write

pytestmark = pytest.mark.usefixtures("scratch")
OWN_THREAD = [
    pytest.param(
        second_device.NAME,
        marks=pytest.mark.skipif(not second_device.SUPPORTED, reason="no simulated device"),
    ),
    pytest.param("cuda", marks=pytest.mark.gpu),
]
SIMULATED = """
    import second_device
    if dev != "cuda": second_device.install()
"""
# A limit on the process, which leaves the card to the tests that run beside this one.
LIMIT = """
    def leave_only(mebibytes):
        if dev == "cuda":
            torch.cuda.empty_cache(); total = torch.cuda.mem_get_info()[1]
            torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + (mebibytes << 20)) / total)
"""


@pytest.mark.parametrize("where", OWN_THREAD)
def test_watch_keeps_no_checkpointed_activation(where):
    script = """
        import weakref; from torch.utils.checkpoint import checkpoint
        alive = weakref.WeakSet()
        class Net(nn.ModuleList):
            def forward(self, x):
                x = self[0](x)
                for block in list(self)[1:]:
                    alive.add(x.untyped_storage())
                    x = checkpoint(block, x, use_reentrant=False, preserve_rng_state=False)
                return x
        net = Net(nn.Linear(4, 4) for _ in range(8)).to(dev); opt = torch.optim.SGD(net.parameters(), lr=0.001)
        for step in range(3):
            for micro in range(4): net(torch.randn(8, 4).to(dev)).square().mean().backward()
            print("alive", len(alive)); opt.step(); opt.zero_grad()
    """
    result = nandiag("watch", write(on_device(SIMULATED, script)), env={"DEVICE": where})
    assert (result.code, result.out.count("alive 0\n")) == (0, 3), result.out + result.err


@pytest.mark.parametrize("bad", [False, True])
def test_watch_keeps_no_output_of_a_teacher(bad, device):
    script = f"""
        import weakref; alive = weakref.WeakSet()
        teacher, student = nn.Linear(8, 100).to(dev).eval(), nn.Linear(8, 100).to(dev)
        opt = torch.optim.AdamW(student.parameters())
        for step in range(3):
            for micro in range(8):
                x = torch.rand(4, 8).to(dev)
                with torch.no_grad(): target = teacher((x - float({bad} and (step, micro) == (1, 2))).sqrt())
                alive.add(target.untyped_storage()); assert len(alive) == 1, len(alive)
                (student(x) - target.nan_to_num()).square().mean().backward()
            opt.step(); opt.zero_grad()
    """
    found = diagnose(on_device(script), "watch")
    assert found.verdict == ("nonfinite" if bad else "clean"), found.message
    assert not bad or (found.fault.reached, found.fault.origin.step) == ("output", 1)


# Sixteen blocks, each of which has its weight of 16 MiB only while it runs.
UNPACKED = """
    import weakref; alive = weakref.WeakSet()
    @torch.library.custom_op("tests::unpack", mutates_args=())
    def unpack(packed: torch.Tensor) -> torch.Tensor:
        weight = packed.float() / 4000; alive.add(weight.untyped_storage()); return weight
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, block): ctx.block = block; return x @ unpack(block.packed)
        @staticmethod
        def backward(ctx, g): return g @ unpack(ctx.block.packed).T, None
    def weights_alive(): return len(alive)
"""
GATHERED = """
    def gathered(block, use):
        storage = block.whole.untyped_storage(); storage.resize_(16 << 20)
        torch.div(block.packed, 4000, out=block.whole); result = use(block.whole); storage.resize_(0)
        return result
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, block): ctx.block = block; return gathered(block, lambda w: x @ w)
        @staticmethod
        def backward(ctx, g): return gathered(ctx.block, lambda w: g @ w.T), None
    import gc
    def weights_alive():
        return sum(s.nbytes() == 16 << 20 and s.device.type == dev for s in gc.get_objects() if type(s) is torch.UntypedStorage)
"""
BLOCKS = """
    class Block(nn.Module):
        def __init__(self, number):
            super().__init__(); self.number = number; self.bias = nn.Parameter(torch.zeros(2048))
            self.register_buffer("packed", torch.randint(-9, 9, (2048, 2048), dtype=torch.int8))
            self.whole = torch.empty(2048, 2048, device=dev); self.whole.untyped_storage().resize_(0)
        def forward(self, x):
            x = x + Product.apply(x + self.bias, self)
            if (step, self.number) == (1, 5): x = {fault}
            return x
    net = nn.Sequential(*map(Block, range(16))).to(dev); opt = torch.optim.SGD(net.parameters(), lr=0.01)
    net[0].bias.expand(2, -1).mm(torch.ones(2048, 2, device=dev)).sum().backward()
    leave_only(160)
    for step in range(3):
        net(torch.randn(2, 2048).to(dev)).square().mean().backward()
        print("alive", weights_alive(), flush=True); opt.step(); opt.zero_grad()
"""


@pytest.mark.parametrize("weights", [UNPACKED, GATHERED], ids=["unpacked", "gathered"])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [("x.log()", "log_of_negative"), ("x + (x * 0).sqrt()", "sqrt_gradient_at_zero")],
)
def test_weights_that_exist_only_for_a_moment(weights, fault, cause, command, device):
    result = nandiag(command, write(on_device(LIMIT, weights, BLOCKS.format(fault=fault))))
    assert result.code == 1, result.out + result.err
    assert int(result.out.split()[1]) <= 2
    found = result.report["fault"]
    origin = found["origin"]
    assert (origin["step"], origin["layer"], origin["line"]) == (1, "5", line_of(fault))
    assert (origin["cause"], found["confirmed"]) == (cause, True)
    assert replay("nandiag-out/checkpoint.pt", "cpu").replay.outcome == "reproduced"


@pytest.mark.gpu
def test_fsdp2_above_a_billion_parameters():
    script = """
        import torch.distributed as dist; from torch.distributed.fsdp import fully_shard
        torch.cuda.set_device(0); dist.init_process_group("nccl")
        class Block(nn.Linear):
            def forward(self, x):
                x = x + super().forward(x).tanh()
                return x.log() if step == 1 and self is net[17] else x
        with torch.device("cuda"): net = nn.Sequential(*(Block(8192, 8192, dtype=torch.bfloat16) for _ in range(20)))
        for block in (*net, net): fully_shard(block)
        opt = torch.optim.SGD(net.parameters(), lr=1e-4)
        for step in range(3):
            opt.zero_grad(); net(torch.randn(4, 8192, device="cuda").bfloat16()).float().mean().backward(); opt.step()
    """
    result = nandiag("run", write(script), "--nproc", 1)
    assert result.code == 1, result.out + result.err
    fault = result.report["fault"]
    assert (fault["origin"]["layer"], fault["origin"]["cause"]) == ("17", "log_of_negative")
    assert fault["confirmed"]


NO_ROOM = """
    full = []
    def tanh(x):
        if full and full[0](): raise torch.OutOfMemoryError("out of memory")
        return 2 * (2 * x).sigmoid() - 1
    library = torch.library.Library("aten", "IMPL")
    library.impl("tanh", tanh, {{"cpu": "CPU", "cuda": "CUDA"}}.get(dev, "PrivateUse1"))
    net = nn.Sequential(*(m for _ in range(6) for m in (nn.Linear(1024, 1024), nn.Tanh()))).to(dev)
    opt = torch.optim.SGD(net.parameters(), lr=0.01); x = torch.randn(8, 1024).to(dev)
    for step in range(3):
        opt.zero_grad(); out = net(x); loss = (out[:2, :2].abs() - 9 * (step == 1)).log().mean()
        if step == 1: {squeeze}
        loss.backward(); opt.step()
"""


def notes_of_an_explanation(squeeze, *before):
    result = nandiag("run", write(on_device(*before, NO_ROOM.format(squeeze=squeeze))))
    assert result.code == 1, result.out + result.err
    fault, notes = result.report["fault"], result.report["notes"]
    assert (fault["origin"]["cause"], fault["confirmed"]) == ("log_of_negative", True), notes
    assert replay("nandiag-out/checkpoint.pt", "cpu").replay.outcome == "reproduced"
    return notes


def test_the_steps_activations_make_room_for_the_explanation(device):
    squeeze = "full.append(out.untyped_storage().nbytes)"
    assert notes_of_an_explanation(squeeze) == []


@pytest.mark.parametrize("where", OWN_THREAD)
def test_without_any_room_the_cpu_explains(where, monkeypatch):
    monkeypatch.setenv("DEVICE", where)
    squeeze = "full.append(lambda: True)"
    (note,) = notes_of_an_explanation(squeeze, SIMULATED)
    assert "on the CPU" in note


def test_a_script_may_recover_from_running_out_of_memory_in_our_check(device, monkeypatch):
    """A search for the largest batch size does that."""
    norms, calls = torch._foreach_norm, []

    def fail_once(tensors, order, **options):
        calls.extend([order] if order == torch.inf else [])
        if calls == [order]:
            raise torch.OutOfMemoryError("out of memory")
        return norms(tensors, order, **options)

    monkeypatch.setattr(torch, "_foreach_norm", fail_once)
    script = """
        net = nn.Linear(4, 4).to(dev); opt = torch.optim.SGD(net.parameters(), lr=0.1)
        for step in range(4):
            try: (net(torch.randn(8, 4).to(dev)).abs() - 9 * (step == 2)).log_().mean().backward()
            except torch.OutOfMemoryError: continue
            opt.step(); opt.zero_grad()
    """
    origin = diagnose(on_device(script)).fault.origin
    assert (origin.step, origin.cause) == (1, "log_of_negative")
