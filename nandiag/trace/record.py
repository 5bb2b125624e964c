"""The record of a stretch of the run. It holds what the ops read from outside, no intermediates."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from nandiag.compat import names
from nandiag.diagnosis import Kind, Reached
from nandiag.loop.context import StepContext
from nandiag.loop.position import Site
from nandiag.tape.operators import OpTraits
from nandiag.tape.ops import extent

if TYPE_CHECKING:
    from nandiag.tape.provenance import Provenance


class StorageInfo:
    """What is known about one storage. It outlives the storage if the record mentions it."""

    __slots__ = (
        "__weakref__",
        "_storage",
        "born",
        "clean",
        "device",
        "generation",
        "leaf",
        "nature",
        "segment",
        "site",
        "taints",
        "writer",
        "written_by",
    )

    def __init__(self, storage: weakref.ref[UntypedStorage], device: torch.device) -> None:
        self._storage, self.device = storage, device
        self.born = -1  # The segment whose op made it.
        self.segment = -1  # The latest segment that knows its content.
        self.generation = 0  # Grows at each write that is on no tape.
        self.leaf: weakref.ref[LiveLeaf] | None = None  # A leaf that still shares its memory.
        self.site: Site | None = None  # Of the latest write.
        self.written_by = -1  # The serial of that write.
        self.writer: Kernel | None = None  # One that may have written it since it was checked.
        self.clean = False  # Every value in it is known to be finite.
        # A "literal" was made of one Python number; what is "given", of a list or an array.
        self.nature: Literal["literal", "given", "blank", "received"] | None = None
        self.taints: tuple[Taint, ...] = ()

    def is_alive(self) -> bool:
        return self._storage() is not None

    def storage(self) -> UntypedStorage | None:
        return names.revive(self._storage())


class LiveRef(NamedTuple):
    """A tensor, as a window on a storage."""

    slot: StorageInfo
    generation: int
    dtype: torch.dtype
    offset: int
    size: tuple[int, ...]
    stride: tuple[int, ...]
    bits: tuple[bool, bool] | None = None  # Lazily conjugated, lazily negated.

    @property
    def span(self) -> tuple[int, int]:
        """From its first byte to just past its last."""
        width = self.dtype.itemsize
        return self.offset * width, (self.offset + extent(self.size, self.stride)) * width

    @property
    def numel(self) -> int:
        return torch.Size(self.size).numel()

    def on(self, storage: UntypedStorage) -> Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.size, self.stride)


class Kernel(NamedTuple):
    """Code that reads and writes tensors without any op showing it."""

    name: str
    site: Site
    reads: list[LiveRef]


class Taint(NamedTuple):
    """Part of a storage holds non-finite values that came by these chains."""

    ref: LiveRef
    chains: tuple[Provenance, ...]


class LiveLeaf:
    """A storage that a segment reads from outside: shared until just before it is overwritten."""

    __slots__ = ("__weakref__", "storage", "taints")

    def __init__(self, storage: UntypedStorage | None) -> None:
        self.storage = storage  # None once it is lost.
        self.taints: tuple[Taint, ...] | None = None  # As they were, once it has been copied.


class LiveOp(NamedTuple):
    serial: int
    traits: OpTraits
    args: list[Any]  # With a Ref for each tensor.
    kwargs: dict[str, Any]
    reads: list[LiveRef]  # Every tensor argument.
    results: list[LiveRef | None]  # The returned values; None for all but new tensors.
    written: list[LiveRef]
    site: Site
    rng: Tensor | None


@dataclass(eq=False)
class LiveCheck:
    """A place where non-finite values in these tensors are harm."""

    reached: Reached
    refs: list[tuple[str, LiveRef]]
    site: Site
    only: Kind | None = None
    chains: tuple[Provenance, ...] = ()


@dataclass(eq=False)
class Segment:
    number: int
    first_serial: int
    context: StepContext
    entries: list[LiveOp | LiveCheck] = field(default_factory=list)
    leaves: dict[tuple[StorageInfo, int], LiveLeaf] = field(default_factory=dict)
    first_leaves: dict[StorageInfo, LiveLeaf] = field(
        default_factory=dict
    )  # Each storage's earliest.
    nonfinite: set[int] = field(default_factory=set)  # The serials of ops with such an output.
    has_hidden_write: bool = False  # A kernel made a tensor non-finite, and the tape lacks that.
    # What an update overwrote without an op on the tape.
    backups: list[tuple[list[StorageInfo], list[Tensor]]] = field(default_factory=list)
    copied: int = 0  # Bytes.
    midway: bool = False  # It begins inside an update, part of which is done and forgotten.
