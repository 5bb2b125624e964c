"""Measure tensors, waiting for an accelerator as seldom as possible."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from nandiag.compat.tensors import dense_parts, is_dense, is_freed, unobserved
from nandiag.diagnosis import Kind

WIDE = frozenset({torch.float32, torch.float64})
HALF = frozenset({torch.float16, torch.bfloat16})
COMPLEX = frozenset({torch.complex32, torch.complex64, torch.complex128})
_FLOAT8 = frozenset(getattr(torch, name) for name in dir(torch) if name.startswith("float8_"))
INEXACT = WIDE | HALF | COMPLEX | _FLOAT8  # The types that can hold a NaN.
REAL = WIDE | HALF
_FEW = 16
BENIGN = 0.37  # Stands in for a bad value: in every function's domain, and no root of a divisor.


def real(tensor: Tensor) -> Tensor:
    """The same numbers in a type that reductions accept; a complex number becomes two."""
    if tensor.dtype in COMPLEX:
        # Through `data`, since torch refuses this view of a view into a sparse tensor.
        return torch.view_as_real(tensor.resolve_conj().data)
    return tensor.float() if tensor.dtype in _FLOAT8 else tensor


def kind_of_number(number: float) -> Kind | None:
    return None if math.isfinite(number) else "nan" if math.isnan(number) else "inf"


def kind_of(tensor: Tensor) -> Kind | None:
    """The worst that a dense tensor holds."""
    dtype = tensor.dtype
    # A finite sum proves every term finite. Half types overflow too soon for that to help.
    is_finite = dtype not in INEXACT or (dtype in WIDE and math.isfinite(tensor.sum().item()))
    if is_finite:
        return None
    return kind_of_number(peak_of(real(tensor)))


def kinds_in(tensor: Tensor) -> set[Kind]:
    """For any tensor that the script has kept. FSDP may have freed its memory since."""
    parts = (part.data for part in dense_parts(tensor) if not is_freed(part))
    return set(filter(None, map(kind_of, parts)))


def is_few_and_bad(tensor: Tensor) -> bool:
    """Whether it holds a loss or a handful of them, and one is not finite."""
    with unobserved():
        is_few = tensor.dtype in REAL and is_dense(tensor) and tensor.numel() <= _FEW
        return is_few and kind_of(tensor) is not None


def peak_of(tensor: Tensor) -> float:
    """The largest magnitude, or NaN if there is one."""
    if not tensor.is_contiguous():  # `aminmax` would copy it, though the order does not matter.
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    if not tensor.numel():
        return 0.0
    low, high = torch.aminmax(tensor)
    return max(-low.item(), high.item())


def same_values(one: Tensor, other: Tensor) -> bool:
    alike = one.shape == other.shape and one.dtype == other.dtype
    are_comparable = alike and is_dense(one) and is_dense(other)
    if not are_comparable:
        return False
    one, other = real(one), real(other)
    if one.device != other.device:
        one, other = one.cpu(), other.cpu()
    return bool(((one == other) | ((one != one) & (other != other))).all())


def size_of(tensor: Tensor) -> int:
    """In bytes. `nbytes` refuses sparse tensors."""
    return tensor.numel() * tensor.element_size()


def bad_elements(tensor: Tensor, kind: Kind | None = None) -> Tensor:
    values = tensor if tensor.is_complex() else real(tensor)
    return values.isnan() if kind == "nan" else ~values.isfinite()


def first_true(mask: Tensor) -> tuple[int, ...]:
    flat = int(mask.reshape(-1).to(torch.uint8).argmax())
    index = []
    for count in reversed(mask.shape):
        flat, rest = divmod(flat, count)
        index.append(rest)
    return tuple(reversed(index))
