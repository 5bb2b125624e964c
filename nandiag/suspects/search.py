"""Gather the suspects that one tape shows."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from contextlib import suppress

import torch

from nandiag.debugging import swallowing
from nandiag.diagnosis import Event, History, Suspect
from nandiag.suspects import computation, losses, precision
from nandiag.suspects.leaves import Leaves, StateFacts
from nandiag.suspects.terms import Step
from nandiag.suspects.values import Values, Written
from nandiag.suspects.walk import ORDINARY, Walk, follow, offending_operand, source_of
from nandiag.tape.interpreter import Unrunnable
from nandiag.tape.investigate import Findings, undisturbed
from nandiag.tape.ops import Op, Tape
from nandiag.tensors.stats import REAL, first_true
from nandiag.verdict import advice
from nandiag.verdict.evidence import Upstream

log = logging.getLogger(__name__)

# The tape of the ops that computed a constant before training, if one holds this value.
SetupTape = Callable[[float], Tape | None]

_NEVER_USED = ("unselected_branch",)  # The script meant to discard such a value.


def search(
    tape: Tape, findings: Findings, facts: StateFacts, history: History | None, setup: SetupTape
) -> Upstream | None:
    """Find the tape's suspects; None if the origin is no op on it. An error costs only these."""
    origin = findings.fault.origin if findings.fault else None
    if origin is None or findings.entry is None or origin.element is None:
        return None
    origin = advice.fitted(origin)
    device = torch.device("cpu") if findings.moved_to_cpu else None
    with (
        swallowing(log, "the search for suspects", expected=False),
        suppress(Unrunnable),
        undisturbed(tape, device),
    ):
        values = Values(tape, device)
        culprit = _culprit(values, findings.entry, origin)
        if culprit is None:
            return None
        if origin.cause in _NEVER_USED:
            return _behind_a_discarded_value(values, findings.entry, origin)
        leaves = Leaves(values, culprit, origin, facts)
        return _search(values, culprit, origin, leaves, history, setup)
    return None


def _culprit(values: Values, entry: int, origin: Event) -> Step | None:
    at = origin.element or ()
    for output, result in enumerate(values.call(entry).outputs):
        fits = result.dtype in REAL and origin.output and result.shape == origin.output.shape
        if fits and not result[at].isfinite():
            return Step(values, Written(entry, output, at))
    return None


def _behind_a_discarded_value(values: Values, entry: int, origin: Event) -> Upstream | None:
    """Suspect a rounding that made the forward value non-finite. No other cause of it matters."""
    forward = values.op(entry).forward
    culprit = None if forward is None else _culprit(values, forward, origin)
    walk = follow(values, culprit, offending_operand(culprit)) if culprit else None
    found = _rounding(values, walk, origin) if walk else None
    return Upstream("value", suspects=(found,)) if found else None


def _search(
    values: Values,
    culprit: Step,
    origin: Event,
    leaves: Leaves,
    history: History | None,
    setup: SetupTape,
) -> Upstream:
    walk = follow(values, culprit, offending_operand(culprit))
    # An optimizer's moments start at 0, and its epsilon is there for that.
    if not walk.links or (origin.phase, walk.links[0].trouble) == ("optimizer", "tiny"):
        return Upstream("neither")
    is_size = any(trouble == "large" for _, trouble in walk.links) or _has_saturated(walk)
    of_setup = [
        leaves.never_initialised(),
        *losses.suspects(Values(values.tape, values.device), history),
    ]
    mask = computation.mask_as_value(walk, origin)
    if mask:
        return Upstream("neither", suspects=(mask,))
    found = [leaves.outlier() if is_size else None]
    if walk.ends_in_leaf and not found[0]:
        found.append(_in_setup(walk, origin, setup) or leaves.at_the_end_of(walk))
    found.append(_among_the_ops(values, walk, origin))
    return Upstream(
        "size" if is_size else "value",
        tuple(filter(None, of_setup)),
        () if of_setup[0] else tuple(filter(None, found)),
        is_from_weights=is_size or _is_from_state(values, walk),
    )


def _is_from_state(values: Values, walk: Walk) -> bool:
    """Whether a weight or other state went into the culprit's offending operand."""
    operand = walk.links[0].operand
    writer = values.writer(walk.steps[0].written.entry, operand.view, operand.at)
    views = [operand.view]
    for op in map(values.op, values.ancestors(writer.entry) if writer else ()):
        views += () if op.traits.shape_only else op.reads
    leaves = (values.tape.leaves.get(view.storage) for view in views)
    return any(leaf and (leaf.from_model or leaf.arrival.phase == "state") for leaf in leaves)


def _has_saturated(walk: Walk) -> bool:
    """Whether a 0 came from large values, as from exp of a very negative one."""
    step = walk.began_in
    if step is None or step.name not in ("exp", "softmax", "sigmoid"):
        return False
    return any(terms.values.abs().max() > ORDINARY for terms in step.all_terms)


def _rounding(values: Values, walk: Walk, origin: Event) -> Suspect | None:
    if any(trouble != "large" for _, trouble in walk.links):
        with suppress(Unrunnable, TypeError):  # Some devices have no float64.
            wide = Values(values.tape, values.device, torch.float64)
            return precision.suspect(values, wide, walk, origin)
    return None


def _among_the_ops(values: Values, walk: Walk, origin: Event) -> Suspect | None:
    if found := _rounding(values, walk, origin):
        return found
    first, last = walk.links[0].trouble, walk.links[-1].trouble
    if first == "large":
        return computation.take_off(walk, origin)
    is_out_of_range = last in ("negative", "beyond_one")
    is_bad_input = is_out_of_range and origin.phase != "backward"
    if walk.began_in and is_bad_input:
        return computation.out_of_range(walk.began_in, last, origin)
    return None


def _in_setup(walk: Walk, origin: Event, setup: SetupTape) -> Suspect | None:
    """Go on among the ops that made a constant, such as a schedule, before the first step."""
    operand, trouble = walk.links[-1]
    tape = setup(operand.value) if abs(operand.value) not in (0, 1, math.inf) else None
    if tape is None:
        return None
    values, entry = Values(tape, torch.device("cpu")), len(tape.entries) - 1
    assert isinstance(tape.entries[entry], Op)
    at = first_true(values.call(entry).outputs[0] == operand.value)
    step = Step(values, Written(entry, 0, at))
    earlier = follow(values, step, source_of(step, trouble))
    joined = Walk([walk.steps[0], *earlier.steps], [walk.links[-1], *earlier.links])
    return _among_the_ops(values, joined, origin)
