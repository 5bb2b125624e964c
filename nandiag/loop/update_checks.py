"""Look at the gradients before an optimizer's update, and at the state after it."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from nandiag.compat.hooks import training
from nandiag.compat.tensors import unobserved
from nandiag.loop.monitor import LoopMonitor
from nandiag.loop.position import Site
from nandiag.loop.registry import StateTensor, parameters_of
from nandiag.loop.state_index import OptimizerTraits
from nandiag.tensors.scalars import Reading

_FULL_SWEEP_EVERY = 64  # Updates, for the state that `watch` does not look at every time.
_SAFE_GRADIENT = 1e15  # Below this norm, no float32 moment of torch's optimizers can overflow.


class UpdateChecks:
    def __init__(self, monitor: LoopMonitor) -> None:
        self.row = monitor.history.row  # Of the running update.
        self._monitor = monitor
        self._gradients = Reading([])
        self._written: Reading | None = None  # Of what the script wrote since the last update.
        self._traits = OptimizerTraits(
            stock=False, sharded=False, guards_itself=False
        )  # Of the latest.
        self._states: dict[int, int] = {}

    def before(self, optimizer: Optimizer, site: Site, found_inf: Tensor | None = None) -> None:
        """If `found_inf` is set, a fused kernel skips the update, and nothing is applied."""
        monitor = self._monitor
        self._traits = monitor.state_index.traits(optimizer)

        def measure() -> None:  # It runs again after a rewind, when the source is a tracer.
            self._measure_gradients(optimizer, site, found_inf)
            self._measure_other_writes()

        if not self._traits.sharded or monitor.backend.traces:
            monitor.inspect(measure)
            if self._written and not self._written.finite and not monitor.backend.traces:
                monitor.check_state(everything=True)
            return
        with unobserved():
            measure()
            harms, anywhere = monitor.harm_checker.rule_with_ranks(
                parameters_of(optimizer)[0].device
            )
        if anywhere:  # A sharded model can only be rewound by all its ranks together.
            monitor.found(harms, lambda: monitor.inspect(measure))

    def _measure_gradients(
        self, optimizer: Optimizer, site: Site, found_inf: Tensor | None
    ) -> None:
        monitor = self._monitor
        queue = monitor.queue
        named, layers = monitor.state_index.gradients(parameters_of(optimizer))
        _, scale = training.fused_scaling(optimizer)
        unscale = None if scale is None else queue.scalars([scale.reshape(())])
        skipped = None if found_inf is None else queue.scalars([found_inf.reshape(())])
        if self._traits.guards_itself and not monitor.skips.collapsed:
            self._gradients = queue.norms([tensor for _, tensor in named])
            monitor.harm_checker.await_reading(self._gradients)
        else:
            self._gradients = monitor.harm_checker.values("gradient", named, site, unless=skipped)
        monitor.skips.flag = skipped
        self.row.gradients = (layers, self._gradients, unscale)

    def _measure_other_writes(self) -> None:
        """Buffers, averaged weights and whatever else has changed since the last update."""
        monitor = self._monitor
        if not monitor.backend.traces:
            written = monitor.backend.written()
            self._written = monitor.queue.norms(written) if written else None
            if buffers := monitor.state_index.busy_buffers():
                monitor.measure_state(buffers, False)
        elif monitor.backend.changed():
            monitor.measure_state(monitor.state_index.everything(), False)

    def after_watched(self, optimizer: Optimizer) -> None:
        """Look at what an update wrote under `watch`, unless that has to be finite."""
        monitor = self._monitor
        fresh = self._states.get(id(optimizer)) != id(optimizer.state)  # Loading replaces it.
        self._states[id(optimizer)] = id(optimizer.state)
        due = fresh or monitor.counter.now.updates % _FULL_SWEEP_EVERY == 0
        unchecked = not (due or self._written) and self.is_bounded(optimizer)
        monitor.backend.update_checked(not unchecked)
        if fresh and self._were_calm and not self._traits.stock:
            with unobserved():
                monitor.harm_checker.tolerate_starting_values(monitor.state_index.optimizer_state())
        if not unchecked:
            monitor.inspect(lambda: self._measure_update(optimizer), update=optimizer)

    def after_replayed(self, optimizer: Optimizer) -> None:
        """Look at the weights and buffers, which a CUDA graph has just written."""
        monitor = self._monitor
        state_index = monitor.state_index
        if monitor.counter.now.updates % _FULL_SWEEP_EVERY == 0:
            state = state_index.everything()
        else:
            state = state_index.parameters(optimizer) + state_index.busy_buffers()
        monitor.inspect(lambda: monitor.measure_state(state, everything=True))

    @property
    def _were_calm(self) -> bool:
        return sum(self._gradients.values) < _SAFE_GRADIENT

    def is_bounded(self, optimizer: Optimizer) -> bool:
        """Whether this is Adam with ordinary settings: from calm gradients it stays finite."""
        monitor = self._monitor
        return (
            type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
            and not monitor.harm_checker.tolerates_more_than_buffers
            and self._were_calm
            and all(map(_is_ordinary, optimizer.param_groups))
            and self._traits.stock
        )

    def went_wrong(self, optimizer: Optimizer) -> bool:
        """Whether an update that the tracer let pass has left a non-finite value."""
        queue = self._monitor.queue
        with unobserved():
            reading = queue.norms([tensor for _, tensor in self._updated_state(optimizer)])
            queue.read()
        return not reading.finite

    def _measure_update(self, optimizer: Optimizer) -> None:
        monitor = self._monitor
        if monitor.backend.traces or monitor.counter.now.updates % _FULL_SWEEP_EVERY == 0:
            monitor.measure_state(monitor.state_index.everything(), False)
        else:
            monitor.measure_state(self._updated_state(optimizer), False)

    def _updated_state(self, optimizer: Optimizer) -> list[tuple[StateTensor, Tensor]]:
        """Bad state shows in the weights at once, except for a second moment that overflows."""
        state_index = self._monitor.state_index
        if self._were_calm and self._traits.stock:
            return state_index.parameters(optimizer)
        return state_index.parameters(optimizer) + state_index.optimizer_state()


def _is_ordinary(group: dict[str, Any]) -> bool:
    numbers = (group["lr"], group["weight_decay"], group["eps"], *group["betas"])
    plain = set(map(type, numbers)) <= {float, int} and math.isfinite(sum(numbers))
    return plain and bool(min(numbers) >= 0 and max(numbers) < 1 and group["eps"] >= 1e-20)
