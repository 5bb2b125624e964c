"""Backward faults of functions whose forward value was fine, or was thrown away."""

from __future__ import annotations

import cmath
import math

from nandiag.causes.failing_op import FailingOp
from nandiag.causes.formula import formula
from nandiag.causes.lineage import blame, came_from, is_masked_later, on_line, selection_behind
from nandiag.causes.phrases import dtype_name, epsilon, is_narrow, limit, margin, number
from nandiag.causes.registry import Family, Finding

rule = Family()

_SAFE_INPUT = "Mask the input as well as the result: f(torch.where(mask, x, 1.0))."
_NORMS = ("hypot", "norm", "linalgvectornorm", "std", "stdmean", "dist")
# The argument near whose 0 each function is steep.
_STEEP = dict.fromkeys(("reciprocal", "log", "rsqrt", "pow"), "self") | {"div": "other"}


@rule("unselected_branch", "mul")
def zero_gradient_of_unselected_branch(op: FailingOp) -> Finding:
    if op.phase != "backward":
        return None
    for zero, other in (("self", "other"), ("other", "self")):
        is_zero_times_inf = op.at(zero) == 0 and cmath.isinf(op.at(other))
        if is_zero_times_inf and (selection := selection_behind(op, zero)):
            return (
                f"The mask{on_line(selection)} did not select this branch{op.where}, but its "
                f"backward still runs, and multiplies the gradient 0 by {number(op.at(other))}.",
                _SAFE_INPUT,
            )
    return None


@rule("unselected_branch")
def discarded_forward_value(op: FailingOp) -> Finding:
    # Had the forward value gone on to do harm, it would be the origin, and this op would not.
    forward = op.forward
    if not (forward and forward.elementwise and op.elementwise and op.born_here):
        return None
    if cmath.isfinite(result := forward.pick(forward.operation.outputs[0])):
        return None
    numerators = (0, forward.at("self")) if forward.name == "div" else (0,)
    if op.name == "div" and op.at("self") not in numerators:
        return None  # A gradient other than 0 arrived, so the value was used.
    was = f"{formula(forward)}{op.where} was {number(result)} in the forward pass"
    if is_masked_later(op):
        why = f"{was}; a mask discards it, but the backward pass still computes {formula(op)}."
        return why, _SAFE_INPUT
    return (
        f"{was}. The loss stayed finite, but the backward pass computes {formula(op)}.",
        "Keep that forward value finite, by keeping this line's operands in range.",
    )


@rule("sqrt_gradient_at_zero", "div")
def sqrt_at_zero(op: FailingOp) -> Finding:
    if op.node != "sqrt" or op.at("other") != 0:
        return None
    why = (
        f"The input of sqrt{op.where} is 0, where its slope is infinite: the backward pass "
        f"computes {formula(op)}"
    )
    remedy = f"Add an epsilon under the root: (x + {epsilon(op.dtype)}).sqrt()."
    return blame(op.forward, "self", "the input", why, remedy)


@rule("pow_gradient_at_zero", "pow")
def pow_at_zero(op: FailingOp) -> Finding:
    is_root_of_zero = op.node == "pow" and op.at("self") == 0 and -1 < op.at("exponent") < 0
    if not is_root_of_zero:
        return None
    power = number(op.at("exponent") + 1)
    why = f"The base of x ** {power}{op.where} is 0, where a power below 1 has an infinite slope"
    remedy = f"Keep the base above 0 before the power: x.clamp(min={epsilon(op.dtype)})."
    return blame(op.forward, "self", "the base", why, remedy)


@rule("exponent_gradient_of_negative_base", "log")
def exponent_of_negative_base(op: FailingOp) -> Finding:
    if op.node != "pow" or not op.at("self") < 0:
        return None
    return (
        f"The gradient of a power's exponent needs the log of its base, which{op.where} is "
        f"{number(op.at('self'))}{came_from(op.forward, 'self', 'the base')}.",
        f"Keep the base above 0: x.clamp(min={epsilon(op.dtype)}) ** p.",
    )


@rule("inverse_trig_gradient_at_edge", "rsqrt")
def inverse_trig_at_edge(op: FailingOp) -> Finding:
    if op.node not in ("acos", "asin", "acosh") or op.at("self") != 0:
        return None
    edge = number(op.forward.at("self")) if op.forward else "at the end of its domain"
    why = f"The input of {op.node}{op.where} is {edge}, where its slope is infinite"
    gap = margin(op.dtype)
    bounds = f"min=1 + {gap}" if op.node == "acosh" else f"-1 + {gap}, 1 - {gap}"
    remedy = f"Clamp short of the edge: x.clamp({bounds}).{op.node}()."
    return blame(op.forward, "self", "the input", why, remedy)


@rule("norm_gradient_at_zero", "div", "pow")
def norm_at_zero(op: FailingOp) -> Finding:
    if op.node not in _NORMS or op.at("other" if op.name == "div" else "self") != 0:
        return None
    name = "norm" if "norm" in op.node else op.node
    return (
        f"{name} has no slope at 0: the backward pass computes {formula(op)}{op.where}"
        f"{came_from(op.forward, 'self', 'the input')}.",
        f"Move the input off 0 by adding {epsilon(op.dtype)} to it.",
    )


@rule("angle_gradient_at_zero", "reciprocal", "div")
def angle_at_zero(op: FailingOp) -> Finding:
    if op.node not in ("atan2", "angle") or not op.born_here:
        return None
    squared = abs(op.at("other" if op.name == "div" else "self"))
    return (
        f"The slope of {op.node} divides by the squared distance from the origin, which"
        f"{op.where} is {number(squared)}{came_from(op.forward, 'self', 'the input')}.",
        "Replace points at the origin first: torch.where(magnitude < 1e-6, 1.0, x).",
    )


@rule("xlogy_gradient_at_zero", "div")
def xlogy_at_zero(op: FailingOp) -> Finding:
    if op.node != "xlogy" or not op.at("self") == op.at("other") == 0:
        return None
    return (
        f"x × log(y){op.where}, as in kl_div's target, is 0 at x = y = 0, but its slope x / y is "
        f"0 / 0{came_from(op.forward, 'other', 'y')}.",
        f"Detach the target, or clamp it with y.clamp(min={epsilon(op.dtype)}).",
    )


@rule("steep_gradient_near_zero", "div", "mul", "pow")
def steep_near_zero(op: FailingOp) -> Finding:
    if not (op.forward and op.node in _STEEP and op.is_new_inf):
        return None
    name, least = _STEEP[op.node], _gentle(op)
    if not 0 < abs(op.forward.at(name)) < float(least):
        return None
    if op.node == "pow" and op.forward.at("exponent") >= 1:
        return None
    return (
        f"{formula(op.forward)}{op.where} is finite, but its slope is so steep that "
        f"{formula(op)} in the backward pass exceeds {limit(op.dtype)}"
        f"{came_from(op.forward, name, number(op.forward.at(name)))}.",
        f"Keep that value further from 0: x.clamp(min={least}).",
    )


def _gentle(op: FailingOp) -> str:
    """The least x for which 1 / x² fits the dtype."""
    return "1e-2" if is_narrow(op.dtype) else "1e-8"


@rule("steep_gradient_near_zero", "binary_cross_entropy_backward")
def saturated_cross_entropy(op: FailingOp) -> Finding:
    probability = op.at("self")
    if not op.born_here or probability * (1 - probability) > 1e-3:
        return None
    return (
        f"The probability{op.where} is {number(probability)} and its target "
        f"{number(op.at('target'))}, so the slope of the cross-entropy, which divides by "
        f"p × (1 - p), does not fit {dtype_name(op.dtype)}.",
        "Use binary_cross_entropy_with_logits on the logits.",
    )


@rule("logsumexp_gradient_of_masked_row", "sub")
def logsumexp_of_masked_row(op: FailingOp) -> Finding:
    if op.node not in ("logsumexp", "logaddexp", "logaddexp2", "logcumsumexp"):
        return None
    if not op.at("self") == op.at("other") == -math.inf:
        return None
    return (
        f"Every input of {op.node}{op.where} is -Inf, so its result is too, and the backward "
        "pass computes -Inf - (-Inf).",
        "Stand for log(0) with a finite number, such as -1e4, instead of -inf.",
    )
