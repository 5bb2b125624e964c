"""How near the ops that can fail come to doing so."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nandiag.compat.tensors import is_dense
from nandiag.diagnosis import Edge
from nandiag.tensors import stats


class RiskyOp(NamedTuple):
    op: str
    edge: Edge
    file: str | None
    line: int | None


def _itself(values: Tensor) -> Tensor:
    return values


def _below_one(values: Tensor) -> Tensor:
    return 1 - values.abs()


# By op: the position of the operand that has an edge, the edge, and each element's distance to it.
_DOMAINS: dict[str, tuple[int, Edge, Callable[[Tensor], Tensor]]] = {
    **dict.fromkeys(("log", "log2", "log10", "sqrt", "rsqrt", "pow"), (0, "0", _itself)),
    **dict.fromkeys(("acos", "asin", "atanh", "erfinv"), (0, "±1", _below_one)),
    "reciprocal": (0, "0", torch.abs),
    "div": (1, "0", torch.abs),
    "log1p": (0, "-1", lambda values: 1 + values),
}
_EXPONENTIALS = frozenset({"exp", "expm1", "cosh", "sinh"})
_GROWING = frozenset({"mm", "bmm", "addmm", "baddbmm", "convolution", "mul", "pow", "sum"})
RISKY = frozenset({*_DOMAINS, *_EXPONENTIALS, *_GROWING})


def of_operand(name: str, args: Sequence[Any]) -> tuple[Edge, Tensor] | None:
    """For an op that is about to run: its edge, and the least distance of an operand to that.

    For an overflow, the distance is the share of the range that is still free. Elements that are
    past the edge already are left out: in a healthy step, the script has dealt with them.
    """
    can_overflow = name in _EXPONENTIALS and _is_measurable(args[0]) and args[0].dtype in stats.REAL
    if can_overflow:
        limit = math.log(torch.finfo(args[0].dtype).max)
        return "overflow", _least(1 - args[0].float() / limit)
    is_safe_power = name == "pow" and not _has_an_edge(args[1])
    if name not in _DOMAINS or is_safe_power:
        return None
    position, edge, distances = _DOMAINS[name]
    if not _is_measurable(args[position]):
        return None
    return edge, _least(distances(args[position].float()))


def of_result(name: str, result: Any) -> Tensor | None:
    """The share of float16's range that an op's result leaves free."""
    can_overflow = name in _GROWING and _is_measurable(result) and result.dtype == torch.float16
    if not can_overflow:
        return None
    return _least(1 - result.float().abs() / torch.finfo(torch.float16).max)


def _least(distances: Tensor) -> Tensor:
    return torch.where(distances > 0, distances, math.inf).amin()


def _has_an_edge(exponent: Any) -> bool:
    return isinstance(exponent, int | float) and (exponent < 0 or exponent % 1 != 0)


def _is_measurable(value: Any) -> bool:
    is_tensor = isinstance(value, Tensor) and is_dense(value)
    return is_tensor and value.numel() > 0 and not value.is_complex()
