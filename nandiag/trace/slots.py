"""Turn tensors into references that keep no memory alive."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from torch import Tensor, UntypedStorage

from nandiag.internals.modes import has_function_modes
from nandiag.internals.tensors import PLAIN_TYPES, dense_parts, is_dense, unobserved
from nandiag.observe.probe import COMPLEX, HALF, WIDE
from nandiag.trace.record import Ref, Slot

_ATOMS = frozenset({int, float, bool, str, type(None)})
_REAL = WIDE | HALF
_new_tuple = tuple.__new__
_weak = weakref.ref


class OddTensor(Exception):
    """A sparse, nested or other tensor that is more than a window on a storage."""


class Slots:
    """A Slot for each living storage that has been seen."""

    def __init__(self) -> None:
        self._slots: dict[weakref.ref[UntypedStorage], Slot] = {}
        self.negations = False  # An op has made a lazily negated view. Asking each tensor is slow.
        self._drop = self._slots.pop

    def find(self, storage: UntypedStorage) -> Slot | None:
        return self._slots.get(_weak(storage))

    def ref(self, tensor: Tensor) -> Ref:
        """This runs for every operand of every op, so it leaves the odd cases to exceptions."""
        try:
            storage = tensor.untyped_storage()
            slot = self._slots.get(_weak(storage))
            dtype, offset = tensor.dtype, tensor.storage_offset()
            size, stride = tensor.shape, tensor.stride()
            if slot is None:
                usual = type(tensor) is Tensor and dtype in _REAL and storage.data_ptr()
                if not (usual or is_dense(tensor)):
                    raise OddTensor
                key = _weak(storage, self._drop)
                slot = self._slots[key] = Slot(key, tensor.device)
            negated = self.negations and tensor.is_neg()
            bits = (tensor.is_conj(), negated) if negated or dtype in COMPLEX else None
        except RuntimeError as error:
            raise OddTensor from error
        return _new_tuple(Ref, (slot, slot.generation, dtype, offset, size, stride, bits))

    def freeze(self, values: Iterable[Any], reads: list[Ref]) -> list[Any]:
        """The arguments with a Ref for each tensor. The Refs are also added to `reads`."""
        frozen = []
        for value in values:
            kind = type(value)
            if kind in _ATOMS:
                pass
            elif kind in PLAIN_TYPES or isinstance(value, Tensor):
                value = self.ref(value)
                reads.append(value)
            elif kind is list or kind is tuple:
                value = self.freeze(value, reads)
            frozen.append(value)
        return frozen

    def refs_of(self, tensor: Tensor | None) -> list[Ref]:
        """Those of its dense parts. Unlike `parts`, this may be called under the modes."""
        if type(tensor) is Tensor and not has_function_modes():
            with suppress(OddTensor):
                return [self.ref(tensor)]
        with unobserved():
            return [ref for ref, _ in self.parts([tensor])]

    def parts(self, values: Iterable[Any]) -> list[tuple[Ref, Tensor]]:
        """The dense parts of any tensors among `values`."""
        found = []
        for value in values:
            for part in dense_parts(value) if isinstance(value, Tensor) else ():
                try:
                    found.append((self.ref(part), part))
                except OddTensor:  # A batched gradient looks dense, and has no storage.
                    continue
        return found
