"""The operands and the result of the offending op, as plain data for the report."""

from __future__ import annotations

import cmath
import logging
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from nandiag.causes.failing_op import FailingOp
from nandiag.causes.phrases import number
from nandiag.causes.summary import summarise
from nandiag.debugging import swallowing
from nandiag.diagnosis import TensorSummary

log = logging.getLogger(__name__)

_NEUTRAL = ("alpha", "beta", "value")  # Factors that say nothing while they are 1.


def inputs(op: FailingOp) -> Iterator[TensorSummary]:
    for name, value in op.arguments.items():
        key = op.keys[name]
        if isinstance(value, Tensor):
            yield _with_value(op, key, value) if op.elementwise else summarise(key, value)
        elif _matters(op, name, value):
            nan = cmath.isnan(value)
            inf = cmath.isinf(value) and not nan
            size = None if nan or inf else float(abs(value))
            kind = next(t.__name__ for t in (int, float, complex) if isinstance(value, t))
            yield TensorSummary(key, (), kind, int(nan), int(inf), size, number(value))


def output(op: FailingOp) -> TensorSummary:
    return _with_value(op, "output", op.scene.output)


def _matters(op: FailingOp, name: str, value: object) -> bool:
    # An integer is an operand of an elementwise op, and a dimension or a code of any other.
    numeric = isinstance(value, float | complex) or (op.elementwise and type(value) is int)
    return numeric and not (name in _NEUTRAL and value == 1)


def _with_value(op: FailingOp, name: str, tensor: Tensor) -> TensorSummary:
    summary = summarise(name, tensor)
    with swallowing(log, f"reading the element of {name}"):
        return replace(summary, value=number(op.pick(tensor)))
    return summary
