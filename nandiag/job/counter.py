"""The step counter."""

from __future__ import annotations

import copy
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal, NamedTuple

Rule = Literal["optimizer updates", "backward passes", "model calls"]


@dataclass(eq=False)
class Round:
    """The work that leads to one optimizer's update. Its step is settled as that begins."""

    step: int
    # The number of backward passes after which the script dropped this update, if it did. We learn
    # of that late, so what came after those passes belongs to the next step.
    skipped_after: int | None = None


class Moment(NamedTuple):
    """A point in the run, counted by every rule, since only the whole run tells which applies."""

    round: Round
    updates: int  # Single optimizer updates so far.
    backwards: int
    grads: int  # Calls of `autograd.grad`, which stand in if `backward` is never called.
    calls: int

    @property
    def passes(self) -> int:
        return self.backwards + self.grads


class _Updated(NamedTuple):
    """Where the count stood at the latest update."""

    work: tuple[int, int, int]  # The numbers of backward passes and model calls.
    step: int
    optimizers: set[Hashable]  # Those that had updated in that step.


class StepCounter:
    """Counts updates, backward passes and model calls, and says which of them are steps."""

    def __init__(self) -> None:
        self.now = Moment(Round(0), 0, 0, 0, 0)
        self.has_optimizer = self.has_begun_an_update = False
        # Up to this many model calls count as preparation, since training is yet to come.
        self.calls_before_training = 0
        self._is_optimizer_idle = False
        self.has_seen_autograd = False  # Also a pass that is not counted, as in `torch.func.grad`.
        self._has_backward = False  # A pass has begun, though it may not have been counted yet.
        self._updated: set[Hashable] = set()  # The optimizers that have updated in this step.
        self._stepped: set[Hashable] = set()  # Those that made up the step before.
        self.calls = 0
        self.shares_passes = False  # Several optimizers have updated from one backward pass.
        self._latest: _Updated | None = None

    @property
    def rule(self) -> Rule:
        if self.has_optimizer:
            return "optimizer updates"
        return "backward passes" if self._has_backward else "model calls"

    @property
    def unsettled(self) -> bool:
        """Whether the next update may yet show that the present work belongs to the next step."""
        return bool(self._updated)

    @property
    def awaits_an_update(self) -> bool:
        """Whether only some of the optimizers of the step before have updated in this one."""
        return bool(self._updated and self._stepped - self._updated)

    def step(self, moment: Moment) -> int:
        if self.has_optimizer:
            skipped_after = moment.round.skipped_after
            return moment.round.step + (
                skipped_after is not None and moment.passes >= skipped_after
            )
        if self.now.backwards:
            return moment.backwards
        return moment.grads if self._has_backward else self._as_steps(moment.calls)

    def _as_steps(self, calls: int) -> int:
        return calls if self.calls >= self.calls_before_training else 0

    @property
    def completed(self) -> int:
        if self.has_optimizer:
            return self.now.round.step + bool(self._updated)
        return self._as_steps(self.calls) if self.rule == "model calls" else self.step(self.now)

    def reached(self, limit: int) -> bool:
        """Whether the work about to begin certainly belongs to step `limit` or a later one."""
        return (self.completed if self.rule == "model calls" else self.step(self.now)) >= limit

    def found_optimizer(self) -> None:
        self.has_optimizer = not self._is_optimizer_idle

    def optimizer_is_idle(self) -> None:
        """Count backward passes, unless an optimizer does make an update after all."""
        self.has_optimizer, self._is_optimizer_idle = False, True

    def training_never_came(self) -> None:
        """At the end of a run, count what did happen: an optimizer that never stepped is none."""
        self.has_optimizer &= bool(self.now.updates)
        self.calls_before_training = 0

    @property
    def has_passes_for_an_update(self) -> bool:
        """Whether there was a backward pass since the latest update."""
        return self.now.passes > (sum(self._latest.work[:2]) if self._latest else 0)

    def model_begins(self) -> None:
        now = self.now
        self.now = Moment(now.round, now.updates, now.backwards, now.grads, self.calls)

    def model_ended(self) -> None:
        self.calls += 1

    def backward_begins(self) -> None:
        self._has_backward = True

    def backward_ended(self, accumulates: bool) -> None:
        now = self.now
        backwards, grads = now.backwards + accumulates, now.grads + (not accumulates)
        self.now = Moment(now.round, now.updates, backwards, grads, now.calls)

    def update_begins(
        self, optimizer: Hashable, is_new: bool, has_closure: bool, has_other_weights: bool = False
    ) -> None:
        """An optimizer that `is_new` was made since the last update, as for a new fold.

        It begins a new step, unless it uses the same gradients, as with one for each parameter.
        One that `has_other_weights` than just now is making its update in parts, as under ZeRO.
        """
        self.has_optimizer = self.has_begun_an_update = True
        self._is_optimizer_idle = False
        latest = self._latest
        follows_at_once = latest and latest.work == self._work and not has_closure
        is_another_part = latest and (has_other_weights or optimizer not in latest.optimizers)
        shares_a_pass = follows_at_once and is_another_part
        if latest and shares_a_pass:
            self.shares_passes = True
            self.now.round.step = latest.step
            self._updated = latest.optimizers
        elif is_new or optimizer in self._updated:
            self._close_step()

    @property
    def _work(self) -> tuple[int, int, int]:
        return self.now.backwards, self.now.grads, self.calls

    def has_updated(self, optimizer: Hashable) -> bool:
        """In the present step."""
        return optimizer in self._updated

    def update_was_skipped(self, optimizer: Hashable, optimizers: int) -> None:
        """The script has dropped the gradients of the backward passes so far, for this update."""
        before = self.now
        self.update_ended(optimizer, optimizers)
        if self.now.round.step > before.round.step:
            before.round.skipped_after = before.passes

    def _close_step(self) -> None:
        """The optimizers that have not updated are not going to in this step."""
        if self._updated:
            self.now.round.step += 1
            self._stepped, self._updated = self._updated, set()

    def no_update_follows(self) -> None:
        """Settle the last step: it was over if the optimizers of the one before have updated."""
        has_gone_on = self._latest is not None and self._latest.work != self._work
        have_all_updated = self._stepped and self._stepped <= self._updated
        if has_gone_on and have_all_updated:
            self._close_step()

    def update_ended(self, optimizer: Hashable, optimizers: int) -> None:
        now = self.now
        self._updated.add(optimizer)
        self._latest = _Updated(self._work, now.round.step, self._updated)
        complete = len(self._updated) >= optimizers
        if complete:
            self._stepped, self._updated = self._updated, set()
        following = Round(now.round.step + complete)
        self.now = Moment(following, now.updates + 1, now.backwards, now.grads, now.calls)

    def jump(self, moment: Moment) -> None:
        """Go on counting from a recorded moment."""
        self.now = moment._replace(round=copy.copy(moment.round))
        self._has_backward = bool(moment.passes)
        self.calls, self._latest = moment.calls, None

    def next_step(self) -> Moment:
        """A moment in the step after the present one."""
        now = self.now
        following = Round(now.round.step + 1)
        return Moment(following, now.updates + 1, now.backwards + 1, now.grads, self.calls)

    def copy(self) -> StepCounter:
        """A counter that stands where this one does, and goes on without it."""
        other = StepCounter()
        other.has_optimizer, other._is_optimizer_idle = self.has_optimizer, self._is_optimizer_idle
        other.jump(self.now)
        return other
