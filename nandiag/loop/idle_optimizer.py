"""Notice an optimizer that is never going to step, so that backward passes count instead."""

from __future__ import annotations

import sys
from typing import cast

from torch import Tensor

from nandiag import frames
from nandiag.compat.tensors import is_dense, unobserved
from nandiag.job.job import Job
from nandiag.models.registry import parameters_of
from nandiag.source import loops
from nandiag.tensors import stats

_COMPARED_WEIGHTS, _LARGEST = 8, 1 << 20  # Tensors, and elements.


class IdleOptimizer:
    """Is told of the backward passes before the first update."""

    def __init__(self, job: Job) -> None:
        self._job = job
        # After the latest pass: a few weights, each with copies of itself and of its gradient.
        self._weights: list[tuple[Tensor, Tensor, Tensor]] = []

    def backward_ended(self) -> None:
        job = self._job
        with unobserved():
            trained = (p for o in job.registry.optimizers for p in parameters_of(o) if is_dense(p))
            small = [
                p
                for p in trained
                if p.grad is not None and is_dense(p.grad) and 0 < p.numel() <= _LARGEST
            ]
            smallest = sorted(small, key=Tensor.numel)[:_COMPARED_WEIGHTS]
            self._weights = [
                (p, p.detach().clone(), cast(Tensor, p.grad).clone()) for p in smallest
            ]

    def backward_begins(self) -> None:
        """It is idle if the weights have moved without it, or if nothing could make it step."""
        weights, self._weights = self._weights, []
        with unobserved():
            moved = sum(_was_updated(*entry) for entry in weights)
        is_second_pass = self._job.counter.now.backwards == 1
        cannot_step = is_second_pass and _is_never_stepped()
        if cannot_step or 2 * moved > len(weights):
            self._job.counter.optimizer_is_idle()


def _was_updated(weight: Tensor, before: Tensor, gradient: Tensor) -> bool:
    """Whether it has moved and its gradient is cleared, unlike in a step's micro-batches."""
    is_accumulating = weight.grad is not None and stats.same_values(weight.grad, gradient)
    return not (is_accumulating or stats.same_values(weight, before))


def _is_never_stepped() -> bool:
    """Whether the script drives its own loop, and calls no `step` anywhere."""
    stack = frames.capture(sys._getframe())
    calls = frames.readable(stack)
    caller = next((f for f in reversed(calls) if not frames.is_torch_file(f.file)), None)
    return caller is not None and caller.user and loops.never_calls_step(stack)
