"""What a step overwrote, kept so that a rerun starts where the step did."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from nandiag.compat import names
from nandiag.compat.tensors import is_dense
from nandiag.tensors import stats
from nandiag.watch.attributes import Table
from nandiag.watch.regions import Region

_BUDGET = 32 << 20  # Bytes of tensors that are copied before an in-place write.


class UndoLog:
    """Copies of the tensors that a step wrote in place, as they were before."""

    def __init__(self) -> None:
        self.unlimited = False  # Harm is on its way, so copies are worth their cost.
        self.buffers: list[tuple[Table, str, Tensor, Tensor]] | None = None
        self._rebound: list[tuple[Tensor, Tensor]] = []
        self._copies: list[tuple[Region, Tensor]] = []
        self._bytes = 0

    def lift_budget(self) -> None:
        self.unlimited = True

    def keep_buffers(self, buffers: Iterable[tuple[Table, str, Tensor]]) -> None:
        """Each comes with its module's table of buffers, and its key there."""
        self.buffers = [(table, key, buffer, buffer.clone()) for table, key, buffer in buffers]

    def keep(self, tensor: Tensor, where: Any = ...) -> bool:
        """Returns whether there was room."""
        region = Region(tensor.data, where)  # This alias keeps the shape that the values have.
        values = region.read()
        if not self.unlimited and self._bytes + values.nbytes > _BUDGET:
            return False
        self._bytes += values.nbytes
        self._rebound.append((tensor, region.tensor))  # The write may reshape it, as `t_` does.
        self._copies.append((region, values.detach().clone()))
        return True

    def keep_data(self, tensor: Tensor) -> None:
        """`tensor.data = ...` is about to run."""
        self._rebound.append((tensor, tensor.data))

    def extend(self, later: UndoLog) -> None:
        self._rebound += later._rebound
        self._copies += later._copies
        self.buffers = later.buffers if self.buffers is None else self.buffers

    def undo(self) -> None:
        for tensor, old in reversed(self._rebound):
            _rebind(tensor, old)
        _write(reversed(self._copies))
        for table, key, buffer, _ in self.buffers or ():
            table[key] = buffer
        _write(
            (Region(buffer), old)
            for *_, buffer, old in self.buffers or ()
            if buffer.shape == old.shape
        )

    def redo_on_exit(self, scope: ExitStack) -> None:
        """Have `scope` put back what `undo` and a second run are going to change."""
        buffers = [(table, key, names.entry(table, key)) for table, key, *_ in self.buffers or ()]
        put_back_on_exit(scope, (t for *_, t in buffers if t is not None))
        _put_back_on_exit(scope, (region for region, _ in self._copies))
        for tensor, _ in self._rebound:
            scope.callback(_rebind, tensor, tensor.data)
        for table, key, buffer in buffers:
            scope.callback(table.__setitem__, key, buffer)


def _rebind(tensor: Tensor, data: Tensor) -> None:
    """Have the tensor show the same memory as `data`, in the same shape."""
    if not (is_dense(tensor) and is_dense(data) and _window(tensor) == _window(data)):
        tensor.data = data


def _window(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj()


def put_back_on_exit(scope: ExitStack, tensors: Iterable[Tensor]) -> None:
    _put_back_on_exit(scope, map(Region, tensors))


def _put_back_on_exit(scope: ExitStack, regions: Iterable[Region]) -> None:
    scope.callback(_write, [(r, r.read().detach().to("cpu", copy=True)) for r in regions])


def _write(pairs: Iterable[tuple[Region, Tensor]]) -> None:
    """Through `data`, since a live graph may have saved the tensor, and would see its version."""
    with torch.inference_mode():
        for region, values in pairs:
            if stats.same_values(region.read(), values):  # It may be expanded, or mapped read-only.
                continue
            if region.where is ...:
                region.tensor.data.copy_(values)
            else:
                region.tensor.data[region.where] = values.to(region.tensor.device)
