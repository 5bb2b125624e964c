"""Copies of what in-place writes overwrite: to go back to a step's start, and to return."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage

from nandiag.compat.tensors import is_dense, is_freed, unobserved
from nandiag.rerun.attributes import Table
from nandiag.rerun.regions import Region
from nandiag.tensors import stats
from nandiag.trace.op_buffer import as_bytes

_BUDGET = 32 << 20  # Bytes of tensors that a healthy step copies before an in-place write.
_ON_DEVICE = 1 << 20  # Bytes. A larger copy goes to the host, since the device may be full.


class UndoLog:
    """Copies of the tensors that a step wrote in place, as they were before."""

    def __init__(self) -> None:
        self.unlimited = False  # Harm is on its way, so copies are worth their cost.
        self.buffers: list[tuple[Table, str, Tensor, Tensor]] | None = None
        self.written: dict[object, Region] = {}  # The floats that the script's own calls wrote.
        self.computed: list[Tensor] = []  # Those of them that no longer hold the script's data.
        self._rebound: list[tuple[Tensor, Tensor]] = []
        self._copies: list[tuple[Region, Tensor]] = []
        self._bytes = 0

    def keep_buffers(self, buffers: Iterable[tuple[Table, str, Tensor]]) -> None:
        """Copy these buffers. Each comes with its module's table of buffers, and its key there."""
        self.buffers = [(table, key, buffer, buffer.clone()) for table, key, buffer in buffers]

    def keep(self, tensor: Tensor, where: object = ...) -> bool:
        """Copy a tensor, or part of one. Returns whether there was room."""
        region = Region(tensor.data, where)  # This alias keeps the shape that the values have.
        values = region.read()
        if not self.unlimited and self._bytes + values.nbytes > _BUDGET:
            return False
        self._bytes += values.nbytes
        self._rebound.append((tensor, region.tensor))  # The write may reshape it, as `t_` does.
        self._copies.append((region, values.detach().clone()))
        return True

    def before_write(self, tensor: Tensor, where: object, computes: bool) -> None:
        """An in-place call is about to write this dense tensor, from outside the step."""
        self.keep(tensor, where)
        may_be_state = tensor.dim() or tensor.requires_grad  # Unlike a running total.
        if may_be_state and tensor.is_floating_point():
            self.written[tensor.data_ptr(), tensor.shape, id(where)] = Region(tensor, where)
            self.computed += [tensor] if computes else []

    def before_rebinding(self, tensor: Tensor) -> None:
        """`tensor.data = ...` is about to run."""
        if tensor.is_floating_point():
            self.written[id(tensor)] = Region(tensor)
        self._rebound.append((tensor, tensor.data))

    def extend(self, later: UndoLog) -> None:
        self.written |= later.written
        self._rebound += later._rebound
        self._copies += later._copies
        self.buffers = later.buffers if self.buffers is None else self.buffers

    def undo(self, present: KeptWrites) -> None:
        """Go back to the step's start. `present` keeps what that overwrites."""
        for tensor, old in reversed(self._rebound):
            rebind(tensor, old)
        copies = self._copies[::-1]
        for table, key, buffer, old in self.buffers or ():
            table[key] = buffer
            if buffer.shape == old.shape:
                copies.append((Region(buffer), old))
        for region, values in copies:
            if not is_freed(region.tensor):
                present.keep_region(region)
                write(region, values)


class KeptWrites:
    """Copies of the tensors that a second run writes, each made before its first write."""

    def __init__(self) -> None:
        self._copies: list[tuple[Region, Tensor]] = []
        self._views: set[object] = set()  # Those that have a copy.
        self._bytes: dict[UntypedStorage, int] = {}  # Of the copies of each.
        self._left_alone: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        # The storages that FSDP has resized, each with its bytes from before.
        self._resized: weakref.WeakKeyDictionary[UntypedStorage, Tensor] = (
            weakref.WeakKeyDictionary()
        )

    def leave_alone(self, storage: UntypedStorage) -> None:
        """It needs no copy: the second run has made it."""
        self._left_alone.add(storage)

    def before_resizing(self, storage: UntypedStorage) -> None:
        """FSDP is about to fill or free it. Between steps it is nearly always empty."""
        if storage not in self._left_alone:
            self._left_alone.add(storage)
            with unobserved():
                self._resized[storage] = as_bytes(storage).to("cpu", copy=True)

    def is_left_alone(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._left_alone

    def keep(self, tensors: Iterable[Tensor]) -> None:
        """Copy these dense tensors. However many views are written, no memory is copied thrice."""
        with unobserved():
            for tensor in tensors:
                storage = tensor.untyped_storage()
                copied = self._bytes.get(storage, 0)
                if storage in self._left_alone or copied >= storage.nbytes():
                    continue
                if (view := view_of(tensor)) not in self._views:
                    self._views.add(view)
                    self._bytes[storage] = copied = copied + stats.size_of(tensor)
                    is_all = copied >= storage.nbytes()
                    self.keep_region(Region(as_bytes(storage) if is_all else tensor))

    def keep_region(self, region: Region) -> None:
        values = region.read().detach()
        device = "cpu" if stats.size_of(values) > _ON_DEVICE else values.device
        kept = Region(region.tensor.detach(), region.where)
        self._copies.append((kept, values.to(device, copy=True)))

    def put_back(self) -> None:
        """Write all copies back, and let go of them."""
        for storage, content in list(self._resized.items()):
            storage.resize_(len(content))
            as_bytes(storage).copy_(content)
            self._left_alone.discard(storage)
        self._resized.clear()
        while self._copies:
            write(*self._copies.pop())
        self._views.clear()
        self._bytes.clear()


def view_of(tensor: Tensor) -> object:
    """The same for two dense tensors that show the same memory in the same way."""
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return id(tensor.untyped_storage()), tensor.dtype, tensor.is_conj(), layout


def rebind(tensor: Tensor, data: Tensor) -> None:
    """Have the tensor show the same memory as `data`, in the same shape."""
    is_the_same_view = is_dense(tensor) and is_dense(data) and view_of(tensor) == view_of(data)
    if not is_the_same_view:
        tensor.data = data


def write(region: Region, values: Tensor) -> None:
    """Write through `data`: a live graph may have saved the tensor, and would see its version."""
    with torch.inference_mode():
        has_memory = region.tensor.untyped_storage().nbytes() > 0
        # One that has not changed may be expanded, or mapped read-only.
        if not has_memory or stats.same_values(region.read(), values):
            return
        if region.where is ...:
            region.tensor.data.copy_(values)
        else:
            region.tensor.data[region.where] = values.to(region.tensor.device)
