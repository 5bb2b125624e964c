"""Follow each optimizer update, with its closure or its GradScaler, and count it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from nandiag import harm
from nandiag.compat import names
from nandiag.compat.accelerators import capturing
from nandiag.compat.hooks import training
from nandiag.compat.hooks.training import Drop, Run
from nandiag.compat.tensors import inside_transform, is_dense, unobserved
from nandiag.loop.incident import Skipping
from nandiag.loop.monitor import LoopMonitor, nothing
from nandiag.loop.position import Site
from nandiag.loop.script_skips import ScriptSkips
from nandiag.loop.update import Update
from nandiag.tensors.scalars import Reading


class Updates:
    """Listens to the optimizers' hooks and to GradScaler, and has each update checked."""

    def __init__(self, monitor: LoopMonitor, script_skips: ScriptSkips) -> None:
        self._script_skips = script_skips
        self._monitor, self._position = monitor, monitor.position
        self._row = monitor.history.row  # Of the running update.
        self._running: Update | None = None
        self._scaled: Site | None = None  # The running `scaler.step`,
        self._scaled_update: Update | None = None  # and the update in it, unless it skips that.
        self._closure_calls = 0  # In the running update.
        self._was_dropped = False
        self._latest: Callable[[], Optimizer | None] = lambda: None
        self._partners: set[int] = set()  # The optimizers that there were at the last update.
        self._generation = -1
        self._captured: list[weakref.ref[Optimizer]] = []  # By the CUDA graph being captured.

    def _new_update(self, optimizer: Optimizer, site: Site) -> Update:
        monitor = self._monitor
        return Update(optimizer, site, self._row, monitor.state_index, monitor.harm_checker)

    def _enter(self, optimizer: Optimizer, has_closure: bool = False) -> Site:
        monitor, is_new = self._monitor, False
        self._script_skips.update_begins()
        if self._latest() is not optimizer:
            self._latest = weakref.ref(optimizer)
            if monitor.registry.add_optimizer(optimizer):
                monitor.registry.search_sparingly()
            monitor.registry.wake(optimizer)
            is_new = self._meet(optimizer)
        monitor.counter.update_begins(id(optimizer.param_groups), is_new, has_closure)
        if monitor.incident.harms and monitor.incident.has_nan:
            monitor.report_harm()  # It was only waiting to learn which step it belongs to.
        monitor.start(model=False)
        monitor.restorer.before_update(monitor, optimizer)
        self._row = monitor.history.row
        try:
            groups, rates = monitor.changes.before_update(optimizer)
            self._row.note_learning_rates(groups, rates, monitor.queue)
        except Exception as error:
            monitor.lose_detail("an optimizer's settings", error)
        return monitor.here("optimizer", type(optimizer).__name__)

    def _meet(self, optimizer: Optimizer) -> bool:
        """Returns whether it was made since the last update."""
        registry = self._monitor.registry
        is_new = id(optimizer.param_groups) not in self._partners
        if self._generation != registry.generation:
            self._generation = registry.generation
            self._partners = {id(other.param_groups) for other in registry.optimizers}
        return is_new

    def _leave(self, update: Update, applied: bool = True) -> None:
        monitor, optimizer, site = self._monitor, update.optimizer, update.site
        monitor.report_harm()
        monitor.policy.on_update(optimizer, applied)
        count = monitor.state_index.optimizer_count
        monitor.counter.update_ended(id(optimizer.param_groups), count)
        self._position.set_trailing(site)
        monitor.look_at_the_batch()
        monitor.backend.updated()
        monitor.step_ended()

    def gradients_clipped(self, norm: Tensor, most: float) -> None:
        monitor = self._monitor
        if monitor.observing and not monitor.rerunning and most > 0:
            with unobserved():
                if is_dense(norm) and not inside_transform():
                    reading = monitor.queue.scalars([norm.detach().reshape(()).clone()])
                    monitor.history.row.note_clipping(reading, most)

    def update_begins(self, optimizer: Optimizer, has_closure: bool, drop: Drop) -> None:
        monitor = self._monitor
        if not monitor.observing:
            self._captured += [weakref.ref(optimizer)] if capturing() else []
            return
        if monitor.rerunning:  # The recorded call holds the whole step.
            monitor.backend.check_gradients(self._new_update(optimizer, monitor.here("optimizer")))
            return
        monitor.backend.pause()
        update = self._new_update(optimizer, self._scaled or self._enter(optimizer, has_closure))
        self._running, self._closure_calls, self._was_dropped = update, 0, False
        self._scaled_update = update if self._scaled else None
        if has_closure:
            self._position.enter_update(update.site)
            return
        self._check_gradients(update, lambda: drop(None))
        self._position.enter_update(update.site)
        monitor.backend.before_applying(update)

    def _check_gradients(self, update: Update, drop: Callable[[], NoReturn]) -> None:
        monitor = self._monitor
        try:
            monitor.backend.check_gradients(update)
        except Exception as error:
            monitor.step_aside("An update's gradients", error)
        self._script_skips.update_begins()  # A closure has made its backward pass by now.
        update.note_weights_if_it_may_skip()
        if update.skipped_itself or not monitor.policy.drops(update, self._closure_calls > 1):
            return
        self._running, self._was_dropped = None, True
        if self._scaled is None:
            self._leave(update, applied=False)
        monitor.backend.resume()
        drop()

    def closure(self, run: Run, optimizer: Optimizer, drop: Drop) -> Any:
        monitor, update = self._monitor, self._running
        if not monitor.observing or update is None or self._position.update is None:
            return run()
        self._position.leave_update()
        monitor.backend.resume()
        calls = self._closure_calls + 1
        try:
            loss = run()
        finally:
            monitor.backend.pause()
        self._running, self._closure_calls = update, calls  # It may have run another optimizer.
        self._check_gradients(update, lambda: drop(loss))
        self._position.enter_update(update.site)
        monitor.backend.closure_ended()
        monitor.backend.before_applying(update)
        return loss

    def update_ends(self, optimizer: Optimizer) -> None:
        monitor, update = self._monitor, self._running
        is_followed = monitor.observing and not monitor.rerunning
        if not is_followed or update is None or self._position.update is None:
            return
        try:
            monitor.backend.check_update(update)
        except Exception as error:
            monitor.step_aside("An update", error)
        self._position.leave_update()
        self._running = None
        if not update.skipped_itself:
            self._script_skips.update_ended(optimizer, update.site, update.left_weights_alone)
        if self._scaled is None:
            self._leave(update)
        monitor.backend.resume()

    def take_captured(self) -> list[weakref.ref[Optimizer]]:
        """The optimizers whose updates went into the CUDA graph that was just captured."""
        captured, self._captured = self._captured, []
        return captured

    def replayed_updates(self, replay: Run, optimizers: list[Optimizer]) -> Any:
        """A CUDA graph makes these updates, with no hook fired and no gradient to be seen first."""
        monitor, result = self._monitor, None
        for optimizer in optimizers:
            update = self._new_update(optimizer, self._enter(optimizer))
            if optimizer is optimizers[0]:
                result = replay()
            self._position.enter_update(update.site)
            monitor.backend.pause()
            self._check_replayed(update)
            self._position.leave_update()
            self._leave(update)
            monitor.backend.resume()
        return result

    def _check_replayed(self, update: Update) -> None:
        monitor, state_index = self._monitor, self._monitor.state_index
        if update.is_due_for_full_check:
            state = state_index.everything()
        else:
            state = state_index.parameters(update.optimizer) + state_index.busy_buffers()
        monitor.inspect(lambda: monitor.measure_state(state, everything=True))

    def scaled_update(self, run: Run, scaler: GradScaler, optimizer: Optimizer) -> Any:
        monitor = self._monitor
        if not monitor.observing or monitor.rerunning or self._scaled is not None:
            return run()
        monitor.registry.wake(scaler)
        optimizer = training.innermost(optimizer)
        site = self._enter(optimizer)
        with unobserved():
            tensors = names.scaler_tensors(scaler)
            scale = monitor.queue.scalars([tensors["scale"].reshape(()).clone()] if tensors else [])
        self._row.note_scale(scale)
        self._scaled, self._scaled_update, self._was_dropped = site, None, False
        try:
            result = run()
        finally:
            update, self._scaled, self._scaled_update = self._scaled_update, None, None
        skipped = update is None or update.skipped_itself
        monitor.scaler_skips.count(id(optimizer), site.moment, skipped)
        update = self._new_update(optimizer, site)
        if skipped:
            self._check_skipped(update, scale, scaler)
        self._leave(update, applied=not (skipped or self._was_dropped))
        return result

    def _check_skipped(self, update: Update, scale: Reading, scaler: GradScaler) -> None:
        """The gradients of a skipped update count if the scale collapses, or the loss was bad."""
        monitor = self._monitor
        monitor.inspect(nothing)  # The loss may still be unread.
        with unobserved():
            monitor.queue.read()
        if monitor.incident.harms:
            monitor.backend.check_gradients(update)
        elif harm.scale_collapses(sum(scale.values), scaler.get_backoff_factor()):
            since = monitor.scaler_skips.since
            monitor.incident.note_skipping(since and Skipping(since, by_scaler=True))
            monitor.backend.check_gradients(update)
            if not monitor.incident.harms:
                monitor.incident.note_skipping(None)
