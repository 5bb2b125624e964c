"""Suspect the earlier line that took a value out of range, or where its size took off."""

from __future__ import annotations

import math
from collections import defaultdict

from nandiag.causes.lineage import FILLS
from nandiag.causes.phrases import number
from nandiag.diagnosis import Event, Suspect
from nandiag.frames import on_line
from nandiag.suspects.phrases import at_site, is_cured_by_a_wider_type, name_of, sentence
from nandiag.suspects.terms import Step
from nandiag.suspects.walk import Trouble, Walk

_TAKE_OFF = 8.0  # The least factor by which one line must have grown the value.
_SUMS = ("sum", "index_add", "scatter_add", "scatter_reduce", "index_put", "embedding_bag")
_LAYERS = ("addmm", "mm", "convolution")
_LEAST_MASK = 9e3  # -1e4, as bfloat16 rounds it.
_HIDES = "A clamp at the failing line only hides it."


def out_of_range(step: Step, trouble: Trouble, origin: Event) -> Suspect | None:
    """Suspect `step`, which made the troubled value from sound ones."""
    if _is_the_failing_line(step, origin) or not step.terms:
        return None
    given = " and ".join(number(terms.largest.value) for terms in step.terms[:2])
    source = f" from {given}" if step.arguments.elementwise else ""
    wrong, wanted = ("negative", "positive") if trouble == "negative" else ("past 1", "below 1")
    why = f"{name_of(step)}{on_line(step.op.site)} made {number(step.value)}{source}"
    if step.name in _LAYERS:
        bound = "F.softplus" if trouble == "negative" else "torch.tanh or torch.sigmoid"
        remedy = f"Nothing keeps a layer's output {wanted}: pass it through {bound}."
    else:
        remedy = f"Correct this line or what it is given, so that its result stays {wanted}."
    why = sentence(f"{why}: this is where the value first went {wrong}.")
    return at_site("computation", why, f"{remedy} {_HIDES}", step.op.site, origin.step)


def mask_as_value(walk: Walk, origin: Event) -> Suspect | None:
    """Suspect a mask's huge constant, if the failing value is made of it."""
    is_size = bool(walk.links) and all(trouble == "large" for _, trouble in walk.links)
    fill = walk.began_in
    if fill is None or not is_size or fill is walk.steps[0]:
        return None
    numbers = [value for value in fill.arguments.arguments.values() if type(value) in (int, float)]
    is_given = any(math.isclose(value, fill.value, rel_tol=0.01) for value in numbers)
    is_a_mask = fill.name in FILLS and is_given and abs(fill.value) >= _LEAST_MASK
    if not is_a_mask:
        return None
    user = next(step for step in reversed(walk.steps[:-1]) if _takes_it_up(step, walk))
    why = (
        f"{name_of(fill)}{on_line(fill.op.site)} filled in {number(fill.value)} as a mask, and "
        f"{name_of(user)}{on_line(user.op.site)} took it as a real value."
    )
    remedy = (
        "Leave the masked elements out of what follows, and see that no row is masked whole and no "
        "index points at a masked element. A smaller constant only hides it."
    )
    return at_site("computation", sentence(why), remedy, fill.op.site, origin.step)


def _takes_it_up(step: Step, walk: Walk) -> bool:
    """Whether a mask is no mask any more after this op."""
    return step is walk.steps[0] or not step.op.traits.carries


def take_off(walk: Walk, origin: Event) -> Suspect | None:
    """Suspect the line whose ops, taken together, grew the value most."""
    by_line: dict[tuple[object, ...], list[tuple[float, Step]]] = defaultdict(list)
    for step, (_, trouble) in zip(walk.steps[1:], walk.links):
        if trouble == "large" and (gain := _gain(step)):
            site = step.op.site
            by_line[site.file, site.line, site.phase].append((gain, step))
    totals = {line: math.prod(gain for gain, _ in own) for line, own in by_line.items()}
    line = max(totals, key=totals.__getitem__, default=None)
    if line is None or totals[line] < _TAKE_OFF:
        return None
    gain, step = max(by_line[line], key=lambda pair: pair[0])
    if gain < 2 or _is_the_failing_line(step, origin):
        return None
    calls = sum(own > 1.5 and other.name == step.name for own, other in by_line[line])
    why = (
        f"{name_of(step)}{on_line(step.op.site)} made {number(step.value)} from values of up to "
        f"{number(abs(step.value) / gain)}"
    )
    if calls > 1:
        why += (
            f", and {calls} such calls grew the value {number(float(f'{totals[line]:.2g}'))}-fold"
        )
    why = sentence(f"{why}: this is where its size took off.")
    return at_site("computation", why, _remedy(step, walk, origin), step.op.site, origin.step)


def _is_the_failing_line(step: Step, origin: Event) -> bool:
    """Whether it is the line that the origin explains. In a library, lines differ by layer."""
    site = step.op.site
    return (site.file, site.line, site.layer) == (origin.file, origin.line, origin.layer)


def _gain(step: Step) -> float | None:
    """The ratio of the result to its largest operand. None for a constant."""
    sizes = [abs(terms.largest.value) for terms in step.terms]
    if step.name == "div":
        sizes = sizes[:1]
    is_constant = not sizes or (step.op.traits.moves and abs(step.value) not in sizes)
    if is_constant:
        return None
    return abs(step.value) / max(*sizes, 1.0)


def _remedy(step: Step, walk: Walk, origin: Event) -> str:
    if is_cured_by_a_wider_type(walk.steps[0]) and origin.remedy:
        return origin.remedy
    if step.name == "cumsum":
        remedy = "A running sum grows with the length: take differences of it before exp."
    elif step.name in _SUMS:
        remedy = "This sum grows with the number of its terms: divide it by that number."
    elif step.name in ("div", "reciprocal", "rsqrt"):
        remedy = "Keep this line's divisor further from 0."
    elif step.name in ("mm", "bmm"):
        remedy = "Normalise the operands of this product, or scale its result down."
    else:
        remedy = "Keep this line's result small, as by normalising it or what it is given."
    return f"{remedy} {_HIDES}"
