"""Follow each optimizer update, with its closure or its GradScaler, and count it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from nandiag import harm
from nandiag.checks.state import StateChecks
from nandiag.checks.update import Update
from nandiag.compat import names
from nandiag.compat.accelerators import capturing
from nandiag.compat.hooks import training
from nandiag.compat.hooks.training import Drop, Run
from nandiag.compat.tensors import (
    dense_parts,
    has_no_values,
    inside_transform,
    is_dense,
    unobserved,
)
from nandiag.history.run_history import RunHistory
from nandiag.job.job import Job
from nandiag.job.position import Site
from nandiag.job.skips import Skipping
from nandiag.loop.alarms import Alarms
from nandiag.loop.backend import Backend
from nandiag.loop.policy import Policy, StateRestorer
from nandiag.loop.script_skips import ScriptSkips
from nandiag.loop.steps import Steps
from nandiag.models.registry import parameters_of
from nandiag.tensors.scalars import Reading


class Updates:
    """Listens to the optimizers' hooks and to GradScaler, and has each update checked."""

    def __init__(
        self,
        job: Job,
        checks: StateChecks,
        alarms: Alarms,
        steps: Steps,
        history: RunHistory,
        backend: Backend,
        script_skips: ScriptSkips,
        policy: Policy,
        restorer: StateRestorer,
    ) -> None:
        self._job, self._checks, self._alarms, self._steps = job, checks, alarms, steps
        self._history, self._backend, self._script_skips = history, backend, script_skips
        self._policy, self._restorer = policy, restorer
        self._row = history.curves.row  # Of the running update.
        self._running: Update | None = None
        self._scaled: Site | None = None  # The running `scaler.step`,
        self._scaled_update: Update | None = None  # and the update in it, unless it skips that.
        self._closure_calls = 0  # In the running update.
        self._was_dropped = False
        self._latest: Callable[[], Optimizer | None] = lambda: None
        self._latest_weights: set[int] = set()
        # The optimizers that there were at the last update, after the registry's generation then.
        self._partners: tuple[int, set[int]] = -1, set()
        self._captured: list[weakref.ref[Optimizer]] = []  # By the CUDA graph being captured.

    def new_update(self, optimizer: Optimizer, site: Site, is_skipped: bool = False) -> Update:
        index, harm_checker = self._job.state_index, self._checks.harm_checker
        return Update(optimizer, site, self._row, index, harm_checker, is_skipped)

    def _enter(self, optimizer: Optimizer, has_closure: bool = False) -> Site:
        job, is_new = self._job, False
        self._script_skips.update_begins()
        if self._latest() is not optimizer:
            self._latest = weakref.ref(optimizer)
            if job.registry.add_optimizer(optimizer):
                job.registry.search_sparingly()
            job.registry.wake(optimizer)
            is_new = self._meet(optimizer) | job.state_index.note_outer(optimizer)
        has_other_weights = not job.counter.has_passes_for_an_update and self._has_swapped(
            optimizer
        )
        job.counter.update_begins(
            id(optimizer.param_groups), is_new, has_closure, has_other_weights
        )
        if self._alarms.incident.harms and self._alarms.incident.has_nan:
            self._alarms.report_harm()  # It was only waiting to learn which step it belongs to.
        self._steps.start(model=False)
        self._restorer.before_update(optimizer)
        self._row = self._history.curves.row
        self._history.update_begins(optimizer)
        return job.here("optimizer", type(optimizer).__name__)

    def _has_swapped(self, optimizer: Optimizer) -> bool:
        """Whether it has none of the weights of the latest update."""
        return self._latest_weights.isdisjoint(map(id, parameters_of(optimizer)))

    def _meet(self, optimizer: Optimizer) -> bool:
        """Returns whether it was made since the last update."""
        registry = self._job.registry
        is_new = id(optimizer.param_groups) not in self._partners[1]
        if self._partners[0] != registry.generation:
            self._partners = registry.generation, {id(o.param_groups) for o in registry.optimizers}
        return is_new

    def _leave(self, update: Update, applied: bool = True) -> None:
        job, optimizer, site = self._job, update.optimizer, update.site
        if job.bad_reads.by_place and any(p.grad is not None for p in update.parameters):
            job.bad_reads.training_goes_on()
        self._latest_weights = set(map(id, update.parameters))
        self._alarms.report_harm()
        self._policy.on_update(optimizer, applied)
        count = job.state_index.optimizer_count
        job.counter.update_ended(id(optimizer.param_groups), count)
        self._job.position.trailing = site
        self._history.step_ended(self._backend.data_read)
        self._backend.updated()
        self._steps.end()

    def gradients_clipped(self, norm: Tensor, most: float) -> None:
        job = self._job
        if job.observing and most > 0:
            with unobserved():
                if is_dense(norm) and not inside_transform():
                    reading = job.queue.scalars([norm.detach().reshape(()).clone()])
                    self._history.curves.row.note_clipping(reading, most)

    def update_begins(self, optimizer: Optimizer, has_closure: bool, drop: Drop) -> None:
        job = self._job
        if not job.observing:
            self._captured += [weakref.ref(optimizer)] if capturing() else []
            return
        self._backend.pause()
        follows_training = has_closure or self._scaled or job.counter.has_passes_for_an_update
        is_no_update = _is_a_dry_run(optimizer) or (
            not follows_training and _only_makes_state(optimizer)
        )
        if is_no_update:
            self._running = None
            return
        update = self.new_update(optimizer, self._scaled or self._enter(optimizer, has_closure))
        self._running, self._closure_calls, self._was_dropped = update, 0, False
        self._scaled_update = update if self._scaled else None
        if has_closure:
            self._job.position.update = update.site
            return
        self._check_gradients(update, lambda: drop(None))
        self._job.position.update = update.site
        self._backend.before_applying(update)

    def _check_gradients(self, update: Update, drop: Callable[[], NoReturn]) -> None:
        job = self._job
        try:
            alarm = self._backend.check_gradients(update)
        except Exception as error:
            job.notes.step_aside("An update's gradients", error)
            alarm = None
        alarm, reasons = self._alarms.agreement.before_update(update, alarm)
        self._alarms.handle(alarm)
        self._script_skips.update_begins()  # A closure has made its backward pass by now.
        update.note_weights_if_in_doubt()
        if update.skipped_itself or not self._policy.may_drop_updates:
            return
        self._alarms.report_harm()  # An Inf has no more time to turn into NaN.
        if not self._policy.drops(update, reasons, self._closure_calls > 1):
            return
        self._running, self._was_dropped = None, True
        if self._scaled is None:
            self._leave(update, applied=False)
        self._backend.resume()
        drop()

    def closure(self, run: Run, optimizer: Optimizer, drop: Drop) -> Any:
        job, update = self._job, self._running
        if not job.observing or update is None or self._job.position.update is None:
            return run()
        self._job.position.update = None
        self._backend.resume()
        calls = self._closure_calls + 1
        try:
            loss = run()
        finally:
            self._backend.pause()
        self._running, self._closure_calls = update, calls  # It may have run another optimizer.
        self._check_gradients(update, lambda: drop(loss))
        self._job.position.update = update.site
        self._backend.closure_ended()
        self._backend.before_applying(update)
        return loss

    def inner_update(self, optimizer: Optimizer) -> None:
        """The running `step` calls that of this optimizer, as a container of several does."""
        if self._running and optimizer.param_groups is not self._running.optimizer.param_groups:
            self._job.state_index.note_inner(optimizer)

    def update_ends(self, optimizer: Optimizer) -> None:
        job, update = self._job, self._running
        if not job.observing:
            return
        if update is None or job.position.update is None:
            self._backend.resume()
            return
        try:
            alarm = self._backend.check_update(update)
        except Exception as error:
            job.notes.step_aside("An update", error)
        else:
            self._alarms.handle(alarm)
        self._job.position.update = None
        self._running = None
        if not update.skipped_itself:
            self._script_skips.update_ended(optimizer, update.site, update.has_guarded_itself)
        self._note_if_unseen(update)
        if self._scaled is None:
            self._leave(update)
        self._backend.resume()

    def _note_if_unseen(self, update: Update) -> None:
        """An update whose backward pass or gradients went unseen has not been checked."""
        job = self._job
        if not job.counter.has_seen_autograd:
            if job.forward_pass.trains and update.has_gradients:
                job.notes.not_observed("A backward pass", "the gradients came without autograd")
        elif not update.has_gradients and update.has_moved_weights:
            job.notes.not_observed("An update's gradients", "the optimizer has its own")

    def take_captured(self) -> list[weakref.ref[Optimizer]]:
        """The optimizers whose updates went into the CUDA graph that was just captured."""
        captured, self._captured = self._captured, []
        return captured

    def replayed_updates(self, replay: Run, optimizers: list[Optimizer]) -> Any:
        """A CUDA graph makes these updates, with no hook fired and no gradient to be seen first."""
        result = None
        for optimizer in optimizers:
            update = self.new_update(optimizer, self._enter(optimizer))
            if optimizer is optimizers[0]:
                result = replay()
            self._job.position.update = update.site
            self._backend.pause()
            self._check_replayed(update)
            self._job.position.update = None
            self._leave(update)
            self._backend.resume()
        return result

    def _check_replayed(self, update: Update) -> None:
        state_index = self._job.state_index
        if update.is_due_for_full_check:
            state = state_index.everything()
        else:
            state = state_index.parameters(update.optimizer) + state_index.busy_buffers()
        self._alarms.handle(self._checks.these(state, everything=True))

    def scaled_update(self, run: Run, scaler: GradScaler, optimizer: Optimizer) -> Any:
        job = self._job
        if not job.observing or self._scaled is not None:
            return run()
        job.registry.wake(scaler)
        optimizer = training.innermost(optimizer)
        site = self._enter(optimizer)
        with unobserved():
            tensors = names.scaler_tensors(scaler)
            scale = job.queue.scalars([tensors["scale"].reshape(()).clone()] if tensors else [])
        self._row.note_scale(scale)
        self._scaled, self._scaled_update, self._was_dropped = site, None, False
        try:
            result = run()
        finally:
            update, self._scaled, self._scaled_update = self._scaled_update, None, None
        skipped = update is None or update.skipped_itself
        job.scaler_skips.count(id(optimizer), site.moment, skipped)
        update = self.new_update(optimizer, site, is_skipped=skipped)
        if skipped:
            self._check_skipped(update, scale, scaler)
        self._leave(update, applied=not (skipped or self._was_dropped))
        return result

    def _check_skipped(self, update: Update, scale: Reading, scaler: GradScaler) -> None:
        """The gradients of a skipped update count if the scale collapses, or the loss was bad."""
        job = self._job
        self._alarms.handle_together(self._checks.pending())  # The loss may still be unread.
        with unobserved():
            job.queue.read()
        if self._alarms.incident.harms:
            self._alarms.handle(self._backend.check_gradients(update))
        elif harm.scale_collapses(sum(scale.values), scaler.get_backoff_factor()):
            since, alarm = job.scaler_skips.since, self._backend.check_gradients(update)
            skipping = since and Skipping(since, by_scaler=True)
            self._alarms.handle(alarm and replace(alarm, skipping=skipping))


def _is_a_dry_run(optimizer: Optimizer) -> bool:
    weights = parameters_of(optimizer)
    return bool(weights) and all(map(has_no_values, weights))


def _only_makes_state(optimizer: Optimizer) -> bool:
    """Whether its rates and gradients are all 0, as when a checkpoint needs its state made."""
    with unobserved():
        if any(group.get("lr", 1) for group in optimizer.param_groups):
            return False
        gradients = (p.grad for p in parameters_of(optimizer) if p.grad is not None)
        return not any(part.any() for gradient in gradients for part in dense_parts(gradient))
