"""Notice the updates that the script or its framework drops because of their gradients."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from nandiag import harm, libraries
from nandiag.checks.incident import Alarm
from nandiag.checks.state import StateChecks
from nandiag.compat import names
from nandiag.compat.tensors import dense_parts, unobserved
from nandiag.history.curves import HistoryRecorder
from nandiag.job.counter import Moment
from nandiag.job.job import Job
from nandiag.job.position import Site
from nandiag.job.skips import Skipping
from nandiag.loop.alarms import Alarms
from nandiag.loop.policy import Policy
from nandiag.models.registry import parameters_of
from nandiag.tensors import stats
from nandiag.tensors.containers import Named

_FIRST_STEP_PASSES = 64  # How many backward passes a step is taken to have, until one shows it.

_NOTHING = nullcontext()

Gradients = list[tuple[Tensor, Tensor]]  # Each with its parameter, which comes first.


class ScriptSkips:
    """No hook fires for such an update. It shows as bad gradients that are cleared unused.

    A healthy step pays only for a list of its gradients, which is dropped as its update begins.
    """

    def __init__(
        self,
        job: Job,
        checks: StateChecks,
        alarms: Alarms,
        curves: HistoryRecorder,
        policy: Policy,
    ) -> None:
        self._job, self._checks, self._alarms = job, checks, alarms
        self._curves, self._policy, self._skips = curves, policy, job.script_skips
        self._unused: list[tuple[Optimizer, Gradients]] = []  # As the latest pass left them.
        self._site: Site | None = None  # Of that pass, if no update has followed it.
        self._cleared: list[Optimizer] | None = None  # Since then: those whose gradients were bad.
        self._passes = self._bad_passes = 0  # Since the last update or skip.
        self._usual_passes = 0  # The most that an update has had.
        self._discards = self._steps_with_discards = 0  # Of finite gradients.
        self._scales: deque[float] = deque(maxlen=4 * harm.SKIPS_IN_A_ROW)
        self._caught: Gradients = []
        self._framework_skips = 0

    # The script's moves.

    def during_backward(self, roots: Sequence[Any]) -> AbstractContextManager[object]:
        if not self._skips.is_skipping:
            return _NOTHING
        self._note_scale(roots)
        scope = ExitStack()
        if self._is_taken_over:
            self._catch_gradients(scope)
        return scope

    def backward_ended(self, site: Site) -> None:
        """For a pass through a model in training."""
        self._site, self._passes = site, self._passes + 1
        self._unused = [(own, self._gradients(own)) for own in self._job.registry.optimizers]
        if self._skips.is_skipping or self._is_overdue:
            self._check_if_endless(site)

    def clearing(self, owner: Optimizer | nn.Module) -> None:
        """Some gradients are about to be cleared, perhaps in place."""
        if not self._job.observing:
            return
        self._policy.on_clearing(owner)
        if self._site:
            self._note_cleared()

    def work_begins(self) -> None:
        """A model call or a backward pass begins, so no update is going to use what is cleared."""
        site = self._site
        if site is None:
            return
        job = self._job
        skips = libraries.skipped_steps(job.registry.roots) if self._is_taken_over else 0
        if skips > self._framework_skips:
            self._framework_skips, self._cleared = skips, [own for own, _ in self._unused]
        elif any(weight.grad is None for _, own in self._unused for weight, _ in own[:1]):
            self._note_cleared()
        if self._cleared is None:
            return
        skipped, self._cleared, self._unused, self._site = self._cleared, None, [], None
        self._discards += not skipped
        if skipped and job.counter.shares_passes:  # One guard stands before all their updates.
            skipped = [o for o in job.registry.optimizers if not job.counter.has_updated(_key(o))]
        for optimizer in skipped:
            job.counter.update_begins(_key(optimizer), is_new=False, has_closure=False)
            self._alarms.report_harm()
            self._passes = self._bad_passes = 0
            self._skips.count(_key(optimizer), site.moment, skipped=True)
            self._policy.on_update(optimizer, applied=False)
            job.counter.update_was_skipped(_key(optimizer), job.state_index.optimizer_count)
            self._policy.on_progress(job.counter.completed)

    def update_begins(self) -> None:
        if self._site or self._passes:
            self._usual_passes = max(self._usual_passes, self._passes)
            self._steps_with_discards = self._steps_with_discards + 1 if self._discards else 0
            self._unused, self._caught, self._site, self._cleared = [], [], None, None
            self._passes = self._bad_passes = self._discards = 0

    def update_ended(self, optimizer: Optimizer, site: Site, skipped: bool) -> None:
        """`skipped`: its own `step` has left the weights alone."""
        self._skips.count(_key(optimizer), site.moment, skipped)
        if self._scales and not self._skips.is_skipping:
            self._scales.clear()

    def script_ended(self) -> None:
        """Bad gradients are harm if they have kept the last steps from being updated."""
        self.work_begins()
        if self._site and self._passes > self._usual_passes:
            for optimizer in [own for own, held in self._unused if self._are_bad(held)]:
                self._raise_alarm(optimizer, self._site, None)

    # What the gradients were like.

    @property
    def _is_overdue(self) -> bool:
        return self._passes > (self._usual_passes or _FIRST_STEP_PASSES)

    @property
    def _is_taken_over(self) -> bool:
        return libraries.takes_gradients(self._job.registry.roots)

    def _gradients(self, optimizer: Optimizer) -> Gradients:
        """An optimizer of master weights gets its gradients only as it updates."""
        found = [(p, grad) for p in parameters_of(optimizer) if (grad := p.grad) is not None]
        if found or self._job.state_index.optimizer_count > 1:
            return found
        weights = (tracked.tensor for tracked in self._job.registry.parameters())
        return self._caught or [(p, p.grad) for p in weights if p.grad is not None]

    def _catch_gradients(self, scope: ExitStack) -> None:
        """Keep the first bad gradient of a pass, which ZeRO would move into its own buffers."""
        self._caught = []

        def catch(weight: Tensor, gradient: Tensor) -> None:
            with unobserved():
                if not self._caught and any(map(stats.kind_of, dense_parts(gradient))):
                    self._caught = [(weight, gradient)]

        for weight in (tracked.tensor for tracked in self._job.registry.parameters()):
            if weight.requires_grad:
                hook = weight.register_hook(lambda gradient, own=weight: catch(own, gradient))
                scope.callback(hook.remove)

    def _note_cleared(self) -> None:
        """Some methods discard gradients in every step, as an adversarial attack does."""
        if self._cleared is not None:
            return
        if self._steps_with_discards > 1:
            self._cleared = []
            return
        alarm = self._checks.pending()  # The loss may still be unread.
        has_bad_loss = not math.isfinite(self._curves.row.latest_loss)
        self._cleared = [own for own, held in self._due() if self._are_bad(held) or has_bad_loss]
        for key in filter(self._job.counter.has_updated, map(_key, self._cleared)):
            self._job.counter.update_begins(key, is_new=False, has_closure=False)
        self._alarms.handle_together(alarm)
        if self._cleared:  # They may have leaked into state.
            self._alarms.handle(self._checks.state(site=self._site))

    def _due(self) -> list[tuple[Optimizer, Gradients]]:
        """The optimizers whose update the unused gradients were for.

        If all their weights have had this step's update, they were for the next step's.
        """
        has_updated = self._job.counter.has_updated
        done = [(own, held) for own, held in self._unused if held and has_updated(_key(own))]
        updated = {id(weight) for _, held in done for weight, _ in held}
        return [
            (own, held)
            for own, held in self._unused
            if any(id(weight) not in updated for weight, _ in held)
        ] or done

    def _are_bad(self, gradients: Gradients) -> bool:
        queue = self._job.queue
        with unobserved():
            parts = [part for _, gradient in gradients for part in dense_parts(gradient)]
            reading = queue.norms(parts)
            queue.read()
            suspects = (
                part for part, norm in zip(parts, reading.values) if not math.isfinite(norm)
            )
            return any(map(stats.kind_of, suspects))

    def _note_scale(self, roots: Sequence[Any]) -> None:
        scale = libraries.loss_scale(self._job.registry.roots)
        if scale is None and len(roots) == 1:
            scale = _factor_of(roots[0])
        if scale is not None and self._passes == 0:
            self._scales.append(scale)

    # When skipping is harm.

    def _check_if_endless(self, site: Site) -> None:
        """A script that has dropped nine updates in a row is going to drop this one too.

        One that never clears its bad gradients can't make any update again.
        """
        usual = self._usual_passes or _FIRST_STEP_PASSES
        bad_passes, self._bad_passes = self._bad_passes, 0
        for optimizer, gradients in self._unused:
            since, in_a_row = self._skips.run_of(_key(optimizer)) or (None, 0)
            is_endless = since is not None and harm.skips_are_harm(in_a_row + 1, [*self._scales])
            may_be_stuck = is_endless or self._is_overdue
            if not (may_be_stuck and self._are_bad(gradients)):
                continue
            self._bad_passes = bad_passes + 1
            if is_endless or self._bad_passes >= (harm.SKIPS_IN_A_ROW - 1) * usual:
                self._raise_alarm(optimizer, site, since)

    def _raise_alarm(self, optimizer: Optimizer, site: Site, since: Moment | None) -> None:
        self._alarms.handle(self._checks.pending())
        harm_checker, gradients = self._checks.harm_checker, self._gradients(optimizer)
        with unobserved():
            named: list[Named] = [
                (self._job.state_index.gradient_name(weight), part)
                for weight, gradient in gradients
                for part in dense_parts(gradient)
            ]
            harm_checker.values("gradient", named, site)
            harms = harm_checker.rule()
        if harms:
            skipping = since and Skipping(since, by_scaler=False)
            self._alarms.handle(Alarm(harms, skipping=skipping))
            self._alarms.report_harm()


def _factor_of(loss: Any) -> float | None:
    """The constant that it was last multiplied by, which may be a loss scale."""
    with unobserved():
        factor = names.factor_of(loss) if isinstance(loss, Tensor) else None
        is_computed = isinstance(factor, Tensor) and (factor.numel() != 1 or factor.requires_grad)
        return None if factor is None or is_computed else abs(float(factor))


def _key(optimizer: Optimizer) -> int:
    return id(optimizer.param_groups)
