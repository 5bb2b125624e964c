"""Refer to a tensor without keeping it alive."""

from __future__ import annotations

import math
from typing import Any, Generic

import torch
from torch import Tensor, UntypedStorage
from typing_extensions import NamedTuple, TypeVar

# What stands for a storage: a number on a stored tape, a `StorageInfo` while the script runs.
StorageT = TypeVar("StorageT", default=int)


class TensorRef(NamedTuple, Generic[StorageT]):
    """A tensor, as a window on a storage."""

    storage: StorageT
    dtype: torch.dtype
    offset: int
    size: tuple[int, ...]
    stride: tuple[int, ...]
    bits: tuple[bool, bool] | None = None  # Lazily conjugated, lazily negated.
    generation: int = 0  # How often its storage had been written by something that is on no tape.

    @property
    def end(self) -> int:
        """The number of elements that its storage must have."""
        length = extent(self.size, self.stride)
        return length and self.offset + length

    @property
    def span(self) -> tuple[int, int]:
        """Its byte range, from the first to just past the last."""
        width = self.dtype.itemsize
        return self.offset * width, (self.offset + extent(self.size, self.stride)) * width

    @property
    def numel(self) -> int:
        return math.prod(self.size)

    @property
    def window(self) -> tuple[object, ...]:
        """A key that is equal for references to one storage that show its elements alike."""
        return self.dtype, self.offset, self.size, self.stride

    def on(self, storage: UntypedStorage) -> Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.size, self.stride)

    def once(self, tensor: Tensor) -> Tensor:
        """A tensor of this shape, with each element of an expanded view one time, for writing."""
        return tensor[tuple(slice(None) if step else slice(1) for step in self.stride)]

    def numbered(self, number: int) -> TensorRef[int]:
        """The same window on a stored tape's storage."""
        return TensorRef(number, self.dtype, self.offset, self.size, self.stride, self.bits)


def extent(size: Any, stride: Any) -> int:
    """How many elements lie between a view's first and last, both included."""
    return 0 if 0 in size else 1 + sum((count - 1) * step for count, step in zip(size, stride))
