"""Run the recorded step, or the update, again under a tracer, which then takes over."""

from __future__ import annotations

import contextlib
import io
import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from nandiag import frames
from nandiag.compat.tensors import dense_parts, unobserved
from nandiag.debugging import without_warnings
from nandiag.loop import frameworks
from nandiag.loop.context import StepContext
from nandiag.loop.harm_checker import Harm, Named
from nandiag.loop.monitor import LoopMonitor, nothing
from nandiag.loop.position import Site
from nandiag.tensors import stats
from nandiag.tensors.containers import named_floats
from nandiag.tensors.rng import RngState
from nandiag.tensors.stats import bad_elements
from nandiag.trace.tracer import Tracer
from nandiag.watch.attributes import refill
from nandiag.watch.call_log import LoggedCall
from nandiag.watch.call_recorder import CallRecorder
from nandiag.watch.comparison import Comparison
from nandiag.watch.recurrent import DrawRepeater
from nandiag.watch.undo import put_back_on_exit

log = logging.getLogger(__name__)


class Rerun:
    """One second run of a step, and what came of it."""

    def __init__(
        self,
        monitor: LoopMonitor,
        call_recorder: CallRecorder,
        harms: list[Harm],
        tell_known_origins: Callable[[Tracer], None],
    ) -> None:
        """`harms` raised the alarm. There are none after a crash, or if another rank saw them."""
        self.seen = next(iter(harms), None)
        self.tracer = Tracer(monitor)
        self.error: Exception | None = None  # What the second run raised.
        self.only_compiled: Site | None = None
        self.reconstructed = False
        self.draws = DrawRepeater()
        self._monitor, self._position = monitor, monitor.position
        self._call_recorder, self._tell_known_origins = call_recorder, tell_known_origins
        self._incident = monitor.incident
        self._reached = {harm.reached for harm in harms}
        self._call_log = call_recorder.call_log
        self._tracing = ExitStack()
        # Values in state or in outputs may be intended. Then training goes on as if unwatched.
        self._may_resume = bool(harms) and not any(harm.in_training for harm in harms)
        self._puts_back = self._may_resume or monitor.policy.goes_on
        self._declined: str | None = None
        self._comparison: Comparison | None = None
        self._withheld: dict[int, list[Named]] = {}  # The latest update's bad gradients.
        self._present = ExitStack()
        self._last_result: Any = None  # Kept alive: it may be what the script died of in NumPy.
        with unobserved():
            self._present.callback(RngState.now(monitor.device).restore)

    @property
    def crosses_update(self) -> bool:
        """Whether the second run had weights that one of the step's optimizers had since moved."""
        return (
            self._call_log is not self._call_recorder.call_log
            and self._call_recorder.call_log.after_update
        )

    @property
    def obstacle(self) -> str | None:
        """Why the second run can't speak for the first."""
        if self._declined:
            return self._declined
        if self.error:
            return f"failed ({frames.summary_of(self.error)})"
        if self._call_log.flaw:
            return f"could not start from the same values ({self._call_log.flaw})"
        harm = next(iter(self._incident.harms), None)
        if harm and self._comparison and (difference := self._comparison.difference(harm)):
            return f"took another path ({difference})"
        if self._reached and harm:
            new = harm.reached in ("loss", "output") and harm.reached not in self._reached
            if new or (harm.reached == "gradient" and "loss" in self._reached):
                return "went wrong in another way"
        return None

    def decline(self, obstacle: str) -> None:
        self._declined = obstacle

    def failed_like(self, error: BaseException | None) -> bool:
        """Whether an op of the second run raised the same error as the first run did."""
        return self.tracer.recorder.failure is not None and frames.same_error(self.error, error)

    def _start_tracing(self) -> None:
        monitor = self._monitor
        self._call_recorder.switch(on=False)
        self._call_recorder.leave()
        self._tracing.callback(monitor.use, monitor.backend)
        monitor.use(self.tracer)
        self._tell_known_origins(self.tracer)
        self.tracer.force_eager(self._tracing)
        self.tracer.install(self._tracing)

    def stop_tracing(self) -> None:
        self._tracing.close()

    def return_to_the_present(self) -> None:
        self.stop_tracing()
        with unobserved():
            self._present.close()

    def redo_step(self, look_again: Callable[[], None]) -> None:
        monitor = self._monitor
        if self.seen and self.seen.site.phase == "state":
            self._start_tracing()
        else:
            with unobserved(autograd=True):
                self._call_log = self._call_log.whole("gradient" in self._reached)
            self._again(self._go_back_far_enough)
            self._start_tracing()
            self._again(self._run_calls)
        if self.error is None:
            self._look_at_withheld_gradients()
            if self._reached == {"output"}:  # The calls have been checked as they ran again.
                monitor.inspect(nothing)
            else:
                look_again()
            if self._may_resume and not self._has_ruling:
                # A tracer does not look by itself at what it takes to be intended.
                monitor.check_state(everything=True)

    @property
    def _has_ruling(self) -> bool:
        return bool(self._incident.harms) or self._incident.has_excused

    def redo_update(self, optimizer: Optimizer, look_again: Callable[[], None]) -> None:
        """No copy of the state was kept, so the ruined entries are made finite."""
        monitor = self._monitor
        self.reconstructed = True
        states = [state for state in optimizer.state.values() if isinstance(state, dict)]
        with unobserved():
            state = [
                entry for entry in monitor.state_index.everything() if entry[0].role != "buffer"
            ]
            # Torch's own optimizers intend no Inf.
            if monitor.policy.goes_on or not monitor.state_index.traits(optimizer).stock:
                put_back_on_exit(self._present, (tensor for _, tensor in state))
                for own in states:
                    self._present.callback(refill, own, dict(own))
            ruined = [
                (tracked, tensor, ~tensor.isfinite())
                for tracked, tensor in state
                if not monitor.harm_checker.is_tolerated(tracked) and stats.kind_of(tensor)
            ]
        self._start_tracing()
        # Zeros come second: they make a 0 / 0 of their own in a trust ratio.
        for weight in (stats.BENIGN, 0.0):
            with unobserved():
                for tracked, tensor, bad in ruined:
                    self.tracer.forget([tensor])
                    tensor.detach().masked_fill_(bad, weight if tracked.role == "parameter" else 0)
                for own in states:
                    if "step" in own and own["step"] > 0:
                        own["step"] -= 1
            self._again(lambda: self._run_update(optimizer))
            if self.error is None:
                look_again()
            if self.error or self._has_ruling:
                return
            self.tracer.begin(monitor.context, same_step=False)

    def _run_update(self, optimizer: Optimizer) -> None:
        assert self.seen
        site = self.seen.site
        self._position.enter_update(site)
        self._position.pin(site)
        self._position.beneath(site.stack, optimizer.step)

    def try_compiled(self) -> None:
        """The step was finite when run eagerly. See whether it fails again as it was."""
        call_log, monitor = self._call_log, self._monitor
        compiled = next((call for call in call_log.calls if call.compiled), None)
        if compiled is None or self.obstacle or self.reconstructed:
            return
        self.stop_tracing()
        results: list[Any] = []

        def run(call: LoggedCall, make: Callable[[], Any]) -> Any:
            self.draws.expect(call.draws)
            value = make()
            if call.compiled:
                results.append(value)
            return value

        with monitor.suspended():
            self._again(self._go_back)
            self._again(lambda: call_log.run_again(run, eagerly=False))
        with unobserved():
            results += [tracked.tensor.grad for tracked in monitor.registry.parameters()]
            if not self.obstacle and any(stats.kind_of(t) for _, t in named_floats(results)):
                backward = self.seen and self.seen.reached == "gradient"
                self.only_compiled = replace(
                    compiled.site, phase="backward" if backward else "forward"
                )

    def _go_back_far_enough(self) -> None:
        """To the step's start, or to that of the step before if a bad value is left from there."""
        self._comparison = Comparison(self._call_log, self.seen, not self.crosses_update)
        self._go_back()
        # A hook may have made bad tensors in backward, which later calls seem to start from.
        came_first = self._passes_the_framework or not self._reached.isdisjoint(("loss", "output"))
        left_out = self._call_log.after_backward() if came_first else set()
        with unobserved(autograd=True):
            longer = self._call_log.with_previous(self._call_recorder.lies_in_data, left_out)
        if longer is not self._call_log:
            self._call_log = longer
            self._comparison = Comparison(longer, self.seen, same_weights=False)
            self._go_back()

    def _go_back(self) -> None:
        weights = [tracked.tensor for tracked in self._monitor.registry.parameters()]
        with unobserved():
            gradients = [p for w in weights if w.grad is not None for p in dense_parts(w.grad)]
            if self._puts_back:
                for weight in weights:
                    self._present.callback(setattr, weight, "grad", weight.grad)
                put_back_on_exit(self._present, gradients)
                self._call_log.undo_log.redo_on_exit(self._present)
            self._call_log.undo_log.undo()
            with torch.inference_mode():
                for gradient in gradients:
                    gradient.zero_()
            torch.clear_autocast_cache()

    def _again(self, run: Callable[[], None]) -> None:
        """The script's prints have been seen once already. After an error, nothing more runs."""
        if self.error:
            return
        try:
            with (
                self._monitor.rerun(),
                contextlib.redirect_stdout(io.StringIO()),
                without_warnings(),
            ):
                run()
        except Exception as error:
            log.debug("the second run of the step failed", exc_info=True)
            self.error = error

    def _run_calls(self) -> None:
        context = self._monitor.context
        self._reload_batches(context)
        if context.rng:
            context.rng.restore()
        if self._call_log.context_before:
            self.tracer.op_buffer.begin_after_update(self._call_log.context_before)
        left_out = self._call_log.after_backward() if self._passes_the_framework else set()
        self._call_log.run_again(self._run_call, eagerly=True, left_out=left_out)

    @property
    def _passes_the_framework(self) -> bool:
        """Then no gradient is accumulated, and what the framework did with them is left out."""
        return frameworks.takes_gradients(self._monitor.registry.roots)

    def _run_call(self, call: LoggedCall, run: partial[Any]) -> Any:
        position, monitor = self._position, self._monitor
        last = position.thread.pinned
        if last and last.moment.updates < call.site.moment.updates:
            trailing = position.trailing
            position.set_trailing(last)
            monitor.check_state()  # What followed that update is judged as part of its step.
            position.set_trailing(trailing)
            self.tracer.begin(monitor.context, same_step=True)
        position.pin(call.site)
        self.draws.expect(call.draws)
        assert self._comparison
        called: list[nn.Module] = []
        self._comparison.call_begins(call, run.args, called)
        if call.is_backward and self._passes_the_framework:
            run = partial(self._backward_past_the_framework, call, *run.args, **run.keywords)
        with self._call_recorder.noting_inner_calls(called):
            self._last_result = position.beneath(call.site.stack, run)
        self._comparison.call_ended(call, self._last_result)
        return self._last_result

    def _backward_past_the_framework(
        self, call: LoggedCall, loss: Any, gradient: Any = None, *_: Any, **options: Any
    ) -> None:
        """Its hooks refuse a second pass, so the gradients are computed and not accumulated."""
        monitor = self._monitor
        weights = [t.tensor for t in monitor.registry.parameters() if t.tensor.requires_grad]
        retain = options.get("retain_graph")
        found = torch.autograd.grad(loss, weights, gradient, retain, allow_unused=True)
        pairs = [(weight, own) for weight, own in zip(weights, found) if own is not None]
        with unobserved():
            bad = [(monitor.state_index.gradient_name(w), g) for w, g in pairs if stats.kind_of(g)]
        updates = call.site.moment.updates  # Earlier ones were skipped.
        self._withheld = {updates: self._withheld.get(updates) or bad}

    def _look_at_withheld_gradients(self) -> None:
        monitor, seen = self._monitor, self.seen
        for named in self._withheld.values() if seen and seen.reached == "gradient" else ():
            assert seen
            monitor.inspect(partial(monitor.harm_checker.values, "gradient", named, seen.site))

    def _reload_batches(self, context: StepContext) -> None:
        """Load a bad batch again under the tracer, to see whether a torch op made its values."""
        for batch in list(context.batches)[-4:]:
            with unobserved():
                old = [tensor for _, tensor in named_floats(batch.content)]
                if batch.reload is None or not any(map(stats.kind_of, old)):
                    continue
            if context.rng_before_data:
                context.rng_before_data.restore()
            with self._position.loading():
                new = [t for _, t in named_floats(self._position.beneath((), batch.reload))]
                for target, source in zip(old, new):
                    with unobserved():
                        same = torch.equal(bad_elements(target), bad_elements(source))
                        made = self.tracer.was_made(source)
                    if same and made:
                        target.copy_(source)
