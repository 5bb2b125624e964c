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

from nandiag import frames
from nandiag.internals import compiling
from nandiag.internals.modes import current_node
from nandiag.internals.tensors import dense_parts, unobserved
from nandiag.observe import probe
from nandiag.observe.harm import Harm
from nandiag.observe.journal import Page, Randomness
from nandiag.observe.position import Site
from nandiag.observe.supervisor import Supervisor
from nandiag.trace.births import bad_elements
from nandiag.trace.tracer import Tracer
from nandiag.watch.attributes import refill
from nandiag.watch.recurrent import DrawRepeater
from nandiag.watch.transcriber import Transcriber
from nandiag.watch.transcript import Call
from nandiag.watch.undo import put_back_on_exit


class Rewind:
    def __init__(
        self,
        supervisor: Supervisor,
        transcriber: Transcriber,
        harms: list[Harm],
        brief: Callable[[Tracer], None],
    ) -> None:
        """`harms` raised the alarm. There are none after a crash, or if another rank saw them."""
        self.seen = next(iter(harms), None)
        self.tracer = Tracer(supervisor)
        self.error: Exception | None = None  # What the second run raised.
        self.only_compiled: Site | None = None
        self.reconstructed = False
        self.draws = DrawRepeater()
        self._supervisor, self._position = supervisor, supervisor.position
        self._transcriber, self._brief = transcriber, brief
        self._reached = {harm.reached for harm in harms}
        self._transcript = transcriber.transcript
        self._tracing = ExitStack()
        # Values in state or in outputs may be intended. Then training goes on as if unwatched.
        self._may_resume = bool(harms) and self._reached.isdisjoint(("loss", "gradient"))
        self._present = ExitStack()
        with unobserved():
            self._present.callback(Randomness.now(supervisor.device).restore)

    @property
    def crosses_update(self) -> bool:
        """Whether the second run had weights that one of the step's optimizers had since moved."""
        return (
            self._transcript is not self._transcriber.transcript
            and self._transcriber.transcript.after_update
        )

    @property
    def obstacle(self) -> str | None:
        """Why the second run can't speak for the first."""
        if self.error:
            return f"failed ({frames.summary_of(self.error)})"
        if self._transcript.flaw:
            return f"could not start from the same values ({self._transcript.flaw})"
        if self._reached and (harm := next(iter(self._supervisor.harms), None)):
            new = harm.reached in ("loss", "output") and harm.reached not in self._reached
            if new or (harm.reached == "gradient" and "loss" in self._reached):
                return "went wrong in another way"
        return None

    def _start_tracing(self) -> None:
        supervisor = self._supervisor
        self._transcriber.on = False
        self._transcriber.leave()
        self._tracing.callback(setattr, supervisor, "source", supervisor.source)
        supervisor.source = self.tracer
        self._brief(self.tracer)
        compiling.force_eager(self._tracing)
        self.tracer.install(self._tracing)

    def stop_tracing(self) -> None:
        self._tracing.close()

    def return_to_the_present(self) -> None:
        self.stop_tracing()
        with unobserved():
            self._present.close()

    def redo_step(self, look_again: Callable[[], None]) -> None:
        supervisor = self._supervisor
        if self.seen and self.seen.site.phase == "state":
            self._start_tracing()
        else:
            with unobserved(autograd=True):
                self._transcript = self._transcript.whole("gradient" in self._reached)
            self._again(self._go_back)
            self._start_tracing()
            self._again(self._run_transcript)
        if self.error is None:
            look_again()
            if self._may_resume and not supervisor.harms and not supervisor.excused:
                supervisor.sweep(everything=True)  # A tracer does not look at what it holds meant.

    def redo_update(self, optimizer: Optimizer, look_again: Callable[[], None]) -> None:
        """No copy of the state was kept, so the ruined entries are made finite."""
        supervisor = self._supervisor
        self.reconstructed = True
        states = [state for state in optimizer.state.values() if isinstance(state, dict)]
        with unobserved():
            state = [
                entry for entry in supervisor.inventory.everything() if entry[0].role != "buffer"
            ]
            if not supervisor.inventory.traits(optimizer).stock:  # Torch's own intend no Inf.
                put_back_on_exit(self._present, (tensor for _, tensor in state))
                for own in states:
                    self._present.callback(refill, own, dict(own))
            ruined = [
                (held, tensor, ~tensor.isfinite())
                for held, tensor in state
                if not supervisor.judge.is_tolerated(held) and probe.kind_of(tensor)
            ]
        self._start_tracing()
        # Zeros come second: they make a 0 / 0 of their own in a trust ratio.
        for weight in (probe.BENIGN, 0.0):
            with unobserved():
                for held, tensor, bad in ruined:
                    self.tracer.forget([tensor])
                    tensor.detach().masked_fill_(bad, weight if held.role == "parameter" else 0)
                for own in states:
                    if "step" in own and own["step"] > 0:
                        own["step"] -= 1
            self._again(lambda: self._run_update(optimizer))
            if self.error is None:
                look_again()
            if self.error or supervisor.harms or supervisor.excused:
                return
            self.tracer.begin(supervisor.page, same_step=False)

    def _run_update(self, optimizer: Optimizer) -> None:
        assert self.seen
        site = self._position.update = self._position.thread.pinned = self.seen.site
        self._position.beneath(site.stack, optimizer.step)

    def try_compiled(self) -> None:
        """The step was finite when run eagerly. See whether it fails again as it was."""
        transcript, supervisor = self._transcript, self._supervisor
        compiled = next((call for call in transcript.calls if call.compiled), None)
        if compiled is None or self.obstacle or self.reconstructed:
            return
        self.stop_tracing()
        supervisor.active = False
        results: list[Any] = []

        def run(call: Call, make: Callable[[], Any]) -> Any:
            self.draws.expect(call.draws)
            value = make()
            if call.compiled:
                results.append(value)
            return value

        self._again(self._go_back)
        self._again(lambda: transcript.run_again(run))
        with unobserved():
            results += [held.tensor.grad for held in supervisor.census.parameters()]
            if not self.obstacle and any(probe.kind_of(t) for _, t in probe.floats_in(results)):
                backward = self.seen and self.seen.reached == "gradient"
                self.only_compiled = replace(
                    compiled.site, phase="backward" if backward else "forward"
                )

    def _go_back(self) -> None:
        weights = [held.tensor for held in self._supervisor.census.parameters()]
        with unobserved():
            gradients = [p for w in weights if w.grad is not None for p in dense_parts(w.grad)]
            if self._may_resume:
                for weight in weights:
                    self._present.callback(setattr, weight, "grad", weight.grad)
                put_back_on_exit(self._present, gradients)
                self._transcript.overwritten.redo_on_exit(self._present)
            self._transcript.overwritten.undo()
            with torch.inference_mode():
                for gradient in gradients:
                    gradient.zero_()
            torch.clear_autocast_cache()

    def _again(self, run: Callable[[], None]) -> None:
        """The script's prints have been seen once already. After an error, nothing more runs."""
        if self.error:
            return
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

    def _run_transcript(self) -> None:
        page = self._supervisor.page
        self._reload_batches(page)
        if page.rng:
            page.rng.restore()
        if self._transcript.page_before:  # Its weights are gone: they have taken an update since.
            self.tracer.reel.current.page = self._transcript.page_before
            self.tracer.reel.current.midway = True
        self._transcript.run_again(self._run_call)

    def _run_call(self, call: Call, run: Callable[[], Any]) -> Any:
        position, supervisor = self._position, self._supervisor
        last = position.thread.pinned
        if last and last.moment.updates < call.site.moment.updates:
            trailing, position.trailing = position.trailing, last
            supervisor.sweep()  # What followed that update is judged as part of its step.
            position.trailing = trailing
            self.tracer.begin(supervisor.page, same_step=True)
        position.thread.pinned = call.site
        self.draws.expect(call.draws)
        return position.beneath(call.site.stack, run)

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
