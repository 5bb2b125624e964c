"""A rewind sees one step only. Keep its culprit only if that step can vouch for it."""

from __future__ import annotations

from dataclasses import replace

from nandiag.compat.tensors import unobserved
from nandiag.diagnosis import Event, Fault
from nandiag.engine.faults import Case
from nandiag.loop.harm_checker import Harm
from nandiag.loop.monitor import LoopMonitor
from nandiag.tape.provenance import culprit
from nandiag.trace.events import EventBuilder
from nandiag.trace.record import LiveOrigin, LiveProvenance
from nandiag.watch.rerun import Rerun
from nandiag.watch.watcher import Watcher

_RECONSTRUCTED = (
    "The update was run again on reconstructed state: the entries that it had ruined were made "
    "finite, and the rest had already taken the step."
)
_ACROSS_UPDATE = (
    "The step was run again after one of its optimizers had updated, so the values shown may "
    "differ a little from the first run's."
)


def vouch(
    monitor: LoopMonitor, watcher: Watcher, case: Case | None, events: EventBuilder
) -> Case | None:
    rerun = watcher.rerun
    assert rerun
    seen = rerun.seen
    if case is None or (seen and rerun.obstacle and not rerun.error):
        return _unreproduced(monitor, rerun, seen, events) if seen else None
    if rerun.crosses_update:
        case.notes.append(_ACROSS_UPDATE)
    if rerun.reconstructed:
        case.notes.append(_RECONSTRUCTED)
        if case.snapshot:
            case.snapshot.complete = False
    assert case.fault.origin
    provenance = culprit([check.provenances for check in rerun.tracer.harms.checks])
    older = provenance and _from_an_earlier_step(case.fault.origin, provenance, watcher, events)
    if not older:
        return case
    holder = older.tensor or "a tensor"
    where = f" when {older.file}:{older.line} read it" if older.file else ""
    case.notes.append(
        f"The value was already in {holder}{where}. It was made before the recorded step, "
        "so `watch` could not pin its origin."
    )
    case.fault = replace(
        case.fault, origin=None, first_nan=None, confirmed=False, path=(), sample=None
    )
    return case


def _from_an_earlier_step(
    origin: Event, provenance: LiveProvenance, watcher: Watcher, events: EventBuilder
) -> Event | None:
    """Where the step met a value that an earlier one may have computed."""
    if origin.op is not None:
        mask = provenance.mask and provenance.mask.origin
        return events.of(mask) if mask and _may_be_no_mask(mask, watcher, events) else None
    if provenance.origin.nature == "received":
        return None
    # State is vouched for if it came so, or if this step copied it in from a file or from NumPy.
    is_data = _is_data(provenance.origin, watcher)
    copied_in = is_data and not events.is_state(provenance.origin.found_in.storage)
    if origin.phase == "state" and (copied_in or watcher.came_nonfinite(origin.tensor)):
        return None
    return None if origin.phase == "input" and is_data else origin


def _is_data(origin: LiveOrigin, watcher: Watcher) -> bool:
    if origin.ref is None:
        return False
    storage = origin.found_in.storage.untyped()
    known = storage is not None and watcher.call_recorder.is_data(storage)
    return known or origin.found_in.storage.nature == "given"


def _may_be_no_mask(origin: LiveOrigin, watcher: Watcher, events: EventBuilder) -> bool:
    """A tensor of nothing but Inf was taken for a constant, but a kept result can be that too."""
    if origin.op or _is_data(origin, watcher) or events.is_state(origin.found_in.storage):
        return False
    storage = origin.found_in.storage.untyped()
    with unobserved():
        return storage is not None and bool(origin.found_in.on(storage).isinf().all())


def _unreproduced(monitor: LoopMonitor, rerun: Rerun, seen: Harm, events: EventBuilder) -> Case:
    skips = monitor.skips
    moment = skips.since if skips.collapsed and skips.since else seen.site.moment
    names = tuple(dict.fromkeys(bad.name for bad in seen.bad_tensors))
    fault = Fault(monitor.counter.step(moment), seen.reached, None, None, names)
    if rerun.only_compiled:
        origin = replace(
            events.at(rerun.only_compiled, "nan" if seen.has_nan else "inf"),
            cause="only_when_compiled",
            why="Run again, this step fails under torch.compile and stays finite without it.",
            remedy="Try backend='aot_eager' to tell tracing from code generation, or leave the "
            "sensitive part out with torch.compiler.disable.",
        )
        return Case(replace(fault, origin=origin, first_nan=origin if seen.has_nan else None))
    outcome = rerun.obstacle or "stayed finite"
    return Case(
        fault, notes=[f"Run again, the step {outcome}, so `watch` could not pin the origin."]
    )
