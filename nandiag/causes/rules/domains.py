"""Functions called outside their domain, or at a pole."""

from __future__ import annotations

import math

import torch

from nandiag.causes.failing_op import FailingOp
from nandiag.causes.formula import formula
from nandiag.causes.lineage import blame, came_from, maker
from nandiag.causes.phrases import epsilon, margin, number
from nandiag.causes.registry import Family, Finding

rule = Family()

# The argument whose log is taken, and what is added to it first.
_LOGS = dict.fromkeys(("log", "log2", "log10"), ("self", 0)) | {
    "log1p": ("self", 1),
    "xlogy": ("other", 0),
    "special_xlog1py": ("other", 1),
}
_DOMAINS = dict.fromkeys(("acos", "asin", "atanh", "erfinv"), (-1, 1)) | {
    "logit": (0, 1),
    "special_ndtri": (0, 1),
    "acosh": (1, math.inf),
}


def _clamp_log(op: FailingOp) -> str:
    least = f"-1 + {margin(op.dtype)}" if _LOGS[op.name][1] else epsilon(op.dtype)
    return f"x.clamp(min={least})"


def _clamp_inside(op: FailingOp) -> str:
    (low, high), gap = _DOMAINS[op.name], margin(op.dtype)
    lower = f"{low} + {gap}" if low else gap
    return f"x.clamp(min={lower})" if math.isinf(high) else f"x.clamp({lower}, {high} - {gap})"


def _is_rounding(op: FailingOp, excess: float) -> bool:
    """Whether a value lies so little outside a domain that rounding can have put it there."""
    return abs(excess) <= min(100 * torch.finfo(op.dtype).eps, 0.02)


def _against_negative(op: FailingOp, value: float, clamp: str) -> str:
    if _is_rounding(op, value):
        return f"It is barely below 0, as from rounding, so clamp it: {clamp}."
    return f"Find out why it is negative, and correct that; {clamp} only hides it."


@rule("log_of_negative", *_LOGS)
def log_of_negative(op: FailingOp) -> Finding:
    name, shift = _LOGS[op.name]
    if not op.at(name) + shift < 0:
        return None
    remedy = _against_negative(op, op.at(name) + shift, _clamp_log(op))
    if op.name == "xlogy" and "kl_div" in op.scene.functions:
        remedy = "kl_div's target must be probabilities; for their logs, pass log_target=True."
    return (
        f"{formula(op)}{op.where} is the log of a negative number{came_from(op, name, 'that')}.",
        remedy,
    )


@rule("log_of_zero", *_LOGS)
def log_of_zero(op: FailingOp) -> Finding:
    name, shift = _LOGS[op.name]
    if op.at(name) + shift != 0:
        return None
    source = maker(op, name)
    if source and source.name == "rsub":  # log(1 - p)
        inner = maker(source, "self")
        source = inner if inner and inner.name == "sigmoid" else None
    remedy = {
        "softmax": "Use log_softmax, which does not underflow, instead of softmax and log.",
        "sigmoid": "Use F.logsigmoid or binary_cross_entropy_with_logits on the logits.",
    }.get(source.name if source and not shift else "")
    remedy = remedy or (
        f"If a 0 is valid here, take the log of {_clamp_log(op)}. If not, find out why it is 0: "
        "the clamp only hides it."
    )
    why = f"{formula(op)}{op.where} is {number(op.pick(op.scene.output))}"
    return blame(op, name, "the argument", why, remedy)


@rule("sqrt_of_negative", "sqrt", "rsqrt")
def sqrt_of_negative(op: FailingOp) -> Finding:
    if not op.at("self") < 0:
        return None
    return (
        f"{formula(op)}{op.where} is the root of a negative number{came_from(op, 'self', 'that')}.",
        _against_negative(op, op.at("self"), f"x.clamp(min={epsilon(op.dtype)}).{op.name}()"),
    )


@rule("fractional_power_of_negative", "pow")
def fractional_power_of_negative(op: FailingOp) -> Finding:
    is_nan_of_negative = op.kind == "nan" and op.at("self") < 0
    if not is_nan_of_negative or op.at("exponent") % 1 == 0:
        return None
    return (
        f"{formula(op)}{op.where} is a fractional power of a negative number"
        f"{came_from(op, 'self', 'the base')}.",
        "Find out why the base is negative. If its sign does not matter, use x.abs(); a clamp "
        "only hides it.",
    )


@rule("outside_domain", *_DOMAINS)
def outside_domain(op: FailingOp) -> Finding:
    low, high = _DOMAINS[op.name]
    if not (op.at("self") < low or op.at("self") > high):
        return None
    return (
        f"{formula(op)}{op.where} is outside the domain [{low}, {number(high)}]"
        f"{came_from(op, 'self', 'the argument')}.",
        f"Clamp the argument: {_clamp_inside(op)}."
        if _is_rounding(op, max(low - op.at("self"), op.at("self") - high))
        else f"Scale the argument into that range; {_clamp_inside(op)} only hides it.",
    )


@rule("function_at_pole", "atanh", "erfinv", "logit", "special_ndtri")
def edge_of_open_domain(op: FailingOp) -> Finding:
    if op.at("self") not in _DOMAINS[op.name]:
        return None
    why = f"{formula(op)}{op.where} is infinite"
    return blame(op, "self", "the argument", why, f"Clamp the argument: {_clamp_inside(op)}.")


@rule("function_at_pole", "lgamma", "digamma", "polygamma")
def gamma_pole(op: FailingOp) -> Finding:
    if op.at("self") > 0 or op.at("self") % 1 != 0:
        return None
    why = f"{formula(op)}{op.where} is at a pole, as are 0 and all negative integers"
    remedy = f"Keep the argument above 0: F.softplus(x) + {epsilon(op.dtype)}."
    return blame(op, "self", "the argument", why, remedy)
