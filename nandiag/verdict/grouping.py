"""The verdict of a run that went on after a fault: the first in full, and the rest by origin."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from nandiag.diagnosis import Diagnosis, Fault, with_notes
from nandiag.protocol import RECEIVED

MOST_ORIGINS = 20
_TOO_MANY = f"Faults had more than {MOST_ORIGINS} origins. Those of the others are not listed."


def is_pinned(fault: Fault) -> bool:
    """Whether its origin is known. A rank that only received the value does not know it."""
    return fault.origin is not None and fault.origin.cause != RECEIVED


def origin_key(fault: Fault) -> tuple[object, ...] | None:
    """A key that faults of one origin share, whatever their steps and ranks. None if unknown."""
    origin = fault.origin
    if origin is None or not is_pinned(fault):
        return None
    what = origin.op or origin.tensor
    return origin.phase, origin.model, origin.layer, origin.grad_fn, what, origin.file, origin.line


def faults_of(diagnosis: Diagnosis) -> tuple[Fault, ...]:
    return (diagnosis.fault, *diagnosis.later_faults) if diagnosis.fault else ()


def with_later(diagnosis: Diagnosis, later: Iterable[Fault]) -> Diagnosis:
    """Add later faults. Each raises the count of its origin, or else joins the list."""
    groups = {origin_key(fault): fault for fault in faults_of(diagnosis)}
    for fault in later:
        key = origin_key(fault)
        if key in groups:
            groups[key] = replace(groups[key], count=groups[key].count + fault.count)
        elif len(groups) < MOST_ORIGINS:
            groups[key] = fault
        elif _TOO_MANY not in diagnosis.notes:
            diagnosis = with_notes(diagnosis, _TOO_MANY)
    first, *rest = groups.values()
    return replace(diagnosis, fault=first, later_faults=tuple(rest))


def takes_the_lead(new: Diagnosis, first: Diagnosis | None) -> bool:
    """Whether `new` comes first in a rank's answer. Its first fault may be another rank's doing."""
    if new.fault is None or first is None or first.fault is None:
        return new.fault is not None
    return new.checked.ranks > 1 and is_pinned(new.fault) and not is_pinned(first.fault)


def of_all_ranks(speaker: Diagnosis, others: Iterable[Diagnosis]) -> Diagnosis:
    """Merge all ranks' faults. One without an origin is left out if other ranks account for it."""
    theirs = [fault for other in others for fault in faults_of(other) if is_pinned(fault)]
    explained = sum(fault.count for fault in theirs)
    own = [
        fault if is_pinned(fault) else replace(fault, origin=None, first_nan=None)
        for fault in speaker.later_faults
        if is_pinned(fault) or fault.count > explained
    ]
    # An origin that several ranks meet from the same step on has done its harm in the same steps.
    distinct: dict[object, Fault] = {}
    for fault in (*faults_of(speaker)[:1], *own, *theirs):
        key = origin_key(fault), fault.step
        known = distinct.get(key, fault)
        distinct[key] = replace(known, count=max(known.count, fault.count))
    first, *later = distinct.values()
    later.sort(key=lambda fault: fault.step)
    return with_later(replace(speaker, fault=first, later_faults=()), later)


def at_the_end(so_far: Diagnosis, last: Diagnosis, why_stopped: str | None) -> Diagnosis:
    """Add how the run ended. `last` is what it would be called without its earlier faults."""
    message = why_stopped
    if last.verdict == "script_error":
        message = f"Training went on after the fault, and the script then failed: {last.message}"
    own = () if last.fault else last.notes
    return replace(
        so_far,
        message=message,
        steps_run=last.steps_run,
        checked=last.checked,
        unobserved=last.unobserved,
        skipped_updates=last.skipped_updates,
        notes=tuple(dict.fromkeys((*so_far.notes, *own))),
    )
