"""Run the recorded step, or the update, again under a tracer, which then takes over."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch.optim import Optimizer

from nandiag.internals import compiling
from nandiag.internals.modes import current_node
from nandiag.internals.tensors import dense_parts, unobserved
from nandiag.observe import probe
from nandiag.observe.harm import Harm
from nandiag.observe.journal import Page
from nandiag.observe.position import Site
from nandiag.observe.supervisor import Supervisor
from nandiag.trace.births import bad_elements
from nandiag.trace.tracer import Tracer
from nandiag.watch.recorder import Recorder
from nandiag.watch.script import Call


class Rewind:
    def __init__(
        self,
        supervisor: Supervisor,
        recorder: Recorder,
        seen: Harm | None,
        brief: Callable[[Tracer], None],
    ) -> None:
        self.seen = seen  # What raised the alarm.
        self.tracer = Tracer(supervisor)
        self.error: Exception | None = None  # What the second run raised.
        self.only_compiled: Site | None = None
        self.reconstructed = False
        self._supervisor, self._position = supervisor, supervisor.position
        self._recorder, self._brief = recorder, brief
        self._tracing = ExitStack()

    @property
    def obstacle(self) -> str | None:
        """Why the step did not run again as it had."""
        error = self.error
        return None if error is None else f"{type(error).__name__}: {error}".splitlines()[0][:200]

    def start_tracing(self) -> None:
        supervisor = self._supervisor
        self._recorder.on = False
        self._recorder.leave()
        self._tracing.callback(setattr, supervisor, "source", supervisor.source)
        supervisor.source = self.tracer
        self._brief(self.tracer)
        compiling.force_eager(self._tracing)
        self.tracer.install(self._tracing)

    def stop_tracing(self) -> None:
        self._tracing.close()

    def redo_step(self) -> None:
        self._go_back()
        self.start_tracing()
        self._again(self._run_script)

    def redo_update(self, optimizer: Optimizer) -> None:
        """No copy of the state was kept, so the ruined entries start again from zero."""
        self.reconstructed = True
        with unobserved(), torch.no_grad():
            for held, tensor in self._supervisor.inventory.everything():
                if held.role != "buffer" and not self._supervisor.judge.is_tolerated(held):
                    tensor.detach().nan_to_num_(0.0, 0.0, 0.0)
            for state in optimizer.state.values():
                if isinstance(state, dict) and "step" in state and state["step"] > 0:
                    state["step"] -= 1
        self.start_tracing()
        assert self.seen
        site = self.seen.site

        def step() -> None:
            self._position.update = site
            self._position.thread.pinned = site
            self._position.beneath(site.stack, optimizer.step)

        self._again(step)

    def try_compiled(self) -> None:
        """The step was finite when run eagerly. See whether it fails again as it was."""
        script, supervisor = self._recorder.script, self._supervisor
        compiled = next((call for call in script.calls if call.compiled), None)
        if compiled is None or self.obstacle or self.reconstructed:
            return
        self.stop_tracing()
        supervisor.active = False
        results: list[Any] = []

        def run(call: Call, make: Callable[[], Any]) -> Any:
            value = make()
            if call.compiled:
                results.append(value)
            return value

        self._go_back()
        self._again(lambda: script.run_again(run))
        with unobserved():
            results += [held.tensor.grad for held in supervisor.census.parameters()]
            if not self.obstacle and any(probe.kind_of(t) for _, t in probe.floats_in(results)):
                backward = self.seen and self.seen.reached == "gradient"
                self.only_compiled = replace(
                    compiled.site, phase="backward" if backward else "forward"
                )

    def _go_back(self) -> None:
        with unobserved():
            self._recorder.script.undo_writes()
            with torch.inference_mode():
                for held in self._supervisor.census.parameters():
                    for part in (
                        dense_parts(held.tensor.grad) if held.tensor.grad is not None else ()
                    ):
                        part.zero_()
            torch.clear_autocast_cache()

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
            self.error = error
        finally:
            position.update, position.backward, thread.layers = before
            thread.pinned, supervisor.rewinding, position.alarmed_node = None, False, None

    def _run_script(self) -> None:
        page = self._supervisor.page
        self._reload_batches(page)
        if page.rng:
            page.rng.restore()
        self._recorder.script.run_again(self._run_call)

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
                for target, source in zip(old, new):
                    with unobserved():
                        same = torch.equal(bad_elements(target), bad_elements(source))
                        made = self.tracer.was_made(source)
                    if same and made:
                        target.copy_(source)
            finally:
                thread.loading -= 1
