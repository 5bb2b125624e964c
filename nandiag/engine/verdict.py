"""Bring a run that has ended to its diagnosis, and store a fault's checkpoint."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path

from nandiag import frames
from nandiag.compat.tensors import unobserved
from nandiag.diagnosis import Absorbed, Diagnosis, Fault
from nandiag.engine import faults, summary
from nandiag.engine.faults import Case
from nandiag.engine.vouching import vouch
from nandiag.loop.monitor import LoopMonitor
from nandiag.protocol import Answer, Job
from nandiag.tape import checkpoint
from nandiag.trace.events import EventBuilder
from nandiag.trace.record import LiveCheck
from nandiag.trace.tracer import Tracer
from nandiag.watch.watcher import Watcher

_OVERWRITTEN = (
    "Some weights and optimizer state in the checkpoint were already overwritten by the update."
)


@dataclass(frozen=True)
class Finding:
    """What a tracer has to say, if there was one."""

    case: Case | None = None
    only_sent: bool = (
        False  # The case is of a value that went to other ranks, and did no harm here.
    )
    absorbed: tuple[Absorbed, ...] = ()
    ops: int = 0


@dataclass(frozen=True)
class Ending:
    """How the run ended."""

    cut_short: bool  # By an error, or by another rank.
    error: BaseException | None
    device_readable: bool
    final: bool  # None of the script runs again, so its memory is ours to use.


def find(
    job: Job,
    monitor: LoopMonitor,
    tracer: Tracer,
    watcher: Watcher | None,
    events: EventBuilder,
    ending: Ending,
) -> Finding:
    error = ending.error
    ops = 0 if watcher else tracer.recorder.ops
    if _is_past_limit(monitor, job.steps):
        return Finding(ops=ops)
    checks, only_sent = _checks(tracer, ending.cut_short)
    case = faults.from_tracker(monitor, checks, events) if checks else None
    if case and ending.device_readable:
        faults.prove(case, monitor, tracer, checks, events, ending.final)
    elif case:
        case.notes.append("The device could not be read any more, so no checkpoint was written.")
    if case and monitor.harms:
        names = tuple(dict.fromkeys(bad.name for bad in monitor.harms[0].bad_tensors))
        case.fault = replace(case.fault, harmed=names, reached=monitor.harms[0].reached)
    elif case and case.fault.reached == "crash":
        text = frames.summary_of(error) if error else "the script's own check, which ended it"
        case.fault = replace(case.fault, harmed=(text,))
    if watcher:
        case = vouch(monitor, watcher, case, events)
    return Finding(case, only_sent, () if case else summary.absorbed(tracer, events), ops)


def _is_past_limit(monitor: LoopMonitor, limit: int | None) -> bool:
    """With several optimizers, only an update shows that its work was one step too many."""
    harm = next(iter(monitor.harms), None)
    if harm is None or limit is None or harm.reached != "loss":
        return False
    return monitor.counter.step(harm.site.moment) >= limit


def _checks(tracer: Tracer, cut_short: bool) -> tuple[list[LiveCheck], bool]:
    """The harms to explain. A value that went through a collective is followed up to there."""
    tracer.checker.flush()
    checks, sent = tracer.harms.checks, tracer.dispatcher.sent
    sent = [check for check in sent if check.site.phase == "backward"] or sent[-1:]
    if not checks:
        return (sent, True) if sent and cut_short else ([], False)
    received = all(p.origin.nature == "received" for p in checks[0].provenances)
    shared = {p.origin for k in sent for p in k.provenances} & {
        p.origin for p in checks[0].provenances
    }
    if sent and (received or (shared and checks[0].reached == "gradient")):
        return sent, False
    return checks, False


def diagnose(
    job: Job, monitor: LoopMonitor, finding: Finding, error: BaseException | None, ranks: int
) -> Diagnosis:
    case = finding.case
    with unobserved():
        monitor.queue.read()
    diagnosis = summary.summarise(job, monitor, case.fault if case else None, finding.ops)
    notes = [*(case.notes if case else ()), *diagnosis.notes]
    if used := sorted(monitor.ignore.used):
        notes.append(f"Non-finite values were ignored as configured: {', '.join(used)}.")
    checked = replace(diagnosis.checked, ranks=ranks)
    diagnosis = replace(diagnosis, notes=tuple(notes), checked=checked, absorbed=finding.absorbed)
    if error is not None and (case is None or finding.only_sent):
        return _died(diagnosis, error, keep_fault=finding.only_sent)
    return diagnosis


def store(job: Job, answer: Answer, case: Case | None) -> Answer:
    diagnosis = answer.diagnosis
    if job.staging is None or case is None or case.snapshot is None:
        return answer
    if not case.snapshot.complete:
        diagnosis = replace(diagnosis, notes=(*diagnosis.notes, _OVERWRITTEN))
    path = Path(f"{job.staging}{os.getpid()}.partial")
    try:
        with unobserved():
            checkpoint.write(path, job, diagnosis, case.tape, case.snapshot)
    except (OSError, RuntimeError) as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        note = f"The checkpoint could not be written: {getattr(cause, 'strerror', None) or cause}."
        return replace(answer, diagnosis=replace(diagnosis, notes=(note, *diagnosis.notes)))
    return replace(answer, diagnosis=diagnosis, staged=str(path))


def _died(diagnosis: Diagnosis, error: BaseException, keep_fault: bool) -> Diagnosis:
    fault: Fault | None = diagnosis.fault if keep_fault else None
    if isinstance(error, KeyboardInterrupt):
        return replace(diagnosis, verdict="interrupted", message="Ctrl-C.", fault=fault)
    return replace(diagnosis, verdict="script_error", message=frames.describe(error), fault=fault)
