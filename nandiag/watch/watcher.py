"""The source behind `watch`. On an alarm it hands the step to a tracer."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from nandiag.diagnosis import Kind
from nandiag.internals import calls, compiling
from nandiag.internals.modes import current_node
from nandiag.internals.tensors import dense_parts, unobserved
from nandiag.observe import probe
from nandiag.observe.census import Held
from nandiag.observe.harm import Harm
from nandiag.observe.journal import Page, Randomness
from nandiag.observe.position import Site
from nandiag.observe.source import Source
from nandiag.observe.supervisor import Supervisor
from nandiag.trace import crash
from nandiag.trace.births import bad_elements
from nandiag.trace.tracer import Tracer
from nandiag.watch.recorder import Recorder
from nandiag.watch.script import Call, Script


class Watcher(Source):
    def __init__(self, supervisor: Supervisor) -> None:
        self.recorder = Recorder(supervisor)
        self.tracer: Tracer | None = None
        self.seen: Harm | None = None  # What raised the alarm.
        self.obstacle: str | None = None  # Why the step did not run again as it had.
        self.error: Exception | None = None
        self.only_compiled: Site | None = None
        self.reconstructed = False
        self._supervisor, self._position = supervisor, supervisor.position
        self._tracing = ExitStack()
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
        undo.callback(self._tracing.close)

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

    # Rewinding.

    def alarm(self, harms: list[Harm], look_again: Callable[[], None], update: Any) -> None:
        """Returns if the values were intended, or if an Inf has yet to show what it turns into."""
        supervisor = self._supervisor
        self.seen = harms[0] if harms else None  # Another rank may have seen it alone.
        supervisor.excused = False
        with unobserved():
            rng = Randomness.now(supervisor.device)
        if update is not None:
            self._redo_update(update, harms)
        elif self.seen and self.seen.site.phase == "state":
            self._start_tracing()
        else:
            self._rewind()
        if self.obstacle is None:
            look_again()
        if supervisor.harms:
            return
        if supervisor.excused:
            self._stop_tracing()
            self.seen, self.tracer = None, None
            self._new_script()
            rng.restore()
            return
        self._try_compiled()
        supervisor.policy.stop()

    def rewind_after_end(self, failed: bool) -> None:
        """A script that crashed or gave up may have done so over a non-finite value."""
        recorded = self.recorder.script.calls
        if self.tracer is None and recorded and (failed or crash.gives_up(recorded[-1].site.stack)):
            self._rewind()

    def _start_tracing(self) -> Tracer:
        supervisor = self._supervisor
        self.recorder.on = False
        self.recorder.leave()
        self.tracer = supervisor.source = tracer = Tracer(supervisor)
        tracer.inherit(self._preparation)
        compiling.force_eager(self._tracing)
        tracer.install(self._tracing)
        with unobserved():
            for held, tensor, kind, site in self._surveyed:
                if probe.kind_of(tensor):
                    tracer.found_in_state(held, tensor, kind, site)
        return tracer

    def _stop_tracing(self) -> None:
        self._tracing.close()
        self._supervisor.source = self
        self.recorder.on = True

    def _go_back(self) -> None:
        with unobserved():
            self.recorder.script.undo_writes()
            with torch.inference_mode():
                for held in self._supervisor.census.parameters():
                    for part in (
                        dense_parts(held.tensor.grad) if held.tensor.grad is not None else ()
                    ):
                        part.zero_()
            torch.clear_autocast_cache()

    def _rewind(self) -> None:
        self._go_back()
        self._start_tracing()
        self._again(self._run_script)

    def _again(self, run: Callable[[], None]) -> None:
        """The script's own prints have been seen once already."""
        supervisor, position = self._supervisor, self._position
        thread = position.thread
        before = position.update, position.backward, thread.layers
        position.update = position.backward = None
        thread.layers, supervisor.rewinding, position.alarmed_node = [], True, current_node()
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                run()
        except Exception as error:
            self.obstacle = f"{type(error).__name__}: {error}".splitlines()[0][:200]
            self.error = error
        finally:
            position.update, position.backward, thread.layers = before
            thread.pinned, supervisor.rewinding, position.alarmed_node = None, False, None

    def _run_script(self) -> None:
        page = self._supervisor.page
        if self.tracer:
            self._reload_batches(page)
        if page.rng:
            page.rng.restore()
        self.recorder.script.run_again(self._run_call)

    def _run_call(self, call: Call, run: Callable[[], Any]) -> Any:
        self._position.thread.pinned = call.site
        return self._position.beneath(call.site.stack, run)

    def _reload_batches(self, page: Page) -> None:
        """Load a bad batch again under the tracer, to see whether a torch op made its values."""
        thread = self._position.thread
        for batch in list(page.batches)[-4:]:
            with unobserved():
                old = [tensor for _, tensor in probe.floats_in(batch.content)]
                if batch.reload is None or not any(map(probe.kind_of, old)):
                    continue
            if page.rng_before_data:
                page.rng_before_data.restore()
            thread.loading += 1
            try:
                new = [t for _, t in probe.floats_in(self._position.beneath((), batch.reload))]
                assert self.tracer
                for target, source in zip(old, new):
                    with unobserved():
                        same = torch.equal(bad_elements(target), bad_elements(source))
                        made = self.tracer.was_made(source)
                    if same and made:
                        target.copy_(source)
            finally:
                thread.loading -= 1

    def _redo_update(self, optimizer: Optimizer, harms: list[Harm]) -> None:
        """No copy of the state was kept, so the ruined entries start again from zero."""
        self.reconstructed = True
        with unobserved(), torch.no_grad():
            for held, tensor in self._supervisor.inventory.everything():
                if held.role != "buffer" and not self._supervisor.judge.is_tolerated(held):
                    tensor.detach().nan_to_num_(0.0, 0.0, 0.0)
            for state in optimizer.state.values():
                if isinstance(state, dict) and "step" in state and state["step"] > 0:
                    state["step"] -= 1
        self._start_tracing()
        site = harms[0].site

        def step() -> None:
            self._position.update = site
            self._position.thread.pinned = site
            self._position.beneath(site.stack, optimizer.step)

        self._again(step)

    def _try_compiled(self) -> None:
        """The step was finite when run eagerly. See whether it fails again as it was."""
        script, supervisor = self.recorder.script, self._supervisor
        compiled = next((call for call in script.calls if call.compiled), None)
        if compiled is None or self.obstacle or self.reconstructed:
            return
        tracer = self.tracer
        self._stop_tracing()
        self.retire()
        supervisor.active, self.tracer = False, None
        results: list[Any] = []

        def run(call: Call, make: Callable[[], Any]) -> Any:
            value = make()
            if call.compiled:
                results.append(value)
            return value

        self._go_back()
        self._again(lambda: script.run_again(run))
        self.tracer = tracer
        with unobserved():
            results += [held.tensor.grad for held in supervisor.census.parameters()]
            if not self.obstacle and any(probe.kind_of(t) for _, t in probe.floats_in(results)):
                self.only_compiled = replace(compiled.site, phase=self._phase_seen())

    def _phase_seen(self) -> Any:
        return "backward" if self.seen and self.seen.reached == "gradient" else "forward"
