"""Keeps the last few segments of the record runnable, within a bound on memory."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
from torch import Tensor, UntypedStorage

from nandiag.compat import accelerators
from nandiag.job.context import StepContext
from nandiag.job.position import Site
from nandiag.tape.ops import Check, Op
from nandiag.trace.record import LiveCheck, LiveLeaf, LiveOp, LiveRef, StorageInfo

COPY_BUDGET = 128 << 20  # Bytes of overwritten state to keep before forgetting the earlier ops.
_COPY_LIMIT = 2 << 30  # Past this, a leaf is lost rather than copied.
_MOST_SEGMENTS = 8
# Bytes of the step's own tensors that we may keep alive. On an accelerator it is an eighth of the
# memory that has always been free, between the first two.
_LEAST_ROOM, _MOST_ROOM = 8 << 20, 1 << 30
_HOST_ROOM = 2 << 30


@dataclass(eq=False)
class Segment:
    """A run of consecutive ops, usually one step's, with the tensors that they start from."""

    number: int
    first_serial: int
    context: StepContext
    entries: list[LiveOp | LiveCheck] = field(default_factory=list)
    leaves: dict[tuple[StorageInfo, int], LiveLeaf] = field(default_factory=dict)
    # Each storage's earliest leaf.
    first_leaves: dict[StorageInfo, LiveLeaf] = field(default_factory=dict)
    nonfinite: set[int] = field(default_factory=set)  # The serials of ops with such an output.
    has_hidden_write: bool = False  # A kernel made a tensor non-finite, and the tape lacks that.
    # What an update overwrote without an op on the tape.
    backups: list[tuple[list[StorageInfo], list[Tensor]]] = field(default_factory=list)
    copied: int = 0  # Bytes.
    midway: bool = False  # It begins inside an update, part of which is done and forgotten.


@dataclass
class _Stretch:
    """The ops of the current segment since its start, or since it last ran out of room."""

    began: int  # The serial of the op before them.
    first_entry: int
    # Their leaves that this step made: a custom op's result, say. The script may be done with them.
    results: list[tuple[StorageInfo, int]] = field(default_factory=list)
    bytes: int = 0
    copied: int = 0


class OpBuffer:
    """The record of the latest ops, with the tensors that they need to run again."""

    def __init__(self, context: StepContext, defer_on_cpu: bool = False) -> None:
        self.current = Segment(0, 0, context)
        self.segments = [self.current]
        self.frozen = False  # Harm was found: nothing more may be forgotten.
        self.is_full = False  # It keeps more than there is room for, until `release`.
        self.serial = 0  # The latest op's. Even, to leave a place for what each op brings in.
        self._context_began = 0
        self._trained_contexts = 0
        self._room: dict[torch.device, int] = {}  # The least so far.
        self._measured: set[torch.device] = set()  # In this context.
        self._defer_on_cpu = defer_on_cpu
        self._stretch = _Stretch(0, 0)
        self._on_host = 0  # Bytes that `release` has kept of the current segment.

    def next_serial(self) -> int:
        self.serial += 2
        return self.serial

    def has_room(self, device: torch.device, size: int) -> bool:
        """Whether we may keep `size` bytes of the script's tensors alive on this device."""
        if size <= _LEAST_ROOM:
            return True
        if device.type == "cpu" and not self._defer_on_cpu:
            return size <= _HOST_ROOM
        if self._trained_contexts < 2:  # Only the second step peaks with the optimizer's state.
            return False
        if device not in self._measured:
            self._measured.add(device)
            spare = accelerators.spare_bytes(device)
            self._room[device] = min(spare // 8, self._room.get(device, _MOST_ROOM))
        return size <= self._room[device]

    def cut(self, context: StepContext, keep_from: int | None, midway: bool = False) -> None:
        """Start a segment, and forget those that lie wholly before the op `keep_from`."""
        if self.frozen:
            return
        serial = self.serial
        ends = [segment.first_serial for segment in self.segments[1:]] + [serial]
        kept = [
            s for s, end in zip(self.segments, ends) if keep_from is not None and end > keep_from
        ]
        while len(kept) >= _MOST_SEGMENTS or sum(s.copied for s in kept) > COPY_BUDGET:
            del kept[0]
        if context is not self.current.context:
            self._context_began = serial
            self._trained_contexts += self.current.context.trains
            self._measured.clear()
        self._stretch, self._on_host, self.is_full = _Stretch(serial, 0), 0, False
        self.current = Segment(self.current.number + 1, serial, context, midway=midway)
        self.segments = [*kept, self.current]

    def touch(self, info: StorageInfo) -> None:
        """Make a leaf of a storage that the current segment is about to use for the first time."""
        segment = self.current
        leaf = info.enter_segment(segment.number)
        segment.leaves[info, info.generation] = leaf
        segment.first_leaves.setdefault(info, leaf)
        if info.written_by > self._context_began and leaf.storage is not None:
            stretch = self._stretch
            stretch.results.append((info, info.generation))
            stretch.bytes += leaf.storage.nbytes()
            self.is_full = not self.has_room(info.device, stretch.bytes)

    def release(self, living_origins: Iterable[int]) -> None:
        """Let go of the step's own tensors that the latest ops read, such as gathered weights.

        Those ops are forgotten, and the tape goes on from what they left. If they hold an origin
        whose value lives, or a harm, they stay, and their tensors move to the host.
        """
        segment, stretch = self.current, self._stretch
        entries = segment.entries[stretch.first_entry :]
        matters = any(serial > stretch.began for serial in living_origins) or any(
            isinstance(entry, Check) and entry.provenances for entry in entries
        )
        keep = matters and self._on_host <= _HOST_ROOM
        for info, generation in stretch.results:
            if keep:
                _move_to_host(segment.leaves[info, generation], info)
            elif segment.leaves.pop((info, generation), None) is segment.first_leaves.get(info):
                segment.first_leaves.pop(info, None)
            info.detach_leaf()
        if keep:
            self._on_host += stretch.bytes
        else:
            del segment.entries[stretch.first_entry :]
        segment.copied -= stretch.copied
        ops = (entry for entry in entries if isinstance(entry, Op))
        written = {ref.storage for op in ops for ref in op.outputs}
        for info in written.union(info for info, _ in stretch.results):
            self.disown(info, changes=False)
        self._stretch, self.is_full = _Stretch(self.serial, len(segment.entries)), False

    def add_check(self, check: LiveCheck) -> None:
        for _, ref in check.tensors:
            info = ref.storage
            if info.segment != self.current.number and ref.generation == info.generation:
                self.touch(info)
        self.current.entries.append(check)

    def freeze(self, undo: ExitStack) -> None:
        """Forget nothing until `undo` closes."""
        if not self.frozen:
            self.frozen = True
            undo.callback(setattr, self, "frozen", False)

    def begin_after_update(self, context: StepContext) -> None:
        """Give the current segment to this context, whose weights have since taken an update."""
        self.current.context, self.current.midway = context, True

    def preserve(self, info: StorageInfo) -> None:
        """Give the leaf that shares this storage a copy, before the storage changes."""
        leaf = info.detach_leaf()
        if leaf is None or leaf.storage is None:
            return
        size = leaf.storage.nbytes()
        if self.current.copied + size > _COPY_LIMIT and not self.frozen:
            leaf.hold(None, info.taints)
            return
        self.current.copied += size
        if info.written_by > self._context_began:
            self._stretch.copied += size
        whole = as_bytes(leaf.storage)
        # After harm the rest of the update is kept, which the accelerator may have no room for.
        copy = whole.to("cpu", copy=True) if self.frozen else whole.clone()
        leaf.hold(copy.untyped_storage(), info.taints)

    def hand_over(
        self, infos: list[StorageInfo], copies: list[Tensor] | None, size: int, site: Site | None
    ) -> None:
        """Like `disown`, for storages of which the caller has made the copies, or wants none."""
        if copies:
            self.current.copied += size
            self.current.backups.append((infos, copies))
        for index, info in enumerate(infos):
            if info.leaf and (leaf := info.detach_leaf()):
                leaf.hold(copies[index].untyped_storage() if copies else None, ())
            info.site = site
            info.next_generation()

    def disown(self, info: StorageInfo, changes: bool = True) -> None:
        """Make the storage a new leaf from here on, since an op that is on no tape writes it."""
        if changes:
            self.preserve(info)
        info.next_generation()


def _move_to_host(leaf: LiveLeaf, info: StorageInfo) -> None:
    if leaf.storage is not None:
        copy = as_bytes(leaf.storage).to("cpu", copy=True).untyped_storage()
        leaf.hold(copy, info.taints if leaf.taints is None else leaf.taints)


def as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def value_before(ref: LiveRef, segments: Iterable[Segment]) -> Tensor | None:
    """What a tensor held when the first of `segments` began, or None if it did not exist."""
    for segment in segments:
        leaf = segment.first_leaves.get(ref.storage)
        if leaf and leaf.storage is not None:
            return ref.on(leaf.storage)
        for infos, copies in segment.backups:
            if ref.storage in infos:
                return ref.on(copies[infos.index(ref.storage)].untyped_storage())
        if ref.storage.made_in == segment.number:
            return None
    storage = ref.storage.untyped()
    return None if storage is None else ref.on(storage)
