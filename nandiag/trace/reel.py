"""Keeps the last few segments of the record runnable, within a bound on memory."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage

from nandiag.observe.journal import Page
from nandiag.observe.position import Site
from nandiag.trace.record import Check, Leaf, Ref, Segment, Slot

COPY_BUDGET = 128 << 20  # Bytes of overwritten state to keep before forgetting the earlier ops.
_COPY_LIMIT = 2 << 30  # Past this, a leaf is lost rather than copied.
_MOST_SEGMENTS = 8


class Reel:
    def __init__(self, page: Page) -> None:
        self.current = Segment(0, 0, page)
        self.segments = [self.current]
        self.held = False  # Harm was found: nothing more may be forgotten.

    def cut(self, page: Page, serial: int, keep_from: int | None, midway: bool = False) -> None:
        """Start a segment, and forget those that lie wholly before the op `keep_from`."""
        if self.held:
            return
        ends = [segment.first_serial for segment in self.segments[1:]] + [serial]
        kept = [
            s for s, end in zip(self.segments, ends) if keep_from is not None and end > keep_from
        ]
        while kept and (len(kept) >= _MOST_SEGMENTS or sum(s.copied for s in kept) > COPY_BUDGET):
            del kept[0]
        self.current = Segment(self.current.number + 1, serial, page, midway=midway)
        self.segments = [*kept, self.current]

    def touch(self, slot: Slot) -> None:
        """The current segment is about to use a storage that it has not seen."""
        leaf = slot.leaf() if slot.leaf else None
        if leaf is None:
            leaf = Leaf(slot.storage())
            slot.leaf = weakref.ref(leaf)
        self.current.leaves[slot, slot.generation] = leaf
        slot.segment = self.current.number

    def add_check(self, check: Check) -> None:
        for _, ref in check.refs:
            if ref.slot.segment != self.current.number and ref.generation == ref.slot.generation:
                self.touch(ref.slot)
        self.current.entries.append(check)

    def preserve(self, slot: Slot) -> None:
        """A storage is about to change: give the leaf that shares it a copy."""
        leaf = slot.leaf() if slot.leaf else None
        slot.leaf = None
        if leaf is None or leaf.storage is None:
            return
        leaf.taints = slot.taints
        size = leaf.storage.nbytes()
        if self.current.copied + size > _COPY_LIMIT and not self.held:
            leaf.storage = None
            return
        self.current.copied += size
        whole = as_bytes(leaf.storage)
        # After harm the rest of the update is kept, which the accelerator may have no room for.
        leaf.storage = (
            whole.to("cpu", copy=True) if self.held else whole.clone()
        ).untyped_storage()

    def hand_over(
        self, slots: list[Slot], copies: list[Tensor], size: int, site: Site | None
    ) -> None:
        """Like `disown`, for storages of which the caller has made the copies."""
        self.current.copied += size
        self.current.backups.append((slots, copies))
        for slot, copy in zip(slots, copies):
            if slot.leaf and (leaf := slot.leaf()):
                leaf.storage, leaf.taints = copy.untyped_storage(), ()
            slot.leaf, slot.site = None, site
            slot.generation += 1
            slot.born = slot.segment = -1

    def disown(self, slot: Slot, changes: bool = True) -> None:
        """From here on the storage is a new leaf: an op that is on no tape writes it."""
        if changes:
            self.preserve(slot)
        slot.generation += 1
        slot.born = slot.segment = -1


def as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def value_before(ref: Ref, segments: Iterable[Segment]) -> Tensor | None:
    """What a tensor held when the first of `segments` began, or None if it did not exist."""
    for segment in segments:
        for generation in range(max(0, ref.generation - 8), ref.generation + 1):
            leaf = segment.leaves.get((ref.slot, generation))
            if leaf and leaf.storage is not None:
                return ref.on(leaf.storage)
        for slots, copies in segment.backups:
            if ref.slot in slots:
                return ref.on(copies[slots.index(ref.slot)].untyped_storage())
        if ref.slot.born == segment.number:
            return None
    storage = ref.slot.storage()
    return None if storage is None else ref.on(storage)
