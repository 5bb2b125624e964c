"""The back end of `watch`: a log of each step's outermost calls, and cheap checks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from nandiag.checks.harm_checker import HarmChecker
from nandiag.checks.incident import Alarm, Incident
from nandiag.checks.update import Update
from nandiag.compat.hooks import asserting, calls, recurrent
from nandiag.compat.modes import building_graph
from nandiag.compat.tensors import dense_parts, inside_transform, is_dense, unobserved
from nandiag.history.curves import HistoryRecorder
from nandiag.job.context import StepContext
from nandiag.job.job import Job
from nandiag.job.position import Site
from nandiag.loop.backend import Backend
from nandiag.loop.forward import ModelCalls
from nandiag.models.registry import parameters_of
from nandiag.rerun.call_log import CallLog
from nandiag.rerun.call_recorder import CallRecorder
from nandiag.rerun.dependencies import joined_with_previous
from nandiag.rerun.logged_call import Output
from nandiag.rerun.model_recorder import ModelRecorder
from nandiag.tensors import stats
from nandiag.trace.asserts import try_on_the_cpu
from nandiag.trace.tracer import Tracer
from nandiag.watch.examiner import Examiner
from nandiag.watch.update_checks import UpdateChecks
from nandiag.watch.writes import WatchedWrites

_MOST_LEAVES = 4096
_MOST_PARTS = 4
_FEW_PASSES, _MICRO_BATCH_BYTES = 4, 96 << 20


class Watcher(Backend):
    """Logs each step's outermost calls, and checks only the places where harm shows."""

    checks_at_once = False
    logs_reads = False
    writes: WatchedWrites

    def __init__(self, job: Job, harm_checker: HarmChecker, curves: HistoryRecorder) -> None:
        self.recorder = CallRecorder(job, self.logs_reads)
        # No second run reaches back to data preparation, so that alone is traced as it runs.
        self.preparation = Tracer(job, harm_checker, curves)
        self.writes = WatchedWrites(
            self.recorder, self.preparation.writes, harm_checker, job.counter
        )
        self.examiner = Examiner(job, harm_checker, self.recorder, self.preparation, self.writes)
        self._job = job
        self._update_checks = UpdateChecks(job, harm_checker)
        self._is_tracing = True
        self._spans_contexts = False
        self._suspect: CallLog | None = None  # Of earlier micro-batches of the present step.
        self._shared: CallLog | None = None  # Of a bad pass from which other optimizers update.
        self._parts = 1  # Logs of the present step, one for each optimizer.

    def install(self, undo: ExitStack, model_calls: ModelCalls) -> None:
        """Log calls from now on, and tell `model_calls` of each model call."""
        self.recorder.calls = model_calls
        calls.tap(undo, self.recorder, ModelRecorder(self._job, self.recorder, model_calls))
        asserting.tap(undo, self._before_asserting)
        recurrent.before_dropout(undo, self.examiner.before_dropout, self._job.queue.is_remote)
        self.preparation.listen(model_calls)
        self.preparation.dispatcher.stay_out_of_graphs(undo)
        self.preparation.dispatcher.push_here()
        undo.callback(self._end_preparation)
        self.recorder.come_back(0)
        undo.callback(self.recorder.leave)

    def _before_asserting(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Raise the CPU's error first, since nothing can run again after a device-side assert."""
        given = args[0] if args else kwargs.get("input")
        if not isinstance(given, Tensor) or given.is_cpu:
            return
        is_only_traced = inside_transform() or building_graph()
        if is_only_traced or not self._job.active:
            return
        with unobserved():
            if is_dense(given) and stats.kind_of(given):
                try_on_the_cpu(function, args, kwargs)

    def _end_preparation(self) -> None:
        self._is_tracing = False
        self.preparation.dispatcher.retire()
        self.preparation.dispatcher.pop_here()
        self.preparation.checker.flush()
        self.preparation.op_buffer.cut(self._job.position.context, None)

    # Looking for harm.

    def check_gradients(self, update: Update) -> Alarm | None:
        try:
            self._keep_what_a_second_run_needs(update)
        except Exception as error:
            self._job.notes.lose_detail("the log of the step", error)
        return self._update_checks.before(update, self.recorder.call_log.undo_log.written.values())

    def _keep_what_a_second_run_needs(self, update: Update) -> None:
        counter, call_log = self._job.counter, self.recorder.call_log
        lacks_the_first_pass = not (counter.now.updates or call_log.has_backward)
        if lacks_the_first_pass and call_log.previous:
            # Until there was an optimizer, the backward pass seemed to have ended the step.
            self.recorder.call_log = call_log = joined_with_previous(call_log)
        if counter.shares_passes or not counter.now.updates:
            self._keep_if_others_will_fail(update, self._suspect or call_log)

    def _keep_if_others_will_fail(self, update: Update, call_log: CallLog) -> None:
        """Copy the weights if a later optimizer is going to meet bad gradients from this pass."""
        if not call_log.has_backward or call_log.groups:
            return
        own = set(map(id, parameters_of(update.optimizer)))
        with unobserved():
            weights = [t.tensor for t in self._job.registry.parameters()]
            weights = [weight for weight in weights if weight.grad is not None]
            if self._job.has_finite_gradients([w for w in weights if id(w) not in own]):
                return
            self._shared, call_log.undo_log.unlimited = call_log, True
            for part in (part for weight in weights for part in dense_parts(weight)):
                call_log.undo_log.keep(part)

    def check_update(self, update: Update) -> Alarm | None:
        is_needed = self._update_checks.needs_check_after(update)
        self.recorder.changed = not is_needed  # What is left unchecked is looked at before a save.
        return self._update_checks.after(update) if is_needed else None

    def examine(self, alarm: Alarm, incident: Incident, goes_on: bool) -> bool:
        if not (
            alarm.harms or self.groups_in_record()
        ):  # The other ranks need nothing of this one.
            return False
        suspect, context = self._shared or self._suspect, self._job.position.context
        is_gradient = any(harm.reached == "gradient" for harm in alarm.harms[:1])
        may_be_older = is_gradient and not self.groups_in_record()  # Ranks must run the same log.
        if suspect and may_be_older:
            self.recorder.call_log, context = suspect, suspect.context or context
        return self.examiner.examine(alarm, incident, goes_on, context)

    # Events.

    def begin(self, context: StepContext, same_step: bool) -> None:
        if self._is_tracing:
            self._end_preparation()
        call_log, has_optimizer = self.recorder.call_log, self._job.counter.has_optimizer
        needs_new_log = not same_step or len(call_log.leaves) > _MOST_LEAVES
        if needs_new_log and not self._spans_contexts:
            # A rollout's last calls may have made what the update goes on to use.
            before, call_log.earlier = call_log.context, None
            is_rollout = before is not None and not (before.trains or before.is_heavy)
            if call_log.has_backward and has_optimizer:
                self._keep_if_it_did_harm(call_log)
            ends_step = call_log.has_backward and not has_optimizer
            self.recorder.new_log(call_log if is_rollout else None, new_step=ends_step)
        self.recorder.call_log.go_on_in(context, after_update=self._spans_contexts)
        self._spans_contexts = False

    def _keep_if_it_did_harm(self, call_log: CallLog) -> None:
        """Of a step's micro-batches, keep the log of those that made its gradients non-finite."""
        self._suspect = None if self._job.has_finite_gradients() else self._suspect or call_log

    def backward(self, run: Callable[[], Any], roots: Sequence[Any]) -> Any:
        self.recorder.call_log.note_backward(roots)
        self._shared = None
        try:
            return run()
        except RuntimeError as error:
            self.examiner.backward_raised(error)
            raise

    def updated(self) -> None:
        """Begin a new log: what follows an update does its harm in the next step."""
        recorder = self.recorder
        partner_follows = self._job.counter.unsettled and self._parts < _MOST_PARTS
        self._parts = self._parts + 1 if partner_follows else 1
        earlier = recorder.call_log if partner_follows else None
        recorder.new_log(earlier, after_update=True, new_step=True)
        self._spans_contexts, self._suspect = True, None

    def closure_ended(self) -> None:
        """Begin a new log: L-BFGS moves the weights between its closure's calls."""
        self.recorder.new_log()

    def fetched(self, batch: Any) -> None:
        self.recorder.data.add(batch)

    def pause(self) -> None:
        self.recorder.pause()

    def resume(self) -> None:
        if self._job.position.update is None:
            self.recorder.resume()

    def expect_harm(self) -> None:
        self.recorder.call_log.undo_log.unlimited = True

    # Questions.

    def read_number(self, tensor: Tensor) -> float:
        return tensor.item()  # No mode is on, and stepping past them costs more than the reading.

    def holds_too_much(self, context: StepContext) -> bool:
        is_large = context.passes >= _FEW_PASSES and context.bytes > _MICRO_BATCH_BYTES
        is_between_passes = self._job.position.trailing is not None
        return is_large and is_between_passes and not self.groups_in_record()

    def groups_in_record(self) -> set[str]:
        return self.recorder.call_log.groups

    def data_read(self) -> Iterator[tuple[Site, Tensor]]:
        """What calls made before the first model call, as by indexing a dataset, is data too."""
        call_log = self.recorder.call_log
        first_model = next((i for i, call in enumerate(call_log.calls) if call.tables), 0)
        prepared = {own: t for own, t in call_log.living_outputs() if own.call < first_model}
        for call in call_log.calls[first_model:]:
            for given in call.given() if call.site.phase == "forward" else ():
                tensor = prepared.get(given) if isinstance(given, Output) else given
                if isinstance(tensor, Tensor):
                    yield call.site, tensor
