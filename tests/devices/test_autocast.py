"""CUDA's autocast and GradScaler on the CPU: an overflow neither vanishes nor is invented."""

import re
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from nandiag import devices
from nandiag.devices.patches import cuda_casting

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.fixture
def placement():
    with ExitStack() as undo:
        yield devices.place(torch.device("cpu"), undo)


@pytest.mark.parametrize(
    "region",
    [
        lambda: torch.autocast("cuda"),
        lambda: torch.autocast(device_type="cuda:0", dtype=torch.float16),
        lambda: torch.cuda.amp.autocast(),
        lambda: torch.autocast(torch.ones(1).cuda().device.type),
    ],
)
def test_overflow_neither_vanishes_nor_is_invented(placement, region):
    x = torch.full((1, 1), 300.0)
    with region():
        assert (x @ x).isinf()  # 90,000 > 65,504
        assert x.half().pow(2).item() == 90_000
        assert torch.full((2,), 60_000.0).half().sum().item() == 120_000
        assert torch.is_autocast_enabled()
    assert (x @ x).item() == 90_000
    assert not torch.is_autocast_enabled()
    assert "in float16 on cpu, with CUDA's casting rules" in placement.substitutions[-1]


# h is float16 and f is float32, both of shape (4, 4).
RULES = [
    ("h.softmax(0)", torch.float32),
    ("h.softmax(0, torch.float16)", torch.float16),
    ("h.sum(dtype=torch.float16)", torch.float16),
    ("h.long().sum()", torch.int64),
    ("f.double().exp()", torch.float64),
    ("h.mean()", torch.float16),
    ("h.norm()", torch.float32),
    ("2 ** h", torch.float32),
    ("1 / h", torch.float32),
    ("F.layer_norm(h, (4,), f[0], f[0])", torch.float32),
    ("F.normalize(h)", torch.float32),
    ("F.interpolate(h[None], 8)", torch.float32),
    ("F.cross_entropy(h, f[0].long())", torch.float32),
    ("torch.einsum('ij,ij->i', f, f)", torch.float16),
    ("torch.mv(f, f[0])", torch.float16),
    ("torch.addcmul(h, h, h)", torch.float16),
    ("h[0].dot(f[0])", torch.float32),
    ("h.index_put((f[0].long(),), f)", torch.float32),
    ("torch.cat([h, f])", torch.float32),
    ("torch.stack([h, h])", torch.float16),
    ("F.pad(h, (1, 1), 'reflect')", torch.float16),
    ("F.avg_pool3d(h[None, None], 1)", torch.float16),
    ("h.trace()", torch.float16),
]


def evaluate(expression, device):
    f = torch.ones(4, 4, device=device)
    return eval(expression, {"torch": torch, "F": F, "f": f, "h": f.half()})


def test_ops_get_the_dtype_that_cuda_gives_them(placement):
    with torch.autocast("cuda"):
        assert [(source, evaluate(source, "cuda").dtype) for source, _ in RULES] == RULES


@pytest.mark.skipif(torch.__version__ < "2.11", reason="older fake CUDA tensors need a driver")
def test_those_dtypes_are_what_torchs_own_cuda_rules_give():
    rules = [rule for rule in RULES if "[" not in rule[0]]  # Indexing asks for a real GPU.
    torch.set_autocast_enabled("cuda", True)
    try:
        with FakeTensorMode():
            assert [(source, evaluate(source, "cuda").dtype) for source, _ in rules] == rules
    finally:
        torch.set_autocast_enabled("cuda", False)


def test_the_lists_agree_with_torchs_header():
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    for macro, ours in [
        ("LOWER_PRECISION_FP", cuda_casting.LOWER),
        ("FP32", cuda_casting.FLOAT32),
        ("FP32_SET_OPT_DTYPE", cuda_casting.FLOAT32),
        ("PROMOTE", cuda_casting.WIDEST),
    ]:
        body = re.search(rf"#define AT_FORALL_{macro}\(_\)((?:.*\\\n)*.*)", header)[1]
        for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", body):
            op = f"aten::{name}.{overload}".rstrip(".")
            cuda_only = name.startswith(("_thnn_fused", "_scaled_dot_product_flash"))
            shared = torch._C._dispatch_has_kernel_for_dispatch_key(op, "AutocastCPU")
            assert cuda_only or shared or name in ours.split(), op


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_recurrent_layers_run_in_half_as_under_cudnn(placement, layer):
    model = layer(2, 2)
    with torch.autocast("cuda"):
        output = model(torch.ones(3, 1, 2))[0]
    output.sum().backward()
    assert output.dtype == torch.float16
    assert model.weight_ih_l0.grad.dtype == torch.float32


@pytest.mark.parametrize("named", ["cuda", "cpu"])
def test_an_inner_region_switches_casting_off(placement, named):
    x = torch.ones(1, 1)
    with torch.autocast("cuda", torch.bfloat16):
        with torch.autocast(named, enabled=False):
            assert (x @ x).dtype == torch.float32
            assert x.half().exp().dtype == torch.float16
        assert (x @ x).dtype == torch.bfloat16


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_under_the_same_rules(placement, reentrant):
    x = torch.full((1, 1), 4.0, requires_grad=True)
    with torch.autocast("cuda"):
        y = checkpoint(lambda x: (x @ x).exp().log(), x, use_reentrant=reentrant)  # e^16 > 65,504
    y.backward()
    assert x.grad.item() == 8


def test_custom_functions_get_their_inputs_cast(placement):
    class Square(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(ctx, x):
            return x @ x

    with torch.autocast("cuda"):
        assert Square.apply(torch.full((1, 1), 300.0).half()).item() == 90_000


@pytest.mark.parametrize(
    "make",
    [torch.amp.GradScaler, torch.cuda.amp.GradScaler, lambda: torch.GradScaler(device="cuda")],
)
def test_the_scaler_scales_and_skips(placement, make):
    model, scaler = nn.Linear(1, 1, bias=False), make()
    nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
    for _ in range(2):  # A gradient of 65,536 overflows, and one of 32,768 does not.
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = model(torch.ones(1, 1)).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (scaler.get_scale(), model.weight.item()) == (32_768, 0.75)


def test_what_is_switched_off_stays_off(placement):
    assert not torch.cuda.amp.GradScaler(enabled=False).is_enabled()
    with torch.autocast("cuda", enabled=False):
        assert (torch.ones(1, 1) @ torch.ones(1, 1)).dtype == torch.float32
    assert placement.substitutions == ()
