"""Denominators of 0."""

from __future__ import annotations

import cmath

from nandiag.causes.failing_op import FailingOp
from nandiag.causes.formula import formula
from nandiag.causes.lineage import blame, maker
from nandiag.causes.phrases import epsilon
from nandiag.causes.registry import Family, Finding

rule = Family()

_QUOTIENTS = dict.fromkeys(("div", "floor_divide", "remainder", "fmod"), ("self", "other")) | {
    "addcdiv": ("tensor1", "tensor2")
}


@rule("zero_over_zero", *_QUOTIENTS)
def zero_over_zero(op: FailingOp) -> Finding:
    top, bottom = _QUOTIENTS[op.name]
    return _by_zero(op, bottom) if op.at(top) == 0 == op.at(bottom) else None


@rule("division_by_zero", *_QUOTIENTS)
def division_by_zero(op: FailingOp) -> Finding:
    top, bottom = _QUOTIENTS[op.name]
    return _by_zero(op, bottom) if cmath.isfinite(op.at(top)) and op.at(bottom) == 0 else None


@rule("division_by_zero", "reciprocal")
def reciprocal_of_zero(op: FailingOp) -> Finding:
    return _by_zero(op, "self") if op.at("self") == 0 else None


@rule("division_by_zero", "rsqrt", "pow")
def negative_power_of_zero(op: FailingOp) -> Finding:
    divides_by_zero = op.at("self") == 0 and (op.name != "pow" or op.at("exponent") < 0)
    if not divides_by_zero:
        return None
    remedy = (
        "Leave out the elements whose base is 0, or keep it well above 0. A clamp at a tiny "
        "epsilon only turns the Inf into a huge number."
    )
    return blame(op, "self", "the 0", f"{formula(op)}{op.where} divides by 0", remedy)


def _by_zero(op: FailingOp, name: str) -> Finding:
    source, eps = maker(op, name), epsilon(op.dtype)
    made_by = source.name if source else None
    if name not in op.tensors:
        remedy = "Keep that Python number above 0, or skip this term when it is 0."
    elif not (op[name].is_floating_point() or op[name].is_complex()):
        remedy = "Skip this term where its integer divisor is 0, or clamp that to at least 1."
    elif made_by in ("linalg_vector_norm", "norm", "abs"):
        remedy = f"Clamp the magnitude, as F.normalize does: x / magnitude.clamp(min={eps})."
    elif made_by == "sqrt":  # An epsilon after the root would leave its slope at 0 infinite.
        remedy = f"Add an epsilon under the root, not after it: x / (s + {eps}).sqrt()."
    elif made_by == "std":
        remedy = f"Constant values have no spread: divide by (std + {eps})."
    elif op.kind == "inf":
        remedy = (
            "Skip this term where the denominator is 0, or find out why it is. An epsilon only "
            "turns the Inf into a huge number."
        )
    else:
        remedy = (
            f"Keep the denominator away from 0: x / (d + {eps}). That gives 0 here, so it only "
            "hides the fault if the limit is another number, as for sin(x) / x."
        )
    return blame(op, name, "the denominator", f"{formula(op)}{op.where}", remedy)
