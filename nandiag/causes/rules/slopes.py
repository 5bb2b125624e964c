"""Backward faults of functions whose forward value was fine, or was thrown away."""

from __future__ import annotations

import cmath
import math

from nandiag.causes.formula import formula
from nandiag.causes.lineage import blame, came_from, on_line, selection_behind
from nandiag.causes.phrases import dtype_name, epsilon, is_narrow, limit, margin, number
from nandiag.causes.registry import Family, Finding
from nandiag.causes.site import Site

rule = Family()

_SAFE_INPUT = "Mask the input as well as the result: f(torch.where(mask, x, 1.0))."
_NORMS = ("hypot", "norm", "linalgvectornorm", "std", "stdmean", "dist")
# The argument near whose 0 each function is steep.
_STEEP = dict.fromkeys(("reciprocal", "log", "rsqrt", "pow"), "self") | {"div": "other"}


@rule("unselected_branch", "mul")
def zero_gradient_of_unselected_branch(site: Site) -> Finding:
    for zero, other in (("self", "other"), ("other", "self")):
        if site.phase != "backward" or site.at(zero) != 0 or not cmath.isinf(site.at(other)):
            continue
        if selection := selection_behind(site, zero):
            return (
                f"The mask{on_line(selection)} did not select this branch{site.where}, but its "
                f"backward still runs, and multiplies the gradient 0 by {number(site.at(other))}.",
                _SAFE_INPUT,
            )
    return None


@rule("unselected_branch")
def discarded_forward_value(site: Site) -> Finding:
    # Had the forward value gone on to do harm, it would be the origin, and this op would not.
    forward = site.forward
    if not (forward and forward.elementwise and site.elementwise and site.born_here):
        return None
    if cmath.isfinite(result := forward.pick(forward.operation.outputs[0])):
        return None
    numerators = (0, forward.at("self")) if forward.name == "div" else (0,)
    if site.name == "div" and site.at("self") not in numerators:
        return None  # A gradient other than 0 arrived, so the value was used.
    return (
        f"{formula(forward)}{site.where} was {number(result)} in the forward pass; discarding it "
        f"there, as torch.where does, does not stop the backward pass from computing "
        f"{formula(site)}.",
        _SAFE_INPUT,
    )


@rule("sqrt_gradient_at_zero", "div")
def sqrt_at_zero(site: Site) -> Finding:
    if site.node != "sqrt" or site.at("other") != 0:
        return None
    why = (
        f"The input of sqrt{site.where} is 0, where its slope is infinite: the backward pass "
        f"computes {formula(site)}"
    )
    remedy = f"Add an epsilon under the root: (x + {epsilon(site.dtype)}).sqrt()."
    return blame(site.forward, "self", "the input", why, remedy)


@rule("pow_gradient_at_zero", "pow")
def pow_at_zero(site: Site) -> Finding:
    if site.node != "pow" or site.at("self") != 0 or not -1 < site.at("exponent") < 0:
        return None
    power = number(site.at("exponent") + 1)
    why = f"The base of x ** {power}{site.where} is 0, where a power below 1 has an infinite slope"
    remedy = f"Keep the base above 0 before the power: x.clamp(min={epsilon(site.dtype)})."
    return blame(site.forward, "self", "the base", why, remedy)


@rule("exponent_gradient_of_negative_base", "log")
def exponent_of_negative_base(site: Site) -> Finding:
    if site.node != "pow" or not site.at("self") < 0:
        return None
    return (
        f"The gradient of a power's exponent needs the log of its base, which{site.where} is "
        f"{number(site.at('self'))}{came_from(site.forward, 'self', 'the base')}.",
        f"Keep the base above 0: x.clamp(min={epsilon(site.dtype)}) ** p.",
    )


@rule("inverse_trig_gradient_at_edge", "rsqrt")
def inverse_trig_at_edge(site: Site) -> Finding:
    if site.node not in ("acos", "asin", "acosh") or site.at("self") != 0:
        return None
    edge = number(site.forward.at("self")) if site.forward else "at the end of its domain"
    why = f"The input of {site.node}{site.where} is {edge}, where its slope is infinite"
    gap = margin(site.dtype)
    bounds = f"min=1 + {gap}" if site.node == "acosh" else f"-1 + {gap}, 1 - {gap}"
    remedy = f"Clamp short of the edge: x.clamp({bounds}).{site.node}()."
    return blame(site.forward, "self", "the input", why, remedy)


@rule("norm_gradient_at_zero", "div", "pow")
def norm_at_zero(site: Site) -> Finding:
    if site.node not in _NORMS or site.at("other" if site.name == "div" else "self") != 0:
        return None
    name = "norm" if "norm" in site.node else site.node
    return (
        f"{name} has no slope at 0: the backward pass computes {formula(site)}{site.where}"
        f"{came_from(site.forward, 'self', 'the input')}.",
        f"Move the input off 0 by adding {epsilon(site.dtype)} to it.",
    )


@rule("angle_gradient_at_zero", "reciprocal", "div")
def angle_at_zero(site: Site) -> Finding:
    if site.node not in ("atan2", "angle") or not site.born_here:
        return None
    squared = abs(site.at("other" if site.name == "div" else "self"))
    return (
        f"The slope of {site.node} divides by the squared distance from the origin, which"
        f"{site.where} is {number(squared)}{came_from(site.forward, 'self', 'the input')}.",
        "Replace points at the origin first: torch.where(magnitude < 1e-6, 1.0, x).",
    )


@rule("xlogy_gradient_at_zero", "div")
def xlogy_at_zero(site: Site) -> Finding:
    if site.node != "xlogy" or not site.at("self") == site.at("other") == 0:
        return None
    return (
        f"x × log(y){site.where}, as in kl_div's target, is 0 at x = y = 0, but its slope x / y is "
        f"0 / 0{came_from(site.forward, 'other', 'y')}.",
        f"Detach the target, or clamp it with y.clamp(min={epsilon(site.dtype)}).",
    )


@rule("steep_gradient_near_zero", "div", "mul", "pow")
def steep_near_zero(site: Site) -> Finding:
    if not site.forward or site.node not in _STEEP or site.kind != "inf" or not site.born_here:
        return None
    name, least = _STEEP[site.node], _gentle(site)
    if not 0 < abs(site.forward.at(name)) < float(least):
        return None
    if site.node == "pow" and site.forward.at("exponent") >= 1:
        return None
    return (
        f"{formula(site.forward)}{site.where} is finite, but its slope is so steep that "
        f"{formula(site)} in the backward pass exceeds {limit(site.dtype)}"
        f"{came_from(site.forward, name, number(site.forward.at(name)))}.",
        f"Keep that value further from 0: x.clamp(min={least}).",
    )


def _gentle(site: Site) -> str:
    """From here on, 1 / x² fits the dtype."""
    return "1e-2" if is_narrow(site.dtype) else "1e-8"


@rule("steep_gradient_near_zero", "binary_cross_entropy_backward")
def saturated_cross_entropy(site: Site) -> Finding:
    probability = site.at("self")
    if not site.born_here or probability * (1 - probability) > 1e-3:
        return None
    return (
        f"The probability{site.where} is {number(probability)} and its target "
        f"{number(site.at('target'))}, so the slope of the cross-entropy, which divides by "
        f"p × (1 - p), does not fit {dtype_name(site.dtype)}.",
        "Use binary_cross_entropy_with_logits on the logits.",
    )


@rule("logsumexp_gradient_of_masked_row", "sub")
def logsumexp_of_masked_row(site: Site) -> Finding:
    if site.node not in ("logsumexp", "logaddexp", "logaddexp2", "logcumsumexp"):
        return None
    if not site.at("self") == site.at("other") == -math.inf:
        return None
    return (
        f"Every input of {site.node}{site.where} is -Inf, so its result is too, and the backward "
        "pass computes -Inf - (-Inf).",
        "Stand for log(0) with a finite number, such as -1e4, instead of -inf.",
    )
