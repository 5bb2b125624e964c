"""Wires the supervisor to a source, and brings the run to its verdict."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from nandiag import frames
from nandiag.diagnosis import Diagnosis, Fault
from nandiag.internals import compiling, loop
from nandiag.internals.tensors import unobserved
from nandiag.job import Answer, Job
from nandiag.observe.backward import BackwardPasses
from nandiag.observe.harm import Harm
from nandiag.observe.ignoring import Ignore
from nandiag.observe.supervisor import Stage, Supervisor
from nandiag.observe.updates import Updates
from nandiag.session import faults, summary
from nandiag.session.faults import Case
from nandiag.session.vouching import vouch
from nandiag.tape import checkpoint
from nandiag.trace import crash
from nandiag.trace.record import Check
from nandiag.trace.tracer import Tracer
from nandiag.watch.watcher import Watcher

DEFER_VARIABLE = "NANDIAG_DEFER_CHECKS"


class Session:
    """`on_stop` is how to stop: the child process exits, the context manager raises."""

    def __init__(
        self,
        job: Job,
        on_stop: Callable[[], None],
        on_progress: Callable[[int], None] = lambda steps: None,
        stage: Stage | None = None,
    ) -> None:
        self.job, self.rank, self._ranks = job, 0, 1
        self.stop, self.progress = on_stop, on_progress
        defer = bool(os.environ.get(DEFER_VARIABLE))
        self.stage = stage or Stage()
        self.supervisor = Supervisor(self, self.stage, job.steps, Ignore(job.ignore), defer)
        self.watcher = Watcher(self.supervisor) if job.command == "watch" else None
        self._tracer = None if self.watcher else Tracer(self.supervisor)

    @property
    def tracer(self) -> Tracer | None:
        return self.watcher.tracer if self.watcher else self._tracer

    @property
    def has_harm(self) -> bool:
        return bool((self.tracer and self.tracer.checks) or (self.watcher and self.watcher.seen))

    @property
    def activity(self) -> int:
        """Changes for as long as a rewind makes progress."""
        return self.tracer.recorder.serial if self.watcher and self.tracer else 0

    def join_ranks(self, rank: int, size: int) -> None:
        self.rank, self._ranks = rank, size

    def install(self, undo: ExitStack) -> None:
        source = self.watcher or self._tracer
        assert source
        self.supervisor.source = source
        loop.tap(undo, self.supervisor, BackwardPasses(self.supervisor), Updates(self.supervisor))
        if not self.watcher:
            compiling.run_eagerly(undo, lambda: self.supervisor.note(_EAGER))
        source.install(undo)
        undo.callback(self.retire)

    def retire(self) -> None:
        """Let everything pass from now on."""
        self.supervisor.active = False
        if self.watcher:
            self.watcher.retire()
        if self.tracer:
            self.tracer.dispatcher.retire()

    def alarm(self, harms: list[Harm], look_again: Callable[[], None], update: Any) -> None:
        assert self.watcher
        self.watcher.alarm(harms, look_again, update)

    def look_once_more(self, error: BaseException | None, exit_stack: frames.Stack) -> None:
        """The script has ended. Harm may lie in what it did last, or be what it died of."""
        supervisor = self.supervisor
        supervisor.settle_down()
        if not supervisor.harms:
            supervisor.sweep(everything=True)
        if not supervisor.harms:
            supervisor.check_unapplied_gradients()
        if supervisor.harms or isinstance(error, KeyboardInterrupt):
            return
        if self.watcher:
            self.watcher.rewind_after_end(bool(error or exit_stack))
            again = self.watcher.error  # If it failed the same way, the tracer saw how.
            if again and self.tracer and self.tracer.recorder.failure and str(again) == str(error):
                error = again
        if self.tracer and not supervisor.harms:
            with unobserved():
                if check := crash.examine(self.tracer, error, exit_stack):
                    self.tracer.add(check)

    def conclude(self, error: BaseException | None = None, bystander: bool = False) -> Answer:
        self.retire()
        job, supervisor, tracer = self.job, self.supervisor, self.tracer
        supervisor.search()
        case, only_sent = None, False
        events = tracer and faults.events_of(supervisor, tracer, Path(job.folder), self.rank)
        if self._is_past_limit():
            events = None
        if tracer and events:
            checks, only_sent = self._checks(tracer, bystander or error is not None)
            case = faults.solve(supervisor, tracer, checks, events) if checks else None
        if case and supervisor.harms:
            names = tuple(dict.fromkeys(victim.name for victim in supervisor.harms[0].victims))
            case.fault = replace(case.fault, harmed=names, reached=supervisor.harms[0].reached)
        elif case and case.fault.reached == "crash":
            text = _first_line(error) if error else "the script's own check, which ended it"
            case.fault = replace(case.fault, harmed=(text,))
        if self.watcher and events:
            case = vouch(supervisor, self.watcher, case, events)
        with unobserved():
            supervisor.gauge.read()
        ops = tracer.recorder.serial // 2 if tracer and not self.watcher else 0
        diagnosis = summary.summarise(job, supervisor, case.fault if case else None, ops)
        notes = [*(case.notes if case else ()), *diagnosis.notes, *self._about_ignoring()]
        checked = replace(diagnosis.checked, ranks=self._ranks)
        diagnosis = replace(diagnosis, notes=tuple(notes), checked=checked)
        if case is None and tracer and events:
            diagnosis = replace(diagnosis, absorbed=summary.absorbed(tracer, events))
        if error is not None and (case is None or only_sent):
            diagnosis = _died(diagnosis, error, keep_fault=only_sent)
        diagnosis = self.stage.finish(diagnosis)
        answer = Answer(diagnosis, self.rank, error is not None, only_sent, None, time.time())
        return self._store(answer, case) if case else answer

    def _is_past_limit(self) -> bool:
        """With several optimizers, only an update shows that its work was one step too many."""
        supervisor, limit = self.supervisor, self.job.steps
        harm = next(iter(supervisor.harms), None)
        if harm is None or limit is None or harm.reached != "loss":
            return False
        return supervisor.clock.step(harm.site.moment) >= limit

    def _checks(self, tracer: Tracer, cut_short: bool) -> tuple[list[Check], bool]:
        """The harms to explain. A value that went through a collective is followed up to there."""
        tracer.checker.flush()
        checks, sent = tracer.checks, tracer.dispatcher.sent
        sent = [check for check in sent if check.site.phase == "backward"] or sent[-1:]
        if not checks:
            return (sent, True) if sent and cut_short else ([], False)
        received = all(chain.origin.nature == "received" for chain in checks[0].chains)
        shared = {c.origin for k in sent for c in k.chains} & {c.origin for c in checks[0].chains}
        if sent and (received or (shared and checks[0].reached == "gradient")):
            return sent, False
        return checks, False

    def _about_ignoring(self) -> list[str]:
        used = sorted(self.supervisor.ignore.used)
        return [f"Non-finite values were ignored as configured: {', '.join(used)}."] if used else []

    def _store(self, answer: Answer, case: Case) -> Answer:
        diagnosis = answer.diagnosis
        if self.job.staging is None or case.snapshot is None:
            return answer
        if not case.snapshot.complete:
            diagnosis = replace(diagnosis, notes=(*diagnosis.notes, _OVERWRITTEN))
        path = Path(f"{self.job.staging}{os.getpid()}.partial")
        try:
            with unobserved():
                checkpoint.write(path, self.job, diagnosis, case.tape, case.snapshot)
        except (OSError, RuntimeError) as error:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            note = (
                f"The checkpoint could not be written: {getattr(cause, 'strerror', None) or cause}."
            )
            return replace(answer, diagnosis=replace(diagnosis, notes=(note, *diagnosis.notes)))
        return replace(answer, diagnosis=diagnosis, staged=str(path))


_EAGER = "torch.compile was switched off to check every op. `nandiag watch` keeps it on."
_OVERWRITTEN = (
    "Some weights and optimizer state in the checkpoint were already overwritten by the update."
)


def _first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


def _died(diagnosis: Diagnosis, error: BaseException, keep_fault: bool) -> Diagnosis:
    fault: Fault | None = diagnosis.fault if keep_fault else None
    if isinstance(error, KeyboardInterrupt):
        return replace(diagnosis, verdict="interrupted", message="Ctrl-C.", fault=fault)
    frame = frames.blamed(frames.readable(frames.of_traceback(error.__traceback__)))
    where = f" ({os.path.basename(frame.file)}:{frame.line})" if frame else ""
    return replace(
        diagnosis, verdict="script_error", message=_first_line(error) + where, fault=fault
    )
