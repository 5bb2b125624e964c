"""Turn the harm that a session found into a fault, proved on its tape, and store it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path

from nandiag.compat.tensors import unobserved
from nandiag.diagnosis import Event, Fault
from nandiag.engine.snapshots import SnapshotBuilder
from nandiag.loop.monitor import LoopMonitor
from nandiag.protocol import RECEIVED
from nandiag.tape.investigate import investigate_anywhere
from nandiag.tape.ops import Tape
from nandiag.tape.provenance import culprit
from nandiag.tape.snapshot import Snapshot
from nandiag.trace import cutting
from nandiag.trace.events import EventBuilder
from nandiag.trace.record import LiveCheck
from nandiag.trace.tracer import Tracer

_ON_THE_CPU = "The device had no memory left, so the recorded step was run again on the CPU."
_UNSEEN = (
    "something that torch does not see, such as a write through NumPy, or a kernel that varies, "
    "took part."
)


@dataclass
class Case:
    fault: Fault
    tape: Tape | None = None
    snapshot: Snapshot | None = None
    notes: list[str] = field(default_factory=list)


def events_of(monitor: LoopMonitor, tracer: Tracer, folder: Path, rank: int) -> EventBuilder:
    with unobserved():
        state = {
            ref.storage: tracked
            for tracked in monitor.registry.everything()
            for ref, _ in tracer.storages.parts([tracked.tensor])
        }
    return EventBuilder(monitor.counter, folder, rank, state)


def from_tracker(monitor: LoopMonitor, checks: list[LiveCheck], events: EventBuilder) -> Case:
    """The answer that was worked out while the script ran. It needs no tensor."""
    step = monitor.counter.step(checks[0].site.moment)
    provenance = culprit([check.provenances for check in checks])
    assert provenance is not None
    origin, first_nan = events.of_provenance(provenance, step)
    if provenance.origin.nature == "received":
        origin = replace(origin, cause=RECEIVED, why="It came from another rank.", remedy=None)
    names = tuple(name for name, _ in checks[0].tensors)
    return Case(Fault(step, checks[0].reached, origin, first_nan, names))


def prove(
    case: Case,
    monitor: LoopMonitor,
    tracer: Tracer,
    checks: list[LiveCheck],
    events: EventBuilder,
    final: bool,
) -> None:
    """Add the tape and the state. The ledger's answer stands unless the tape gives a better one."""
    step, origin = case.fault.step, case.fault.origin
    assert origin
    if origin.cause == RECEIVED:
        return
    exports = cutting.Exports()
    builder = SnapshotBuilder(monitor, tracer, exports)
    segments = tracer.op_buffer.segments
    try:
        with unobserved():
            tape = cutting.cut(segments, checks, events, exports, builder.sample_of)
            case.tape = replace(tape, **builder.batch_facts(origin.step))
        case.tape.scale_collapsed = monitor.skips.collapsed
        if monitor.skips.collapsed and monitor.skips.since:
            _redate(case, step, monitor.counter.step(monitor.skips.since))
        findings = investigate_anywhere(case.tape, builder.free_activations if final else None)
    except cutting.LostLeaf:
        case.notes.append("The step overwrote too much to be recorded, so it can't be replayed.")
    except Exception as error:  # Such as no memory left. The answer in hand must not be lost.
        case.notes.append(f"The recorded step could not be run again: {error}".splitlines()[0])
    else:
        case.notes += [_ON_THE_CPU] if findings.moved_to_cpu else []
        if findings.entry is not None and cutting.is_innocent(segments, checks, findings.entry):
            case.tape = None  # A replay of it would name an innocent op.
            case.notes.append(f"Run again, the recorded step went wrong in another op: {_UNSEEN}")
        elif findings.fault:
            case.fault, case.tape.reproduced = findings.fault, True
        elif findings.redrawn:
            case.notes.append("There it drew other random numbers, and stayed finite.")
        else:
            case.notes.append(f"Run again, the recorded step stayed finite: {_UNSEEN}")
    suspects = {p.origin for p in checks[0].provenances if not p.intended}
    if not case.fault.confirmed and len(suspects) > 1:
        case.notes.append("Several births could explain the harm; the earliest is named.")
    assert case.fault.origin
    first = step if monitor.skips.collapsed else case.fault.origin.step
    try:
        with unobserved():
            case.snapshot = builder.snapshot(first, step)
    except Exception as error:
        case.notes.append(f"No checkpoint was written: {error}".splitlines()[0])


def _redate(case: Case, last: int, first: int) -> None:
    """A collapse is dated at its first skip, but shown at its last, which no scale can explain."""

    def earlier(event: Event) -> Event:
        return replace(event, step=first) if event.step == last else event

    fault, tape = case.fault, case.tape
    assert fault.origin and tape
    first_nan = fault.first_nan and earlier(fault.first_nan)
    case.fault = replace(fault, step=first, origin=earlier(fault.origin), first_nan=first_nan)
    for entry in tape.entries:
        entry.site = earlier(entry.site)
    for leaf in tape.leaves.values():
        leaf.arrival = earlier(leaf.arrival)
    case.notes.append(
        f"GradScaler skipped every update from step {first} until its scale fell below 1 at step "
        f"{last}. The values shown and the checkpoint are from step {last}."
    )
