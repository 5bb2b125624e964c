"""Ops, the checks for harm between them, and the tape that stores both.

An op has one form. While the script runs, it refers to live storages and sites. Cutting a tape
swaps those for numbers and events.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Generic

from torch import Tensor

from nandiag.compat import schemas
from nandiag.diagnosis import Event, Kind, Reached, Sample, redated
from nandiag.harm import Nature
from nandiag.tape.operators import OpTraits, flatten, results
from nandiag.tape.provenance import Provenance, SiteT
from nandiag.tape.refs import StorageT, TensorRef


@dataclass(eq=False, slots=True)
class Op(Generic[StorageT, SiteT]):
    """One call of an ATen operator."""

    traits: OpTraits
    args: list[Any]  # With a TensorRef for each tensor.
    kwargs: dict[str, Any]
    reads: list[TensorRef[StorageT]]  # Every tensor argument.
    written: list[TensorRef[StorageT]]
    results: list[TensorRef[StorageT] | None]  # The returned values; None for all but new tensors.
    site: SiteT
    rng: Tensor | None = None
    serial: int = 0  # Its place among the ops of a live run.
    # A live site knows these by itself. An event does not.
    forward: int | None = None  # In backward: the entry that made the autograd node.
    optimizer: str | None = None
    garbage: bool = False  # It left memory uninitialised, and a NaN in that did the harm.

    @property
    def name(self) -> str:
        return self.traits.name

    @property
    def outputs(self) -> list[TensorRef[StorageT]]:
        return self.written + [ref for ref in self.results if ref is not None]

    @property
    def named(self) -> dict[str, Any]:
        """Its arguments by their names in the schema, with the defaults."""
        return schemas.by_name(self.traits.op, self.args, self.kwargs)

    def new_among(self, value: Any) -> list[Tensor | None]:
        """The new tensors in what a call of it returned. None stands for one that is missing."""
        returned = [item if isinstance(item, Tensor) else None for item in results(value)]
        returned += [None] * len(self.results)
        return [item for item, view in zip(returned, self.results) if view is not None]


def refs_among(args: list[Any], kwargs: dict[str, Any]) -> list[TensorRef]:
    """The tensor arguments of a stored op."""
    return [value for value in flatten([*args, *kwargs.values()]) if isinstance(value, TensorRef)]


@dataclass(eq=False)
class Check(Generic[StorageT, SiteT]):
    """A place where non-finite values in these tensors are harm."""

    reached: Reached
    tensors: list[tuple[str, TensorRef[StorageT]]]
    site: SiteT
    only: Kind | None = None
    # Where they came from, as far as a live run can tell. A tape finds that out by running.
    provenances: list[Provenance[StorageT, SiteT, Any]] = field(default_factory=list)

    @property
    def reads(self) -> list[TensorRef[StorageT]]:
        return [ref for _, ref in self.tensors]

    @property
    def outputs(self) -> list[TensorRef[StorageT]]:
        return []


@dataclass(frozen=True)
class Carried:
    """The story of non-finite values that were already in a leaf when the tape read it."""

    view: TensorRef
    origin: Event
    nature: Nature
    first_nan: Event | None = None
    dated: bool = True  # False for data that no model has taken in yet.
    rivals: int = 0  # Other origins that may own these values.
    made_by: int | None = None  # The entry that made them, if an op that is on no tape lay between.


@dataclass(eq=False)
class Leaf:
    """A storage that the tape reads from outside."""

    data: Tensor  # One dimension.
    arrival: Event  # What to say of non-finite values in it that nothing else explains.
    literal: bool = False  # A number that the script wrote.
    carried: list[Carried] = field(default_factory=list)
    sample: Sample | None = None
    trained: bool = False  # A weight that gets a gradient.
    from_model: bool = False  # An earlier output, such as a hidden state. It is not stored.


@dataclass(eq=False)
class Tape:
    """The ops that led to a check, and the values that they start from. It needs no script."""

    entries: list[Op | Check]
    leaves: dict[int, Leaf]
    devices: dict[int, str]  # By storage.
    batch_size: int | None = None
    dataset_indices: tuple[int, ...] = ()
    input_shapes: tuple[tuple[int, ...], ...] = ()
    scale_collapsed: bool = False
    reproduced: bool = False  # It did the harm again when it was tried, as it was captured.

    def op(self, entry: int) -> Op:
        """An entry that is known to be an op."""
        op = self.entries[entry]
        assert isinstance(op, Op)
        return op

    @property
    def is_on_the_cpu(self) -> bool:
        return set(self.devices.values()) <= {"cpu"}

    @functools.cached_property
    def overwritten(self) -> set[int]:
        """The storages that some op writes in place."""
        ops = (entry for entry in self.entries if isinstance(entry, Op))
        return {view.storage for op in ops for view in op.written}

    def views(self) -> Iterator[TensorRef]:
        for entry in self.entries:
            yield from entry.reads
            yield from entry.outputs

    def redate(self, old_step: int, new_step: int) -> None:
        for entry in self.entries:
            entry.site = redated(entry.site, old_step, new_step)
        for leaf in self.leaves.values():
            leaf.arrival = redated(leaf.arrival, old_step, new_step)

    @functools.cached_property
    def last_use(self) -> dict[int, int]:
        pairs = enumerate(self.entries)
        return {view.storage: i for i, entry in pairs for view in entry.reads + entry.outputs}
