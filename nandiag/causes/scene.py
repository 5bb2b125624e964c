"""What a rule gets to look at, and what it answers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from nandiag.diagnosis import Kind, Phase


@dataclass(frozen=True)
class Operation:
    """One ATen call with its real values."""

    op: str  # "aten.div.Tensor"
    arguments: dict[str, Any]  # By schema name, defaults included, as they were before the call.
    outputs: tuple[Tensor, ...]  # The arguments that it wrote, then the tensors that it made.
    phase: Phase
    grad_fn: str | None = None
    place: str = ""  # Such as " on line 41".
    # The op that last wrote each tensor argument, a few levels deep. Views are not ops here, so
    # an argument may have another shape than its producer's output. A list's item is "self[3]".
    producers: dict[str, Operation] = field(default_factory=dict)


@dataclass(frozen=True)
class Scene:
    """An op that made a NaN or Inf from finite values, or a NaN from an Inf."""

    operation: Operation
    output_index: int
    element: tuple[int, ...]  # An offending element of that output.
    kind: Kind
    forward: Operation | None = None  # In backward: the forward op that made the autograd node.
    optimizer: str | None = None  # Inside `optimizer.step`: the optimizer's class name.
    functions: tuple[str, ...] = ()  # The names of the Python functions on the stack.
    same_line: tuple[str, ...] = ()  # The tape's ops that the same line ran, by name.
    earlier_nodes: tuple[str, ...] = ()  # In backward: the autograd nodes that ran before this.
    scale_collapsed: bool = False  # GradScaler skipped every update until its scale fell below 1.

    @property
    def output(self) -> Tensor:
        return self.operation.outputs[self.output_index]


@dataclass(frozen=True)
class Explanation:
    cause: str  # Stable: programs match on it.
    why: str | None = None
    remedy: str | None = None
