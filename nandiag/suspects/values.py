"""The value of any element on a tape, and the op that wrote it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from nandiag.tape.interpreter import Interpreter, Unrunnable
from nandiag.tape.ops import Op, Tape
from nandiag.tape.refs import TensorRef

_KEPT_BYTES = 256 << 20
_MOST_RUNS = 4

Index = tuple[int, ...]


class Written(NamedTuple):
    """One element of one op's result."""

    entry: int
    output: int
    at: Index


class Call(NamedTuple):
    """An op's operands as they were before it ran, and its results."""

    operands: dict[TensorRef, Tensor]
    outputs: list[Tensor]


class Values:
    """Runs a tape for the values of an op, and keeps those of the ops just before it."""

    def __init__(
        self, tape: Tape, device: torch.device | None, dtype: torch.dtype | None = None
    ) -> None:
        self.tape, self.device, self._dtype = tape, device, dtype
        self._writers: dict[int, list[int]] = defaultdict(list)
        for entry, op in self.ops():
            for storage in {view.storage for view in op.outputs}:
                self._writers[storage].append(entry)
        self._kept: dict[int, Call] = {}
        self._runs = 0

    def ops(self) -> Iterator[tuple[int, Op]]:
        return ((i, op) for i, op in enumerate(self.tape.entries) if isinstance(op, Op))

    def op(self, entry: int) -> Op:
        return self.tape.op(entry)

    def writer(self, reader: int, view: TensorRef, at: Index) -> Written | None:
        """The op that last wrote this element, or None if it came from outside the tape."""
        position = view.offset + sum(i * step for i, step in zip(at, view.stride))
        for entry in reversed(self._writers[view.storage]):
            for output, written in enumerate(self.op(entry).outputs if entry < reader else ()):
                is_alike = (written.storage, written.dtype) == (view.storage, view.dtype)
                if is_alike and (found := _index_of(written, position)) is not None:
                    return Written(entry, output, found)
        return None

    def ancestors(self, entry: int) -> list[int]:
        """The op itself and all that it depends on, the nearest first."""
        found, seen = [entry], {entry}
        for reader in found:
            for view in self.op(reader).reads:
                new = [w for w in self._writers[view.storage] if w < reader and w not in seen]
                found += new[::-1]
                seen.update(new)
        return found

    def call(self, entry: int) -> Call:
        """An op's operands and results. Raises Unrunnable if that takes too many runs."""
        if entry not in self._kept:
            if self._runs == _MOST_RUNS:
                raise Unrunnable("The values lie too far back")
            self._runs, self._kept = self._runs + 1, {}
            self._kept = self._run(self.tape, entry, self._worth_keeping(entry))
        return self._kept[entry]

    def result_with(self, storage: int, change: Callable[[Tensor], Tensor], of: Written) -> Tensor:
        """That op's result, if one leaf had held other values."""
        leaf = self.tape.leaves[storage]
        leaves = self.tape.leaves | {storage: replace(leaf, data=change(leaf.data))}
        calls = self._run(replace(self.tape, leaves=leaves), of.entry, {of.entry})
        return calls[of.entry].outputs[of.output]

    def _worth_keeping(self, entry: int) -> set[int]:
        kept, size = set(), 0
        for ancestor in self.ancestors(entry):
            kept.add(ancestor)
            op = self.op(ancestor)
            size += sum(view.end * view.dtype.itemsize for view in op.reads + op.outputs)
            if size > _KEPT_BYTES:
                break
        return kept

    def _run(self, tape: Tape, last: int, wanted: set[int]) -> dict[int, Call]:
        needed = sorted(self.ancestors(last))
        numbers = {entry: number for number, entry in enumerate(needed)}
        ops = [self.op(entry) for entry in needed]
        ops = [
            replace(op, forward=numbers.get(-1 if op.forward is None else op.forward)) for op in ops
        ]
        interpreter = Interpreter(replace(tape, entries=[*ops]), self.device, self._dtype)
        found = {}

        def keep(view: TensorRef) -> Tensor:
            tensor = interpreter.tensor(view)
            return tensor.clone() if view.storage in self.tape.overwritten else tensor

        for entry, op in zip(needed, ops):
            operands = {view: keep(view) for view in op.reads} if entry in wanted else {}
            interpreter.step(op)
            if entry in wanted:
                found[entry] = Call(operands, list(map(keep, op.outputs)))
            interpreter.release(numbers[entry])
        return found


def _index_of(view: TensorRef, position: int) -> Index | None:
    """Where in a view the element at this position of its storage lies."""
    rest, at = position - view.offset, [0] * len(view.size)
    if rest < 0 or not view.numel:
        return None
    for dim in sorted(range(len(at)), key=view.stride.__getitem__, reverse=True):
        if view.stride[dim]:
            at[dim] = min(rest // view.stride[dim], view.size[dim] - 1)
            rest -= at[dim] * view.stride[dim]
    return None if rest else tuple(at)
