"""Counting what a tensor holds, without a copy of the whole."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from nandiag.causes.phrases import dtype_name
from nandiag.diagnosis import TensorSummary

_PIECE = 1 << 22  # Elements. The masks and casts of one piece are all the memory that this takes.


def summarise(name: str, tensor: Tensor) -> TensorSummary:
    """Describe a tensor. One whose values cannot be read gets its shape and dtype alone."""
    summary = TensorSummary(name, (), dtype_name(tensor.dtype))
    with contextlib.suppress(Exception):
        summary = replace(summary, shape=tuple(map(int, tensor.shape)))
    with contextlib.suppress(Exception):
        nan, inf, peaks = 0, 0, []
        for piece in pieces(tensor):
            nans, finite = piece.isnan(), piece.isfinite()
            nan += int(nans.sum())
            inf += int((~finite & ~nans).sum())
            if finite.any():
                peaks.append(float(piece.masked_fill(~finite, 0).abs().max()))
        summary = replace(summary, nan=nan, inf=inf, largest=max(peaks, default=None))
    return summary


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
    elif tensor.numel():
        wide = tensor.is_complex() or tensor.dtype == torch.float64
        yield tensor if wide else tensor.float()


def is_finite(tensor: Tensor) -> bool:
    return all(piece.isfinite().all() for piece in pieces(tensor))


def largest(tensor: Tensor) -> float:
    return summarise("", tensor).largest or 0.0


def total(tensor: Tensor, power: float = 1) -> float:
    """The sum of the values, or of their magnitudes to a power, in float64."""
    parts = (piece.cpu().double() for piece in pieces(tensor))  # MPS has no float64.
    return sum(float((part if power == 1 else part.abs() ** power).sum()) for part in parts)
