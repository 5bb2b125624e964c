"""Backward passes: the loss is checked as one begins."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from nandiag.checks.incident import Alarm
from nandiag.checks.state import StateChecks
from nandiag.compat.hooks.training import Run
from nandiag.compat.tensors import dense_parts, has_no_values, inside_transform, unobserved
from nandiag.history.run_history import RunHistory
from nandiag.job.job import Job
from nandiag.job.position import Site
from nandiag.loop.alarms import Alarms
from nandiag.loop.backend import Backend
from nandiag.loop.idle_optimizer import IdleOptimizer
from nandiag.loop.policy import Policy
from nandiag.loop.script_skips import ScriptSkips
from nandiag.loop.steps import Steps
from nandiag.tensors import graph
from nandiag.tensors.containers import Named, named_floats, tensors_in
from nandiag.tensors.scalars import Reading

_MOST_SCALED = 16


class BackwardPasses:
    """Listens to autograd's engine. Without an optimizer, each pass ends a step."""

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
    ) -> None:
        self._policy = policy
        self._job, self._checks, self._alarms, self._steps = job, checks, alarms, steps
        self._history, self._backend, self._script_skips = history, backend, script_skips
        self._returned: list[Named] = []  # By the latest `autograd.grad`, if they were not finite.
        self._idle_optimizer = IdleOptimizer(job)
        self._scaled: list[Any] = []
        self._overflowed: Reading | None = None

    def loss_scaled(self, loss: Any) -> None:
        if self._job.observing:
            self._scaled = [*self._scaled[-_MOST_SCALED:], loss]

    def backward(
        self, run: Run, roots: Sequence[Any], inputs: Sequence[Any], accumulates: bool, last: bool
    ) -> Any:
        """`accumulates` is false for `autograd.grad`, and `last` for `create_graph=True`."""
        job = self._job
        if not job.observing or self._is_a_dry_run(roots):
            return run()
        position, counter = job.position, job.counter
        outermost = position.backward is None  # Reentrant checkpointing runs a pass inside a pass.
        if outermost:
            counter.has_seen_autograd = True
            was_ever_stepped = counter.now.updates or counter.has_begun_an_update
            if counter.has_optimizer and not was_ever_stepped:
                self._idle_optimizer.backward_begins()
            if not counter.has_optimizer:
                self._find_trained_tensors(roots)
            job.threads.note_training()
            job.bad_reads.training_goes_on()
            self._steps.before_work()
            self._steps.start(model=False)
            if accumulates or last:
                counter.backward_begins()
                self._policy.on_backward(roots, inputs if accumulates else ())
                self._alarms.agreement.backward_begins()
        site = job.here("backward")
        if not outermost:
            return self._backend.backward(lambda: position.beneath(site.stack, run), roots)
        scaled = bool(self._scaled)
        try:
            alarm = self._check_loss(roots, accumulates, site)
        except Exception as error:
            job.notes.step_aside("A loss", error)
        else:
            self._alarms.handle(alarm)
        position.backward = site
        try:
            with self._script_skips.during_backward(roots):
                result = self._backend.backward(lambda: position.beneath(site.stack, run), roots)
        finally:
            position.backward = None
        # A generator may be trained through a discriminator that is in evaluation mode.
        is_evaluation = job.forward_pass.is_evaluation and not counter.awaits_an_update
        if accumulates or last:
            job.forward_pass.begin_anew()
        try:
            if not counter.has_optimizer and last:
                self._note_returned(() if accumulates else result)
            if accumulates:
                self._overflowed = None
            elif scaled and not last:
                self._note_overflow(result)
        except Exception as error:
            job.notes.step_aside("A gradient", error)
        if self._checks.harm_checker.tolerated:
            self._alarms.handle(self._checks.in_use("parameter", site))
        if accumulates or last:
            self._count(site, accumulates, is_evaluation)
        return result

    def _is_a_dry_run(self, roots: Sequence[Any]) -> bool:
        if not (roots and all(map(has_no_values, roots))):
            return False
        self._job.forward_pass.begin_anew()
        return True

    def _count(self, site: Site, accumulates: bool, is_evaluation: bool) -> None:
        """Count a pass that has ended. Without an optimizer, it ends the step."""
        job = self._job
        position, counter = job.position, job.counter
        job.position.context.note_backward()
        ends_step = not counter.has_optimizer and (accumulates or not counter.now.backwards)
        if ends_step:
            self._before_update_by_hand()
        counter.backward_ended(accumulates)
        if accumulates or ends_step:
            position.trailing = site
        if ends_step:
            self._history.step_ended(self._backend.data_read)
            self._steps.end()
        elif accumulates and not is_evaluation:
            self._script_skips.backward_ended(site)
            if not counter.now.updates:
                self._idle_optimizer.backward_ended()

    def _note_returned(self, gradients: Sequence[Tensor | None]) -> None:
        queue = self._job.queue
        with unobserved():
            named = [("gradient", tensor) for _, tensor in named_floats(gradients)]
            reading = queue.norms([tensor for _, tensor in named])
            queue.read()
        self._returned = [] if reading.finite else named

    def unapplied_gradients(self) -> Alarm | None:
        """Check the last gradients of a script that has ended without writing any weight."""
        site = self._job.position.trailing
        if site is None or self._backend.writes.wrote_parameters():
            return None
        if self._returned and self._checks.harm_checker.is_tested(site.stack):
            return None
        return self.check_gradients(site)

    def check_gradients(self, site: Site) -> Alarm | None:
        """Check every weight's gradient, and those that `autograd.grad` has returned."""
        job = self._job
        with unobserved():
            weights = [tracked.tensor for tracked in job.registry.parameters()]
            named = job.state_index.gradients(weights)[0] + self._returned
            self._checks.harm_checker.values("gradient", named, site)
        return self._checks.pending()

    def _note_overflow(self, gradients: Sequence[Tensor | None]) -> None:
        """A gradient penalty puts scaled gradients into the loss: their overflow is no harm."""
        with unobserved():
            flags = [~tensor.isfinite().all() for _, tensor in named_floats(gradients)]
            self._overflowed = self._job.queue.scalars([flag.float() for flag in flags])

    def _find_trained_tensors(self, roots: Sequence[Any]) -> None:
        job = self._job
        counter = job.counter
        count = counter.now.backwards + counter.now.grads + 1
        if count.bit_count() != 1 or inside_transform():
            return
        if count <= 4:
            job.search()
        if not counter.has_optimizer:
            with unobserved():
                job.registry.add_loose(graph.leaves(roots))

    def _check_loss(self, roots: Sequence[Any], accumulates: bool, site: Site) -> Alarm | None:
        """Check what is differentiated. Under GradScaler, the loss counts as it was unscaled."""
        job, row = self._job, self._history.curves.row
        losses, self._scaled = self._scaled or list(roots), []
        value = self._finite_number(losses[0]) if len(losses) == 1 and accumulates else None
        if value is not None:
            row.loss = value
            return None
        if job.forward_pass.trains and job.forward_pass.on_unwritten_memory:
            return None  # It infers shapes. Gradients that an update applies are still checked.
        if job.forward_pass.is_empty:
            self._warn_if_nan(losses, site)
            return None
        later = not self._backend.checks_at_once
        with unobserved():
            tensors = list(tensors_in(losses))
            scalar = all(tensor.numel() == 1 for tensor in tensors)
            is_a_loss = scalar or accumulates  # Unlike an output of which a Jacobian is taken.
            if tensors and is_a_loss:
                job.saw_device(tensors[0].device)
                named = [("loss", part) for tensor in tensors for part in dense_parts(tensor)]
                reading = self._checks.harm_checker.values(
                    "loss", named, site, self._overflowed, later, scalar
                )
                is_the_steps_own = accumulates or row.loss is None
                if scalar and is_the_steps_own:
                    row.loss = reading
        return None if later else self._checks.pending()

    def _warn_if_nan(self, losses: Sequence[Any], site: Site) -> None:
        """The mean over an empty batch is NaN. Its gradients are checked like any others."""
        job = self._job
        with unobserved():
            reading = job.queue.norms([tensor for _, tensor in named_floats(losses)])
        warn = functools.partial(job.notes.warn, site, "A batch had no rows, so its loss was NaN")
        self._checks.harm_checker.await_reading(reading, warn)

    def _finite_number(self, loss: Any) -> float | None:
        """The usual loss on the CPU, one finite number, needs no more than reading."""
        job = self._job
        if type(loss) is not Tensor or inside_transform():
            return None
        is_one_real_number = not (loss.dim() or loss.is_complex())
        if not is_one_real_number or job.queue.is_remote(loss):
            return None
        job.saw_device(loss.device)
        value = self._backend.read_number(loss)
        return value if math.isfinite(value) else None

    def _before_update_by_hand(self) -> None:
        """Bad gradients are no harm until the script applies them, which only its writes show."""
        job = self._job
        parameters = job.position.context.weights = job.registry.parameters()
        with unobserved():
            named, layers = job.state_index.gradients([tracked.tensor for tracked in parameters])
            reading = job.queue.norms([tensor for _, tensor in named])
            job.queue.read()
        self._history.curves.row.note_gradients(layers, reading)
        if not reading.finite:
            self._backend.expect_harm()
        self._steps.check_state()
