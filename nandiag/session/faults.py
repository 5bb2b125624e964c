"""Turn the harm that a session found into a fault, proved on its tape, and store it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path

from nandiag.diagnosis import Event, Fault
from nandiag.internals.tensors import unobserved
from nandiag.job import RECEIVED
from nandiag.observe.supervisor import Supervisor
from nandiag.session.keeping import Keeper
from nandiag.tape import capture
from nandiag.tape.investigate import investigate_anywhere
from nandiag.tape.model import Tape
from nandiag.tape.snapshot import Snapshot
from nandiag.trace.chains import culprit
from nandiag.trace.events import Events
from nandiag.trace.record import Check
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


def events_of(supervisor: Supervisor, tracer: Tracer, folder: Path, rank: int) -> Events:
    with unobserved():
        state = {
            ref.slot: held
            for held in supervisor.census.everything()
            for ref, _ in tracer.slots.parts([held.tensor])
        }
    return Events(supervisor.clock, folder, rank, state)


def from_ledger(supervisor: Supervisor, checks: list[Check], events: Events) -> Case:
    """The answer that was worked out while the script ran. It needs no tensor."""
    step = supervisor.clock.step(checks[0].site.moment)
    chain = culprit([check.chains for check in checks])
    assert chain is not None
    origin, first_nan = events.of_chain(chain, step)
    if chain.origin.nature == "received":
        origin = replace(origin, cause=RECEIVED, why="It came from another rank.", remedy=None)
    names = tuple(name for name, _ in checks[0].refs)
    return Case(Fault(step, checks[0].reached, origin, first_nan, names))


def prove(
    case: Case,
    supervisor: Supervisor,
    tracer: Tracer,
    checks: list[Check],
    events: Events,
    final: bool,
) -> None:
    """Add the tape and the state. The ledger's answer stands unless the tape gives a better one."""
    step, origin = case.fault.step, case.fault.origin
    assert origin
    if origin.cause == RECEIVED:
        return
    exports = capture.Exports()
    keeper = Keeper(supervisor, tracer, exports)
    segments = tracer.reel.segments
    try:
        with unobserved():
            tape = capture.cut(segments, checks, events, exports, keeper.sample_of)
            case.tape = replace(tape, **keeper.batch_facts(origin.step))
        case.tape.scale_collapsed = supervisor.skips.collapsed
        if supervisor.skips.collapsed and supervisor.skips.since:
            _redate(case, step, supervisor.clock.step(supervisor.skips.since))
        findings = investigate_anywhere(case.tape, keeper.free_activations if final else None)
    except capture.LostLeaf:
        case.notes.append("The step overwrote too much to be recorded, so it can't be replayed.")
    except Exception as error:  # Such as no memory left. The answer in hand must not be lost.
        case.notes.append(f"The recorded step could not be run again: {error}".splitlines()[0])
    else:
        case.notes += [_ON_THE_CPU] if findings.moved_to_cpu else []
        if findings.entry is not None and capture.is_innocent(segments, checks, findings.entry):
            case.tape = None  # A replay of it would name an innocent op.
            case.notes.append(f"Run again, the recorded step went wrong in another op: {_UNSEEN}")
        elif findings.fault:
            case.fault, case.tape.reproduced = findings.fault, True
        elif findings.redrawn:
            case.notes.append("There it drew other random numbers, and stayed finite.")
        else:
            case.notes.append(f"Run again, the recorded step stayed finite: {_UNSEEN}")
    suspects = {c.origin for c in checks[0].chains if not c.intended}
    if not case.fault.confirmed and len(suspects) > 1:
        case.notes.append("Several births could explain the harm; the earliest is named.")
    assert case.fault.origin
    first = step if supervisor.skips.collapsed else case.fault.origin.step
    try:
        with unobserved():
            case.snapshot = keeper.snapshot(first, step)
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
