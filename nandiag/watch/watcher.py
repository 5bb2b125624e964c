"""The source behind `watch`. On an alarm it hands the step to a tracer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from nandiag.diagnosis import Kind
from nandiag.internals import asserting, calls, recurrent
from nandiag.internals.modes import building_graph
from nandiag.internals.tensors import inside_transform, is_dense, unobserved
from nandiag.observe import probe
from nandiag.observe.census import Held, parameters_of
from nandiag.observe.harm import Harm
from nandiag.observe.journal import Page
from nandiag.observe.position import Site
from nandiag.observe.source import Source
from nandiag.observe.supervisor import Supervisor, nothing
from nandiag.trace import guards
from nandiag.trace.asserts import try_on_the_cpu
from nandiag.trace.tracer import Tracer
from nandiag.watch.functions import traits_of
from nandiag.watch.rewind import Rewind
from nandiag.watch.transcriber import Transcriber

_MOST_LEAVES = 4096
_MOST_PARTS = 4


class Watcher(Source):
    def __init__(self, supervisor: Supervisor) -> None:
        self.transcriber = Transcriber(supervisor)
        self.rewind: Rewind | None = None
        self._supervisor, self._position = supervisor, supervisor.position
        # No rewind reaches back to data preparation, so that alone is traced as it runs.
        self._preparation = Tracer(supervisor)
        self._preparing = True
        self._spans_pages = False
        self._parts = 1  # Transcripts of the present step, one for each optimizer.
        self._surveyed: list[tuple[Held, Tensor, Kind, Site]] = []

    def install(self, undo: ExitStack) -> None:
        calls.tap(undo, self.transcriber)
        asserting.tap(undo, self._before_asserting)
        recurrent.before_dropout(undo, self._before_dropout, self._supervisor.gauge.is_remote)
        self._preparation.dispatcher.push_here()
        undo.callback(self._end_preparation)
        self.transcriber.come_back(0)
        undo.callback(self.transcriber.leave)
        undo.callback(lambda: self.rewind.stop_tracing() if self.rewind else None)

    def retire(self) -> None:
        self.transcriber.on = False
        self._preparation.dispatcher.retire()

    def _before_asserting(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """No rewind can run after a device-side assert, so raise the CPU's error first."""
        given = args[0] if args else kwargs.get("input")
        if not isinstance(given, Tensor) or given.is_cpu or not self.transcriber.on:
            return
        if inside_transform() or building_graph():
            return
        with unobserved():
            if is_dense(given) and probe.kind_of(given):
                try_on_the_cpu(function, args, kwargs)

    def _before_dropout(self, state: Tensor) -> None:
        transcript = self.transcriber.transcript
        if self.rewind:
            self.rewind.draws.repeat(state)
        elif transcript.calls:
            transcript.calls[-1].draws += (transcript.draws.record(state),)

    def _end_preparation(self) -> None:
        self._preparing = False
        self._preparation.dispatcher.retire()
        self._preparation.dispatcher.pop_here()
        self._preparation.checker.flush()
        self._preparation.reel.cut(self._supervisor.page, None)

    # What the supervisor asks of a source.

    def begin(self, page: Page, same_step: bool) -> None:
        if self._preparing:
            self._end_preparation()
        transcript = self.transcriber.transcript
        if self._spans_pages:
            transcript.page_before = transcript.page if transcript.written else None
        elif not same_step or len(transcript.leaves) > _MOST_LEAVES:
            # A rollout's last calls may have made what the update goes on to use.
            rolling = (
                transcript.page and not transcript.page.trains and not transcript.page.is_heavy
            )
            transcript.earlier = None
            self.transcriber.turn(transcript if rolling else None)
        self.transcriber.transcript.page, self._spans_pages = page, False

    def backward(self, run: Callable[[], Any], roots: Sequence[Any]) -> Any:
        self.transcriber.transcript.has_backward, self.transcriber.guarded = True, None
        return run()

    def updated(self) -> None:
        """What follows an update is recorded with the next step, where its harm would show."""
        transcriber = self.transcriber
        partner_follows = self._supervisor.clock.unsettled and self._parts < _MOST_PARTS
        self._parts = self._parts + 1 if partner_follows else 1
        transcriber.turn(transcriber.transcript if partner_follows else None, True)
        self._spans_pages, transcriber.guarded = True, None

    def update_checked(self, checked: bool) -> None:
        self.transcriber.changed = not checked  # Then it is looked at before it is saved.

    def written(self) -> list[Tensor]:
        return list(self.transcriber.transcript.written.values())

    def abandon_device(self) -> None:
        self._preparation.abandon_device()

    def ops_that_can_assert(self) -> list[tuple[str, Site]]:
        """Only the outermost calls are known, so a whole model stands for the ops inside it."""
        if self._preparing:
            return self._preparation.ops_that_can_assert()
        found = []
        for call in self.transcriber.transcript.calls:
            name = getattr(call.function, "__name__", "")
            if isinstance(call.function, nn.Module):
                found.append((type(call.function).__name__, call.site))
            elif call.tables or call.compiled or traits_of(name).can_assert:
                found.append((name, call.site))
        return found

    def came_nonfinite(self, name: str | None) -> bool:
        return any(held.name == name for held, *_ in self._surveyed)

    def closure_ended(self) -> None:
        """L-BFGS moves the weights between its closure's calls."""
        self.transcriber.turn()

    def fetched(self, batch: Any) -> None:
        self.transcriber.trust(batch)

    def look_away(self) -> None:
        thread = self.transcriber.thread
        if thread.away < 0:
            thread.away = self.transcriber.leave()

    def look_back(self) -> None:
        thread = self.transcriber.thread
        if self._position.update is None:
            self.transcriber.come_back(thread.away)
            thread.away = -1

    def changed(self) -> bool:
        changed, self.transcriber.changed = self.transcriber.changed, False
        return changed

    def expect_harm(self) -> None:
        self.transcriber.transcript.overwritten.unlimited = True

    def forget(self, tensors: list[Tensor]) -> None:
        self._surveyed.clear()

    def wrote_parameters(self) -> bool:
        return self.transcriber.wrote

    def found_in_state(self, held: Held, tensor: Tensor, kind: Kind, site: Site) -> None:
        self._surveyed.append((held, tensor, kind, site))

    # Alarms.

    def alarm(self, harms: list[Harm], look_again: Callable[[], None], update: Any) -> None:
        """Returns if the values were intended, or if an Inf has yet to show what it turns into."""
        supervisor = self._supervisor
        supervisor.excused = False
        rewind = self.rewind = Rewind(supervisor, self.transcriber, harms, self._brief)
        if update is not None:
            rewind.redo_update(update, look_again)
        else:
            rewind.redo_step(look_again)
        if supervisor.harms:
            return
        if supervisor.excused:
            rewind.return_to_the_present()
            self.rewind, self.transcriber.on = None, True
            self.transcriber.turn()
            return
        rewind.try_compiled()
        supervisor.policy.stop()

    def rewind_after_end(self, failed: bool) -> None:
        """A script that crashed or gave up may have done so over a non-finite value."""
        transcriber = self.transcriber
        recorded = transcriber.transcript.calls
        if self.rewind:
            return
        last = recorded[-1] if recorded else None
        # A test made in NumPy leaves only the call that handed the value over.
        unseen = last and not traits_of(getattr(last.function, "__name__", "")).reads_number
        if not (last and (failed or (unseen and guards.of_reading(last.site.stack)))):
            if transcriber.guarded is None:
                return
            transcriber.transcript = transcriber.guarded
            self._supervisor.page = transcriber.transcript.page or self._supervisor.page
        self.rewind = Rewind(self._supervisor, transcriber, [], self._brief)
        self.rewind.redo_step(nothing)

    def _brief(self, tracer: Tracer) -> None:
        """Tell a new tracer where the non-finite values that are already in memory came from."""
        tracer.inherit(self._preparation)
        with unobserved():
            for held, tensor, kind, site in self._surveyed:
                if probe.kind_of(tensor):
                    tracer.found_in_state(held, tensor, kind, site)
            if self._supervisor.clock.now.updates:  # So ops on the weights count as updates.
                site = Site(self._supervisor.clock.now, "optimizer", None, ())
                trained = (p for o in self._supervisor.census.optimizers for p in parameters_of(o))
                for ref, _ in tracer.slots.parts(trained):
                    ref.slot.site = site
