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
from nandiag.tape.investigate import investigate
from nandiag.tape.model import Tape
from nandiag.tape.snapshot import Snapshot
from nandiag.trace.chains import culprit
from nandiag.trace.events import Events
from nandiag.trace.record import Check
from nandiag.trace.tracer import Tracer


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


def solve(supervisor: Supervisor, tracer: Tracer, checks: list[Check], events: Events) -> Case:
    """The ledger's answer stands unless the tape runs again and gives a better one."""
    step = supervisor.clock.step(checks[0].site.moment)
    chain = culprit([check.chains for check in checks])
    assert chain is not None
    origin, first_nan = events.of_chain(chain, step)
    if chain.origin.nature == "received":
        origin = replace(origin, cause=RECEIVED, why="It came from another rank.", remedy=None)
    names = tuple(name for name, _ in checks[0].refs)
    case = Case(Fault(step, checks[0].reached, origin, first_nan, names))
    if chain.origin.nature == "received":
        return case
    exports = capture.Exports()
    keeper = Keeper(supervisor, tracer, exports)
    try:
        with unobserved():
            tape = capture.cut(tracer.reel.segments, checks, events, exports, keeper.sample_of)
            case.tape = replace(tape, **keeper.batch_facts(origin.step))
        case.tape.scale_collapsed = supervisor.skips.collapsed
        if supervisor.skips.collapsed and supervisor.skips.since:
            _redate(case, step, supervisor.clock.step(supervisor.skips.since))
        findings = investigate(case.tape)
    except capture.LostLeaf:
        case.notes.append("The step overwrote too much to be recorded, so it can't be replayed.")
    except Exception as error:  # Such as no memory left. The answer in hand must not be lost.
        case.notes.append(f"The recorded step could not be run again: {error}".splitlines()[0])
    else:
        if findings.fault:
            case.fault, case.tape.reproduced = findings.fault, True
        else:
            case.notes.append(
                "Run again, the recorded step stayed finite: something that torch does not see, "
                "such as a write through NumPy, or a kernel that varies, took part."
            )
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
    return case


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
