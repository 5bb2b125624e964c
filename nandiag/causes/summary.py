"""What the rules and the report say of a whole tensor."""

from __future__ import annotations

import logging
from dataclasses import replace

from torch import Tensor

from nandiag.causes.phrases import dtype_name
from nandiag.debugging import swallowing
from nandiag.diagnosis import TensorSummary
from nandiag.tensors.counting import pieces, tally

log = logging.getLogger(__name__)


def summarise(name: str, tensor: Tensor) -> TensorSummary:
    """Describe a tensor. One whose values cannot be read gets its shape and dtype alone."""
    summary = TensorSummary(name, (), dtype_name(tensor.dtype))
    with swallowing(log, f"reading the shape of {name}"):
        summary = replace(summary, shape=tuple(map(int, tensor.shape)))
    with swallowing(log, f"counting the values of {name}"):
        return replace(summary, **tally(tensor)._asdict())
    return summary


def is_finite(tensor: Tensor) -> bool:
    return all(piece.isfinite().all() for piece in pieces(tensor))


def largest(tensor: Tensor) -> float:
    return summarise("", tensor).largest or 0.0


def total(tensor: Tensor, power: float = 1) -> float:
    """The sum of the values, or of their magnitudes to a power, in float64."""
    parts = (piece.cpu().double() for piece in pieces(tensor))  # MPS has no float64.
    return sum(float((part if power == 1 else part.abs() ** power).sum()) for part in parts)
