"""The source behind `watch`. On an alarm it hands the step to a tracer."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from nandiag.diagnosis import Kind
from nandiag.internals import calls
from nandiag.internals.tensors import unobserved
from nandiag.observe import probe
from nandiag.observe.census import Held
from nandiag.observe.harm import Harm
from nandiag.observe.journal import Page, Randomness
from nandiag.observe.position import Site
from nandiag.observe.source import Source
from nandiag.observe.supervisor import Supervisor
from nandiag.trace import crash
from nandiag.trace.tracer import Tracer
from nandiag.watch.recorder import Recorder
from nandiag.watch.rewind import Rewind
from nandiag.watch.script import Script


class Watcher(Source):
    def __init__(self, supervisor: Supervisor) -> None:
        self.recorder = Recorder(supervisor)
        self.rewind: Rewind | None = None
        self._supervisor, self._position = supervisor, supervisor.position
        # No rewind reaches back to data preparation, so that alone is traced as it runs.
        self._preparation = Tracer(supervisor)
        self._preparing = True
        self._spans_pages = False
        self._surveyed: list[tuple[Held, Tensor, Kind, Site]] = []

    def install(self, undo: ExitStack) -> None:
        calls.tap(undo, self.recorder)
        self._preparation.dispatcher.push_here()
        undo.callback(self._end_preparation)
        self.recorder.come_back(0)
        undo.callback(self.recorder.leave)
        undo.callback(lambda: self.rewind.stop_tracing() if self.rewind else None)

    def retire(self) -> None:
        self.recorder.on = False
        self._preparation.dispatcher.retire()

    def _end_preparation(self) -> None:
        self._preparing = False
        self._preparation.dispatcher.retire()
        self._preparation.dispatcher.pop_here()
        self._preparation.checker.flush()
        self._preparation.reel.cut(self._supervisor.page, 0, None)

    # What the supervisor asks of a source.

    def begin(self, page: Page, same_step: bool) -> None:
        if self._preparing:
            self._end_preparation()
        if not self._spans_pages and not (same_step and len(self.recorder.script.leaves) < 4096):
            self._new_script()
        self._spans_pages = False

    def _new_script(self) -> None:
        self.recorder.script = Script()

    def updated(self) -> None:
        """What follows an update is recorded with the next step, where its harm would show."""
        self._new_script()
        self._spans_pages = True

    def update_checked(self, checked: bool) -> None:
        self.recorder.changed = not checked  # Then it is looked at before it is saved.

    def written(self) -> list[Tensor]:
        return list(self.recorder.script.written.values())

    def came_nonfinite(self, name: str | None) -> bool:
        return any(held.name == name for held, *_ in self._surveyed)

    def closure_ended(self) -> None:
        """L-BFGS moves the weights between its closure's calls."""
        self._new_script()

    def fetched(self, batch: Any) -> None:
        self.recorder.trust(batch)

    def look_away(self) -> None:
        thread = self.recorder.thread
        if thread.away < 0:
            thread.away = self.recorder.leave()

    def look_back(self) -> None:
        thread = self.recorder.thread
        if self._position.update is None:
            self.recorder.come_back(thread.away)
            thread.away = -1

    def changed(self) -> bool:
        changed, self.recorder.changed = self.recorder.changed, False
        return changed

    def expect_harm(self) -> None:
        self.recorder.script.keeps_everything = True

    def forget(self, tensors: list[Tensor]) -> None:
        self._surveyed.clear()

    def wrote_parameters(self) -> bool:
        return self.recorder.wrote

    def found_in_state(self, held: Held, tensor: Tensor, kind: Kind, site: Site) -> None:
        self._surveyed.append((held, tensor, kind, site))

    # Alarms.

    def alarm(self, harms: list[Harm], look_again: Callable[[], None], update: Any) -> None:
        """Returns if the values were intended, or if an Inf has yet to show what it turns into."""
        supervisor = self._supervisor
        supervisor.excused = False
        with unobserved():
            rng = Randomness.now(supervisor.device)
        rewind = self._new_rewind(harms[0] if harms else None)  # Another rank may have seen it.
        if update is not None:
            rewind.redo_update(update)
        elif rewind.seen and rewind.seen.site.phase == "state":
            rewind.start_tracing()
        else:
            rewind.redo_step()
        if rewind.obstacle is None:
            look_again()
        if supervisor.harms:
            return
        if supervisor.excused:
            rewind.stop_tracing()
            self.rewind, self.recorder.on = None, True
            self._new_script()
            rng.restore()
            return
        rewind.try_compiled()
        supervisor.policy.stop()

    def rewind_after_end(self, failed: bool) -> None:
        """A script that crashed or gave up may have done so over a non-finite value."""
        recorded = self.recorder.script.calls
        if self.rewind is None and recorded and (failed or crash.gives_up(recorded[-1].site.stack)):
            self._new_rewind(None).redo_step()

    def _new_rewind(self, seen: Harm | None) -> Rewind:
        self.rewind = Rewind(self._supervisor, self.recorder, seen, self._brief)
        return self.rewind

    def _brief(self, tracer: Tracer) -> None:
        """Tell a new tracer where the non-finite values that are already in memory came from."""
        tracer.inherit(self._preparation)
        with unobserved():
            for held, tensor, kind, site in self._surveyed:
                if probe.kind_of(tensor):
                    tracer.found_in_state(held, tensor, kind, site)
