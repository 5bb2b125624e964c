"""Turn tensors into references that keep no memory alive."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from torch import Tensor, UntypedStorage

from nandiag.compat.modes import has_function_modes
from nandiag.compat.tensors import PLAIN_TYPES, dense_parts, is_dense, unobserved
from nandiag.tape.refs import TensorRef
from nandiag.tensors.stats import COMPLEX, HALF, WIDE
from nandiag.trace.record import LiveRef, StorageInfo

_ATOMS = frozenset({int, float, bool, str, type(None)})
_REAL = WIDE | HALF
_new_tuple = tuple.__new__
_weak = weakref.ref


class OddTensor(Exception):
    """A sparse, nested or other tensor that is more than a window on a storage."""


class StorageTable:
    """A StorageInfo for each living storage that has been seen."""

    def __init__(self) -> None:
        self._storages: dict[weakref.ref[UntypedStorage], StorageInfo] = {}
        self.negations = False  # An op has made a lazily negated view. Asking each tensor is slow.
        self._drop = self._storages.pop

    def find(self, storage: UntypedStorage) -> StorageInfo | None:
        return self._storages.get(_weak(storage))

    def ref(self, tensor: Tensor) -> LiveRef:
        """A reference to the tensor. This runs for each operand, so odd cases go by exceptions."""
        try:
            storage = tensor.untyped_storage()
            info = self._storages.get(_weak(storage))
            dtype, offset = tensor.dtype, tensor.storage_offset()
            size, stride = tensor.shape, tensor.stride()
            if info is None:
                usual = type(tensor) is Tensor and dtype in _REAL and storage.data_ptr()
                if not (usual or is_dense(tensor)):
                    raise OddTensor
                key = _weak(storage, self._drop)
                info = self._storages[key] = StorageInfo(key, tensor.device)
            negated = self.negations and tensor.is_neg()
            bits = (tensor.is_conj(), negated) if negated or dtype in COMPLEX else None
        except RuntimeError as error:
            raise OddTensor from error
        return _new_tuple(TensorRef, (info, dtype, offset, size, stride, bits, info.generation))

    def with_refs(self, values: Iterable[Any], reads: list[LiveRef]) -> list[Any]:
        """The arguments with a TensorRef for each tensor. Those are also added to `reads`."""
        replaced = []
        for value in values:
            kind = type(value)
            if kind in _ATOMS:
                pass
            elif kind in PLAIN_TYPES or isinstance(value, Tensor):
                value = self.ref(value)
                reads.append(value)
            elif kind is list or kind is tuple:
                value = self.with_refs(value, reads)
            replaced.append(value)
        return replaced

    def refs_of(self, tensor: Tensor | None) -> list[LiveRef]:
        """References to its dense parts. Unlike `parts`, this may be called under the modes."""
        if type(tensor) is Tensor and not has_function_modes():
            with suppress(OddTensor):
                return [self.ref(tensor)]
        with unobserved():
            return [ref for ref, _ in self.parts([tensor])]

    def parts(self, values: Iterable[Any]) -> list[tuple[LiveRef, Tensor]]:
        """The dense parts of any tensors among `values`."""
        found = []
        for value in values:
            for part in dense_parts(value) if isinstance(value, Tensor) else ():
                try:
                    found.append((self.ref(part), part))
                except OddTensor:  # A batched gradient looks dense, and has no storage.
                    continue
        return found
