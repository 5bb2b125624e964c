"""Count the NaNs and infinities in a tensor of any kind, in little memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

_PIECE = 2**22


@dataclass
class Measured:
    nan: int = 0
    inf: int = 0
    largest: float | None = None  # The largest finite magnitude.
    is_mask: bool = False  # Zeros, and otherwise only -inf or the dtype's lowest value.
    near_overflow: bool = False


def measure(tensor: Tensor) -> Measured:
    """Raises for a tensor whose values cannot be read."""
    values = _stored_values(tensor.detach())
    result = Measured()
    if values.numel() == 0 or not values.is_floating_point():
        return result
    for piece in _pieces(values):
        low, high = map(float, torch.aminmax(piece))
        if not (math.isfinite(low) and math.isfinite(high)):
            nan, finite = int(piece.isnan().sum()), piece[piece.isfinite()]
            result.nan += nan
            result.inf += piece.numel() - finite.numel() - nan
            if finite.numel() == 0:
                continue
            low, high = map(float, torch.aminmax(finite))
        result.largest = max(result.largest or 0.0, abs(low), abs(high))
    result.near_overflow = (result.largest or 0.0) >= _overflow_threshold(values.dtype)
    if (result.inf or result.near_overflow) and not result.nan:
        lowest = torch.finfo(values.dtype).min
        zeros = sum(int((piece == 0).sum()) for piece in _pieces(values))
        blocked = sum(int((piece <= lowest).sum()) for piece in _pieces(values))
        result.is_mask = zeros > 0 and zeros + blocked == values.numel()
    return result


def _overflow_threshold(dtype: torch.dtype) -> float:
    if dtype.itemsize == 1:
        return math.inf  # float8 is scaled to fill its range on purpose.
    largest = torch.finfo(dtype).max
    # Past the square root, a norm or a variance overflows. In float16 that is just 256.
    return largest / 4 if dtype == torch.float16 else math.sqrt(largest)


def _stored_values(tensor: Tensor) -> Tensor:
    if tensor.is_quantized:
        per_tensor = tensor.qscheme() == torch.per_tensor_affine
        return torch.tensor(tensor.q_scale()) if per_tensor else tensor.q_per_channel_scales()
    if tensor.layout == torch.sparse_coo:
        tensor = tensor.coalesce()
    if tensor.layout != torch.strided or tensor.is_nested:
        tensor = tensor.values()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _pieces(values: Tensor) -> Iterator[Tensor]:
    if values.numel() <= _PIECE:
        yield values if values.dtype.itemsize > 1 else values.float()  # float8 has few kernels.
        return
    outermost = next(dim for dim, length in enumerate(values.shape) if length > 1)
    for half in values.chunk(2, outermost):
        yield from _pieces(half)
