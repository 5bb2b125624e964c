"""What a stored tensor's values are like: non-finite, near overflow, or a mask."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from nandiag.tensors.counting import pieces, tally


@dataclass(frozen=True)
class Measured:
    nan: int = 0
    inf: int = 0
    largest: float | None = None  # The largest finite magnitude.
    is_mask: bool = False  # Zeros, and otherwise only -inf or the dtype's lowest value.
    near_overflow: bool = False


def measure(tensor: Tensor) -> Measured:
    """Raises for a tensor whose values cannot be read."""
    values = _scales(tensor) if tensor.is_quantized else tensor
    if not (values.is_floating_point() or values.is_complex()):
        return Measured()
    nan, inf, largest = tally(values)
    near_overflow = (largest or 0.0) >= _overflow_threshold(values.dtype.to_real())
    is_mask = bool(inf or near_overflow) and not nan and _is_mask(values)
    return Measured(nan, inf, largest, is_mask, near_overflow)


def _is_mask(values: Tensor) -> bool:
    lowest = torch.finfo(values.dtype).min
    only_ends = all(((piece == 0) | (piece.real <= lowest)).all() for piece in pieces(values))
    return only_ends and any((piece == 0).any() for piece in pieces(values))


def _overflow_threshold(dtype: torch.dtype) -> float:
    if dtype.itemsize == 1:
        return math.inf  # float8 is scaled to fill its range on purpose.
    largest = torch.finfo(dtype).max
    # Past the square root, a norm or a variance overflows. In float16 that is just 256.
    return largest / 4 if dtype == torch.float16 else math.sqrt(largest)


def _scales(quantized: Tensor) -> Tensor:
    """The only floating-point numbers that it holds."""
    if quantized.qscheme() == torch.per_tensor_affine:
        return torch.tensor(quantized.q_scale())
    return quantized.q_per_channel_scales()
