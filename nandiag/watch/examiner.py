"""What `watch` does at an alarm or a crash: it runs the step again, under a tracer."""

from __future__ import annotations

import logging

import torch
from torch import Tensor, nn

from nandiag.checks.harm_checker import HarmChecker
from nandiag.checks.incident import Alarm, Incident
from nandiag.compat.tensors import unobserved
from nandiag.job.context import StepContext
from nandiag.job.job import Job
from nandiag.job.position import Site
from nandiag.models.registry import parameters_of
from nandiag.rerun.call_log import CallLog
from nandiag.rerun.call_recorder import CallRecorder
from nandiag.rerun.functions import function_traits
from nandiag.rerun.rewind import Rewind
from nandiag.rerun.second_run import NEEDS_OTHER_RANKS, Rerun
from nandiag.source import guards
from nandiag.tensors import stats
from nandiag.trace.tracer import Tracer
from nandiag.watch.writes import WatchedWrites

log = logging.getLogger(__name__)

_FREE_RERUNS, _STEPS_PER_RERUN = 20, 10


class Examiner:
    """Starts the second runs. The latest stands, rewound, until its incident is cleaned up."""

    def __init__(
        self,
        job: Job,
        harm_checker: HarmChecker,
        recorder: CallRecorder,
        preparation: Tracer,
        writes: WatchedWrites,
    ) -> None:
        self.rerun: Rerun | None = None
        self._job, self._harm_checker = job, harm_checker
        self._recorder, self._preparation, self._writes = recorder, preparation, writes
        self._reruns = 0
        self._raised_under_anomaly_mode: RuntimeError | None = None

    def examine(
        self, alarm: Alarm, incident: Incident, goes_on: bool, context: StepContext
    ) -> bool:
        """Add what a second run finds to the incident. Returns False if it was all intended."""
        rerun = self.new_rerun(alarm, incident, goes_on or _may_be_intended(alarm), context)
        incident.cleanup.callback(self._recorder.new_log)
        if alarm.after:
            rerun.redo_update(self.tell_known_origins)
        elif self._recorder.is_in_a_model and not self._recorder.call_log.calls:
            rerun.declined = "could not start (it follows an update inside a model's call)"
        elif goes_on and (obstacle := self._why_no_rerun(rerun)):
            rerun.declined = obstacle
        else:
            self._reruns += 1
            rerun.redo_step(self.tell_known_origins)
        incident.harms, incident.checks = rerun.incident.harms, rerun.incident.checks
        if rerun.has_ruling:
            return bool(incident.harms)
        log.debug("run again, the step %s", rerun.obstacle or "stayed finite")
        rerun.try_compiled()
        return True

    def _why_no_rerun(self, rerun: Rerun) -> str | None:
        """What a job that goes on would lose by a second run."""
        if self._reruns >= _FREE_RERUNS + self._job.counter.completed // _STEPS_PER_RERUN:
            return "would have taken too much of the job's time"
        if not rerun.collectives.all_begin(self._recorder.call_log.groups):
            return NEEDS_OTHER_RANKS
        return None

    def new_rerun(
        self, alarm: Alarm, incident: Incident, goes_on: bool, context: StepContext
    ) -> Rerun:
        """A second run, after which the incident's clean-up returns the job to the present."""
        job, recorder = self._job, self._recorder
        rewind = incident.cleanup.enter_context(Rewind(job, recorder, goes_on))
        self.rerun = Rerun(job, self._harm_checker, recorder, rewind, context, alarm)
        incident.cleanup.callback(setattr, self, "rerun", None)
        return self.rerun

    def tell_known_origins(self, tracer: Tracer) -> None:
        """Tell a new tracer where the non-finite values that are already in memory came from."""
        job = self._job
        tracer.inherit(self._preparation)
        with unobserved():
            for tracked, tensor, kind, site in self._writes.came_nonfinite:
                if stats.kind_of(tensor):
                    tracer.writes.found_in_state(tracked, tensor, kind, site)
            if job.counter.now.updates:  # So ops on the weights count as updates.
                site = Site(job.counter.now, "optimizer", None, ())
                trained = (p for o in job.registry.optimizers for p in parameters_of(o))
                for ref, _ in tracer.storages.parts(trained):
                    ref.storage.site = site

    def before_dropout(self, state: Tensor) -> None:
        """Record the state from which cuDNN draws a mask, or in a second run put it back."""
        call_log = self._recorder.call_log
        if self.rerun:
            self.rerun.draws.repeat(state)
        elif call_log.calls and self._job.active:
            call_log.calls[-1].draws += (call_log.draws.record(state),)

    # When the script has ended.

    def examine_ending(self, failed: bool, gave_up_at: str | None, incident: Incident) -> None:
        """Run the last step again if the script crashed or gave up, perhaps over a NaN."""
        recorder, context = self._recorder, self._job.position.context
        last = next(reversed(recorder.call_log.calls), None)
        # A test made in NumPy leaves only the call that handed the value over.
        is_unseen = last and not function_traits(last.name).reads_number
        ended_in_last = last and (failed or (is_unseen and guards.of_reading(last.site.stack)))
        read_in = self._job.bad_reads.by_place[gave_up_at].record if gave_up_at else None
        if isinstance(read_in, CallLog):
            recorder.call_log, context = read_in, read_in.context or context
        elif not ended_in_last:
            return
        rerun = self.new_rerun(Alarm([]), incident, False, context)
        rerun.redo_step(self.tell_known_origins)
        incident.harms, incident.checks = rerun.incident.harms, rerun.incident.checks

    def backward_raised(self, error: RuntimeError) -> None:
        if torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled():
            self._raised_under_anomaly_mode = error

    def was_stopped_by_anomaly_mode(self, error: BaseException | None) -> bool:
        """Whether a backward pass failed with the script's NaN check on, and not without it."""
        went_through = self.rerun is not None and self.rerun.error is None
        return went_through and error is not None and error is self._raised_under_anomaly_mode

    def holds_nan(self) -> bool:
        """Whether any tensor that the step's calls were given or have returned holds a NaN."""
        call_log = self._recorder.call_log
        tensors = [*call_log.leaves, *(tensor for _, tensor in call_log.living_outputs())]
        with unobserved():
            return any("nan" in stats.kinds_in(tensor) for tensor in tensors)

    def calls_that_can_assert(self) -> list[tuple[str, Site]]:
        """The step's calls that may have failed on the device. A model stands for all its ops."""
        found = []
        for call in self._recorder.call_log.calls:
            may_hold_any_op = call.tables or call.compiled
            if isinstance(call.function, nn.Module):
                found.append((type(call.function).__name__, call.site))
            elif may_hold_any_op or function_traits(call.name).can_assert:
                found.append((getattr(call.function, "__name__", ""), call.site))
        return found


def _may_be_intended(alarm: Alarm) -> bool:
    """Whether training may yet go on as if unwatched. Torch's own optimizers intend no Inf."""
    if alarm.after:
        return not alarm.after.traits.stock
    return bool(alarm.harms) and not any(harm.in_training for harm in alarm.harms)
