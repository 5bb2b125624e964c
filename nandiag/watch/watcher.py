"""The back end of `watch`: cheap checks, and on an alarm the same step again under a tracer."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from nandiag.compat.hooks import asserting, calls, recurrent
from nandiag.compat.modes import building_graph
from nandiag.compat.tensors import dense_parts, inside_transform, is_dense, unobserved
from nandiag.diagnosis import Kind
from nandiag.loop import guards
from nandiag.loop.backend import Backend
from nandiag.loop.context import StepContext
from nandiag.loop.harm_checker import Harm
from nandiag.loop.incident import Alarm
from nandiag.loop.monitor import LoopMonitor, nothing
from nandiag.loop.position import Site
from nandiag.loop.registry import StateTensor, parameters_of
from nandiag.loop.update import Update
from nandiag.tensors import stats
from nandiag.trace.asserts import try_on_the_cpu
from nandiag.trace.tracer import Tracer
from nandiag.watch.call_log import CallLog, Output
from nandiag.watch.call_recorder import CallRecorder
from nandiag.watch.functions import function_traits
from nandiag.watch.rerun import Rerun
from nandiag.watch.update_checks import UpdateChecks

log = logging.getLogger(__name__)

_MOST_LEAVES = 4096
_MOST_PARTS = 4
_FEW_PASSES, _MICRO_BATCH_BYTES = 4, 96 << 20
_FREE_RERUNS, _STEPS_PER_RERUN = 20, 10


class Watcher(Backend):
    """Logs each step's outermost calls, and checks only the places where harm shows."""

    def __init__(self, monitor: LoopMonitor) -> None:
        self.call_recorder = CallRecorder(monitor)
        self.rerun: Rerun | None = None
        self._monitor, self._position = monitor, monitor.position
        # No rerun reaches back to data preparation, so that alone is traced as it runs.
        self._preparation = Tracer(monitor)
        self._preparing = True
        self._update_checks = UpdateChecks(monitor, self._written_by_script)
        self._spans_contexts, self._reruns = False, 0
        self._suspect: CallLog | None = None  # Of earlier micro-batches of the present step.
        self._shared: CallLog | None = None  # Of a bad pass from which other optimizers update.
        self._parts = 1  # Logs of the present step, one for each optimizer.
        self._surveyed: list[tuple[StateTensor, Tensor, Kind, Site]] = []
        self._raised_under_anomaly_mode: RuntimeError | None = None

    @property
    def tracer(self) -> Tracer | None:
        """The one that is at work, if any."""
        if self.rerun:
            return self.rerun.tracer
        return self._preparation if self._preparing else None

    def install(self, undo: ExitStack) -> None:
        calls.tap(undo, self.call_recorder)
        asserting.tap(undo, self._before_asserting)
        recurrent.before_dropout(undo, self._before_dropout, self._monitor.queue.is_remote)
        self._preparation.dispatcher.push_here()
        undo.callback(self._end_preparation)
        self.call_recorder.come_back(0)
        undo.callback(self.call_recorder.leave)
        undo.callback(lambda: self.rerun.stop_tracing() if self.rerun else None)

    def retire(self) -> None:
        self.call_recorder.switch(on=False)
        self._preparation.dispatcher.retire()

    def _before_asserting(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """No rerun can run after a device-side assert, so raise the CPU's error first."""
        given = args[0] if args else kwargs.get("input")
        if not isinstance(given, Tensor) or given.is_cpu or not self.call_recorder.on:
            return
        if inside_transform() or building_graph():
            return
        with unobserved():
            if is_dense(given) and stats.kind_of(given):
                try_on_the_cpu(function, args, kwargs)

    def _before_dropout(self, state: Tensor) -> None:
        call_log = self.call_recorder.call_log
        if self.rerun:
            self.rerun.draws.repeat(state)
        elif call_log.calls:
            call_log.calls[-1].note_draw(call_log.draws.record(state))

    def _end_preparation(self) -> None:
        self._preparing = False
        self._preparation.dispatcher.retire()
        self._preparation.dispatcher.pop_here()
        self._preparation.checker.flush()
        self._preparation.op_buffer.cut(self._monitor.context, None)

    # What the loop monitor tells and asks of a back end.

    def check_values(self, measure: Callable[[bool], object], can_wait: bool) -> None:
        self._monitor.inspect(lambda: measure(can_wait), now=not can_wait)

    def read_number(self, tensor: Tensor) -> float:
        return tensor.item()  # No mode is on, and stepping past them costs more than the reading.

    def check_gradients(self, update: Update) -> None:
        counter, call_log = self._monitor.counter, self.call_recorder.call_log
        if not (counter.now.updates or call_log.has_backward) and call_log.previous:
            # Until there was an optimizer, the backward pass seemed to have ended the step.
            self.call_recorder.return_to(call_log.joined_with_previous())
        if counter.shares_passes or not counter.now.updates:
            self._keep_if_others_will_fail(update)
        if alarm := self._update_checks.before(update):
            self._monitor.raise_alarm(alarm)
        follows_alone = self.rerun is None and not update.traits.sharded
        if follows_alone and self._update_checks.script_wrote_nonfinite:
            self._monitor.check_state(everything=True)

    def _keep_if_others_will_fail(self, update: Update) -> None:
        """Pyro updates one parameter after the other, so by the bad one the first have moved."""
        monitor, call_log = self._monitor, self._suspect or self.call_recorder.call_log
        if not call_log.has_backward or update.traits.sharded:
            return
        own = set(map(id, parameters_of(update.optimizer)))
        with unobserved():
            weights = [t.tensor for t in monitor.registry.parameters() if t.tensor.grad is not None]
            if self._has_finite_gradients([weight for weight in weights if id(weight) not in own]):
                return
            self._shared = call_log
            call_log.undo_log.lift_budget()
            for part in (part for weight in weights for part in dense_parts(weight)):
                call_log.undo_log.keep(part)

    def _has_finite_gradients(self, weights: list[Tensor]) -> bool:
        monitor = self._monitor
        reading = monitor.queue.norms([t for _, t in monitor.state_index.gradients(weights)[0]])
        if reading.scalars:
            monitor.queue.read()
        return reading.finite

    def check_update(self, update: Update) -> None:
        needed = self._update_checks.needs_check_after(update)
        self.call_recorder.note_state_checked(needed)
        if needed and (alarm := self._update_checks.after(update)):
            self._monitor.raise_alarm(alarm)

    def measure_state(
        self, state: Sequence[tuple[StateTensor, Tensor]], site: Site, everything: bool
    ) -> None:
        if state:
            self._monitor.harm_checker.state(state, site, origin_known=False)

    def _written_by_script(self) -> list[Tensor]:
        written = self.call_recorder.call_log.written.values()
        return [part for region in written for part in dense_parts(region.read())]

    def aside(self, run: Callable[[], Any]) -> Any:
        return self.call_recorder.aside(run)

    def before_new_step(self) -> None:
        if not self._monitor.counter.has_optimizer:  # Otherwise the next update looks.
            self._monitor.check_state()

    def begin(self, context: StepContext, same_step: bool) -> None:
        if self._preparing:
            self._end_preparation()
        call_log = self.call_recorder.call_log
        needs_new_log = not same_step or len(call_log.leaves) > _MOST_LEAVES
        if needs_new_log and not self._spans_contexts:
            # A rollout's last calls may have made what the update goes on to use.
            before = call_log.context
            is_rollout = before is not None and not (before.trains or before.is_heavy)
            call_log.forget_earlier()
            if call_log.has_backward and self._monitor.counter.has_optimizer:
                self._keep_if_it_did_harm(call_log)
            ends_step = call_log.has_backward and not self._monitor.counter.has_optimizer
            self.call_recorder.new_log(call_log if is_rollout else None, new_step=ends_step)
        self.call_recorder.call_log.go_on_in(context, after_update=self._spans_contexts)
        self._spans_contexts = False

    def _keep_if_it_did_harm(self, call_log: CallLog) -> None:
        """Of a step's micro-batches, only those that made its gradients non-finite are needed."""
        monitor = self._monitor
        with unobserved():
            weights = [tracked.tensor for tracked in monitor.registry.parameters()]
            is_finite = self._has_finite_gradients(weights)
        self._suspect = None if is_finite else self._suspect or call_log

    def holds_too_much(self, context: StepContext) -> bool:
        is_large = context.passes >= _FEW_PASSES and context.bytes > _MICRO_BATCH_BYTES
        return is_large and self._position.trailing is not None and not self._is_sharded

    @property
    def _is_sharded(self) -> bool:
        """Then a step can be run again only by all ranks together."""
        monitor = self._monitor
        return any(monitor.state_index.traits(o).sharded for o in monitor.registry.optimizers)

    def backward(self, run: Callable[[], Any], roots: Sequence[Any]) -> Any:
        self.call_recorder.call_log.note_backward(roots)
        self._shared = None
        self.call_recorder.training_goes_on()
        try:
            return run()
        except RuntimeError as error:
            if torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled():
                self._raised_under_anomaly_mode = error
            raise

    def was_stopped_by_anomaly_mode(self, error: BaseException | None) -> bool:
        """Whether a backward pass failed with the script's NaN check on, and not without it."""
        went_through = self.rerun is not None and self.rerun.error is None
        return went_through and error is not None and error is self._raised_under_anomaly_mode

    def updated(self) -> None:
        """What follows an update is recorded with the next step, where its harm would show."""
        call_recorder = self.call_recorder
        partner_follows = self._monitor.counter.unsettled and self._parts < _MOST_PARTS
        self._parts = self._parts + 1 if partner_follows else 1
        earlier = call_recorder.call_log if partner_follows else None
        call_recorder.new_log(earlier, after_update=True, new_step=True)
        call_recorder.training_goes_on()
        self._spans_contexts, self._suspect = True, None

    def abandon_device(self) -> None:
        self._preparation.abandon_device()

    def ops_that_can_assert(self) -> list[tuple[str, Site]]:
        """Only the outermost calls are known, so a whole model stands for the ops inside it."""
        if self._preparing:
            return self._preparation.ops_that_can_assert()
        found = []
        for call in self.call_recorder.call_log.calls:
            name = getattr(call.function, "__name__", "")
            if isinstance(call.function, nn.Module):
                found.append((type(call.function).__name__, call.site))
            elif call.tables or call.compiled or function_traits(name).can_assert:
                found.append((name, call.site))
        return found

    @property
    def came_nonfinite(self) -> frozenset[str]:
        """The names of the state that was non-finite when it was first seen."""
        return frozenset(tracked.name for tracked, *_ in self._surveyed)

    def closure_ended(self) -> None:
        """L-BFGS moves the weights between its closure's calls."""
        self.call_recorder.new_log()

    def fetched(self, batch: Any) -> None:
        self.call_recorder.trust(batch)

    def pause(self) -> None:
        self.call_recorder.pause()

    def resume(self) -> None:
        if self._position.update is None:
            self.call_recorder.resume()

    def changed(self) -> bool:
        return self.call_recorder.take_changed()

    def expect_harm(self) -> None:
        self.call_recorder.call_log.undo_log.lift_budget()

    def forget(self, tensors: list[Tensor]) -> None:
        self._surveyed.clear()

    def is_unwritten(self, tensor: Tensor) -> bool:
        return self.call_recorder.unwritten.holds(tensor)

    def was_never_initialised(self, weight: Tensor) -> bool:
        return not self._monitor.counter.now.passes and self._preparation.is_unwritten(weight)

    def data_read(self) -> Iterator[tuple[Site, Tensor]]:
        """What calls made before the first model call, as by indexing a dataset, is data too."""
        call_log = self.call_recorder.call_log
        first_model = next((i for i, call in enumerate(call_log.calls) if call.tables), 0)
        prepared = {own: t for own, t in call_log.living_outputs() if own.call < first_model}
        for call in call_log.calls[first_model:]:
            for given in call.given() if call.site.phase == "forward" else ():
                tensor = prepared.get(given) if isinstance(given, Output) else given
                if isinstance(tensor, Tensor):
                    yield call.site, tensor

    def has_overflowed(self, output: Tensor) -> bool:
        """Nobody has seen what made them, but a mask has no +inf, and leaves some value finite."""
        return not stats.real(output).amax().isfinite()

    def holds_nan(self) -> bool:
        """Whether any tensor that the step's calls were given or have returned does."""
        call_log = self.call_recorder.call_log
        tensors = [*call_log.leaves, *(tensor for _, tensor in call_log.living_outputs())]
        with unobserved():
            parts = (part for tensor in tensors for part in dense_parts(tensor))
            return self._preparing or any(stats.kind_of(part) == "nan" for part in parts)

    def wrote_parameters(self) -> bool:
        return self.call_recorder.wrote

    def found_in_state(self, tracked: StateTensor, tensor: Tensor, kind: Kind, site: Site) -> None:
        self._surveyed.append((tracked, tensor, kind, site))

    # Alarms.

    def examine(self, alarm: Alarm) -> None:
        """Run the step again under a tracer. After an Inf, the tracer stays to the step's end."""
        monitor = self._monitor
        incident = monitor.incident
        suspect = self._shared or self._suspect
        is_gradient = any(h.reached == "gradient" for h in alarm.harms[:1])
        if suspect and suspect.context and is_gradient and not alarm.shared_on:
            self.call_recorder.return_to(suspect)
            monitor.return_to(suspect.context)
        rerun = self._new_rerun(alarm.harms)
        if alarm.update is not None:
            rerun.redo_update(alarm.update, alarm.look_again)
        elif obstacle := self._why_no_rerun(alarm):
            rerun.decline(obstacle)
        else:
            self._reruns += 1
            rerun.redo_step(alarm.look_again)
        if incident.harms:
            if monitor.policy.goes_on:
                monitor.report()
            return
        if incident.has_excused:
            monitor.drop_incident()
            return
        log.debug("run again, the step %s", rerun.obstacle or "stayed finite")
        rerun.try_compiled()
        monitor.report()

    def _why_no_rerun(self, alarm: Alarm) -> str | None:
        """Only a run that goes on has anything to lose. All ranks must find the same answer."""
        monitor = self._monitor
        if not monitor.policy.goes_on:
            return None
        if self._is_sharded and not alarm.shared_on:
            return "would have left the other ranks waiting"
        if self._reruns >= _FREE_RERUNS + monitor.counter.completed // _STEPS_PER_RERUN:
            return "would have taken too much of the job's time"
        return None

    def _new_rerun(self, harms: list[Harm]) -> Rerun:
        self.rerun = Rerun(self._monitor, self.call_recorder, harms, self._tell_known_origins)
        self._monitor.incident.cleanup.callback(self._end_rerun, self.rerun)
        return self.rerun

    def _end_rerun(self, rerun: Rerun) -> None:
        rerun.return_to_the_present()
        self.rerun = None
        self.call_recorder.switch(on=True)
        self.call_recorder.new_log()

    def rerun_after_end(self, failed: bool) -> None:
        """A script that crashed or gave up may have done so over a non-finite value."""
        call_recorder = self.call_recorder
        recorded = call_recorder.call_log.calls
        if self.rerun:
            return
        last = recorded[-1] if recorded else None
        # A test made in NumPy leaves only the call that handed the value over.
        unseen = last and not function_traits(getattr(last.function, "__name__", "")).reads_number
        ended_in_last = last and (failed or (unseen and guards.of_reading(last.site.stack)))
        if not ended_in_last:
            guarded = call_recorder.return_to_guarded()
            if guarded is None:
                return
            self._monitor.return_to(guarded.context or self._monitor.context)
        self._new_rerun([]).redo_step(nothing)

    def _tell_known_origins(self, tracer: Tracer) -> None:
        """Tell a new tracer where the non-finite values that are already in memory came from."""
        tracer.inherit(self._preparation)
        with unobserved():
            for tracked, tensor, kind, site in self._surveyed:
                if stats.kind_of(tensor):
                    tracer.found_in_state(tracked, tensor, kind, site)
            if self._monitor.counter.now.updates:  # So ops on the weights count as updates.
                site = Site(self._monitor.counter.now, "optimizer", None, ())
                trained = (p for o in self._monitor.registry.optimizers for p in parameters_of(o))
                for ref, _ in tracer.storages.parts(trained):
                    ref.storage.note_write(site)
