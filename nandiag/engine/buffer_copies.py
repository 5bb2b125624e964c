"""Copies of the buffers as a step found them, to put back those that it ruins."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from torch import Tensor

from nandiag import harm
from nandiag.compat import names
from nandiag.compat.tensors import is_dense, unobserved
from nandiag.models.registry import Layer, ModelRegistry, StateTensor
from nandiag.tensors import stats

_SMALL = 1 << 16  # Elements. Batch norm writes its statistics without raising their versions.


class _Copy(NamedTuple):
    values: Tensor
    version: tuple[int, int]  # The id and the version of the buffer when it was copied.

    def may_be_stale(self, buffer: Tensor, version: tuple[int, int]) -> bool:
        return buffer.numel() <= _SMALL or self.version != version


class BufferCopies:
    """Holds one copy of each buffer. A large one is copied again only once it has been written."""

    def __init__(self, registry: ModelRegistry) -> None:
        self._registry = registry
        self._copies: dict[tuple[Layer | None, str], _Copy] = {}

    def _buffers(self) -> list[StateTensor]:
        return [tracked for tracked in self._registry.buffers() if is_dense(tracked.tensor)]

    def _copy_of(self, tracked: StateTensor) -> _Copy | None:
        copy, buffer = self._copies.get((tracked.layer, tracked.name)), tracked.tensor
        return copy if copy and _form(copy.values) == _form(buffer) else None

    def refresh(self) -> None:
        copies, targets, sources = {}, [], []
        with unobserved():
            for tracked in self._buffers():
                buffer, copy = tracked.tensor, self._copy_of(tracked)
                version = id(buffer), names.version(buffer)
                if copy and copy.may_be_stale(buffer, version):
                    targets.append(copy.values)
                    sources.append(buffer)
                values = copy.values if copy else names.plain_copy(buffer)
                copies[tracked.layer, tracked.name] = _Copy(values, version)
            if targets:
                names.copy_all(targets, sources)
        self._copies = copies

    def put_back_ruined(self) -> list[StateTensor]:
        """Put back the buffers that the step has ruined, and return them.

        A layer's buffers belong together, as a mean with its variance and count, so all go back.
        """
        put_back = []
        with unobserved():
            for _, group in itertools.groupby(self._buffers(), lambda tracked: tracked.layer):
                own = [(tracked, self._copy_of(tracked)) for tracked in group]
                ruined = any(copy and _is_ruined(t.tensor, copy.values) for t, copy in own)
                for tracked, copy in own if ruined else ():
                    if copy:
                        tracked.tensor.data.copy_(copy.values)
                        put_back.append(tracked)
        return put_back


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _is_ruined(buffer: Tensor, before: Tensor) -> bool:
    kind = stats.kind_of(buffer) if buffer.dtype in stats.INEXACT else None
    return kind is not None and harm.is_worse(stats.kind_of(before), kind)
