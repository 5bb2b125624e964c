"""What becomes of an Inf that an op is given."""

from __future__ import annotations

import cmath
import math

import torch

from nandiag.causes.failing_op import FailingOp
from nandiag.causes.formula import formula
from nandiag.causes.lineage import came_from, mask_behind, on_line
from nandiag.causes.phrases import mask_value, number
from nandiag.causes.products import FACTORS, bias, row_and_column
from nandiag.causes.registry import Family, Finding
from nandiag.causes.rerun import rerun
from nandiag.causes.summary import summarise
from nandiag.tensors.counting import pieces
from nandiag.words import count

rule = Family()


def _finding(op: FailingOp, name: str, why: str) -> Finding:
    """Say where the Inf in an argument came from, and how to do without it."""
    finite = mask_value(op.dtype)
    if name not in op.tensors:
        return (
            f"{why}; the Inf is a Python number.",
            f"Apply a mask with masked_fill, or use a finite number such as {finite}.",
        )
    if mask := mask_behind(op, name):
        return (
            f"{why}; an infinite constant was filled in{on_line(mask)}.",
            f"Fill with a finite number such as {finite}, or leave the masked elements out.",
        )
    mask_hint = f"; if it is a mask, use {finite} instead" if op.phase == "forward" else ""
    return (
        f"{why}{came_from(op, name, 'the Inf')}.",
        f"Remove the Inf where it arises{mask_hint}.",
    )


def _infinite(op: FailingOp) -> str | None:
    """The first argument with an Inf that can have reached the element."""
    if op.elementwise:
        return next((name for name, v in op.numbers.items() if cmath.isinf(v)), None)
    return next((name for name, t in op.tensors.items() if summarise("", t).inf), None)


@rule("zero_times_inf", "mul", "addcmul", "add", "sub")
def zero_times_inf(op: FailingOp) -> Finding:
    factors = {"mul": ("self", "other"), "addcmul": ("tensor1", "tensor2")}
    pair = factors.get(op.name, ("alpha", "other"))
    for zero, other in (pair, pair[::-1]):
        is_zero = zero in op.arguments and op.at(zero) == 0
        if is_zero and cmath.isinf(op.at(other)):
            return _finding(op, other, f"{formula(op)}{op.where} is NaN")
    return None


@rule("zero_times_inf", *FACTORS)
def zero_times_inf_in_product(op: FailingOp) -> Finding:
    row, column = row_and_column(op)
    for name, infinite, zero in zip(FACTORS[op.name], (row, column), (column, row)):
        terms = (infinite.isinf() & (zero == 0)).nonzero()
        if len(terms):
            k = int(terms[0])
            why = f"Term {k} of the dot product{op.where} is 0 × {number(float(infinite[k]))}"
            return _finding(op, name, why)
    return None


@rule("inf_minus_inf", "add", "sub", "rsub", "addcmul")
def inf_minus_inf(op: FailingOp) -> Finding:
    name = _infinite(op)
    if op.kind != "nan" or name is None or any(map(cmath.isnan, op.numbers.values())):
        return None
    return _finding(op, name, f"{formula(op)}{op.where} subtracts one Inf from another")


@rule("inf_minus_inf", "sum", "mean", "nansum", "cumsum")
def sum_of_opposite_infinities(op: FailingOp) -> Finding:
    above = sum(int((piece == math.inf).sum()) for piece in pieces(op.lane))
    below = sum(int((piece == -math.inf).sum()) for piece in pieces(op.lane))
    has_both_signs = above and below
    if op.kind != "nan" or not has_both_signs:
        return None
    why = f"The {op.name}{op.where} adds up {above:,} Inf and {below:,} -Inf"
    return _finding(op, "self", why)


@rule("inf_minus_inf", *FACTORS)
def product_of_opposite_infinities(op: FailingOp) -> Finding:
    row, column = row_and_column(op)
    terms = torch.cat([row * column, row.new_tensor([bias(op)])])
    above, below = int((terms == math.inf).sum()), int((terms == -math.inf).sum())
    has_both_signs = above and below
    if op.kind != "nan" or not has_both_signs:
        return None
    why = f"The dot product{op.where} adds up {above:,} Inf and {below:,} -Inf"
    return _finding(op, FACTORS[op.name][0 if row.isinf().any() else 1], why)


@rule("inf_minus_inf", "var", "std", "var_mean", "std_mean")
def spread_of_inf(op: FailingOp) -> Finding:
    if op.kind != "nan" or not (infinite := summarise("", op.lane).inf):
        return None
    why = (
        f"The {op.name}{op.where} takes in {count(infinite, 'infinite value')}, so "
        "subtracting the mean computes Inf - Inf"
    )
    return _finding(op, "self", why)


@rule("inf_over_inf", "div", "addcdiv")
def inf_over_inf(op: FailingOp) -> Finding:
    top, bottom = ("self", "other") if op.name == "div" else ("tensor1", "tensor2")
    if not (cmath.isinf(op.at(top)) and cmath.isinf(op.at(bottom))):
        return None
    return _finding(op, top, f"{formula(op)}{op.where} is NaN")


@rule("nan_from_inf")
def nan_from_inf(op: FailingOp) -> Finding:
    if op.kind != "nan" or (name := _infinite(op)) is None:
        return None
    value = rerun(op, without_inf=True)
    if value is None or not cmath.isfinite(value):
        return None
    if op.elementwise:
        return _finding(op, name, f"{formula(op)}{op.where} has no value")
    held = count(summarise("", op[name]).inf, "infinite value")
    return _finding(op, name, f"{op.name} turns the {held} in {name} into NaN{op.where}")


@rule("infinite_operand")
def infinite_operand(op: FailingOp) -> Finding:
    if op.kind != "inf" or (name := _infinite(op)) is None:
        return None
    if op.elementwise:
        return _finding(op, name, f"{formula(op)}{op.where} passes on the Inf it was given")
    value = rerun(op, without_inf=True)
    if value is not None and not abs(value) <= torch.finfo(op.dtype).max:
        return None  # It would be infinite anyway.
    held = count(summarise("", op[name]).inf, "infinite value")
    return _finding(op, name, f"{op.name} was given {held} in {name}, and passes Inf on")
