"""Optimizer updates: the gradients are checked before one, and the state after it."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from nandiag.internals import loop, names
from nandiag.internals.loop import Run
from nandiag.internals.tensors import unobserved
from nandiag.observe import history
from nandiag.observe.census import Held, parameters_of
from nandiag.observe.inventory import Traits
from nandiag.observe.position import Site
from nandiag.observe.probe import Reading
from nandiag.observe.supervisor import Supervisor, nothing

_FULL_SWEEP_EVERY = 64  # Updates, for the state that `watch` does not look at every time.
_SAFE_GRADIENT = 1e15  # Below this norm, no float32 moment of torch's optimizers can overflow.


class Updates:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor, self._position = supervisor, supervisor.position
        self._gradients = Reading([])
        self._written: Reading | None = None  # Of what the script wrote since the last update.
        self._latest: Callable[[], Optimizer | None] = lambda: None
        self._partners: set[int] = set()  # The optimizers that there were at the last update.
        self._generation = -1
        self._traits = Traits(stock=False, sharded=False, guards_itself=False)  # Of the latest.
        self._row = supervisor.history.row  # Of the running update.
        self._states: dict[int, int] = {}
        self._unseen = False  # The tracer has let the running update pass.

    def _enter(self, optimizer: Optimizer) -> Site:
        supervisor = self._supervisor
        if self._latest() is not optimizer:
            self._latest = weakref.ref(optimizer)
            if supervisor.census.add_optimizer(optimizer):
                supervisor.census.search_sparingly()
            supervisor.census.wake(optimizer)
            self._meet(optimizer)
        supervisor.clock.update_begins(id(optimizer.param_groups))
        if supervisor.harms and any(harm.has_nan for harm in supervisor.harms):
            supervisor.policy.stop()  # It was only waiting for its date.
        supervisor.start(model=False)
        supervisor.stage.before_update(supervisor, optimizer)
        rate = optimizer.param_groups[0].get("lr") if optimizer.param_groups else None
        self._row = supervisor.history.row
        self._row.learning_rate = history.learning_rate(rate, supervisor.gauge)
        return supervisor.here("optimizer", type(optimizer).__name__)

    def _meet(self, optimizer: Optimizer) -> None:
        """An optimizer made since the last update, as for a new fold, is no partner of that one."""
        census = self._supervisor.census
        if id(optimizer.param_groups) not in self._partners:
            self._supervisor.clock.close_step()
        if self._generation != census.generation:
            self._generation = census.generation
            self._partners = {id(other.param_groups) for other in census.optimizers}

    def _leave(self, optimizer: Optimizer, site: Site) -> None:
        supervisor = self._supervisor
        if supervisor.harms:
            supervisor.policy.stop()
        count = supervisor.inventory.optimizer_count
        supervisor.clock.update_ended(id(optimizer.param_groups), count)
        self._position.trailing = site
        supervisor.source.updated()
        supervisor.step_ended()

    def update_begins(self, optimizer: Optimizer, has_closure: bool) -> None:
        supervisor = self._supervisor
        if not supervisor.active:
            return
        if supervisor.rewinding:  # The recorded call holds the whole step.
            self._check_gradients(optimizer, supervisor.here("optimizer"))
            return
        supervisor.source.look_away()
        site = supervisor.skips.site or self._enter(optimizer)
        supervisor.skips.hook_fired = True
        if not has_closure:
            self._check_gradients(optimizer, site, loop.fused_scaling(optimizer)[0])
        self._position.update = site
        self._unseen = not has_closure and supervisor.source.lets_update_pass(optimizer)

    def closure(self, run: Run, optimizer: Optimizer) -> Any:
        supervisor, site = self._supervisor, self._position.update
        if not supervisor.active or site is None:
            return run()
        supervisor.source.step_back_in()
        self._position.update = None
        supervisor.source.look_back()
        try:
            loss = run()
        finally:
            supervisor.source.look_away()
        self._check_gradients(optimizer, site)
        self._position.update = site
        supervisor.source.closure_ended()
        self._unseen = supervisor.source.lets_update_pass(optimizer)
        return loss

    def _check_gradients(
        self, optimizer: Optimizer, site: Site, found_inf: Tensor | None = None
    ) -> None:
        """If `found_inf` is set, a fused kernel skips the update, and nothing is applied."""
        supervisor = self._supervisor
        inventory, gauge = supervisor.inventory, supervisor.gauge
        traits = self._traits = inventory.traits(optimizer)

        def measure() -> None:
            named, layers = inventory.gradients(parameters_of(optimizer))
            _, scale = loop.fused_scaling(optimizer)
            unscale = None if scale is None else gauge.scalars([scale.reshape(())])
            skipped = None if found_inf is None else gauge.scalars([found_inf.reshape(())])
            if traits.guards_itself and not supervisor.skips.collapsed:
                self._gradients = gauge.norms([tensor for _, tensor in named])
                supervisor.judge.await_reading(self._gradients)
            else:
                self._gradients = supervisor.judge.values("gradient", named, site, unless=skipped)
            supervisor.skips.flag = skipped
            self._row.gradients = (layers, self._gradients, unscale)
            if not supervisor.source.traces:
                written = supervisor.source.written()
                self._written = gauge.norms(written) if written else None
                if buffers := inventory.busy_buffers():
                    supervisor.measure_state(buffers, False)
            elif supervisor.source.changed():
                supervisor.measure_state(inventory.everything(), False)

        if not traits.sharded or supervisor.source.traces:
            supervisor.inspect(measure)
            if self._written and not self._written.finite and not supervisor.source.traces:
                supervisor.sweep(everything=True)
            return
        with unobserved():
            measure()
            harms, anywhere = supervisor.judge.rule_with_ranks(parameters_of(optimizer)[0].device)
        if anywhere:  # A sharded model can only be rewound by all its ranks together.
            supervisor.found(harms, lambda: supervisor.inspect(measure))

    def update_ends(self, optimizer: Optimizer) -> None:
        supervisor, site = self._supervisor, self._position.update
        if not supervisor.active or supervisor.rewinding or site is None:
            return
        supervisor.source.step_back_in()
        if not supervisor.source.traces:
            fresh = self._states.get(id(optimizer)) != id(optimizer.state)  # Loading replaces it.
            self._states[id(optimizer)] = id(optimizer.state)
            unchecked = not fresh and self._is_bounded(optimizer)
            supervisor.source.update_checked(not unchecked)
            if fresh and self._were_calm and not self._traits.stock:
                with unobserved():
                    supervisor.judge.tolerate_starting_values(
                        supervisor.inventory.optimizer_state()
                    )
            if not unchecked:
                supervisor.inspect(lambda: self._measure_update(optimizer), update=optimizer)
        elif not self._unseen:
            supervisor.sweep()
        elif self._went_wrong(optimizer):
            supervisor.source.undo_update()
            self._position.beneath(site.stack, optimizer.step)
            supervisor.sweep()
        self._position.update = None
        if supervisor.skips.site is None:
            self._leave(optimizer, site)
        supervisor.source.look_back()

    @property
    def _were_calm(self) -> bool:
        return sum(self._gradients.values) < _SAFE_GRADIENT

    def _is_bounded(self, optimizer: Optimizer) -> bool:
        """Whether this was Adam with ordinary settings: from calm gradients it stays finite."""
        supervisor = self._supervisor
        return (
            type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
            and supervisor.clock.now.updates % _FULL_SWEEP_EVERY != 0
            and not supervisor.judge.tolerates_more_than_buffers
            and self._were_calm
            and all(map(_is_ordinary, optimizer.param_groups))
            and self._traits.stock
            and not self._written
        )

    def _went_wrong(self, optimizer: Optimizer) -> bool:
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

    def scaled_update(self, run: Run, scaler: GradScaler, optimizer: Optimizer) -> Any:
        supervisor = self._supervisor
        skips, gauge = supervisor.skips, supervisor.gauge
        if not supervisor.active or supervisor.rewinding or skips.site is not None:
            return run()
        supervisor.census.wake(scaler)
        optimizer = loop.innermost(optimizer)
        site = self._enter(optimizer)
        with unobserved():
            tensors = names.scaler_tensors(scaler)
            scale = gauge.scalars([tensors["scale"].reshape(()).clone()] if tensors else [])
        self._row.scale = scale
        with skips.attempt(site):
            result = run()
        if skips.count(site, id(optimizer)):
            supervisor.inspect(nothing)  # The loss may still be unread.
            with unobserved():
                gauge.read()
            falls_below_one = sum(scale.values) * scaler.get_backoff_factor() < 1
            skips.collapsed = falls_below_one and not supervisor.harms
            if falls_below_one or supervisor.harms:
                self._check_gradients(optimizer, site)
            skips.collapsed &= bool(supervisor.harms)
        self._leave(optimizer, site)
        return result


def _is_ordinary(group: dict[str, Any]) -> bool:
    numbers = (group["lr"], group["weight_decay"], group["eps"], *group["betas"])
    plain = set(map(type, numbers)) <= {float, int} and math.isfinite(sum(numbers))
    return plain and bool(min(numbers) >= 0 and max(numbers) < 1 and group["eps"] >= 1e-20)
