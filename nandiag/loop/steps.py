"""The step counter."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal, NamedTuple

Rule = Literal["optimizer updates", "backward passes", "model calls"]


@dataclass(eq=False)
class Round:
    """The work that leads to one optimizer's update. Its step is settled as that begins."""

    step: int


class Moment(NamedTuple):
    """A point in the run, counted by every rule, since only the whole run tells which applies."""

    round: Round
    updates: int  # Single optimizer updates so far.
    backwards: int
    grads: int  # Calls of `autograd.grad`, which stand in if `backward` is never called.
    calls: int


class StepCounter:
    """Counts updates, backward passes and model calls, and says which of them are steps."""

    def __init__(self) -> None:
        self.now = Moment(Round(0), 0, 0, 0, 0)
        self.has_optimizer = False
        self._updated: set[Hashable] = set()  # The optimizers that have updated in this step.
        self.calls = 0

    @property
    def rule(self) -> Rule:
        if self.has_optimizer:
            return "optimizer updates"
        return "backward passes" if self.now.backwards or self.now.grads else "model calls"

    @property
    def unsettled(self) -> bool:
        """Whether the next update may yet show that the present work belongs to the next step."""
        return bool(self._updated)

    def step(self, moment: Moment) -> int:
        if self.has_optimizer:
            return moment.round.step
        if self.now.backwards:
            return moment.backwards
        return moment.grads if self.now.grads else moment.calls

    @property
    def completed(self) -> int:
        if self.has_optimizer:
            return self.now.round.step + bool(self._updated)
        return self.calls if self.rule == "model calls" else self.step(self.now)

    def reached(self, limit: int) -> bool:
        """Whether the work about to begin certainly belongs to step `limit` or a later one."""
        return (self.calls if self.rule == "model calls" else self.step(self.now)) >= limit

    def found_optimizer(self) -> None:
        self.has_optimizer = True

    def disregard_idle_optimizers(self) -> None:
        """At the end of a run, an optimizer that never stepped counts nothing."""
        self.has_optimizer &= bool(self.now.updates)

    def model_begins(self) -> None:
        now = self.now
        self.now = Moment(now.round, now.updates, now.backwards, now.grads, self.calls)

    def model_ended(self) -> None:
        self.calls += 1

    def backward_ended(self, accumulates: bool) -> None:
        now = self.now
        backwards, grads = now.backwards + accumulates, now.grads + (not accumulates)
        self.now = Moment(now.round, now.updates, backwards, grads, now.calls)

    def update_begins(self, optimizer: Hashable) -> None:
        self.has_optimizer = True
        if optimizer in self._updated:
            self.close_step()

    def close_step(self) -> None:
        """The optimizers that have not updated are not going to in this step."""
        if self._updated:
            self.now.round.step += 1
            self._updated.clear()

    def update_ended(self, optimizer: Hashable, optimizers: int) -> None:
        now = self.now
        self._updated.add(optimizer)
        complete = len(self._updated) >= optimizers
        if complete:
            self._updated.clear()
        following = Round(now.round.step + complete)
        self.now = Moment(following, now.updates + 1, now.backwards, now.grads, now.calls)

    def jump(self, moment: Moment) -> None:
        """Go on counting from a recorded moment."""
        self.now = moment
        self.calls = moment.calls
