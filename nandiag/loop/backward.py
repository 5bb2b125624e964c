"""Backward passes: the loss is checked as one begins."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from nandiag.compat.hooks.training import Run
from nandiag.compat.tensors import dense_parts, inside_transform, unobserved
from nandiag.loop import graph
from nandiag.loop.harm_checker import Named
from nandiag.loop.monitor import LoopMonitor
from nandiag.loop.position import Site
from nandiag.loop.script_skips import ScriptSkips
from nandiag.tensors.containers import named_floats, tensors_in
from nandiag.tensors.scalars import Reading

_MOST_SCALED = 16


class BackwardPasses:
    """Listens to autograd's engine. Without an optimizer, each pass ends a step."""

    def __init__(self, monitor: LoopMonitor, script_skips: ScriptSkips) -> None:
        self._monitor, self._script_skips = monitor, script_skips
        self._returned: list[Named] = []  # By the latest `autograd.grad`, if they were not finite.
        self._scaled: list[Any] = []
        self._overflowed: Reading | None = None

    def loss_scaled(self, loss: Any) -> None:
        if self._monitor.observing:
            self._scaled = [*self._scaled[-_MOST_SCALED:], loss]

    def backward(self, run: Run, roots: Sequence[Any], accumulates: bool, last: bool) -> Any:
        """`accumulates` is false for `autograd.grad`, and `last` for `create_graph=True`."""
        monitor = self._monitor
        if not monitor.observing:
            return run()
        position, counter = monitor.position, monitor.counter
        outermost = position.backward is None  # Reentrant checkpointing runs a pass inside a pass.
        if outermost and not monitor.rerunning:
            if not counter.has_optimizer:
                self._find_trained_tensors(roots)
            monitor.threads.note_training()
            monitor.before_work()
            monitor.start(model=False)
            if accumulates or last:
                counter.backward_begins()
        site = monitor.here("backward")
        if not outermost:
            return monitor.backend.backward(lambda: position.beneath(site.stack, run), roots)
        scaled = bool(self._scaled)
        try:
            self._check_loss(roots, accumulates, site)
        except Exception as error:
            monitor.step_aside("A loss", error)
        position.enter_backward(site)
        try:
            with self._script_skips.during_backward(roots):
                result = monitor.backend.backward(lambda: position.beneath(site.stack, run), roots)
        finally:
            position.leave_backward()
        forward_pass = monitor.forward_pass
        if accumulates or last:
            monitor.forward_pass_ended()
        try:
            if not counter.has_optimizer and last:
                self._note_returned(() if accumulates else result)
            if accumulates:
                self._overflowed = None
            elif scaled and not last:
                self._note_overflow(result)
        except Exception as error:
            monitor.step_aside("A gradient", error)
        if monitor.harm_checker.tolerated:
            monitor.check_state_in_use("parameter", site)
        if monitor.rerunning or not (accumulates or last):
            return result
        monitor.context.note_backward()
        ends_step = not counter.has_optimizer and (accumulates or not counter.now.backwards)
        if ends_step:
            self._before_update_by_hand()
        counter.backward_ended(accumulates)
        if accumulates or ends_step:
            position.set_trailing(site)
        if ends_step:
            monitor.look_at_the_batch()
            monitor.step_ended()
        elif accumulates and not forward_pass.is_evaluation:
            self._script_skips.backward_ended(site)
        return result

    def _note_returned(self, gradients: Sequence[Tensor | None]) -> None:
        queue = self._monitor.queue
        with unobserved():
            named = [("gradient", tensor) for _, tensor in named_floats(gradients)]
            reading = queue.norms([tensor for _, tensor in named])
            queue.read()
        self._returned = [] if reading.finite else named

    def script_ended(self) -> None:
        """A script that writes no weights in place has only its last gradients to show for it."""
        monitor = self._monitor
        if monitor.counter.has_optimizer:
            self._script_skips.script_ended()
            return
        site = monitor.position.trailing
        if site is None or monitor.backend.wrote_parameters():
            return
        if self._returned and monitor.harm_checker.is_tested(site.stack):
            return

        def measure() -> None:
            parameters = [tracked.tensor for tracked in monitor.registry.parameters()]
            named = monitor.state_index.gradients(parameters)[0] + self._returned
            monitor.harm_checker.values("gradient", named, site)

        monitor.inspect(measure)

    def _note_overflow(self, gradients: Sequence[Tensor | None]) -> None:
        """A gradient penalty puts scaled gradients into the loss: their overflow is no harm."""
        with unobserved():
            flags = [~tensor.isfinite().all() for _, tensor in named_floats(gradients)]
            self._overflowed = self._monitor.queue.scalars([flag.float() for flag in flags])

    def _find_trained_tensors(self, roots: Sequence[Any]) -> None:
        monitor = self._monitor
        counter = monitor.counter
        count = counter.now.backwards + counter.now.grads + 1
        if count.bit_count() != 1 or inside_transform():
            return
        if count <= 4:
            monitor.search()
        if not counter.has_optimizer:
            with unobserved():
                monitor.registry.add_loose(graph.leaves(roots))

    def _check_loss(self, roots: Sequence[Any], accumulates: bool, site: Site) -> None:
        """Under GradScaler the loss counts as it was before scaling."""
        monitor = self._monitor
        losses, self._scaled = self._scaled or list(roots), []

        if (
            len(losses) == 1
            and accumulates
            and (value := self._finite_number(losses[0])) is not None
        ):
            monitor.history.row.note_loss(value)
            return

        if monitor.forward_pass.is_empty:
            self._warn_if_nan(losses, site)
            return
        overflowed = self._overflowed

        def measure(later: bool) -> None:
            tensors = list(tensors_in(losses))
            scalar = all(tensor.numel() == 1 for tensor in tensors)
            if tensors and (scalar or accumulates):
                monitor.saw_device(tensors[0].device)
                named = [("loss", part) for tensor in tensors for part in dense_parts(tensor)]
                reading = monitor.harm_checker.values(
                    "loss", named, site, overflowed, later, scalar
                )
                row = monitor.history.row
                is_the_steps_loss = scalar and (accumulates or row.loss is None)
                if is_the_steps_loss and not monitor.rerunning:
                    row.note_loss(reading)

        monitor.backend.check_values(measure, can_wait=True)

    def _warn_if_nan(self, losses: Sequence[Any], site: Site) -> None:
        """The mean over an empty batch is NaN. Its gradients are checked like any others."""
        monitor = self._monitor
        with unobserved():
            reading = monitor.queue.norms([tensor for _, tensor in named_floats(losses)])
        warn = functools.partial(monitor.warn, site, "A batch had no rows, so its loss was NaN")
        monitor.harm_checker.await_reading(reading, warn)

    def _finite_number(self, loss: Any) -> float | None:
        """The usual loss on the CPU, one finite number, needs no more than reading."""
        monitor = self._monitor
        if type(loss) is not Tensor or monitor.rerunning or inside_transform():
            return None
        if loss.dim() or monitor.queue.is_remote(loss) or loss.is_complex():
            return None
        monitor.saw_device(loss.device)
        value = monitor.backend.read_number(loss)
        return value if math.isfinite(value) else None

    def _before_update_by_hand(self) -> None:
        """Bad gradients are no harm until the script applies them, which only its writes show."""
        monitor = self._monitor
        parameters = monitor.context.models[0] = monitor.registry.parameters()
        with unobserved():
            named, layers = monitor.state_index.gradients(
                [tracked.tensor for tracked in parameters]
            )
            reading = monitor.queue.norms([tensor for _, tensor in named])
            monitor.queue.read()
        monitor.history.row.note_gradients(layers, reading)
        if not reading.finite:
            monitor.backend.expect_harm()
        monitor.check_state()
