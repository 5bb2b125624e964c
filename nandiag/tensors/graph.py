"""Walk the autograd graph before a backward pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

# Under any dispatch mode, these nodes take another formula: the first three then make 0 × Inf
# where plain torch does not, and the others round differently.
OBSERVER_SENSITIVE = frozenset(
    {
        "MaxBackward1",
        "MinBackward1",
        "MedianBackward0",
        "NanmedianBackward0",
        "ProdBackward0",
        "ProdBackward1",
        "CumprodBackward0",
    }
)
# The ops that make those nodes.
OBSERVER_SENSITIVE_OPS = frozenset({"max", "min", "median", "nanmedian", "prod", "cumprod"})


def nodes(roots: Sequence[Any]) -> Iterator[tuple[Any, int]]:
    """Each node once, with the number of its outputs."""
    return below(first_nodes(roots))


def first_nodes(roots: Sequence[Any]) -> list[Any]:
    return [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]


def below(first: Sequence[Any]) -> Iterator[tuple[Any, int]]:
    todo = list(first)
    seen: set[Any] = {None}
    while todo:
        node = todo.pop()
        if node not in seen:
            seen.add(node)
            edges = node.next_functions
            yield node, len(edges)
            todo += [following for following, _ in edges]


def leaves(roots: Sequence[Any]) -> list[Tensor]:
    return [node.variable for node, _ in nodes(roots) if hasattr(node, "variable")]
