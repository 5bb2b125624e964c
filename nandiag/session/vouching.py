"""A rewind sees one step only. Keep its culprit only if that step can vouch for it."""

from __future__ import annotations

from dataclasses import replace

from nandiag.diagnosis import Event, Fault
from nandiag.internals.tensors import unobserved
from nandiag.observe.harm import Harm
from nandiag.observe.supervisor import Supervisor
from nandiag.session.faults import Case
from nandiag.trace.chains import Birth, Chain, culprit
from nandiag.trace.events import Events
from nandiag.watch.rewind import Rewind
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
    supervisor: Supervisor, watcher: Watcher, case: Case | None, events: Events
) -> Case | None:
    rewind = watcher.rewind
    assert rewind
    seen = rewind.seen
    if case is None or (seen and rewind.obstacle and not rewind.error):
        return _unreproduced(supervisor, rewind, seen, events) if seen else None
    if rewind.crosses_update:
        case.notes.append(_ACROSS_UPDATE)
    if rewind.reconstructed:
        case.notes.append(_RECONSTRUCTED)
        if case.snapshot:
            case.snapshot.complete = False
    assert case.fault.origin
    chain = culprit([check.chains for check in rewind.tracer.harms.checks])
    older = chain and _from_an_earlier_step(case.fault.origin, chain, watcher, events)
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
    origin: Event, chain: Chain, watcher: Watcher, events: Events
) -> Event | None:
    """Where the step met a value that an earlier one may have computed."""
    if origin.op is not None:
        mask = chain.mask and chain.mask.origin
        return events.of(mask) if mask and _may_be_no_mask(mask, watcher, events) else None
    if chain.origin.nature == "received":
        return None
    # State is vouched for if it came so, or if this step copied it in from a file or from NumPy.
    is_data = _is_data(chain.origin, watcher)
    copied_in = is_data and not events.is_state(chain.origin.ref.slot)
    if origin.phase == "state" and (copied_in or watcher.came_nonfinite(origin.tensor)):
        return None
    return None if origin.phase == "input" and is_data else origin


def _is_data(birth: Birth, watcher: Watcher) -> bool:
    if birth.ref is None:
        return False
    storage = birth.ref.slot.storage()
    known = storage is not None and watcher.transcriber.is_data(storage)
    return known or birth.ref.slot.nature == "given"


def _may_be_no_mask(birth: Birth, watcher: Watcher, events: Events) -> bool:
    """A tensor of nothing but Inf was taken for a constant, but a kept result can be that too."""
    if birth.op or _is_data(birth, watcher) or events.is_state(birth.ref.slot):
        return False
    storage = birth.ref.slot.storage()
    with unobserved():
        return storage is not None and bool(birth.ref.on(storage).isinf().all())


def _unreproduced(supervisor: Supervisor, rewind: Rewind, seen: Harm, events: Events) -> Case:
    skips = supervisor.skips
    moment = skips.since if skips.collapsed and skips.since else seen.site.moment
    names = tuple(dict.fromkeys(victim.name for victim in seen.victims))
    fault = Fault(supervisor.clock.step(moment), seen.reached, None, None, names)
    if rewind.only_compiled:
        origin = replace(
            events.at(rewind.only_compiled, "nan" if seen.has_nan else "inf"),
            cause="only_when_compiled",
            why="Run again, this step fails under torch.compile and stays finite without it.",
            remedy="Try backend='aot_eager' to tell tracing from code generation, or leave the "
            "sensitive part out with torch.compiler.disable.",
        )
        return Case(replace(fault, origin=origin, first_nan=origin if seen.has_nan else None))
    outcome = rewind.obstacle or "stayed finite"
    return Case(
        fault, notes=[f"Run again, the step {outcome}, so `watch` could not pin the origin."]
    )
