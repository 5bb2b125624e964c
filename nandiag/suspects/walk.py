"""Walk from the culprit's offending operand to the op or the leaf where its trouble began."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from nandiag.suspects.terms import Operand, Step
from nandiag.suspects.values import Values, Written
from nandiag.tape.interpreter import Unrunnable
from nandiag.tensors.stats import REAL, peak_of

# What is wrong with a finite value. "beyond_one" includes 1 itself, and both signs.
Trouble = Literal["large", "tiny", "negative", "beyond_one"]

ORDINARY = 4.0  # No larger value needs explaining,
TINY = 1e-3  # and no value further from 0.
_RARE = 0.35  # The share of a tensor's values up to which they are exceptions.
_MOST_STEPS = 200
_QUOTIENTS = {"div": ("self", "other"), "addcdiv": ("tensor1", "tensor2")}
_UNIT_DOMAIN = ("acos", "asin", "atanh", "erfinv", "logit", "log1p", "special_ndtri")
_CASTS = ("to_copy", "copy")


class Link(NamedTuple):
    """An operand through which the trouble came."""

    operand: Operand
    trouble: Trouble


@dataclass(frozen=True)
class Walk:
    """The ops from the culprit backwards, each with the operand that leads on to the next."""

    steps: list[Step]
    links: list[Link]  # One fewer than the steps if the last op began the trouble.
    ends_in_leaf: bool = False

    @property
    def began_in(self) -> Step | None:
        """The op that made the troubled value from sound ones."""
        return self.steps[-1] if len(self.links) < len(self.steps) else None


def offending_operand(culprit: Step) -> Link | None:
    """The operand to blame. None if no single number is, as for the mean of nothing."""
    if not culprit.arguments.elementwise:
        return _offending_among_many(culprit)
    operands = {terms.name: terms.operand() for terms in culprit.terms}
    if not operands or not all(math.isfinite(operand.value) for operand in operands.values()):
        return None
    if divisor := _tiny_divisor(culprit):
        return Link(divisor, "tiny")
    largest = max(operands.values(), key=lambda operand: abs(operand.value))
    main = operands.get("other" if "xlog" in culprit.name else "self", largest)
    if culprit.name in _UNIT_DOMAIN:
        return Link(main, "beyond_one")
    if math.isinf(culprit.value) and abs(largest.value) > ORDINARY:
        return Link(largest, "large")
    if main.value < 0:
        return Link(main, "negative")
    return Link(main, "tiny") if main.value < TINY else None


def _offending_among_many(culprit: Step) -> Link | None:
    if (variance := running_variance(culprit)) and variance.value <= 0:
        return Link(variance, "negative" if variance.value else "tiny")
    peaks = [peak_of(t) for t in _numbers(culprit).values()]
    # A sum of a few thousand products can overflow from here on.
    can_overflow = math.sqrt(torch.finfo(culprit.result.dtype).max) / 64
    is_large_but_finite = peaks and math.isfinite(sum(peaks)) and max(peaks) >= can_overflow
    if not is_large_but_finite:
        return None
    return _large(culprit) or _largest_anywhere(culprit)


def _numbers(step: Step) -> dict[str, torch.Tensor]:
    """The op's floating-point operands, by name. A mask of 0 and -inf has no size to blame."""
    real = ((n, t) for n, t in step.arguments.tensors.items() if t.dtype in REAL and t.numel())
    return {name: t for name, t in real if not ((t == 0) | (t == -math.inf)).all()}


def _largest_anywhere(step: Step) -> Link | None:
    """The largest element of any operand, for an op whose slopes are unknown or NaN."""
    tensors = _numbers(step)
    name = max(tensors, key=lambda name: peak_of(tensors[name]))
    tensor = tensors[name]
    at = torch.unravel_index(tensor.abs().argmax().cpu(), tensor.shape) if tensor.dim() else ()
    return Link(step.operand(name, tuple(map(int, at))), "large")


def running_variance(step: Step) -> Operand | None:
    """The running variance of the element's channel, if the op normalises by it."""
    given = step.arguments
    if given.get("running_var") is None or given.get("training", "no_training" not in step.name):
        return None
    return step.operand("running_var", step.written.at[1:2]) if len(step.written.at) > 1 else None


def _tiny_divisor(step: Step) -> Operand | None:
    """The divisor, if its smallness does more for the result than the dividend's size."""
    given = step.arguments
    top, bottom = _QUOTIENTS.get(step.name, (None, "self"))
    is_negative_power = step.name == "pow" and given.at("exponent") < 0
    divides = top or is_negative_power or step.name in ("reciprocal", "rsqrt")
    divisor = next((terms.operand() for terms in step.terms if terms.name == bottom), None)
    if divisor is None or not divides:
        return None
    if not top and divisor.value < 0:
        return None
    dividend = max(abs(given.at(top)), 1) if top else 1
    return divisor if abs(divisor.value) < min(TINY, 1 / dividend) else None


def follow(values: Values, first: Step, link: Link | None) -> Walk:
    steps, links = [first], []
    with suppress(Unrunnable):
        while link:
            links.append(link)
            operand, trouble = link
            written = values.writer(steps[-1].written.entry, operand.view, operand.at)
            if written is None:
                return Walk(steps, links, ends_in_leaf=True)
            if len(steps) == _MOST_STEPS:
                break
            steps.append(Step(values, written))
            link = source_of(steps[-1], trouble)
    return Walk(steps, links)


def source_of(step: Step, trouble: Trouble) -> Link | None:
    """The operand that had the result's trouble already. None if this op began it."""
    if trouble == "large":
        return _large(step)
    return _tiny(step) if trouble == "tiny" else _out_of_range(step, trouble)


def only_moves(step: Step) -> bool:
    return step.op.traits.moves or step.name in _CASTS


def _same_value(step: Step) -> Operand | None:
    """For an op that selects or copies: the element that it took, or negated."""
    operands = (terms.largest for terms in step.terms)
    return next((operand for operand in operands if abs(operand.value) == abs(step.value)), None)


def _large(step: Step) -> Link | None:
    if step.op.traits.moves and step.name not in ("sigmoid", "tanh"):
        taken = _same_value(step)
        return Link(taken, "large") if taken else None
    if step.arguments.elementwise and (divisor := _tiny_divisor(step)):
        return Link(divisor, "tiny")
    if (variance := running_variance(step)) and variance.value < TINY:
        return Link(variance, "tiny")
    operands = [terms.largest for terms in step.terms]
    largest = max(operands, key=lambda operand: abs(operand.value), default=None)
    return Link(largest, "large") if largest and ORDINARY < abs(largest.value) < math.inf else None


def _tiny(step: Step) -> Link | None:
    if step.op.traits.moves:
        taken = _same_value(step)
        return Link(taken, "tiny") if taken else None
    tiny = [terms for terms in step.all_terms if terms.values.abs().max() < TINY]
    if step.name in ("add", "sub") and len(tiny) < len(step.all_terms):
        return None
    # Of a layer's operands, the bias has the fewest terms, and is often 0 for good reason.
    widest = max((len(terms.values) for terms in step.all_terms), default=0)
    tiny = [terms for terms in tiny if len(terms.values) == widest]
    if step.name in _QUOTIENTS:
        tiny = [terms for terms in tiny if terms.name != _QUOTIENTS[step.name][1]]
    if not tiny:
        return None
    if step.name in ("add", "sub"):
        return Link(tiny[0].operand(), "tiny")
    smallest = min(tiny, key=lambda terms: float(terms.values.abs().max()))
    return Link(smallest.operand(smallest.values.abs().argmax()), "tiny")


def is_out_of_range(values: torch.Tensor, trouble: Trouble) -> torch.Tensor:
    return values < 0 if trouble == "negative" else values.abs() >= 1


def _out_of_range(step: Step, trouble: Trouble) -> Link | None:
    is_below_zero = step.name == "rsub" and trouble == "negative"
    if is_below_zero and step.arguments.at("other") == 1:
        return Link(step.terms[0].operand(), "beyond_one")  # In 1 - x, x is meant as a fraction.
    for terms in step.terms:
        bad = is_out_of_range(terms.values, trouble)
        is_negated = step.name in ("neg", "rsub") or (step.name, terms.name) == ("sub", "other")
        has_other_sign = trouble == "negative" and is_negated
        if not bad.any() or has_other_sign:
            continue
        # A weight or a difference has either sign in any run. One of a few has gone astray.
        is_rare = is_out_of_range(terms.tensor, trouble).float().mean() <= _RARE
        is_alone = len(step.terms) == 1 and step.arguments.elementwise
        is_to_blame = only_moves(step) or is_rare or is_alone or terms.tensor.numel() == 1
        if is_to_blame:
            worst = (terms.shares.abs().nan_to_num(0) + 1).where(bad, 0).argmax()
            return Link(terms.operand(worst), trouble)
    return None


def writer_past_moves(values: Values, step: Step, operand: Operand) -> Step | None:
    """The op that computed or cast an operand, past those that only moved it."""
    found: Written | None = values.writer(step.written.entry, operand.view, operand.at)
    while found:
        step = Step(values, found)
        taken = _same_value(step) if step.op.traits.moves else None
        if taken is None or step.name in ("sigmoid", "tanh"):
            return step
        found = values.writer(found.entry, taken.view, taken.at)
    return None
