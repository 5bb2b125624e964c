"""Make CPU autocast follow CUDA's casting rules.

The rules are kernels under the dispatcher's autocast key, as CUDA's are. So they also reach the
ops inside composite ones, and depend on no state but autocast's own. Which ops differ is read from
the dispatcher. It does not tell the rule, so that comes from the lists in `ATen/autocast_mode.h`.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import _C

from nandiag.tensors.containers import rebuild, tensors_in

# Only the ops for which the CPU has no rule. Where both have one, they agree.
LOWER = """_convolution convolution addmv addr einsum mv chain_matmul linalg_multi_dot lstm_cell
    gru_cell rnn_tanh_cell rnn_relu_cell linalg_vecdot"""
FLOAT32 = """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow
    softplus layer_norm native_layer_norm rms_norm group_norm frobenius_norm nuclear_norm norm
    cosine_similarity dist pdist renorm logsumexp softmax log_softmax cumprod cumsum sum
    linalg_vector_norm linalg_matrix_norm upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d
    upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d
    _upsample_bicubic2d_aa"""
WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot index_put tensordot scatter_add"
# On CUDA these reach cuDNN, whose own op has the rule.
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_HALVES = (torch.float16, torch.bfloat16)


def install(undo: ExitStack) -> None:
    library = torch.library.Library("aten", "IMPL")
    undo.callback(library._destroy)  # Brings back the kernels that were overridden.
    lists = ((LOWER, _lower), (FLOAT32, _float32), (WIDEST, _widest))
    rules = {name: rule for names, rule in lists for name in names.split()}
    for qualified in _C._dispatch_get_all_op_names():
        if not qualified.startswith("aten::"):
            continue
        name, _, overload = qualified.removeprefix("aten::").partition(".")
        on_cuda = _C._dispatch_has_kernel_for_dispatch_key(qualified, "AutocastCUDA")
        on_cpu = _C._dispatch_has_kernel_for_dispatch_key(qualified, "AutocastCPU")
        kernel: Callable[..., Any]
        only_cuda_casts = on_cuda and not on_cpu
        if name in _RECURRENT:
            kernel = functools.partial(_cast_and_run, _lower)
        elif only_cuda_casts and name in rules:
            kernel = functools.partial(_cast_and_run, rules[name])
        elif on_cpu and not on_cuda:
            kernel = _run_as_given
        else:
            continue
        op = getattr(getattr(torch.ops.aten, name), overload or "default")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That a kernel is overridden.
            library.impl(op, functools.partial(kernel, op), "AutocastCPU", with_keyset=True)


def _eligible(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.float32, *_HALVES)


def _cast(values: Any, dtype: torch.dtype) -> Any:
    return rebuild(values, lambda t: t.to(dtype) if _eligible(t) else t)


def _lower(operands: list[Any]) -> torch.dtype | None:
    return torch.get_autocast_dtype("cpu")


def _float32(operands: list[Any]) -> torch.dtype | None:
    # A reduction that was given its dtype keeps it.
    return None if any(isinstance(value, torch.dtype) for value in operands) else torch.float32


def _widest(operands: list[Any]) -> torch.dtype | None:
    wide = any(_eligible(value) and value.dtype == torch.float32 for value in operands)
    return torch.float32 if wide else _lower(operands)


def _cast_and_run(rule: Any, op: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    # As in torch's own kernels: no further casting inside an op that has a rule.
    with _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_C.DispatchKey.AutocastCPU)):
        if dtype := rule([*args, *kwargs.values(), *tensors_in((args, kwargs))]):
            args, kwargs = _cast((args, kwargs), dtype)
        return op(*args, **kwargs)


def _run_as_given(op: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run an op that only the CPU casts without that cast, or in float32 if it lacks a kernel."""
    try:
        return op.redispatch(keys.remove(_C.DispatchKey.AutocastCPU), *args, **kwargs)
    except RuntimeError:
        halves = [t.dtype for t in tensors_in(args) if _eligible(t) and t.dtype in _HALVES]
        if not halves:
            raise
    # CUDA's half kernels also compute in float32 and round the result.
    return _cast(_cast_and_run(lambda _: torch.float32, op, keys, *args, **kwargs), halves[0])
