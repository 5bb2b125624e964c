"""Run a tape whose ops may give other dtypes than they did, and under autograd if need be."""

from __future__ import annotations

import torch
from torch import Tensor

from nandiag.compat.tensors import with_bits
from nandiag.tape.interpreter import Interpreter, Unrunnable, check_is_workspace
from nandiag.tape.ops import Op, Tape
from nandiag.tape.refs import TensorRef


class LooseInterpreter(Interpreter):
    """Keeps each storage as a flat tensor, in the dtype that its op gave this time."""

    def __init__(self, tape: Tape, device: torch.device | None, differentiates: bool) -> None:
        super().__init__(tape, device)
        self.weights: dict[int, Tensor] = {}  # The trained leaves, if it differentiates.
        self._differentiates = differentiates
        self._flat: dict[int, Tensor] = {}
        self._recorded: dict[int, torch.dtype] = {}  # The dtype that each flat tensor stands for.

    def tensor(self, view: TensorRef) -> Tensor:
        if view.storage not in self._flat:
            self._load_flat(view)
        flat = _reinterpreted(self._flat[view.storage], self._recorded[view.storage], view.dtype)
        offset = flat.storage_offset() + (view.offset if view.end else 0)
        tensor = flat.as_strided(view.size, view.stride, offset)
        return with_bits(tensor, *view.bits) if view.bits else tensor

    def _load_flat(self, view: TensorRef) -> None:
        storage, leaf = view.storage, self._tape.leaves.get(view.storage)
        device = self.device_of(view)
        if leaf is None:
            flat = torch.zeros(self._length(view), dtype=view.dtype, device=device)
        else:
            flat = leaf.data.detach().to(device)
            if self._differentiates and leaf.trained:
                self.weights[storage] = flat.requires_grad_()
            if storage in self._tape.overwritten:
                flat = flat.clone()  # A leaf may share its memory with the job's tensor.
        self._flat[storage], self._recorded[storage] = flat, flat.dtype

    def _length(self, view: TensorRef) -> int:
        return -(-self._bytes[view.storage] // view.dtype.itemsize)

    def store(self, op: Op, view: TensorRef, value: Tensor | None) -> None:
        """Make `value` the content of one of the op's outputs."""
        if value is None:
            return
        if value.shape != view.size:
            check_is_workspace(op, view, value)
            return
        storage, value = view.storage, value.to(self.device_of(view))
        if storage not in self._flat and storage not in self._tape.leaves:
            self._recorded[storage], length = view.dtype, self._length(view)
            if _is_laid_out_as(value, view, length):
                self._flat[storage] = value.as_strided((length,), (1,))
                return
            self._flat[storage] = torch.zeros(length, dtype=value.dtype, device=value.device)
        target = self.tensor(view)
        if op.written and target.untyped_storage() is value.untyped_storage():
            return
        if value.dtype.itemsize > target.dtype.itemsize and view.dtype == self._recorded[storage]:
            self._flat[storage] = self._flat[storage].to(value.dtype)
            target = self.tensor(view)
        view.once(target).copy_(view.once(value))

    def release(self, index: int) -> list[int]:
        done = super().release(index)
        for storage in done:
            self._flat.pop(storage, None)
        return done


def _is_laid_out_as(value: Tensor, view: TensorRef, length: int) -> bool:
    """Whether the value's own memory can serve as a storage of `length` elements for the view."""
    is_lazy = value.is_conj() or value.is_neg() or any(view.bits or ())
    is_alike = (value.storage_offset(), value.stride()) == (view.offset, view.stride)
    return is_alike and not is_lazy and value.numel() == length


def _reinterpreted(flat: Tensor, recorded: torch.dtype, wanted: torch.dtype) -> Tensor:
    """A storage that was made as `recorded`, as the ops see it that read it as `wanted`."""
    if wanted == recorded:
        return flat
    if recorded.is_complex and wanted == recorded.to_real():
        return torch.view_as_real(flat).view(-1)
    if wanted.is_complex and recorded == wanted.to_real():
        return torch.view_as_complex(flat[: len(flat) // 2 * 2].view(-1, 2))
    if flat.dtype != recorded:
        raise Unrunnable("The step reads a tensor's bits as another type, so its dtype is fixed")
    return flat.view(wanted)
