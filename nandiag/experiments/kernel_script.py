"""Write the script that a kernel's makers ask for: it shows the bug with torch alone."""

from __future__ import annotations

import logging
from typing import Any

import torch
from torch import Tensor

from nandiag.debugging import swallowing
from nandiag.experiments.bench import Bench
from nandiag.tape import fallbacks
from nandiag.tape.ops import Op
from nandiag.tape.refs import TensorRef
from nandiag.tensors import stats

log = logging.getLogger(__name__)

_ON_REAL_OPERANDS = """\
# Make operands.pt once: torch.save(nandiag.operands("checkpoint.pt"), "operands.pt")
import torch
given = torch.load("operands.pt", map_location={device!r})
del given["result"]
results = torch.ops.{op}(**given)
results = results if isinstance(results, (list, tuple)) else [results]
finite = [bool(r.isfinite().all()) for r in results if torch.is_tensor(r)]
print(torch.__version__, "finite:", finite)"""

_ATTENTION = """\
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
for backend in (SDPBackend.{backend}, SDPBackend.MATH):
    torch.manual_seed(0)
{operands}
    with sdpa_kernel(backend):
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, {options})
    results = out, *torch.autograd.grad(out.sum(), (q, k, v))
    print(torch.__version__, backend, "finite:", all(r.isfinite().all() for r in results))"""

_OPERAND = "    {name} = (torch.randn{size} * {scale:g}).to({device!r}, {dtype}).requires_grad_()"


def write(bench: Bench) -> str:
    """The script. It needs no file if random operands of the same size show the bug too."""
    with swallowing(log, "showing a kernel's bug on random operands"):
        if script := _attention_on_random_operands(bench):
            return script
    return _ON_REAL_OPERANDS.format(device=bench.device.type, op=bench.culprit.name)


def _attention_on_random_operands(bench: Bench) -> str | None:
    forward = bench.values.op(bench.forward)
    backend = fallbacks.attention_backend(forward)
    named = forward.named
    views = [value for value in named.values() if isinstance(value, TensorRef)]
    is_plain = len(views) == 3 and not named.get("dropout_p")
    is_plain_forward = is_plain and not forward.traits.base.endswith("_backward")
    if not (backend and is_plain_forward):
        return None
    real = bench.values.call(bench.forward).operands
    generator, lines, operands = torch.Generator().manual_seed(0), [], []
    for name, view in zip("qkv", views):
        scale = float(f"{real[view].double().square().mean().sqrt():.2g}")
        drawn = torch.randn(view.size, generator=generator, dtype=torch.float32, device="cpu")
        operands.append((drawn * scale).to(bench.device, view.dtype).requires_grad_())
        fields = {"size": tuple(view.size), "scale": scale, "dtype": view.dtype}
        lines.append(_OPERAND.format(name=name, device=bench.device.type, **fields))
    if not _only_the_kernel_fails(forward, named | dict(zip(("query", "key", "value"), operands))):
        return None
    options = f"is_causal={bool(named['is_causal'])}, scale={named['scale']!r}"
    options += ", enable_gqa=True" * (views[0].size[-3] != views[1].size[-3])
    return _ATTENTION.format(backend=backend, operands="\n".join(lines), options=options)


def _only_the_kernel_fails(forward: Op, named: dict[str, Any]) -> bool:
    def fails(out: Tensor) -> bool:
        inputs = named["query"], named["key"], named["value"]
        results = out, *torch.autograd.grad(out.sum(), inputs)
        return any(stats.kind_of(result.detach()) for result in results)

    return fails(forward.traits.op(**named)[0]) and not fails(fallbacks.attention(named)[0])
