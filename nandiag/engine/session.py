"""One run of a script: set up the monitor and its back end, and answer for it in the end."""

from __future__ import annotations

import logging
import os
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nandiag import frames, words
from nandiag.checks.harm_checker import HarmChecker
from nandiag.checks.state import StateChecks
from nandiag.compat import accelerators, compiling, recursion
from nandiag.compat.tensors import unobserved
from nandiag.devices import Placement
from nandiag.diagnosis import Event
from nandiag.engine import progress
from nandiag.engine.answers import Answers, Ending, Examined
from nandiag.engine.findings import PROBED_STEPS, Findings, PastSkippedUpdates
from nandiag.engine.policies import ContinuePolicy, Owner, SkipPolicy, StopPolicy, WatchStopPolicy
from nandiag.engine.workers import origins_in_workers
from nandiag.harm import Ignore
from nandiag.history.run_history import RunHistory
from nandiag.job.job import Job
from nandiag.loop.monitor import LoopMonitor
from nandiag.loop.steps import MOST_CALLS_BEFORE_TRAINING
from nandiag.probe.prober import Prober
from nandiag.protocol import Answer, ScriptRequest
from nandiag.rerun.second_run import Rerun
from nandiag.restore.restorer import Restorer
from nandiag.trace.events import EventBuilder
from nandiag.trace.record import LiveOrigin
from nandiag.trace.tracer import Tracer
from nandiag.watch.watcher import Watcher

log = logging.getLogger(__name__)

DEFER_VARIABLE = "NANDIAG_DEFER_CHECKS"
_LONGEST_WAIT = 3.0  # Seconds, for a device that may be stuck in a collective.
_NO_UPDATE = "Training read a non-finite value, and made no update after that"
_EAGER = "torch.compile was switched off to check every op. `nandiag watch` keeps it on."
_MOST_OPS = 12  # That a note on a failed device lists.


class Session:
    """Follows one script with the back end that its command calls for, and then answers for it."""

    def __init__(
        self,
        request: ScriptRequest,
        owner: Owner,
        restorer: Restorer | None = None,
        placement: Placement | None = None,
    ) -> None:
        self._request, self._owner = request, owner
        self._live_nan: LiveOrigin | None = None  # At a crash that it is not shown to have caused.
        defer_on_cpu = bool(os.environ.get(DEFER_VARIABLE))
        self.job = job = Job(Ignore(request.ignore), defer_on_cpu, owner.warn)
        harm_checker, history = HarmChecker(job), RunHistory(job)
        self._backend = self._new_backend(harm_checker, history)
        checks = StateChecks(job, harm_checker, self._backend.writes)
        as_owner = replace(owner, progress=self._step_ended, interim=self._went_on)
        self._policy = self._new_policy(checks, as_owner)
        is_open_search = request.search is not None and request.steps is None
        self._restorer = restorer or (PastSkippedUpdates() if is_open_search else Restorer())
        self.monitor = LoopMonitor(
            job, checks, history, self._backend, self._policy, self._restorer
        )
        self.monitor.steps.stop_after(PROBED_STEPS if is_open_search else request.steps)
        self.answers = Answers(
            request, self.monitor, self._policy, self._restorer, placement, owner.warn
        )
        self._findings = Findings(job, self.answers)
        if isinstance(self._backend, Prober):
            job.counter.calls_before_training = MOST_CALLS_BEFORE_TRAINING
            self._backend.confirm = self._findings.confirm

    def _new_backend(self, harm_checker: HarmChecker, history: RunHistory) -> Tracer | Watcher:
        request, parts = self._request, (self.job, harm_checker, history.curves)
        if request.search:
            steps = request.steps or PROBED_STEPS
            return Prober(*parts, request.search, steps, self._owner.searched)
        return Watcher(*parts) if request.command == "watch" else Tracer(*parts)

    def _new_policy(self, checks: StateChecks, owner: Owner) -> StopPolicy:
        on_fault = self._request.on_fault
        if on_fault != "stop":
            kind = SkipPolicy if on_fault == "skip" else ContinuePolicy
            return kind(self.job, checks, owner, self._record_fault)
        if self._request.command == "watch":
            return WatchStopPolicy(self.job, owner, self._record_fault)
        return StopPolicy(self.job, owner)

    @property
    def _rerun(self) -> Rerun | None:
        return self._backend.examiner.rerun if isinstance(self._backend, Watcher) else None

    @property
    def tracer(self) -> Tracer | None:
        """The tracer at work. `watch` has one only before the first step, and in a second run."""
        if isinstance(self._backend, Tracer):
            return self._backend
        if self._rerun:
            return self._rerun.tracer
        return self._backend.preparation if self.job.position.preparing else None

    @property
    def has_harm(self) -> bool:
        incident = self.monitor.alarms.incident
        return bool(incident.checks or incident.seen)

    @property
    def activity(self) -> int:
        """A number that changes for as long as the second run of a step makes progress."""
        return rerun.tracer.op_buffer.serial if (rerun := self._rerun) else 0

    def _step_ended(self, steps: int) -> None:
        self._owner.progress(steps)
        answers = self.answers
        if answers.divergence is None and self._request.command != "replay":
            answers.divergence = progress.divergence_of(self.monitor)
            if answers.divergence and answers.rank == 0:
                self._owner.warn(answers.divergence)

    def install(self, undo: ExitStack, *, compiled_before: bool = False) -> None:
        """Follow the script. `compiled_before`: the process may already hold compiled functions."""
        monitor, backend = self.monitor, self._backend
        tracer = backend if isinstance(backend, Tracer) else None
        if tracer and compiled_before:
            tracer.force_eager(undo)
        recursion.make_room(undo)
        monitor.install(undo)
        if tracer is None or self._policy.may_drop_updates:
            self.job.ranks.install(undo)
        compiling.around_export(undo, self._aside)
        if tracer or isinstance(backend, Prober):
            compiling.run_eagerly(undo, lambda: self.job.notes.note(_EAGER))
        self._restorer.install(
            undo, self.job, monitor.steps, monitor.checks, monitor.history, tracer
        )
        backend.install(undo, monitor.model_calls)
        monitor.install_after_backend(undo)
        self._policy.install(undo)
        undo.callback(self.retire)

    def _aside(self, export: Callable[[], Any]) -> Any:
        """Run an export, which fails if it is observed."""
        backend = self._rerun.tracer if self._rerun else self._backend
        return (
            backend.recorder.aside(export)
            if isinstance(backend, Watcher)
            else backend.aside(export)
        )

    def retire(self) -> None:
        """Let everything pass from now on."""
        self.job.active = False
        self.job.ranks.leave()
        if self.tracer:
            self.tracer.retire()

    def request_stop(self) -> None:
        """Stop at the script's next move. Any thread may call this."""
        self.monitor.steps.limit = 0

    def device_error(self) -> Exception | None:
        """What a wait for the device raises, if a kernel has failed there."""
        return accelerators.error_of(self.job.accelerators())

    def clean_so_far(self, withdraw: Callable[[], None]) -> Answer | None:
        """An interim answer, if the script has finished a step and nothing has gone wrong.

        `withdraw` is called if a model call or a backward pass follows.
        """
        job, steps = self.job, self.monitor.steps
        has_fault = self.has_harm or self.answers.log.answer or job.bad_reads.by_place
        is_in_a_step = job.forward_pass.trains or job.counter.has_passes_for_an_update
        is_failing = sys.exc_info()[1] is not None
        has_trained = job.counter.now.updates and job.observing
        is_busy = has_fault or is_in_a_step or is_failing
        if is_busy or not has_trained:
            return None
        steps.check_state(everything=True)
        with job.suspended(), unobserved(autograd=True):
            answer = self.answers.of(self._examined(), Ending())
        if answer.diagnosis.verdict != "clean" or self.answers.log.answer:
            return None
        as_usual = steps.before_work

        def before_work() -> None:
            steps.before_work = as_usual
            if not self.answers.log.answer:  # Or a fault's answer has taken its place.
                withdraw()
            as_usual()

        steps.before_work = before_work
        return replace(answer, is_interim=True)

    def look_once_more(self, error: BaseException | None, exit_frames: frames.Stack) -> None:
        """Look for harm in what the script did last, or died of, now that it has ended."""
        self.monitor.steps.limit = None
        self._owner = replace(self._owner, interim=lambda answer: None)  # Nothing goes on now.
        self.job.position.script_ended()
        self.job.counter.no_update_follows()
        self._restorer.script_ended()
        if self.device_error():
            return
        self.monitor.script_ended()
        if self.monitor.alarms.incident.harms or isinstance(error, KeyboardInterrupt):
            return
        if not self._policy.has_let_weights_be_ruined:  # Or its death would follow from that.
            self._look_at_the_ending(error, exit_frames)

    def _look_at_the_ending(self, error: BaseException | None, exit_frames: frames.Stack) -> None:
        incident, by_anomaly_mode, holds_nan = self.monitor.alarms.incident, False, True
        bad_reads = self.job.bad_reads
        gave_up = bad_reads.given_up_at(error)
        if isinstance(self._backend, Watcher):
            examiner = self._backend.examiner
            holds_nan = self.job.position.preparing or (error is not None and examiner.holds_nan())
            examiner.examine_ending(bool(error or exit_frames), gave_up, incident)
            by_anomaly_mode = examiner.was_stopped_by_anomaly_mode(error)
            if self._rerun and self._rerun.failed_like(error):
                error = self._rerun.error  # Its tracer has seen how.
        if self.tracer and not incident.harms:
            with unobserved():
                if check := self.tracer.crashes.examine(
                    error, exit_frames, by_anomaly_mode, gave_up
                ):
                    incident.checks.append(check)
                elif error and holds_nan:
                    self._live_nan = self.tracer.crashes.possible_cause(alive=not self._rerun)
        if bad_reads.by_place and not incident.checks:
            *_, last = bad_reads.by_place.values()
            self.job.notes.warn(last.site, _NO_UPDATE)

    def conclude(self, ending: Ending) -> Answer:
        """Gather the evidence, have the verdict made, and store a fault's checkpoint."""
        self.retire()
        if self.has_harm or not self.job.counter.now.updates:  # Otherwise all in use is known.
            self.job.search()
        if ending.by_another_rank:
            answers = _devices_answer_within(self.job.accelerators(), _LONGEST_WAIT)
            ending = replace(ending, is_device_readable=answers)
        elif failure := self.device_error():
            ending = replace(ending, error=ending.error or failure, is_device_readable=False)
            self._note_failure()
        if not ending.is_device_readable:
            self._abandon_device()
        faults = self.answers.log
        if faults.answer and self._request.on_fault == "stop":
            faults.note_stop()
        examined = self._examined()
        can_load_again = ending.is_device_readable and not ending.by_another_rank
        if examined.tracer and can_load_again:
            made = origins_in_workers(self.job, examined.tracer, examined.incident)
            examined = replace(examined, made_in_workers=made)
        answer = faults.close(self.answers.of(examined, ending), self._policy.why_stopped)
        may_go_on = not (ending.final or ending.by_another_rank)
        if may_go_on and ending.is_device_readable:
            self.monitor.alarms.incident.cleanup.close()
        return replace(answer, findings=tuple(self._findings.found))

    def _examined(self) -> Examined:
        backend, folder = self._backend, Path(self._request.folder)
        return Examined(
            self.monitor.alarms.incident,
            self.tracer,
            backend if isinstance(backend, Watcher) else None,
            self._live_nan,
            self._restorer.witness,
            self._restorer.has_fed_witness,
            backend.evidence(folder) if isinstance(backend, Prober) else None,
        )

    def _record_fault(self) -> Answer | None:
        """Diagnose the open incident in the middle of the script, which then goes on."""
        faults = self.answers.log
        with self.job.suspended(), unobserved(autograd=True):
            try:
                faults.add(self.answers.of(self._examined(), Ending()))
            except Exception as error:  # The job was to go on, whatever happens.
                self.job.notes.step_aside("A fault", error)
        return faults.answer

    def _went_on(self, answer: Answer) -> None:
        self._owner.interim(replace(answer, is_interim=True))

    def _abandon_device(self) -> None:
        """Drop whatever would have to be read from a device that has failed or is stuck."""
        log.debug("the device can't be read any more")
        self.job.queue.abandon()
        self.monitor.checks.harm_checker.abandon()
        if self.tracer:
            self.tracer.checker.abandon()

    def _note_failure(self) -> None:
        """Name the ops that may have failed on the device."""
        if isinstance(self._backend, Watcher) and not self.tracer:
            suspects = self._backend.examiner.calls_that_can_assert()
        else:
            suspects = self.tracer.asserting.since_last_wait() if self.tracer else []
        events = EventBuilder(self.job.counter, Path(self._request.folder), self.answers.rank, {})
        for note in _notes_on_failure([replace(events.at(s), op=op) for op, s in suspects]):
            self.job.notes.note(note)


def _devices_answer_within(devices: Iterable[torch.device], seconds: float) -> bool:
    """Whether the devices answer in time. One may have failed, or be stuck in a collective."""
    errors: list[Exception | None] = []
    waiter = threading.Thread(
        target=lambda: errors.append(accelerators.error_of(devices, all_streams=True)), daemon=True
    )
    waiter.start()
    waiter.join(seconds)
    return errors == [None]


def _notes_on_failure(suspects: Sequence[Event]) -> list[str]:
    """The notes on a failed device. `suspects` can assert, and ran since it last answered."""
    places = (f"{e.op} ({e.file}:{e.line})" if e.file else str(e.op) for e in suspects)
    listed = words.listing(list(dict.fromkeys(places)), _MOST_OPS)
    return [
        "A device reports a failure late, so the line above may be innocent. "
        + (
            f"These ran since it last answered, and can assert: {listed}."
            if suspects
            else "No op that is known to assert ran since it last answered."
        ),
        "An assert usually means a label or an index out of range. For the exact line, run with "
        "--device cpu, or with CUDA_LAUNCH_BLOCKING=1 in the environment.",
    ]
