"""What the tracer knows about each storage, and the live forms of ops and their origins."""

from __future__ import annotations

import weakref
from typing import Literal, NamedTuple

import torch
from torch import UntypedStorage

from nandiag.compat import names
from nandiag.job.counter import Moment
from nandiag.job.position import Site
from nandiag.tape.ops import Check, Op
from nandiag.tape.provenance import Origin, Provenance
from nandiag.tape.refs import TensorRef

# A "literal" was made of one Python number; what is "given", of a list or an array.
Source = Literal["literal", "given", "blank", "received"]


class StorageInfo:
    """What is known about one storage. It outlives the storage if the record mentions it."""

    __slots__ = (
        "__weakref__",
        "_storage",
        "clean",
        "device",
        "generation",
        "leaf",
        "made_in",
        "nature",
        "segment",
        "site",
        "taints",
        "writer",
        "written_by",
    )

    def __init__(self, storage: weakref.ref[UntypedStorage], device: torch.device) -> None:
        self._storage, self.device = storage, device
        self.made_in = -1  # The segment whose op made it.
        self.segment = -1  # The latest segment that knows its content.
        self.generation = 0  # Grows at each write that is on no tape.
        self.leaf: weakref.ref[LiveLeaf] | None = None  # A leaf that still shares its memory.
        self.site: Site | None = None  # Of the latest write.
        self.written_by = -1  # The serial of that write.
        self.writer: Kernel | None = None  # One that may have written it since it was checked.
        self.clean = False  # Every value in it is known to be finite.
        self.nature: Source | None = None  # Of values that no op computed.
        self.taints: tuple[Taint, ...] = ()

    def is_alive(self) -> bool:
        return self._storage() is not None

    def untyped(self) -> UntypedStorage | None:
        """The storage itself, unless it has been freed."""
        return names.revive(self._storage())

    # Its content.

    def note_received(self) -> None:
        self.nature, self.clean = "received", False

    def note_resized(self, serial: int) -> None:
        self.clean, self.writer, self.written_by = False, None, serial

    def note_finite(self) -> None:
        self.clean, self.nature = True, None

    def forget_values(self) -> None:
        self.clean, self.taints = False, ()

    # Its place in the record.

    def enter_segment(self, segment: int) -> LiveLeaf:
        """Note that this segment reads it, and return the leaf that it is read from."""
        leaf = self.leaf() if self.leaf else None
        if leaf is None:
            leaf = LiveLeaf(self.untyped())
            self.leaf = weakref.ref(leaf)
        self.segment = segment
        return leaf

    def detach_leaf(self) -> LiveLeaf | None:
        """Stop sharing its memory with a leaf, and return that leaf."""
        leaf, self.leaf = self.leaf() if self.leaf else None, None
        return leaf

    def next_generation(self) -> None:
        """Make it a new leaf to the ops that follow, since a write to it is on no tape."""
        self.generation += 1
        self.made_in = self.segment = -1


LiveRef = TensorRef[StorageInfo]
LiveOp = Op[StorageInfo, Site]
LiveCheck = Check[StorageInfo, Site]
LiveOrigin = Origin[StorageInfo, Site]
LiveProvenance = Provenance[StorageInfo, Site, Moment]


class Kernel(NamedTuple):
    """Code that reads and writes tensors without any op showing it."""

    name: str
    site: Site
    reads: list[LiveRef]


class Taint(NamedTuple):
    """Part of a storage holds non-finite values that came by these provenances."""

    ref: LiveRef
    provenances: tuple[LiveProvenance, ...]


class LiveLeaf:
    """A storage that a segment reads from outside: shared until just before it is overwritten."""

    __slots__ = ("__weakref__", "storage", "taints")

    def __init__(self, storage: UntypedStorage | None) -> None:
        self.storage = storage  # None once it is lost.
        self.taints: tuple[Taint, ...] | None = None  # As they were, once it has been copied.

    def hold(self, copy: UntypedStorage | None, taints: tuple[Taint, ...]) -> None:
        """Keep a copy in place of the script's storage. None if there was no room for one."""
        self.storage, self.taints = copy, taints
