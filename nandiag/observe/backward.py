"""Backward passes: the loss is checked as one begins."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from nandiag.diagnosis import Kind
from nandiag.internals.loop import Run
from nandiag.internals.tensors import dense_parts, inside_transform, unobserved
from nandiag.observe import graph, probe
from nandiag.observe.position import Site
from nandiag.observe.probe import Reading
from nandiag.observe.supervisor import Supervisor

_MOST_SCALED = 16


class BackwardPasses:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._scaled: list[Any] = []
        self._overflowed: Reading | None = None

    def loss_scaled(self, loss: Any) -> None:
        if self._supervisor.observing:
            self._scaled = [*self._scaled[-_MOST_SCALED:], loss]

    def backward(self, run: Run, roots: Sequence[Any], accumulates: bool, last: bool) -> Any:
        """`accumulates` is false for `autograd.grad`, and `last` for `create_graph=True`."""
        supervisor = self._supervisor
        if not supervisor.observing:
            return run()
        position, clock = supervisor.position, supervisor.clock
        outermost = position.backward is None  # Reentrant checkpointing runs a pass inside a pass.
        if outermost and not supervisor.rewinding:
            if not clock.has_optimizer:
                self._find_trained_tensors(roots)
            supervisor.start(model=False)
        site = supervisor.here("backward")
        if not outermost:
            return supervisor.source.backward(lambda: position.beneath(site.stack, run), roots)
        scaled = bool(self._scaled)
        self._check_loss(roots, accumulates, site)
        position.backward = site
        try:
            result = supervisor.source.backward(lambda: position.beneath(site.stack, run), roots)
        finally:
            position.backward = None
        if accumulates:
            self._overflowed = None
        elif scaled and not last:
            self._note_overflow(result)
        if supervisor.judge.tolerated:
            supervisor.check_state_in_use("parameter", site)
        if supervisor.rewinding or not (accumulates or last):
            return result
        supervisor.page.trains = True
        ends_step = not clock.has_optimizer and (accumulates or not clock.now.backwards)
        if ends_step:
            self._before_update_by_hand()
        clock.backward_ended(accumulates)
        if accumulates or ends_step:
            position.trailing = site
        if ends_step:
            supervisor.step_ended()
        return result

    def _note_overflow(self, gradients: Sequence[Tensor | None]) -> None:
        """A gradient penalty puts scaled gradients into the loss: their overflow is no harm."""
        with unobserved():
            flags = [~tensor.isfinite().all() for _, tensor in probe.floats_in(gradients)]
            self._overflowed = self._supervisor.gauge.scalars([flag.float() for flag in flags])

    def _find_trained_tensors(self, roots: Sequence[Any]) -> None:
        supervisor = self._supervisor
        clock = supervisor.clock
        count = clock.now.backwards + clock.now.grads + 1
        if count.bit_count() != 1 or inside_transform():
            return
        if count <= 4:
            supervisor.search()
        if not clock.has_optimizer:
            with unobserved():
                supervisor.census.add_loose(graph.leaves(roots))

    def _check_loss(self, roots: Sequence[Any], accumulates: bool, site: Site) -> None:
        """Under GradScaler the loss counts as it was before scaling."""
        supervisor = self._supervisor
        losses, self._scaled = self._scaled or list(roots), []

        if len(losses) == 1 and accumulates and (value := self._at_a_glance(losses[0])) is not None:
            supervisor.history.row.loss = value
            return

        overflowed = self._overflowed

        def measure() -> None:
            tensors = [tensor for _, tensor in probe.tensors_in(losses)]
            scalar = all(tensor.numel() == 1 for tensor in tensors)
            if tensors and (scalar or accumulates):
                supervisor.saw_device(tensors[0].device)
                named = [("loss", part) for tensor in tensors for part in dense_parts(tensor)]
                only: Kind | None = None if scalar else "nan"
                later = not supervisor.source.traces
                reading = supervisor.judge.values("loss", named, site, only, overflowed, later)
                row = supervisor.history.row
                if scalar and not supervisor.rewinding and (accumulates or row.loss is None):
                    row.loss = reading

        supervisor.inspect(measure, supervisor.source.traces)

    def _at_a_glance(self, loss: Any) -> float | None:
        """The usual loss on the CPU, one finite number, needs no more than reading."""
        supervisor = self._supervisor
        if type(loss) is not Tensor or supervisor.rewinding or inside_transform():
            return None
        if loss.dim() or supervisor.gauge.is_remote(loss) or loss.is_complex():
            return None
        supervisor.saw_device(loss.device)
        if supervisor.source.traces:
            with unobserved():
                value = loss.item()
        else:  # No mode is on, and stepping past them costs more than the reading.
            value = loss.item()
        return value if math.isfinite(value) else None

    def _before_update_by_hand(self) -> None:
        """Bad gradients are no harm until the script applies them, which only its writes show."""
        supervisor = self._supervisor
        parameters = supervisor.page.models[0] = supervisor.census.parameters()
        with unobserved():
            named, layers = supervisor.inventory.gradients([held.tensor for held in parameters])
            reading = supervisor.gauge.norms([tensor for _, tensor in named])
            supervisor.gauge.read()
        supervisor.history.row.gradients = (layers, reading, None)
        if not reading.finite:
            supervisor.source.expect_harm()
        supervisor.sweep()
