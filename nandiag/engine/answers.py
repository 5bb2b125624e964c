"""Gather the evidence of a run, have its verdict made, and store a fault's checkpoint."""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from nandiag import frames
from nandiag.checks.incident import Incident
from nandiag.compat.tensors import unobserved
from nandiag.devices import Placement
from nandiag.diagnosis import Absorbed, Event
from nandiag.engine import faults, progress
from nandiag.engine.fault_log import FaultLog
from nandiag.engine.faults import Capture
from nandiag.engine.policies import StopPolicy
from nandiag.experiments.bench import Terms
from nandiag.loop.monitor import LoopMonitor
from nandiag.protocol import Answer, ScriptRequest
from nandiag.restore.restorer import Restorer
from nandiag.tape import checkpoint, shrinking
from nandiag.tape.witness import Witness
from nandiag.trace.events import EventBuilder
from nandiag.trace.record import LiveOrigin
from nandiag.trace.tracer import Tracer
from nandiag.verdict.culprit import has_only_an_alarm
from nandiag.verdict.evidence import Evidence, FedEdit, Saving, ScriptError, Searched, TapeTrial
from nandiag.verdict.run import decide
from nandiag.watch.watcher import Watcher


@dataclass(frozen=True)
class Ending:
    """How the run ended."""

    error: BaseException | None = None
    by_another_rank: bool = False
    final: bool = False  # None of the script runs again, so its memory is ours to use.
    is_device_readable: bool = True


@dataclass(frozen=True)
class Examined:
    """An incident, which may be empty, with those who have looked into it."""

    incident: Incident
    tracer: Tracer | None
    watcher: Watcher | None = None
    live_nan: LiveOrigin | None = None  # At a crash that it is not shown to have caused.
    witness: Witness | None = None  # The edited batch that the step was to get,
    was_fed: bool = False  # and whether it did.
    searched: Searched | None = None
    made_in_workers: dict[LiveOrigin, LiveOrigin] = field(default_factory=dict)


class Answers:
    """Makes the answers of one process: one for each fault, and one at its end."""

    def __init__(
        self,
        request: ScriptRequest,
        monitor: LoopMonitor,
        policy: StopPolicy,
        restorer: Restorer,
        placement: Placement | None,
        say: Callable[[str], None],
    ) -> None:
        """`say` tells the user of something at once."""
        self.rank, self.ranks = 0, 1
        self.divergence: str | None = None  # The warning of it, once that has been given.
        self.started_late = False  # The process made a backward pass before it was followed.
        self.log = FaultLog()
        self._request, self._monitor, self._policy = request, monitor, policy
        self._restorer, self._placement, self._say = restorer, placement, say

    def of(self, examined: Examined, ending: Ending) -> Answer:
        evidence, capture = self._gather(examined, ending)
        staged = None
        if capture and not has_only_an_alarm(evidence):
            evidence, staged = self._store(evidence, capture, examined.witness)
        return Answer(
            decide(evidence),
            self.rank,
            explains_exit=ending.error is not None,
            only_sent=capture is not None and capture.traced.only_sent,
            staged=staged,
            time=time.time(),
        )

    def _gather(self, examined: Examined, ending: Ending) -> tuple[Evidence, Capture | None]:
        request, monitor, job = self._request, self._monitor, self._monitor.job
        incident, tracer, witness = examined.incident, examined.tracer, examined.witness
        capture = second_run = None
        live_nan: Event | None = None
        absorbed: tuple[Absorbed, ...] = ()
        limit = None if request.search and witness else monitor.steps.wanted
        if not faults.is_past_limit(job.counter, incident, limit):
            events = faults.events_of(job, tracer, Path(request.folder), self.rank)
            events.made_by.update(examined.made_in_workers)
            if tracer:
                capture = self._capture(incident, tracer, events, ending)
                absorbed = () if capture else progress.absorbed_by(tracer, events)
            second_run = faults.second_run_of(job.counter, incident, examined.watcher, events)
            live_nan = events.of(examined.live_nan) if examined.live_nan else None
        has_met_harm = capture or incident.seen or incident.reported
        if not has_met_harm:
            job.counter.training_never_came()
        ops = tracer.recorder.ops if tracer and not examined.watcher else 0
        skipped = self._policy.skipped_updates
        so_far = progress.progress_of(monitor, ops, self.ranks, absorbed, skipped)
        if self.log.answer:  # What an earlier fault left in the state was harm.
            so_far = replace(so_far, tolerated=())
        evidence = Evidence(
            request.command,
            request.device,
            self._placement.substitutions if self._placement else (),
            replace(so_far, divergence=self.divergence),
            progress.skipped_by(job, incident, scaler=True),
            progress.skipped_by(job, incident, scaler=False),
            capture.traced if capture else None,
            second_run,
            self._described(ending.error, live_nan) if ending.error else None,
            self._restorer.evidence(),
            Saving(gather_error=capture.snapshot_error if capture else None),
            self.started_late,
            examined.searched,
            FedEdit(witness.edit, witness.step, examined.was_fed) if witness else None,
        )
        return evidence, capture

    def _capture(
        self, incident: Incident, tracer: Tracer, events: EventBuilder, ending: Ending
    ) -> Capture | None:
        tracer.checker.flush()
        did_harm_elsewhere = incident.reported and not incident.seen
        cut_short = did_harm_elsewhere or ending.by_another_rank or ending.error is not None
        sent = tracer.dispatcher.sent
        has_nothing_to_explain = not (sent or incident.checks)
        if ending.by_another_rank and has_nothing_to_explain:
            sent = tracer.dispatcher.sent_before
        checks, only_sent = faults.checks_to_explain(incident.checks, sent, cut_short)
        if not checks:
            return None
        only_sent &= not did_harm_elsewhere
        traced = faults.trace(self._monitor.job.counter, incident, checks, only_sent, events)
        if not ending.is_device_readable:
            return Capture(replace(traced, trial=TapeTrial("no_device")))
        if not self.log.is_worth_a_trial(traced.fault):
            return Capture(traced)
        with_state = self._request.capture == "full" and self.log.needs_a_checkpoint(self.ranks)
        capturer = faults.Capturer(self._monitor, incident, tracer, events, ending.final)
        return capturer.capture(traced, checks, with_state, self._terms(ending))

    def _terms(self, ending: Ending) -> Terms | None:
        """The terms for experiments. Only the fault that a report leads with gets any.

        Under `probe` they would take the search's time, so they are left to `replay`.
        """
        if self._request.search or not self.log.needs_a_checkpoint(self.ranks):
            return None
        return Terms(is_alone=ending.final or threading.active_count() == 1, say=self._say)

    def _described(self, error: BaseException, live_nan: Event | None) -> ScriptError:
        return ScriptError(
            frames.summary_of(error),
            frames.describe(error),
            is_interrupt=isinstance(error, KeyboardInterrupt),
            obstacle=self._placement.obstacle(error) if self._placement else None,
            live_nan=live_nan,
        )

    def _store(
        self, evidence: Evidence, capture: Capture, witness: Witness | None
    ) -> tuple[Evidence, str | None]:
        """Write the checkpoint. Returns the evidence with how that went, and the file's path."""
        request, tape, snapshot = self._request, capture.tape, capture.snapshot
        is_wanted = request.staging and request.capture != "none"
        if not (is_wanted and self.log.needs_a_checkpoint(self.ranks)):
            return evidence, None
        if request.capture == "small":
            tape = shrinking.culprit_alone(tape) if tape else None
            if tape is None:
                return replace(evidence, saving=Saving(has_no_culprit=True)), None
        elif snapshot is None:
            return evidence, None
        elif evidence.second_run and evidence.second_run.reconstructed:
            snapshot = replace(snapshot, complete=False, models={}, optimizers=[])
        else:
            evidence = replace(evidence, saving=Saving(overwritten=not snapshot.complete))
        path = Path(f"{request.staging}{secrets.token_hex(6)}.partial")
        try:
            with unobserved():
                checkpoint.write(path, request, decide(evidence), tape, snapshot, witness)
        except (OSError, RuntimeError) as error:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            reason = str(getattr(cause, "strerror", None) or cause)
            return replace(evidence, saving=replace(evidence.saving, write_error=reason)), None
        return evidence, str(path)
