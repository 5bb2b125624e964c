"""What a stored tensor's values are like: non-finite, near overflow, or a mask."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from nandiag import harm
from nandiag.tensors.counting import tally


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
    near_overflow = harm.is_near_overflow(largest or 0.0, values.dtype.to_real(), stored=True)
    is_mask = bool(inf or near_overflow) and not nan and harm.is_saved_mask(values)
    return Measured(nan, inf, largest, is_mask, near_overflow)


def _scales(quantized: Tensor) -> Tensor:
    """The only floating-point numbers that it holds."""
    if quantized.qscheme() == torch.per_tensor_affine:
        return torch.tensor(quantized.q_scale())
    return quantized.q_per_channel_scales()
