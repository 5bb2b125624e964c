"""`--device cpu`: scripts written for CUDA run, and all others do not notice."""

import io
import pickle
import re
import sys
import zipfile
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist
from torch import nn

from nandiag import devices
from nandiag.errors import UsageError

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs CUDA to be hidden")


@pytest.fixture
def placement():
    with ExitStack() as undo:
        yield devices.place(CPU, undo)


def test_resolve_finds_the_cpu():
    assert devices.resolve("cpu") == devices.resolve("cpu:0") == CPU


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        *((name, "is not a device name") for name in ("gpu", "", "cuda:x", "cuda:-1", "0")),
        *((name, "is not available") for name in ("cuda", "cuda:1", "meta", "xla")),
    ],
)
def test_resolve_lists_what_is_there(name, problem):
    with pytest.raises(UsageError, match=f"--device {name} {problem}. Devices here: cpu"):
        devices.resolve(name)


@pytest.mark.parametrize(
    "spelling",
    [
        "x.cuda()",
        "x.cuda(1, non_blocking=True)",
        "x.cuda(x.device)",
        "x.to('cuda')",
        "x.to('mps')",
        "x.to(0)",
        "x.to(device=torch.device('cuda', 1))",
        "x.double().to('cuda:0', torch.float32)",
        "x.pin_memory()",
        "x.new_ones(2, device='cuda')",
        "x.long().type(torch.cuda.FloatTensor)",
        "x.long().type('torch.cuda.FloatTensor')",
        "torch.cuda.FloatTensor([1, 1])",
        "torch.ones(2, device=0)",
        "torch.ones(2, pin_memory=True)",
        "torch.ones_like(x, device='cuda')",
        "torch.tensor([1.0, 1.0], device='cuda')",
        "torch.as_tensor(x.numpy(), device='cuda')",
        "nn.LayerNorm(2, device='cuda').weight",
        "nn.LayerNorm(2).cuda().weight",
        "nn.LayerNorm(2).to(0).weight",
        "nn.LayerNorm(2).double().to('cuda', torch.float32).weight",
    ],
)
def test_spelling_stays_on_the_cpu(placement, spelling):
    result = eval(spelling, {"torch": torch, "nn": nn, "x": torch.ones(2)})
    torch.testing.assert_close(result, torch.ones(2))
    assert len(placement.substitutions) == 1
    assert not torch.cuda.is_available()


def test_substitutions_are_counted_at_their_first_line(placement):
    line = sys._getframe().f_lineno + 2
    for _ in range(3):
        torch.ones(1).cuda()
    torch.ones(1).cuda().to("cuda")
    assert placement.substitutions == (
        f".cuda() stayed on cpu (test_cpu.py:{line}, 4 times)",
        f'.to("cuda") stayed on cpu (test_cpu.py:{line + 1}, once)',
    )


def test_default_device(placement):
    with torch.device("cuda"):
        assert torch.ones(1).is_cpu
    torch.set_default_device("cuda")
    try:
        assert nn.Linear(1, 1).weight.is_cpu
    finally:
        torch.set_default_device(None)
        vars(torch._GLOBAL_DEVICE_CONTEXT).clear()  # Torch 2.6 stumbles over the None left there.


@pytest.mark.parametrize(
    "map_location", [None, "cuda", {"cuda:0": "cuda:1"}, lambda storage, _: storage.cuda(0)]
)
def test_a_file_saved_on_cuda_loads(placement, map_location):
    saved, tagged = io.BytesIO(), io.BytesIO()
    torch.save(torch.arange(3.0), saved)
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(tagged, "w") as copy:
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:0"))
    tagged.seek(0)
    assert torch.load(tagged, map_location).tolist() == [0, 1, 2]
    assert placement.substitutions


def test_generator(placement):
    drawn = torch.rand(3, device="cuda", generator=torch.Generator(device="cuda").manual_seed(1))
    assert drawn.equal(torch.rand(3, generator=torch.Generator().manual_seed(1)))


def test_streams_events_and_memory(placement):
    torch.cuda.set_device(1)
    stream, start, end = torch.cuda.Stream(), torch.cuda.Event(True), torch.cuda.Event(True)
    start.record()
    with torch.cuda.device(0), torch.cuda.stream(stream), torch.cuda.nvtx.range("step"):
        x = torch.ones(1, device=torch.cuda.current_device())
    torch.cuda.current_stream().wait_stream(stream)
    x.record_stream(stream)
    end.record()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    assert start.elapsed_time(end) > 0
    assert torch.cuda.max_memory_allocated() == 0
    assert torch.cuda.memory_stats()["allocated_bytes.all.peak"] == 0
    assert torch.cuda.get_device_properties(0).name == "cpu"


def test_a_library_that_probes_hears_the_truth(placement):
    probe = compile("torch.cuda.current_device()", "/site-packages/library.py", "eval")
    with pytest.raises((AssertionError, RuntimeError)):
        eval(probe)
    assert placement.substitutions == ()


def test_nccl_becomes_gloo(placement, tmp_path):
    from torch.distributed.device_mesh import init_device_mesh

    store, gpu = f"file://{tmp_path}/store", torch.device("cuda", 0)
    dist.init_process_group("nccl", store, rank=0, world_size=1, device_id=gpu)
    try:
        model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1).cuda(), [0], output_device=0)
        model(torch.ones(3, 2).cuda()).sum().backward()
        dist.barrier(device_ids=[0])
        assert model.module.weight.grad.tolist() == [[3, 3]]
        assert dist.get_backend() == "gloo"
        assert init_device_mesh("cuda", (1,)).device_type == "cpu"
    finally:
        dist.destroy_process_group()


def test_obstacles_name_their_line(placement):
    def obstacle(source):
        with pytest.raises(Exception) as caught:
            exec(source)
        return placement.obstacle(caught.value)

    assert re.fullmatch(
        r"The script could not be moved to cpu at test_cpu.py:\d+ \(.*needs a GPU\)\.",
        obstacle("assert torch.cuda.is_available(), 'needs a GPU'"),
    )
    assert obstacle("torch.cuda.CUDAGraph()")
    assert obstacle("torch.ones(2).cuda() @ torch.ones(3).cuda()") is None
    assert obstacle("open('cuda/missing.txt')") is None
    assert obstacle("use_cuda") is None
    with pytest.raises(AssertionError) as caught:
        assert torch.ones(1).cuda().is_cuda
    assert placement.obstacle(caught.value)


def train():
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).to("cpu")
    optimizer = torch.optim.AdamW(model.parameters())
    x = torch.randn(2, 3, 8, device="cpu")
    with torch.autocast("cpu"), torch.autocast("cuda", enabled=False):
        logits = nn.functional.linear(model(x), x[0]).exp()
    logits.sum().backward()
    optimizer.step()
    with torch.no_grad():
        return logits, model.eval()(x)


def test_a_script_that_names_no_accelerator_is_untouched():
    plain = train()
    with ExitStack() as undo:
        placement = devices.place(CPU, undo)
        torch.testing.assert_close(train(), plain, rtol=0, atol=0)
        assert not torch.overrides.has_torch_function((torch.ones(1),))
    assert placement.substitutions == ()


def with_factories(x: torch.Tensor) -> torch.Tensor:
    with torch.autocast("cpu", enabled=False):
        y = torch.ones(2, device=x.device) + torch.zeros_like(x) + x.new_ones(2)
    return (x + y + torch.tensor([1.0, 2.0])).to("cpu", torch.float64)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_still_knows_the_factories(placement):
    assert torch.jit.script(with_factories)(torch.ones(2)).tolist() == [4, 5]


def test_the_compiler_still_knows_the_factories(placement):
    compiled = torch.compile(with_factories, fullgraph=True, backend="aot_eager")
    assert compiled(torch.ones(2)).tolist() == [4, 5]
    unbound = torch.compile(
        lambda x: torch.Tensor.to(x, torch.int8), fullgraph=True, backend="eager"
    )
    assert unbound(torch.ones(1)).dtype == torch.int8
    assert placement.substitutions == ()


def test_stand_ins_pass_for_the_originals():
    zeros, generator = torch.zeros, torch.Generator
    with ExitStack() as undo:
        devices.place(CPU, undo)

        class Seeded(torch.Generator):
            make = torch.zeros

        assert Seeded().make(2).tolist() == [0, 0]
        assert type(Seeded()) is Seeded
        assert not isinstance(torch.Generator(), Seeded)
        assert isinstance(torch.default_generator, torch.Generator)
        assert not isinstance(torch.ones(1), torch.cuda.FloatTensor)
        assert {zeros: 1}[torch.zeros] == 1
        with torch.device("meta"):
            assert torch.zeros(1).is_meta
        pickled = pickle.dumps((torch.zeros, torch.Generator()))
    function, instance = pickle.loads(pickled)
    assert function is zeros
    assert type(instance) is generator


def test_undo_leaves_torch_as_it_was():
    owners = [torch, torch.cuda, torch.Tensor, nn.Module, torch.autocast, torch.cuda.Stream, dist]

    def state():
        kernels = [torch._C._dispatch_dump(f"aten::{op}") for op in ("exp", "cat")]
        return kernels, [{k: id(v) for k, v in vars(owner).items()} for owner in owners]

    before = state()
    with ExitStack() as undo:
        devices.place(CPU, undo)
        with torch.autocast("cuda"):
            assert state() != before
    assert state() == before
