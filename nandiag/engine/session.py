"""One run of a script: set up the monitor and its back end, and in the end gather the evidence."""

from __future__ import annotations

import functools
import logging
import os
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from nandiag import frames
from nandiag.compat import accelerators, compiling, recursion
from nandiag.compat.hooks import loaders, training
from nandiag.compat.tensors import unobserved
from nandiag.devices import Placement
from nandiag.diagnosis import Absorbed, Event, Fault
from nandiag.engine import device_failure, faults, progress
from nandiag.engine.fault_log import FaultLog
from nandiag.engine.faults import Capture
from nandiag.engine.policies import ContinuePolicy, Owner, SkipPolicy, StopPolicy, WatchStopPolicy
from nandiag.harm import Ignore
from nandiag.loop import loading, saving
from nandiag.loop.backward import BackwardPasses
from nandiag.loop.cuda_graphs import CudaGraphs
from nandiag.loop.monitor import LoopMonitor, StateRestorer
from nandiag.loop.script_skips import ScriptSkips
from nandiag.loop.updates import Updates
from nandiag.probe.prober import Prober
from nandiag.protocol import Answer, EditResult, ScriptRequest
from nandiag.tape import checkpoint, shrinking
from nandiag.trace.events import EventBuilder
from nandiag.trace.record import LiveOrigin
from nandiag.trace.tracer import Tracer
from nandiag.verdict.culprit import has_only_an_alarm
from nandiag.verdict.evidence import Evidence, FedEdit, Saving, ScriptError, TapeTrial
from nandiag.verdict.run import decide
from nandiag.watch.rerun import Rerun
from nandiag.watch.watcher import Watcher

log = logging.getLogger(__name__)

DEFER_VARIABLE = "NANDIAG_DEFER_CHECKS"
_LONGEST_WAIT = 3.0  # Seconds, for a device that may be stuck in a collective.
_EAGER = "torch.compile was switched off to check every op. `nandiag watch` keeps it on."


@dataclass(frozen=True)
class Ending:
    """How the run ended."""

    error: BaseException | None = None
    by_another_rank: bool = False
    final: bool = False  # None of the script runs again, so its memory is ours to use.


class Session:
    """Follows one script with the back end that its command calls for, and then answers for it."""

    def __init__(
        self,
        request: ScriptRequest,
        owner: Owner,
        restorer: StateRestorer | None = None,
        placement: Placement | None = None,
    ) -> None:
        self._request, self._owner, self._placement = request, owner, placement
        self._rank, self._ranks = 0, 1
        self._divergence: str | None = None  # The warning of it, once that has been given.
        owner = replace(owner, progress=self._step_ended)
        self._started_late = False
        self._live_nan: LiveOrigin | None = None  # At a crash that it is not shown to have caused.
        defer = bool(os.environ.get(DEFER_VARIABLE))
        ignore = Ignore(request.ignore)
        self.monitor = LoopMonitor(restorer or StateRestorer(), request.steps, ignore, defer)
        self._policy, self._log = StopPolicy(self.monitor, owner), FaultLog()
        if request.on_fault != "stop":
            kind = SkipPolicy if request.on_fault == "skip" else ContinuePolicy
            self._policy = kind(self.monitor, owner, self._record_fault)
        elif request.command == "watch":
            self._policy = WatchStopPolicy(self.monitor, owner, self._record_fault)
        if request.search or request.witness:
            self.monitor.wait_for_training()
        self._script_skips = ScriptSkips(self.monitor)
        self._passes = BackwardPasses(self.monitor, self._script_skips)
        self.monitor.obey(self._policy)
        self._prober = request.search and Prober(self.monitor, request.search, owner.searched)
        self._watcher = Watcher(self.monitor) if request.command == "watch" else self._prober
        self._tracer = None if self._watcher else Tracer(self.monitor)

    @property
    def tracer(self) -> Tracer | None:
        """Under `watch` there is one only before the first step, and while one is run again."""
        return self._watcher.tracer if self._watcher else self._tracer

    @property
    def _rerun(self) -> Rerun | None:
        return self._watcher.rerun if self._watcher else None

    @property
    def has_harm(self) -> bool:
        return bool(self.monitor.incident.checks or (self._rerun and self._rerun.seen))

    @property
    def activity(self) -> int:
        """Changes for as long as the second run of a step makes progress."""
        return self._rerun.tracer.op_buffer.serial if self._rerun else 0

    def join_ranks(self, rank: int, size: int) -> None:
        self._rank, self._ranks = rank, size

    def _step_ended(self, steps: int) -> None:
        self._owner.progress(steps)
        if self._divergence is None and self._request.command != "replay":
            self._divergence = progress.divergence_of(self.monitor)
            if self._divergence and self._rank == 0:
                self._owner.warn(self._divergence)

    def note_late_start(self) -> None:
        """The process has made a backward pass before it was followed."""
        self._started_late = True

    def install(self, undo: ExitStack, *, compiled_before: bool = False) -> None:
        """`compiled_before`: the process may already hold compiled functions."""
        monitor, backend = self.monitor, self._watcher or self._tracer
        assert backend
        monitor.use(backend)
        if self._tracer and compiled_before:
            self._tracer.force_eager(undo)
        recursion.make_room(undo)
        updates = Updates(monitor, self._script_skips)
        monitor.call_before_work(self._script_skips.work_begins)
        training.tap(undo, self._passes, updates)
        accelerators.tap_graphs(undo, CudaGraphs(monitor, updates))
        training.before_saving(undo, functools.partial(saving.before_saving, monitor))
        training.before_freezing(undo, monitor.registry.before_freezing)
        loaders.tap(undo, functools.partial(loading.next_batch, monitor))
        compiling.around_export(undo, lambda export: monitor.backend.aside(export))
        if self._tracer or self._prober:
            compiling.run_eagerly(undo, lambda: monitor.note(_EAGER))
        monitor.restorer.install(monitor, undo)
        backend.install(undo)
        training.on_clearing(undo, self._script_skips.clearing)
        self._policy.install(undo)
        undo.callback(self.retire)

    def retire(self) -> None:
        """Let everything pass from now on."""
        self.monitor.retire()
        if self._watcher:
            self._watcher.retire()
        if self.tracer:
            self.tracer.retire()

    def device_error(self) -> Exception | None:
        """What a wait for the device raises, if a kernel has failed there."""
        return accelerators.error_of(self.monitor.accelerators)

    def look_once_more(self, error: BaseException | None, exit_frames: frames.Stack) -> None:
        """The script has ended. Harm may lie in what it did last, or be what it died of."""
        monitor = self.monitor
        monitor.script_ended()
        if self.device_error():
            return
        if not monitor.incident.harms:
            monitor.check_state(everything=True)
        if not monitor.incident.harms:
            self._passes.script_ended()
        if monitor.incident.harms or isinstance(error, KeyboardInterrupt):
            return
        if self._policy.has_let_weights_be_ruined:  # Whatever the script died of follows from that.
            return
        by_anomaly_mode, holds_nan = False, True
        if self._watcher:
            holds_nan = error is not None and self._watcher.holds_nan()
            self._watcher.rerun_after_end(bool(error or exit_frames))
            by_anomaly_mode = self._watcher.was_stopped_by_anomaly_mode(error)
            if self._rerun and self._rerun.failed_like(error):
                error = self._rerun.error  # Its tracer has seen how.
        if self.tracer and not monitor.incident.harms:
            with unobserved():
                if check := self.tracer.crashes.examine(error, exit_frames, by_anomaly_mode):
                    monitor.incident.confirm(None, check)
                elif error and holds_nan:
                    self._live_nan = self.tracer.crashes.possible_cause(alive=not self._rerun)

    def conclude(self, ending: Ending) -> Answer:
        """Gather the evidence, have the verdict made, and store a fault's checkpoint."""
        self.retire()
        self.monitor.search()
        readable = True
        if ending.by_another_rank:
            readable = device_failure.answer_within(self.monitor.accelerators, _LONGEST_WAIT)
        elif failure := self.device_error():
            readable, ending = False, replace(ending, error=ending.error or failure)
            self._note_failure()
        if not readable:
            log.debug("the device can't be read any more")
            self.monitor.abandon_device()
        if self._log.answer and self._request.on_fault == "stop":
            self._log.note_stop()
        return self._log.close(self._answer(ending, readable), self._policy.why_stopped)

    def _record_fault(self) -> None:
        """Diagnose the open incident in the middle of the script, which then goes on."""
        monitor = self.monitor
        with monitor.suspended(), unobserved(autograd=True):
            try:
                self._log.add(self._answer(Ending(), readable=True))
            except Exception as error:  # The job was to go on, whatever happens.
                monitor.step_aside("A fault", error)
        if self._log.answer:
            self._owner.interim(replace(self._log.answer, is_interim=True))

    def _answer(self, ending: Ending, readable: bool) -> Answer:
        evidence, capture = self._gather(ending, readable)
        staged = None
        if capture and not has_only_an_alarm(evidence):
            evidence, staged = self._store(evidence, capture)
        diagnosis = decide(evidence)
        return Answer(
            diagnosis,
            self._rank,
            explains_exit=ending.error is not None,
            only_sent=capture is not None and capture.traced.only_sent,
            staged=staged,
            time=time.time(),
            candidates=self._prober.candidates if self._prober else (),
            edit_result=self._edit_result(diagnosis.fault) if self._request.witness else None,
        )

    def _edit_result(self, fault: Fault | None) -> EditResult:
        if not self.monitor.restorer.has_fed_witness:
            return "not_fed"
        if not (fault and fault.edit and fault.origin):
            return "harmless"
        origin, ignore = fault.origin, self.monitor.ignore
        is_ignored = ignore.matches(origin.layer) or ignore.covers_line(origin.file, origin.line)
        return "ignored" if is_ignored else "harmful"

    def _gather(self, ending: Ending, readable: bool) -> tuple[Evidence, Capture | None]:
        request, monitor, tracer = self._request, self.monitor, self.tracer
        capture = second_run = None
        live_nan: Event | None = None
        absorbed: tuple[Absorbed, ...] = ()
        if tracer and not faults.is_past_limit(monitor):
            events = faults.events_of(monitor, tracer, Path(request.folder), self._rank)
            capture = self._capture(tracer, events, ending, readable)
            if self._watcher and self._rerun:
                second_run = faults.second_run_of(monitor, self._watcher, events)
            live_nan = events.of(self._live_nan) if self._live_nan else None
            absorbed = () if capture else progress.absorbed_by(tracer, events)
        has_alarm = second_run is not None and second_run.alarm is not None
        if not (capture or has_alarm or monitor.incident.reported):
            monitor.counter.disregard_idle_optimizers()
        ops = self._tracer.recorder.ops if self._tracer else 0
        so_far = progress.progress_of(
            monitor, ops, self._ranks, absorbed, self._policy.skipped_updates
        )
        witness, was_fed = monitor.restorer.witness, monitor.restorer.has_fed_witness
        evidence = Evidence(
            request.command,
            request.device,
            self._placement.substitutions if self._placement else (),
            replace(so_far, divergence=self._divergence),
            progress.skipped_by(monitor, scaler=True),
            progress.skipped_by(monitor, scaler=False),
            capture.traced if capture else None,
            second_run,
            self._described(ending.error, live_nan) if ending.error else None,
            monitor.restorer.evidence(),
            Saving(gather_error=capture.snapshot_error if capture else None),
            self._started_late,
            self._prober.evidence(Path(request.folder)) if self._prober else None,
            FedEdit(witness.edit, witness.step, was_fed) if witness else None,
        )
        return evidence, capture

    def _capture(
        self, tracer: Tracer, events: EventBuilder, ending: Ending, readable: bool
    ) -> Capture | None:
        monitor = self.monitor
        tracer.checker.flush()
        cut_short = ending.by_another_rank or ending.error is not None
        sent = tracer.dispatcher.sent
        checks, only_sent = faults.checks_to_explain(monitor.incident.checks, sent, cut_short)
        if not checks:
            return None
        traced = faults.trace(monitor, checks, only_sent, events)
        if not readable:
            return Capture(replace(traced, trial=TapeTrial("no_device")))
        if not self._log.is_worth_a_trial(traced.fault):
            return Capture(traced)
        with_state = self._request.capture == "full" and self._log.needs_a_checkpoint(self._ranks)
        capturer = faults.Capturer(monitor, tracer, events, ending.final)
        return capturer.capture(traced, checks, with_state)

    def _described(self, error: BaseException, live_nan: Event | None) -> ScriptError:
        return ScriptError(
            frames.summary_of(error),
            frames.describe(error),
            is_interrupt=isinstance(error, KeyboardInterrupt),
            obstacle=self._placement.obstacle(error) if self._placement else None,
            live_nan=live_nan,
        )

    def _store(self, evidence: Evidence, capture: Capture) -> tuple[Evidence, str | None]:
        """Write the checkpoint. Returns the evidence with how that went, and the file's path."""
        request, tape, snapshot = self._request, capture.tape, capture.snapshot
        is_wanted = request.staging and request.capture != "none"
        if not (is_wanted and self._log.needs_a_checkpoint(self._ranks)):
            return evidence, None
        if request.capture == "small":
            tape = shrinking.culprit_alone(tape) if tape else None
            if tape is None:
                return replace(evidence, saving=Saving(has_no_culprit=True)), None
        elif snapshot is None:
            return evidence, None
        else:
            if evidence.second_run and evidence.second_run.reconstructed:
                snapshot = replace(snapshot, complete=False)
            evidence = replace(evidence, saving=Saving(overwritten=not snapshot.complete))
        path = Path(f"{request.staging}{os.getpid()}{'-later' * bool(self._log.answer)}.partial")
        witness = self.monitor.restorer.witness
        try:
            with unobserved():
                checkpoint.write(path, request, decide(evidence), tape, snapshot, witness)
        except (OSError, RuntimeError) as error:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            reason = str(getattr(cause, "strerror", None) or cause)
            return replace(evidence, saving=replace(evidence.saving, write_error=reason)), None
        return evidence, str(path)

    def _note_failure(self) -> None:
        monitor = self.monitor
        events = EventBuilder(monitor.counter, Path(self._request.folder), self._rank, {})
        suspects = monitor.backend.ops_that_can_assert()
        for note in device_failure.notes([replace(events.at(s), op=op) for op, s in suspects]):
            monitor.note(note)
