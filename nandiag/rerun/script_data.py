"""Tell the script's data from what its training has computed."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from nandiag.compat.tensors import dense_parts, unobserved
from nandiag.tensors.containers import tensors_in


class ScriptData:
    """The memory that came from a file, a DataLoader or preparation, or was only moved since."""

    def __init__(self) -> None:
        self._storages: weakref.WeakSet[Any] = weakref.WeakSet()

    def add(self, value: Any) -> None:
        """All tensors in it are data."""
        with unobserved():
            for tensor in tensors_in(value, any_object=True):
                self._storages.update(part.untyped_storage() for part in dense_parts(tensor))

    def remove(self, tensors: Iterable[Tensor]) -> None:
        """Training has computed into these."""
        with unobserved():
            self._storages -= {tensor.untyped_storage() for tensor in tensors}

    def pass_on(self, sources: Any, value: Any) -> None:
        """A call has copied or gathered `value` from `sources`."""
        is_plain = type(value) is Tensor and not value.requires_grad and value.is_floating_point()
        if is_plain and self.holds_floats_of(sources):
            self._storages.update(part.untyped_storage() for part in dense_parts(value))

    def holds_storage(self, storage: torch.UntypedStorage) -> bool:
        """Memory that torch can't resize is NumPy's or a file's, and so is data too."""
        return storage in self._storages or not storage.resizable()

    def holds(self, tensor: Tensor) -> bool:
        return all(self.holds_storage(part.untyped_storage()) for part in dense_parts(tensor))

    def holds_floats_of(self, values: Any) -> bool:
        tensors = tensors_in(values, any_object=True)
        return all(self.holds(tensor) for tensor in tensors if tensor.is_floating_point())
