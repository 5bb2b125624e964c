"""Run a tape's ops, on any device and in any precision."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from nandiag.errors import UsageError
from nandiag.internals import schemas
from nandiag.internals.tensors import with_bits
from nandiag.observe import journal
from nandiag.observe.probe import HALF, WIDE
from nandiag.tape.model import Op, Tape, View, substitute
from nandiag.tape.portable import EQUIVALENTS
from nandiag.trace import ops
from nandiag.trace.ops import Facts, facts_of

Operands = tuple[list[Any], dict[str, Any]]

_CPU = torch.device("cpu")
_COMPLEX_OF = {torch.float32: torch.complex64, torch.float64: torch.complex128}


class Unrunnable(Exception):
    """An op of the tape can't run here."""


def facts_named(name: str) -> Facts:
    found = schemas.lookup(name)
    if found is None:
        raise Unrunnable(f"{name} does not exist in torch {torch.__version__}")
    return facts_of(found)


def _conversions(tape: Tape, target: torch.dtype | None) -> dict[torch.dtype, torch.dtype]:
    """The target replaces the types that are no wider than it, or all if there are none."""
    if target is None:
        return {}
    floats = {view.dtype for view in tape.views()} & (WIDE | HALF)
    chosen = {dtype for dtype in floats if dtype.itemsize <= target.itemsize} or floats
    changes = dict.fromkeys(chosen, target)
    if torch.float32 in chosen and target in _COMPLEX_OF:
        changes[torch.complex64] = _COMPLEX_OF[target]
    return changes


class Machine:
    def __init__(
        self, tape: Tape, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        self.notes: dict[str, None] = {}
        self.redrawn = False  # Random numbers could not be drawn as they were.
        self._tape, self._target = tape, device
        self._types = _conversions(tape, dtype)
        self._all_on_cpu = set(tape.devices.values()) <= {"cpu"}
        self._memory: dict[int, UntypedStorage] = {}
        self._bytes: dict[int, int] = {}
        for view in tape.views():
            size = view.end * self._dtype(view.dtype).itemsize
            self._bytes[view.storage] = max(size, self._bytes.get(view.storage, 0))
        self._written = {v.storage for e in tape.entries if isinstance(e, Op) for v in e.written}

    def _dtype(self, dtype: torch.dtype) -> torch.dtype:
        return self._types.get(dtype, dtype)

    def _device(self, recorded: str | torch.device) -> torch.device:
        """What stayed on the CPU beside an accelerator, such as lengths, must stay there."""
        device = torch.device(recorded)
        if self._target is None or (device.type == "cpu" and not self._all_on_cpu):
            return device
        return self._target

    def is_loaded(self, storage: int) -> bool:
        return storage in self._memory

    def tensor(self, view: View) -> Tensor:
        memory = self._memory.get(view.storage)
        if memory is None:
            memory = self._memory[view.storage] = self._load(view.storage)
        dtype = self._dtype(view.dtype)
        if view.end * dtype.itemsize > memory.nbytes():
            raise Unrunnable(
                "the step reads one tensor's bits as another type, which fixes its size"
            )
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
        copy = storage in self._written or bool(leaf.carried) or not whole
        return data.to(device, self._dtype(data.dtype), copy=copy).untyped_storage()

    def release(self, index: int) -> list[int]:
        """Free the storages that entry `index` was the last to use."""
        entry, last_use = self._tape.entries[index], self._tape.last_use
        done = [v.storage for v in entry.reads + entry.outputs if last_use[v.storage] == index]
        for storage in done:
            self._memory.pop(storage, None)
        return done

    def operands(self, op: Op, tensor: Callable[[View], Tensor] | None = None) -> Operands:
        values = substitute([op.args, op.kwargs], torch.dtype, self._dtype)
        values = substitute(values, torch.device, self._device)
        args, kwargs = substitute(values, View, tensor or self.tensor)
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        return args, kwargs

    def step(self, op: Op) -> list[Tensor]:
        """Run the op on the machine's memory. Returns a tensor for each of `op.outputs`."""
        for view, value in zip(op.outputs, self.call(op, *self.operands(op))):
            self._store(view, value)
        return [self.tensor(view) for view in op.outputs]

    def call(self, op: Op, args: list[Any], kwargs: dict[str, Any]) -> list[Tensor | None]:
        """Run the op on these operands. None stands for a result that nothing computed."""
        facts = facts_named(op.name)
        if facts.blank:
            view = op.outputs[0]
            fill = math.nan if op.garbage else 0
            return [torch.full(view.size, fill, dtype=self._dtype(view.dtype))]
        for name in facts.unread & kwargs.keys():  # The op may resize an empty `out=` tensor.
            if isinstance(kwargs[name], Tensor) and not kwargs[name].numel():
                kwargs[name] = kwargs[name].new_empty(0)
        error: Exception | None = None
        for note, attempt in self._attempts(op, facts):
            try:
                self._seed(op)
                written, value = attempt(args, kwargs)
            except (RuntimeError, TypeError, ValueError, IndexError) as failure:
                if "allocate memory" in str(failure) or "bad_alloc" in str(failure):
                    raise UsageError(
                        f"{op.name} asks for more memory than its tape declares"
                    ) from None
                error = error or failure
                continue
            if note:
                self.notes[f"{op.name} {note}"] = None
            returned = ops.results(value) + [None] * len(op.results)
            return [
                *written,
                *(item for item, view in zip(returned, op.results) if view is not None),
            ]
        raise Unrunnable(f"{op.name} could not run: {str(error).strip().splitlines()[0][:200]}")

    def _attempts(self, op: Op, facts: Facts) -> list[tuple[str | None, Any]]:
        def using(run: Callable[..., Any], change: Callable[[Any], Any] | None = None) -> Any:
            def attempt(args: list[Any], kwargs: dict[str, Any]) -> tuple[list[Tensor], Any]:
                if change:
                    args, kwargs = substitute([args, kwargs], (Tensor, torch.dtype), change)  # type: ignore[arg-type]
                return facts.written(args, kwargs), run(*args, **kwargs)

            return attempt

        attempts: list[tuple[str | None, Any]] = [(None, using(facts.run))]
        if self._types and facts.base in _GENERATORS:  # Other types draw other numbers.
            recorded = op.outputs[0].dtype
            attempts.insert(0, (None, using(facts.run, lambda value: _cast(value, recorded))))
        if equivalent := EQUIVALENTS.get(facts.name.split(".")[1]):

            def run(*args: Any, **kwargs: Any) -> Any:
                return equivalent.run(schemas.by_name(facts.op, args, kwargs))

            attempts.append((f"ran as {equivalent.name}", using(run)))
        attempts.append(("ran in float32", using(facts.run, lambda v: _cast(v, torch.float32))))
        if self._target is not None and self._target != _CPU:
            on_cpu = using(facts.run, lambda v: v.cpu() if isinstance(v, Tensor) else v)
            attempts.append(("ran on the CPU", on_cpu))
        return attempts

    def _seed(self, op: Op) -> None:
        if op.rng is None or not op.outputs:
            return
        recorded = torch.device(self._tape.devices[op.outputs[0].storage])
        device = self._device(recorded)
        if device.type == recorded.type:
            journal.set_rng_state(device, op.rng)
            return
        torch.manual_seed(0)
        named = schemas.by_name(facts_named(op.name).op, op.args, op.kwargs)
        if named.get("dropout_p", named.get("dropout", 1)):
            self.redrawn = True

    def _store(self, view: View, value: Tensor | None) -> None:
        if value is None:
            return
        memory, own = self._memory.get(view.storage), value.untyped_storage()
        same = (value.dtype, value.storage_offset(), value.shape, value.stride()) == (
            self._dtype(view.dtype),
            view.offset,
            view.size,
            view.stride,
        )
        if memory is own and same:
            return
        here = value.device == self._device(self._tape.devices[view.storage])
        plain = not (value.is_conj() or value.is_neg() or (view.bits and any(view.bits)))
        if memory is None and same and here and plain and own.nbytes() >= self._bytes[view.storage]:
            self._memory[view.storage] = own
        elif value.shape == view.size:
            once = tuple(slice(None) if step else slice(1) for step in view.stride)  # If expanded.
            self.tensor(view)[once].copy_(value[once])
        elif view.dtype.is_floating_point and value.numel() and math.prod(view.size):
            raise Unrunnable(
                f"a result has shape {list(value.shape)} here, and had {list(view.size)} when recorded"
            )


_GENERATORS = frozenset(
    [
        "bernoulli",
        "cauchy",
        "exponential",
        "geometric",
        "log_normal",
        "normal",
        "rand",
        "rand_like",
        "randn",
        "randn_like",
        "uniform",
    ]
)


def _cast(value: Tensor | torch.dtype, dtype: torch.dtype) -> Any:
    if isinstance(value, Tensor):
        return value.to(dtype) if value.is_floating_point() else value
    return dtype if value.is_floating_point else value
