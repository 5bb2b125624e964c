"""Count the NaNs and infinities in a tensor of any layout, without a copy of the whole."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_PIECE = 1 << 22  # Elements. The masks and casts of one piece are all the memory that this takes.


class Tally(NamedTuple):
    nan: int
    inf: int
    largest: float | None  # The largest finite magnitude.


def tally(tensor: Tensor) -> Tally:
    """Raises for a tensor whose values cannot be read."""
    nan, inf, peaks = 0, 0, []
    for piece in pieces(tensor):
        low, high = torch.aminmax(piece.abs() if piece.is_complex() else piece)
        peak = float(torch.maximum(low.abs(), high.abs()))
        if math.isfinite(peak):  # Most pieces are finite, and need no masks.
            peaks.append(peak)
            continue
        nans, finite = piece.isnan(), piece.isfinite()
        nan += int(nans.sum())
        inf += int((~finite & ~nans).sum())
        if finite.any():
            peaks.append(float(piece.masked_fill(~finite, 0).abs().max()))
    return Tally(nan, inf, max(peaks, default=None))


def pieces(tensor: Tensor) -> Iterator[Tensor]:
    """The values in small dense parts, in a dtype that has every kernel."""
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):  # Any reduction of a DTensor would wait for the other ranks.
        yield from pieces(tensor.to_local())
    elif tensor.is_nested:
        for part in tensor.unbind():
            yield from pieces(part)
    elif tensor.layout != torch.strided:
        yield from pieces((tensor.coalesce() if tensor.is_sparse else tensor).values())
    elif tensor.numel() > _PIECE:
        for part in tensor.chunk(2, dim=tensor.shape.index(max(tensor.shape))):
            yield from pieces(part)
    elif tensor.numel() and tensor.dtype in (torch.float64, torch.complex128):
        yield tensor
    elif tensor.numel():
        yield tensor.to(torch.complex64 if tensor.is_complex() else torch.float32)
