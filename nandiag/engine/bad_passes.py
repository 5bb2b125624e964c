"""Tell which updates use the gradients of a backward pass whose loss was not finite."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from nandiag.compat import names
from nandiag.job.counter import Moment
from nandiag.job.job import Job
from nandiag.models.registry import parameters_of
from nandiag.tensors import graph

_MOST_GRAPHS = 64


class BadPasses:
    """Numbers the backward passes, and knows for each optimizer which were bad, used or cleared."""

    def __init__(self, job: Job) -> None:
        self.clearings = 0  # How often the script cleared gradients that no update had used.
        self._job = job
        self._bad: dict[int, int] = {}  # By optimizer: the latest bad pass that reached it,
        self._spent: dict[int, int] = {}  # and how many passes it has used or has had cleared.
        self._latest_spent = 0
        # The first nodes and the `inputs` of the passes whose loss may still be unread.
        self._graphs: dict[int, tuple[list[Any], set[int]]] = {}

    def note_backward(self, roots: Sequence[Any], inputs: Sequence[Any]) -> None:
        """With several optimizers, keep the pass's graph. It holds no tensors once it has run."""
        if self._job.state_index.optimizer_count <= 1:
            return
        for optimizer in self._job.registry.optimizers:
            if all(weight.grad is None for weight in parameters_of(optimizer)):  # Cleared by hand.
                self._spent[_key(optimizer)] = self._job.counter.now.passes
        if len(self._graphs) < _MOST_GRAPHS:
            self._graphs[self._job.counter.now.passes] = (
                graph.first_nodes(roots),
                set(map(id, inputs)),
            )

    def note_bad(self, moment: Moment) -> None:
        first_nodes, inputs = self._graphs.get(moment.passes, ([], set()))
        leaves = (
            node.variable for node, _ in graph.below(first_nodes) if hasattr(node, "variable")
        )
        reached = [leaf for leaf in leaves if not inputs or id(leaf) in inputs]
        # FSDP's graph ends in other tensors than the optimizer's.
        for optimizer in self._owners(reached) or self._job.registry.optimizers:
            self._bad[_key(optimizer)] = max(self._bad.get(_key(optimizer), -1), moment.passes)

    def note_cleared(self, owner: Optimizer | nn.Module) -> None:
        self.clearings += self._job.counter.now.passes > self._latest_spent
        if isinstance(owner, Optimizer):
            self._spend([owner])
        elif self._job.state_index.optimizer_count > 1:
            self._spend(self._owners(list(names.weights_in(owner))))
        else:
            self._spend(self._job.registry.optimizers)

    def note_update(self, optimizer: Optimizer) -> None:
        self._spend([optimizer])
        self._graphs.clear()

    def is_used_by(self, optimizer: Optimizer) -> bool:
        """Whether its update would use the gradients of a bad loss, if it began now."""
        return self._bad.get(_key(optimizer), -1) >= self._spent.get(_key(optimizer), 0)

    def _spend(self, optimizers: list[Optimizer]) -> None:
        self._latest_spent = self._job.counter.now.passes
        self._spent |= dict.fromkeys(map(_key, optimizers), self._latest_spent)

    def _owners(self, weights: list[Any]) -> list[Optimizer]:
        wanted = set(map(id, weights))
        optimizers = self._job.registry.optimizers
        return [own for own in optimizers if not wanted.isdisjoint(map(id, parameters_of(own)))]


def _key(optimizer: Optimizer) -> int:
    """A key that is the same for an optimizer and for a wrapper around it."""
    return id(optimizer.param_groups)
