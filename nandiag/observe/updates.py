"""Follow each optimizer update, with its closure or its GradScaler, and count it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch.amp import GradScaler
from torch.optim import Optimizer

from nandiag.internals import loop, names
from nandiag.internals.accelerators import capturing
from nandiag.internals.loop import Run
from nandiag.internals.tensors import unobserved
from nandiag.observe import history
from nandiag.observe.position import Site
from nandiag.observe.source import Passage
from nandiag.observe.supervisor import Supervisor, nothing
from nandiag.observe.update_checks import UpdateChecks


class Updates:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor, self._position = supervisor, supervisor.position
        self._checks = UpdateChecks(supervisor)
        self._latest: Callable[[], Optimizer | None] = lambda: None
        self._partners: set[int] = set()  # The optimizers that there were at the last update.
        self._generation = -1
        self._captured: list[weakref.ref[Optimizer]] = []  # By the CUDA graph being captured.
        self._passage: Passage = "seen"  # Of the running update.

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
        row = self._checks.row = supervisor.history.row
        row.learning_rate = history.learning_rate(rate, supervisor.gauge)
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
        if not supervisor.observing:
            self._captured += [weakref.ref(optimizer)] if capturing() else []
            return
        if supervisor.rewinding:  # The recorded call holds the whole step.
            self._checks.before(optimizer, supervisor.here("optimizer"))
            return
        supervisor.source.look_away()
        site = supervisor.skips.site or self._enter(optimizer)
        supervisor.skips.hook_fired = True
        if not has_closure:
            self._checks.before(optimizer, site, loop.fused_scaling(optimizer)[0])
        self._position.update = site
        self._passage = "seen" if has_closure else self._let_pass(optimizer)

    def _let_pass(self, optimizer: Optimizer) -> Passage:
        source = self._supervisor.source
        return source.lets_update_pass(optimizer, lambda: self._checks.is_bounded(optimizer))

    def closure(self, run: Run, optimizer: Optimizer) -> Any:
        supervisor, site = self._supervisor, self._position.update
        if not supervisor.observing or site is None:
            return run()
        supervisor.source.step_back_in()
        self._position.update = None
        supervisor.source.look_back()
        try:
            loss = run()
        finally:
            supervisor.source.look_away()
        self._checks.before(optimizer, site)
        self._position.update = site
        supervisor.source.closure_ended()
        self._passage = self._let_pass(optimizer)
        return loss

    def update_ends(self, optimizer: Optimizer) -> None:
        supervisor, site = self._supervisor, self._position.update
        if not supervisor.observing or supervisor.rewinding or site is None:
            return
        supervisor.source.step_back_in()
        if not supervisor.source.traces:
            self._checks.after_watched(optimizer)
        elif self._passage == "seen":
            supervisor.sweep()
        elif self._passage == "unseen" and self._checks.went_wrong(optimizer):
            supervisor.source.undo_update()
            self._position.beneath(site.stack, optimizer.step)
            supervisor.sweep()
        self._position.update = None
        if supervisor.skips.site is None:
            self._leave(optimizer, site)
        supervisor.source.look_back()

    def take_captured(self) -> list[weakref.ref[Optimizer]]:
        """The optimizers whose updates went into the CUDA graph that was just captured."""
        captured, self._captured = self._captured, []
        return captured

    def replayed_updates(self, replay: Run, optimizers: list[Optimizer]) -> Any:
        """A CUDA graph makes these updates, with no hook fired and no gradient to be seen first."""
        supervisor, result = self._supervisor, None
        for optimizer in optimizers:
            site = self._enter(optimizer)
            if optimizer is optimizers[0]:
                result = replay()
            self._position.update = site
            supervisor.source.look_away()
            self._checks.after_replayed(optimizer)
            self._position.update = None
            self._leave(optimizer, site)
            supervisor.source.look_back()
        return result

    def scaled_update(self, run: Run, scaler: GradScaler, optimizer: Optimizer) -> Any:
        supervisor = self._supervisor
        skips, gauge = supervisor.skips, supervisor.gauge
        if not supervisor.observing or supervisor.rewinding or skips.site is not None:
            return run()
        supervisor.census.wake(scaler)
        optimizer = loop.innermost(optimizer)
        site = self._enter(optimizer)
        with unobserved():
            tensors = names.scaler_tensors(scaler)
            scale = gauge.scalars([tensors["scale"].reshape(()).clone()] if tensors else [])
        self._checks.row.scale = scale
        with skips.attempt(site):
            result = run()
        if skips.count(site, id(optimizer)):
            supervisor.inspect(nothing)  # The loss may still be unread.
            with unobserved():
                gauge.read()
            falls_below_one = sum(scale.values) * scaler.get_backoff_factor() < 1
            skips.collapsed = falls_below_one and not supervisor.harms
            if falls_below_one or supervisor.harms:
                self._checks.before(optimizer, site)
            skips.collapsed &= bool(supervisor.harms)
        self._leave(optimizer, site)
        return result
