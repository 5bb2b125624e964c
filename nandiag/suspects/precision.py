"""Suspect an op that rounding made wrong: in float64, the same ops give a sound value."""

from __future__ import annotations

import math

import torch

from nandiag.causes.phrases import dtype_name, epsilon, is_narrow, margin, number
from nandiag.diagnosis import Event, Suspect
from nandiag.frames import on_line
from nandiag.suspects.phrases import at_site, name_of, sentence
from nandiag.suspects.terms import Operand, Step
from nandiag.suspects.values import Values
from nandiag.suspects.walk import TINY, Trouble, Walk, writer_past_moves

_POSITIVE = ("exp", "softmax", "sigmoid", "softplus")
_PRODUCTS = ("prod", "cumprod")
_NOISE_IN_FLOAT64 = 1e-13  # Relative to the operands of a difference.


def suspect(values: Values, wide: Values, walk: Walk, origin: Event) -> Suspect | None:
    """Suspect the op where rounding began the trouble. `wide` runs the same tape in float64."""
    lost = None
    for step, (_, trouble) in zip(walk.steps[1:], walk.links):
        if trouble != "large" and _is_wrong(step, _exact(wide, step), trouble):
            lost = step, trouble
        elif lost:
            break
    if lost is None:
        return None
    step, trouble = lost
    exact = _exact(wide, step)
    gave = number(step.value)
    gave += "" if gave == number(exact) else f", where float64 gives {number(exact)}"
    operands = sorted((terms.largest for terms in step.terms), key=lambda o: -abs(o.value))
    rounding = step if _narrows(step) else _rounded_before(values, wide, step, operands[:2])
    if rounding:
        why, remedy = _rounding(rounding, _exact(wide, rounding))
        if rounding is not step:
            why += f", so {name_of(step)}{on_line(step.op.site)} gave {gave}"
        return at_site("precision", f"{why}.", remedy, rounding.op.site, origin.step)
    subject = f"In {dtype_name(step.result.dtype)}, {name_of(step)}{on_line(step.op.site)}"
    if trouble != "tiny" and _distance(exact, trouble) < 1e-3 * _distance(step.value, trouble):
        eps, gap = epsilon(step.result.dtype), margin(step.result.dtype)
        edge = f"min={eps}" if trouble == "negative" else f"-1 + {gap}, 1 - {gap}"
        why = f"{subject} gave {gave}: rounding took it over the edge."
        remedy = f"The exact value lies on the edge, so here a clamp is the cure: x.clamp({edge})."
    elif step.name in ("add", "sub", "rsub", "sum", "addmm") and abs(operands[0].value) > TINY:
        why = f"{subject} cancelled numbers near {number(abs(operands[0].value))} and gave {gave}."
        remedy = (
            "Avoid the difference of two large numbers, as by subtracting the mean before "
            "squaring, or compute it and all that feeds it in float64. A clamp only hides it."
        )
    else:
        why = f"{subject} {'underflowed to' if trouble == 'tiny' else 'gave'} {gave}."
        remedy = _against_underflow(step, origin)
    return at_site("precision", why, remedy, step.op.site, origin.step)


def _exact(wide: Values, step: Step) -> float:
    entry, output, at = step.written
    return float(wide.call(entry).outputs[output][at])


def _distance(value: float, trouble: Trouble) -> float:
    """How far the value is from the point at which the trouble begins."""
    return abs(abs(value) - 1) if trouble == "beyond_one" else abs(value)


def _is_wrong(step: Step, exact: float, trouble: Trouble) -> bool:
    if not math.isfinite(exact):
        return False
    if trouble == "tiny":
        is_never_zero = step.name in _POSITIVE or (step.name in _PRODUCTS and exact != 0)
        if is_never_zero and step.value**2 < torch.finfo(step.result.dtype).tiny:
            return True
        is_difference = step.name in ("add", "sub", "rsub")
        scale = max((abs(t.largest.value) for t in step.terms), default=0) if is_difference else 0
        return abs(exact) > max(10 * abs(step.value), _NOISE_IN_FLOAT64 * scale)
    is_sound = exact >= 0 if trouble == "negative" else abs(exact) < 1
    return is_sound or _distance(exact, trouble) < 1e-3 * _distance(step.value, trouble)


def _narrows(step: Step) -> bool:
    if step.name not in ("to_copy", "copy") or not step.terms:
        return False
    return step.terms[-1].view.dtype.itemsize > step.result.dtype.itemsize


def _rounded_before(
    values: Values, wide: Values, step: Step, operands: list[Operand]
) -> Step | None:
    """A cast that lost the operands' digits, or an op whose result was rounded to exactly 1."""
    for operand in operands:
        writer = writer_past_moves(values, step, operand)
        if writer is None or writer.value == _exact(wide, writer):
            continue
        was_rounded_to_one = len(operands) == 1 and abs(writer.value) == 1
        if _narrows(writer) or was_rounded_to_one:
            return writer
    return None


def _rounding(step: Step, exact: float) -> tuple[str, str]:
    dtype, place = dtype_name(step.result.dtype), on_line(step.op.site)
    change = f"{number(exact)} to {number(step.value)}"
    if _narrows(step):
        wider = dtype_name(step.terms[-1].view.dtype)
        return (
            f"The cast to {dtype}{place} rounded {change}",
            f"Keep these values in {wider} until after the line that fails, and cast its result.",
        )
    why = sentence(f"{name_of(step)}{place} rounded {change} in {dtype}")
    if step.name in ("sigmoid", "softmax"):
        return why, "Work on the logits: log(1 - sigmoid(x)) is F.logsigmoid(-x)."
    wider = "float32" if step.result.dtype.itemsize < 4 else "float64"
    return why, f"Compute the distance from 1 directly, as with expm1 or log1p, or use {wider}."


def _against_underflow(step: Step, origin: Event) -> str:
    is_log_of_probability = step.name in ("softmax", "sigmoid") and origin.cause == "log_of_zero"
    if is_log_of_probability and origin.remedy:
        return origin.remedy
    if is_narrow(step.result.dtype):
        return "Compute this line and those that use its result in float32."
    return (
        "Keep this quantity as its logarithm, as log_softmax and logsumexp do, or subtract the "
        "largest exponent first. An epsilon only hides it."
    )
