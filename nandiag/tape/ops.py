"""A tape: ATen calls on numbered storages, and the places where harm is checked."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nandiag.diagnosis import Event, Kind, Reached, Sample
from nandiag.tape.operators import flatten
from nandiag.tape.provenance import Nature


class TensorRef(NamedTuple):
    storage: int
    dtype: torch.dtype
    offset: int
    size: tuple[int, ...]
    stride: tuple[int, ...]
    bits: tuple[bool, bool] | None = None

    @property
    def end(self) -> int:
        """The number of elements that its storage must have."""
        length = extent(self.size, self.stride)
        return length and self.offset + length


@dataclass(eq=False)
class Op:
    name: str
    args: list[Any]  # With a View for each tensor.
    kwargs: dict[str, Any]
    written: list[TensorRef]
    results: list[TensorRef | None]
    site: Event
    rng: Tensor | None = None
    forward: int | None = None  # In backward: the entry that made the autograd node.
    optimizer: str | None = None
    garbage: bool = False  # It left memory uninitialised, and a NaN in that did the harm.

    @functools.cached_property
    def reads(self) -> list[TensorRef]:
        return [v for v in flatten([*self.args, *self.kwargs.values()]) if isinstance(v, TensorRef)]

    @property
    def outputs(self) -> list[TensorRef]:
        return self.written + [view for view in self.results if view is not None]


@dataclass(eq=False)
class Check:
    """Non-finite values in these tensors are harm."""

    reached: Reached
    tensors: list[tuple[str, TensorRef]]
    site: Event
    only: Kind | None = None

    @property
    def reads(self) -> list[TensorRef]:
        return [view for _, view in self.tensors]

    @property
    def outputs(self) -> list[TensorRef]:
        return []


@dataclass(frozen=True)
class Carried:
    """The story of non-finite values that were already in a leaf when the tape read it."""

    view: TensorRef
    origin: Event
    nature: Nature
    first_nan: Event | None = None
    dated: bool = True  # False for data that no model has taken in yet.
    rivals: int = 0  # Other births that may own these values.
    made_by: int | None = None  # The entry that made them, if an op that is on no tape lay between.


@dataclass(eq=False)
class Leaf:
    """A storage that the tape reads from outside."""

    data: Tensor  # One dimension.
    arrival: Event  # What to say of non-finite values in it that nothing else explains.
    literal: bool = False  # A number that the script wrote.
    carried: list[Carried] = field(default_factory=list)
    sample: Sample | None = None


@dataclass(eq=False)
class Tape:
    entries: list[Op | Check]
    leaves: dict[int, Leaf]
    devices: dict[int, str]  # By storage.
    batch_size: int | None = None
    dataset_indices: tuple[int, ...] = ()
    input_shapes: tuple[tuple[int, ...], ...] = ()
    scale_collapsed: bool = False
    reproduced: bool = False  # It did the harm again when it was tried, as it was captured.

    def views(self) -> Iterator[TensorRef]:
        for entry in self.entries:
            yield from entry.reads
            yield from entry.outputs

    @functools.cached_property
    def last_use(self) -> dict[int, int]:
        pairs = enumerate(self.entries)
        return {view.storage: i for i, entry in pairs for view in entry.reads + entry.outputs}


def extent(size: Any, stride: Any) -> int:
    """How many elements lie between a view's first and last, both included."""
    return 0 if 0 in size else 1 + sum((count - 1) * step for count, step in zip(size, stride))
