"""Look at the gradients before an optimizer's update, and at the state after it."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from nandiag.internals import loop
from nandiag.internals.tensors import unobserved
from nandiag.observe.census import Held, parameters_of
from nandiag.observe.inventory import Traits
from nandiag.observe.position import Site
from nandiag.observe.probe import Reading
from nandiag.observe.supervisor import Supervisor

_FULL_SWEEP_EVERY = 64  # Updates, for the state that `watch` does not look at every time.
_SAFE_GRADIENT = 1e15  # Below this norm, no float32 moment of torch's optimizers can overflow.


class UpdateChecks:
    def __init__(self, supervisor: Supervisor) -> None:
        self.row = supervisor.history.row  # Of the running update.
        self._supervisor = supervisor
        self._gradients = Reading([])
        self._written: Reading | None = None  # Of what the script wrote since the last update.
        self._traits = Traits(stock=False, sharded=False, guards_itself=False)  # Of the latest.
        self._states: dict[int, int] = {}

    def before(self, optimizer: Optimizer, site: Site, found_inf: Tensor | None = None) -> None:
        """If `found_inf` is set, a fused kernel skips the update, and nothing is applied."""
        supervisor = self._supervisor
        self._traits = supervisor.inventory.traits(optimizer)

        def measure() -> None:  # It runs again after a rewind, when the source is a tracer.
            self._measure_gradients(optimizer, site, found_inf)
            self._measure_other_writes()

        if not self._traits.sharded or supervisor.source.traces:
            supervisor.inspect(measure)
            if self._written and not self._written.finite and not supervisor.source.traces:
                supervisor.sweep(everything=True)
            return
        with unobserved():
            measure()
            harms, anywhere = supervisor.judge.rule_with_ranks(parameters_of(optimizer)[0].device)
        if anywhere:  # A sharded model can only be rewound by all its ranks together.
            supervisor.found(harms, lambda: supervisor.inspect(measure))

    def _measure_gradients(
        self, optimizer: Optimizer, site: Site, found_inf: Tensor | None
    ) -> None:
        supervisor = self._supervisor
        gauge = supervisor.gauge
        named, layers = supervisor.inventory.gradients(parameters_of(optimizer))
        _, scale = loop.fused_scaling(optimizer)
        unscale = None if scale is None else gauge.scalars([scale.reshape(())])
        skipped = None if found_inf is None else gauge.scalars([found_inf.reshape(())])
        if self._traits.guards_itself and not supervisor.skips.collapsed:
            self._gradients = gauge.norms([tensor for _, tensor in named])
            supervisor.judge.await_reading(self._gradients)
        else:
            self._gradients = supervisor.judge.values("gradient", named, site, unless=skipped)
        supervisor.skips.flag = skipped
        self.row.gradients = (layers, self._gradients, unscale)

    def _measure_other_writes(self) -> None:
        """Buffers, averaged weights and whatever else has changed since the last update."""
        supervisor = self._supervisor
        if not supervisor.source.traces:
            written = supervisor.source.written()
            self._written = supervisor.gauge.norms(written) if written else None
            if buffers := supervisor.inventory.busy_buffers():
                supervisor.measure_state(buffers, False)
        elif supervisor.source.changed():
            supervisor.measure_state(supervisor.inventory.everything(), False)

    def after_watched(self, optimizer: Optimizer) -> None:
        """Look at what an update wrote under `watch`, unless that has to be finite."""
        supervisor = self._supervisor
        fresh = self._states.get(id(optimizer)) != id(optimizer.state)  # Loading replaces it.
        self._states[id(optimizer)] = id(optimizer.state)
        due = fresh or supervisor.clock.now.updates % _FULL_SWEEP_EVERY == 0
        unchecked = not (due or self._written) and self.is_bounded(optimizer)
        supervisor.source.update_checked(not unchecked)
        if fresh and self._were_calm and not self._traits.stock:
            with unobserved():
                supervisor.judge.tolerate_starting_values(supervisor.inventory.optimizer_state())
        if not unchecked:
            supervisor.inspect(lambda: self._measure_update(optimizer), update=optimizer)

    def after_replayed(self, optimizer: Optimizer) -> None:
        """Look at the weights and buffers, which a CUDA graph has just written."""
        supervisor = self._supervisor
        inventory = supervisor.inventory
        if supervisor.clock.now.updates % _FULL_SWEEP_EVERY == 0:
            state = inventory.everything()
        else:
            state = inventory.parameters(optimizer) + inventory.busy_buffers()
        supervisor.inspect(lambda: supervisor.measure_state(state, everything=True))

    @property
    def _were_calm(self) -> bool:
        return sum(self._gradients.values) < _SAFE_GRADIENT

    def is_bounded(self, optimizer: Optimizer) -> bool:
        """Whether this is Adam with ordinary settings: from calm gradients it stays finite."""
        supervisor = self._supervisor
        return (
            type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
            and not supervisor.judge.tolerates_more_than_buffers
            and self._were_calm
            and all(map(_is_ordinary, optimizer.param_groups))
            and self._traits.stock
        )

    def went_wrong(self, optimizer: Optimizer) -> bool:
        """Whether an update that the tracer let pass has left a non-finite value."""
        gauge = self._supervisor.gauge
        with unobserved():
            reading = gauge.norms([tensor for _, tensor in self._updated_state(optimizer)])
            gauge.read()
        return not reading.finite

    def _measure_update(self, optimizer: Optimizer) -> None:
        supervisor = self._supervisor
        if supervisor.source.traces or supervisor.clock.now.updates % _FULL_SWEEP_EVERY == 0:
            supervisor.measure_state(supervisor.inventory.everything(), False)
        else:
            supervisor.measure_state(self._updated_state(optimizer), False)

    def _updated_state(self, optimizer: Optimizer) -> list[tuple[Held, Tensor]]:
        """Bad state shows in the weights at once, except for a second moment that overflows."""
        inventory = self._supervisor.inventory
        if self._were_calm and self._traits.stock:
            return inventory.parameters(optimizer)
        return inventory.parameters(optimizer) + inventory.optimizer_state()


def _is_ordinary(group: dict[str, Any]) -> bool:
    numbers = (group["lr"], group["weight_decay"], group["eps"], *group["betas"])
    plain = set(map(type, numbers)) <= {float, int} and math.isfinite(sum(numbers))
    return plain and bool(min(numbers) >= 0 and max(numbers) < 1 and group["eps"] >= 1e-20)
