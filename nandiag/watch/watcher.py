"""The source behind `watch`. On an alarm it hands the step to a tracer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from nandiag.compat.hooks import asserting, calls, recurrent
from nandiag.compat.modes import building_graph
from nandiag.compat.tensors import inside_transform, is_dense, unobserved
from nandiag.diagnosis import Kind
from nandiag.loop.backend import Backend
from nandiag.loop.context import StepContext
from nandiag.loop.harm_checker import Harm
from nandiag.loop.monitor import LoopMonitor, nothing
from nandiag.loop.position import Site
from nandiag.loop.registry import StateTensor, parameters_of
from nandiag.tensors import stats
from nandiag.trace import guards
from nandiag.trace.asserts import try_on_the_cpu
from nandiag.trace.tracer import Tracer
from nandiag.watch.call_recorder import CallRecorder
from nandiag.watch.functions import function_traits
from nandiag.watch.rerun import Rerun

_MOST_LEAVES = 4096
_MOST_PARTS = 4


class Watcher(Backend):
    def __init__(self, monitor: LoopMonitor) -> None:
        self.call_recorder = CallRecorder(monitor)
        self.rerun: Rerun | None = None
        self._monitor, self._position = monitor, monitor.position
        # No rewind reaches back to data preparation, so that alone is traced as it runs.
        self._preparation = Tracer(monitor)
        self._preparing = True
        self._spans_contexts = False
        self._parts = 1  # Transcripts of the present step, one for each optimizer.
        self._surveyed: list[tuple[StateTensor, Tensor, Kind, Site]] = []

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
        self.call_recorder.on = False
        self._preparation.dispatcher.retire()

    def _before_asserting(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """No rewind can run after a device-side assert, so raise the CPU's error first."""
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
            call_log.calls[-1].draws += (call_log.draws.record(state),)

    def _end_preparation(self) -> None:
        self._preparing = False
        self._preparation.dispatcher.retire()
        self._preparation.dispatcher.pop_here()
        self._preparation.checker.flush()
        self._preparation.op_buffer.cut(self._monitor.context, None)

    # What the supervisor asks of a source.

    def begin(self, context: StepContext, same_step: bool) -> None:
        if self._preparing:
            self._end_preparation()
        call_log = self.call_recorder.call_log
        if self._spans_contexts:
            call_log.context_before = call_log.context if call_log.written else None
        elif not same_step or len(call_log.leaves) > _MOST_LEAVES:
            # A rollout's last calls may have made what the update goes on to use.
            rolling = (
                call_log.context and not call_log.context.trains and not call_log.context.is_heavy
            )
            call_log.earlier = None
            self.call_recorder.turn(call_log if rolling else None)
        self.call_recorder.call_log.context, self._spans_contexts = context, False

    def backward(self, run: Callable[[], Any], roots: Sequence[Any]) -> Any:
        self.call_recorder.call_log.has_backward, self.call_recorder.guarded = True, None
        return run()

    def updated(self) -> None:
        """What follows an update is recorded with the next step, where its harm would show."""
        call_recorder = self.call_recorder
        partner_follows = self._monitor.counter.unsettled and self._parts < _MOST_PARTS
        self._parts = self._parts + 1 if partner_follows else 1
        call_recorder.turn(call_recorder.call_log if partner_follows else None, True)
        self._spans_contexts, call_recorder.guarded = True, None

    def update_checked(self, checked: bool) -> None:
        self.call_recorder.changed = not checked  # Then it is looked at before it is saved.

    def written(self) -> list[Tensor]:
        return list(self.call_recorder.call_log.written.values())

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

    def came_nonfinite(self, name: str | None) -> bool:
        return any(tracked.name == name for tracked, *_ in self._surveyed)

    def closure_ended(self) -> None:
        """L-BFGS moves the weights between its closure's calls."""
        self.call_recorder.turn()

    def fetched(self, batch: Any) -> None:
        self.call_recorder.trust(batch)

    def pause(self) -> None:
        thread = self.call_recorder.thread
        if thread.away < 0:
            thread.away = self.call_recorder.leave()

    def resume(self) -> None:
        thread = self.call_recorder.thread
        if self._position.update is None:
            self.call_recorder.come_back(thread.away)
            thread.away = -1

    def changed(self) -> bool:
        changed, self.call_recorder.changed = self.call_recorder.changed, False
        return changed

    def expect_harm(self) -> None:
        self.call_recorder.call_log.undo_log.unlimited = True

    def forget(self, tensors: list[Tensor]) -> None:
        self._surveyed.clear()

    def wrote_parameters(self) -> bool:
        return self.call_recorder.wrote

    def found_in_state(self, tracked: StateTensor, tensor: Tensor, kind: Kind, site: Site) -> None:
        self._surveyed.append((tracked, tensor, kind, site))

    # Alarms.

    def alarm(self, harms: list[Harm], look_again: Callable[[], None], update: Any) -> None:
        """Returns if the values were intended, or if an Inf has yet to show what it turns into."""
        monitor = self._monitor
        monitor.excused = False
        rerun = self.rerun = Rerun(monitor, self.call_recorder, harms, self._brief)
        if update is not None:
            rerun.redo_update(update, look_again)
        else:
            rerun.redo_step(look_again)
        if monitor.harms:
            return
        if monitor.excused:
            rerun.return_to_the_present()
            self.rerun, self.call_recorder.on = None, True
            self.call_recorder.turn()
            return
        rerun.try_compiled()
        monitor.policy.stop()

    def rerun_after_end(self, failed: bool) -> None:
        """A script that crashed or gave up may have done so over a non-finite value."""
        call_recorder = self.call_recorder
        recorded = call_recorder.call_log.calls
        if self.rerun:
            return
        last = recorded[-1] if recorded else None
        # A test made in NumPy leaves only the call that handed the value over.
        unseen = last and not function_traits(getattr(last.function, "__name__", "")).reads_number
        if not (last and (failed or (unseen and guards.of_reading(last.site.stack)))):
            if call_recorder.guarded is None:
                return
            call_recorder.call_log = call_recorder.guarded
            self._monitor.context = call_recorder.call_log.context or self._monitor.context
        self.rerun = Rerun(self._monitor, call_recorder, [], self._brief)
        self.rerun.redo_step(nothing)

    def _brief(self, tracer: Tracer) -> None:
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
