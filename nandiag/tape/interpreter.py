"""Run a tape's ops, on any device and in any precision."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from nandiag.compat import schemas
from nandiag.compat.filling import new_memory
from nandiag.compat.tensors import with_bits, with_python_warnings
from nandiag.tape.fallbacks import EQUIVALENTS
from nandiag.tape.operators import OpTraits, substitute
from nandiag.tape.ops import Op, Tape
from nandiag.tape.refs import TensorRef
from nandiag.tensors.rng import set_rng_state
from nandiag.tensors.stats import HALF, INEXACT, WIDE

Operands = tuple[list[Any], dict[str, Any]]

_CPU = torch.device("cpu")
_COMPLEX_OF = {torch.float32: torch.complex64, torch.float64: torch.complex128}


class Unrunnable(Exception):
    """An op of the tape can't run here."""


class OutOfMemory(Unrunnable):
    """A refusal for a replay; for a live run, only a tape that could not be tried."""


def _conversions(tape: Tape, target: torch.dtype | None) -> dict[torch.dtype, torch.dtype]:
    """Map dtypes to the target: those that are no wider than it, or all if there are none."""
    if target is None:
        return {}
    floats = {view.dtype for view in tape.views()} & (WIDE | HALF)
    chosen = {dtype for dtype in floats if dtype.itemsize <= target.itemsize} or floats
    changes = dict.fromkeys(chosen, target)
    if torch.float32 in chosen and target in _COMPLEX_OF:
        changes[torch.complex64] = _COMPLEX_OF[target]
    _refuse_reinterpreted(tape, changes)
    return changes


def _refuse_reinterpreted(tape: Tape, changes: dict[torch.dtype, torch.dtype]) -> None:
    """Refuse to convert a storage that is viewed in two dtypes, unless as real and complex."""
    seen = {number: leaf.data.dtype for number, leaf in tape.leaves.items()}
    for view in tape.views():
        pair = view.dtype, seen.setdefault(view.storage, view.dtype)
        after = [changes.get(dtype, dtype) for dtype in pair]
        if after != list(pair) and any(a.to_real() != b.to_real() for a, b in (pair, after)):
            raise Unrunnable(
                "The step reads a tensor's bits as another type, so its dtype is fixed"
            )


class Interpreter:
    """Holds the storages of a tape, and runs its ops on them one at a time."""

    def __init__(
        self, tape: Tape, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        self.notes: dict[str, None] = {}
        self.redrawn = False  # Random numbers could not be drawn as they were.
        self._tape, self._target = tape, device
        self._types = _conversions(tape, dtype)
        self._all_on_cpu = tape.is_on_the_cpu
        self._memory: dict[int, UntypedStorage] = {}
        self._bytes: dict[int, int] = {}
        self._seeds: dict[Op, int] = {}
        self._replaced: set[Op] = set()  # They ran as their equivalents, and left no side outputs.
        for view in tape.views():
            size = view.end * self._dtype(view.dtype).itemsize
            self._bytes[view.storage] = max(size, self._bytes.get(view.storage, 0))

    def _dtype(self, dtype: torch.dtype) -> torch.dtype:
        return self._types.get(dtype, dtype)

    def _device(self, recorded: str | torch.device) -> torch.device:
        """Where a tensor goes. What stayed on the CPU beside an accelerator must stay there."""
        device = torch.device(recorded)
        stays_on_cpu = device.type == "cpu" and not self._all_on_cpu
        if self._target is None or stays_on_cpu:
            return device
        return self._target

    def device_of(self, view: TensorRef) -> torch.device:
        return self._device(self._tape.devices[view.storage])

    def tensor(self, view: TensorRef) -> Tensor:
        memory = self._memory.get(view.storage)
        if memory is None:
            memory = self._memory[view.storage] = self._load(view.storage)
        dtype = self._dtype(view.dtype)
        if view.end * dtype.itemsize > memory.nbytes():
            raise Unrunnable("An op left a tensor smaller than it was when recorded")
        tensor = torch.empty(0, dtype=dtype, device=memory.device)
        tensor.set_(memory, view.offset if view.end else 0, view.size, view.stride)
        return with_bits(tensor, *view.bits) if view.bits else tensor

    def _load(self, storage: int) -> UntypedStorage:
        device = self._device(self._tape.devices[storage])
        leaf = self._tape.leaves.get(storage)
        if leaf is None:
            zeros = torch.zeros(self._bytes[storage], dtype=torch.uint8, device=device)
            return zeros.untyped_storage()
        data = leaf.data
        whole = data.is_contiguous() and data.nbytes == data.untyped_storage().nbytes()
        copy = storage in self._tape.overwritten or bool(leaf.carried) or not whole
        return data.to(device, self._dtype(data.dtype), copy=copy).untyped_storage()

    def release(self, index: int) -> list[int]:
        """Free the storages that entry `index` was the last to use."""
        entry, last_use = self._tape.entries[index], self._tape.last_use
        done = [v.storage for v in entry.reads + entry.outputs if last_use[v.storage] == index]
        for storage in done:
            self._memory.pop(storage, None)
        return done

    def operands(self, op: Op, tensor: Callable[[TensorRef], Tensor] | None = None) -> Operands:
        values = substitute([op.args, op.kwargs], torch.dtype, self._dtype)
        values = substitute(values, torch.device, self._device)
        args, kwargs = substitute(values, TensorRef, tensor or self.tensor)
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        return args, kwargs

    def step(self, op: Op) -> list[Tensor]:
        """Run the op on the interpreter's memory. Returns a tensor for each of `op.outputs`."""
        for view, value in zip(op.outputs, self.call(op, *self.operands(op))):
            try:
                self._store(op, view, value)
            except RuntimeError as error:
                raise _failed(op, error) from error
        return [self.tensor(view) for view in op.outputs]

    def call(self, op: Op, args: list[Any], kwargs: dict[str, Any]) -> list[Tensor | None]:
        """Run the op on these operands. None stands for a result that nothing computed."""
        traits = op.traits
        if traits.op is None:
            raise Unrunnable(f"{op.name} does not exist in torch {torch.__version__}")
        if traits.blank:
            return [self._blank(view, op.garbage) for view in op.outputs]
        is_factory = not op.reads and op.outputs
        if is_factory and schemas.by_name(traits.op, (), kwargs).get("dtype", True) is None:
            kwargs["dtype"] = self._dtype(op.outputs[0].dtype)  # The script's default is not ours.
        for name in traits.unread & kwargs.keys():  # The op may resize an empty `out=` tensor.
            if isinstance(kwargs[name], Tensor) and not kwargs[name].numel():
                kwargs[name] = kwargs[name].new_empty(0)
        errors = []
        for note, attempt in self._attempts(op, traits):
            try:
                self._seed(op)
                with new_memory(holds_nan=True) if op.garbage else nullcontext():
                    written, value = with_python_warnings(partial(attempt, args, kwargs))
            except Exception as error:  # Torch's kernels raise nearly every built-in kind.
                errors.append(error.with_traceback(None))
                if is_out_of_memory(error) and traits.name.split(".")[1] not in EQUIVALENTS:
                    break
                continue
            if note:
                self.notes[f"{op.name} {note}"] = None
            return [*written, *op.new_among(value)]
        raise _failed(op, next(filter(is_out_of_memory, errors), errors[0]))

    def _blank(self, view: TensorRef, garbage: bool) -> Tensor:
        fill = math.nan if garbage and view.dtype in INEXACT else 0
        return torch.full(
            view.size, fill, dtype=self._dtype(view.dtype), device=self.device_of(view)
        )

    def _has_moved(self, op: Op) -> bool:
        """Whether the op runs on another kind of device than it was recorded on."""
        recorded = (torch.device(self._tape.devices[view.storage]) for view in op.outputs[:1])
        return any(self._device(device).type != device.type for device in recorded)

    def _attempts(self, op: Op, traits: OpTraits) -> list[tuple[str | None, Any]]:
        def using(run: Callable[..., Any], change: Callable[[Any], Any] | None = None) -> Any:
            def attempt(args: list[Any], kwargs: dict[str, Any]) -> tuple[list[Tensor], Any]:
                if change:
                    args, kwargs = substitute([args, kwargs], (Tensor, torch.dtype), change)  # type: ignore[arg-type]
                return traits.written(args, kwargs), run(*args, **kwargs)

            return attempt

        attempts: list[tuple[str | None, Any]] = [(None, using(traits.run))]
        if self._types and traits.draws_by_dtype:
            dtypes = (view.dtype for view in op.outputs + op.reads if view.dtype.is_floating_point)
            recorded = next(dtypes, torch.float32)
            attempts.insert(0, (None, using(traits.run, lambda value: _cast(value, recorded))))
        if equivalent := EQUIVALENTS.get(traits.name.split(".")[1]):

            def run(*args: Any, **kwargs: Any) -> Any:
                self._replaced.add(op)
                return equivalent.run(schemas.by_name(traits.op, args, kwargs))

            forward = None if op.forward is None else self._tape.entries[op.forward]
            first = forward in self._replaced or (equivalent.preferred and self._has_moved(op))
            place = 0 if first else len(attempts)
            attempts.insert(place, (f"ran as {equivalent.name}", using(run)))
        attempts.append(("ran in float32", using(traits.run, lambda v: _cast(v, torch.float32))))
        if self._target is not None and self._target != _CPU:
            on_cpu = using(traits.run, lambda v: v.cpu() if isinstance(v, Tensor) else v)
            attempts.append(("ran on the CPU", on_cpu))
        return attempts

    def _seed(self, op: Op) -> None:
        if op.rng is None or not op.outputs:
            return
        if not self._has_moved(op):
            set_rng_state(self._device(self._tape.devices[op.outputs[0].storage]), op.rng)
            return
        torch.manual_seed(self._seeds.setdefault(op, len(self._seeds)))  # Alike when run again.
        named = op.named
        if named.get("dropout_p", named.get("dropout", 1)):
            self.redrawn = True

    def _store(self, op: Op, view: TensorRef, value: Tensor | None) -> None:
        if value is None:
            return
        memory, own = self._memory.get(view.storage), value.untyped_storage()
        layout = value.dtype, value.storage_offset(), value.shape, value.stride()
        same = layout == (self._dtype(view.dtype), view.offset, view.size, view.stride)
        if memory is own and same:
            return
        here = value.device == self.device_of(view)
        plain = not (value.is_conj() or value.is_neg() or (view.bits and any(view.bits)))
        is_as_recorded = same and here and plain
        if memory is None and is_as_recorded and own.nbytes() >= self._bytes[view.storage]:
            self._memory[view.storage] = own
        elif value.shape == view.size:
            view.once(self.tensor(view)).copy_(view.once(value))
        else:
            check_is_workspace(op, view, value)


def check_is_workspace(op: Op, view: TensorRef, value: Tensor) -> None:
    """Refuse a result of another shape, unless it is scratch memory, which varies by device."""
    holds_numbers = view.dtype in INEXACT and value.numel() and view.end
    if holds_numbers or torch.Tag.dynamic_output_shape in op.traits.op.tags:
        shapes = f"{list(value.shape)} here, and {list(view.size)} when recorded"
        raise Unrunnable(f"{op.name} gave a result of shape {shapes}")


def _failed(op: Op, error: Exception) -> Exception:
    if is_out_of_memory(error):
        return OutOfMemory(f"{op.name} asks for more memory than there is")
    return Unrunnable(f"{op.name} could not run: {first_line(error)}")


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:200].rstrip(".")


def is_out_of_memory(error: Exception) -> bool:
    """Whether memory ran out. On the CPU, torch has no exception class for that."""
    signs = ("allocate memory", "bad_alloc", "size calculation overflowed")
    typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return typed or any(sign in str(error) for sign in signs)


def _cast(value: Tensor | torch.dtype, dtype: torch.dtype) -> Any:
    if isinstance(value, Tensor):
        return value.to(dtype) if value.is_floating_point() else value
    return dtype if value.is_floating_point else value
