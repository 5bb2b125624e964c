"""Follow each optimizer update, with its closure or its GradScaler, and count it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch.amp import GradScaler
from torch.optim import Optimizer

from nandiag import harm
from nandiag.compat import names
from nandiag.compat.accelerators import capturing
from nandiag.compat.hooks import training
from nandiag.compat.hooks.training import Run
from nandiag.compat.tensors import unobserved
from nandiag.loop import history
from nandiag.loop.backend import Passage
from nandiag.loop.monitor import LoopMonitor, nothing
from nandiag.loop.position import Site
from nandiag.loop.update_checks import UpdateChecks


class Updates:
    def __init__(self, monitor: LoopMonitor) -> None:
        self._monitor, self._position = monitor, monitor.position
        self._checks = UpdateChecks(monitor)
        self._latest: Callable[[], Optimizer | None] = lambda: None
        self._partners: set[int] = set()  # The optimizers that there were at the last update.
        self._generation = -1
        self._captured: list[weakref.ref[Optimizer]] = []  # By the CUDA graph being captured.
        self._passage: Passage = "seen"  # Of the running update.

    def _enter(self, optimizer: Optimizer) -> Site:
        monitor = self._monitor
        if self._latest() is not optimizer:
            self._latest = weakref.ref(optimizer)
            if monitor.registry.add_optimizer(optimizer):
                monitor.registry.search_sparingly()
            monitor.registry.wake(optimizer)
            self._meet(optimizer)
        monitor.counter.update_begins(id(optimizer.param_groups))
        if monitor.harms and any(found.has_nan for found in monitor.harms):
            monitor.policy.stop()  # It was only waiting for its date.
        monitor.start(model=False)
        monitor.restorer.before_update(monitor, optimizer)
        rate = optimizer.param_groups[0].get("lr") if optimizer.param_groups else None
        row = self._checks.row = monitor.history.row
        row.learning_rate = history.learning_rate(rate, monitor.queue)
        return monitor.here("optimizer", type(optimizer).__name__)

    def _meet(self, optimizer: Optimizer) -> None:
        """An optimizer made since the last update, as for a new fold, is no partner of that one."""
        registry = self._monitor.registry
        if id(optimizer.param_groups) not in self._partners:
            self._monitor.counter.close_step()
        if self._generation != registry.generation:
            self._generation = registry.generation
            self._partners = {id(other.param_groups) for other in registry.optimizers}

    def _leave(self, optimizer: Optimizer, site: Site) -> None:
        monitor = self._monitor
        if monitor.harms:
            monitor.policy.stop()
        count = monitor.state_index.optimizer_count
        monitor.counter.update_ended(id(optimizer.param_groups), count)
        self._position.trailing = site
        monitor.backend.updated()
        monitor.step_ended()

    def update_begins(self, optimizer: Optimizer, has_closure: bool) -> None:
        monitor = self._monitor
        if not monitor.observing:
            self._captured += [weakref.ref(optimizer)] if capturing() else []
            return
        if monitor.rerunning:  # The recorded call holds the whole step.
            self._checks.before(optimizer, monitor.here("optimizer"))
            return
        monitor.backend.pause()
        site = monitor.skips.site or self._enter(optimizer)
        monitor.skips.hook_fired = True
        if not has_closure:
            self._checks.before(optimizer, site, training.fused_scaling(optimizer)[0])
        self._position.update = site
        self._passage = "seen" if has_closure else self._let_pass(optimizer)

    def _let_pass(self, optimizer: Optimizer) -> Passage:
        backend = self._monitor.backend
        return backend.lets_update_pass(optimizer, lambda: self._checks.is_bounded(optimizer))

    def closure(self, run: Run, optimizer: Optimizer) -> Any:
        monitor, site = self._monitor, self._position.update
        if not monitor.observing or site is None:
            return run()
        monitor.backend.step_back_in()
        self._position.update = None
        monitor.backend.resume()
        try:
            loss = run()
        finally:
            monitor.backend.pause()
        self._checks.before(optimizer, site)
        self._position.update = site
        monitor.backend.closure_ended()
        self._passage = self._let_pass(optimizer)
        return loss

    def update_ends(self, optimizer: Optimizer) -> None:
        monitor, site = self._monitor, self._position.update
        if not monitor.observing or monitor.rerunning or site is None:
            return
        monitor.backend.step_back_in()
        if not monitor.backend.traces:
            self._checks.after_watched(optimizer)
        elif self._passage == "seen":
            monitor.check_state()
        elif self._passage == "unseen" and self._checks.went_wrong(optimizer):
            monitor.backend.undo_update()
            self._position.beneath(site.stack, optimizer.step)
            monitor.check_state()
        self._position.update = None
        if monitor.skips.site is None:
            self._leave(optimizer, site)
        monitor.backend.resume()

    def take_captured(self) -> list[weakref.ref[Optimizer]]:
        """The optimizers whose updates went into the CUDA graph that was just captured."""
        captured, self._captured = self._captured, []
        return captured

    def replayed_updates(self, replay: Run, optimizers: list[Optimizer]) -> Any:
        """A CUDA graph makes these updates, with no hook fired and no gradient to be seen first."""
        monitor, result = self._monitor, None
        for optimizer in optimizers:
            site = self._enter(optimizer)
            if optimizer is optimizers[0]:
                result = replay()
            self._position.update = site
            monitor.backend.pause()
            self._checks.after_replayed(optimizer)
            self._position.update = None
            self._leave(optimizer, site)
            monitor.backend.resume()
        return result

    def scaled_update(self, run: Run, scaler: GradScaler, optimizer: Optimizer) -> Any:
        monitor = self._monitor
        skips, queue = monitor.skips, monitor.queue
        if not monitor.observing or monitor.rerunning or skips.site is not None:
            return run()
        monitor.registry.wake(scaler)
        optimizer = training.innermost(optimizer)
        site = self._enter(optimizer)
        with unobserved():
            tensors = names.scaler_tensors(scaler)
            scale = queue.scalars([tensors["scale"].reshape(()).clone()] if tensors else [])
        self._checks.row.scale = scale
        with skips.attempt(site):
            result = run()
        if skips.count(site, id(optimizer)):
            monitor.inspect(nothing)  # The loss may still be unread.
            with unobserved():
                queue.read()
            falls_below_one = harm.scale_collapses(sum(scale.values), scaler.get_backoff_factor())
            skips.collapsed = falls_below_one and not monitor.harms
            if falls_below_one or monitor.harms:
                self._checks.before(optimizer, site)
            skips.collapsed &= bool(monitor.harms)
        self._leave(optimizer, site)
        return result
