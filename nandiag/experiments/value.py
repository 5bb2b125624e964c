"""Try the epsilon, bound or mask constant that a remedy would name, until a number works."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from nandiag.diagnosis import Cure
from nandiag.experiments import constants, guards
from nandiag.experiments.bench import Bench
from nandiag.experiments.edits import Edit, Ladder
from nandiag.experiments.sites import is_in_custom_backward

_NEAR = 8  # Ops before the culprit, among which a guard may belong.
_MOST_LADDERS = 5
_STRICTNESS = 10.0  # For a guard that moves values far, and yet is to count as a cure.


def experiment(bench: Bench) -> None:
    for ladder in itertools.islice(filter(None, _ladders(bench)), _MOST_LADDERS):
        for edit in ladder:
            if _works(bench, edit):
                break
        if bench.cure:
            return


def _ladders(bench: Bench) -> Iterator[Ladder]:
    """Each edit with its numbers from the least up. A number that the script has comes first."""
    is_custom = is_in_custom_backward(bench.culprit)
    target = bench.subject.entry if is_custom else bench.forward
    ancestors = bench.values.ancestors(target)
    yield constants.of_masks(bench, ancestors)
    own = list(guards.of_op(bench, target))
    has_a_singular_point = own or bench.values.op(target).traits.pointwise
    for entry in ancestors[: _NEAR if has_a_singular_point else 1]:
        yield constants.of_op(bench, entry)
    yield from own
    for entry in ancestors[1:_NEAR] if own else ():  # A root before a division has a slope too.
        yield from guards.of_op(bench, entry)


def _works(bench: Bench, edit: Edit) -> bool:
    run = bench.attempt("value", f"{edit.change}: {edit.code}", edit.apply)
    if run is None:
        return False
    is_exact = bench.is_finite_in_float64 and bench.agrees(run, _STRICTNESS)
    hides = edit.hides() and not (is_exact or _is_discarded(bench))
    return bench.offer(Cure("value", edit.change, edit.code, hides=hides), run)


def _is_discarded(bench: Bench) -> bool:
    """Whether the script throws the failing value away, so that any number will do for it."""
    events = bench.subject.origin, bench.subject.first_nan
    return any(event and event.cause == "unselected_branch" for event in events)
