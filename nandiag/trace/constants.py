"""Keep the ops by which a script computes its constants, such as a schedule, before training."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nandiag.tape.operators import OpTraits, substitute
from nandiag.tape.ops import Op, Tape
from nandiag.tape.refs import TensorRef
from nandiag.tensors.stats import REAL
from nandiag.trace.events import EventBuilder
from nandiag.trace.record import LiveOp, LiveRef, StorageInfo
from nandiag.trace.storages import OddTensor, StorageTable

_MOST_OPS = 10_000
_LARGEST = 1 << 20  # Elements.
_LONGEST_TAPE = 100
_MOST_SEARCHED = 256

Key = tuple[StorageInfo, int]


def _key(ref: LiveRef) -> Key:
    return ref.storage, ref.generation


class ConstantOps:
    """Ops that start from nothing but Python numbers. They can run again, so no value is kept."""

    def __init__(self, storages: StorageTable) -> None:
        self._storages = storages
        self._makers: dict[Key, LiveOp] = {}

    def note(self, op: LiveOp, args: Sequence[Any], kwargs: dict[str, Any], value: Any) -> None:
        """Keep an op that has just run before the first step, if it computed a constant."""
        if len(self._makers) >= _MOST_OPS or not _is_repeatable(op.traits, value):
            return
        if not all(_key(ref) in self._makers for ref in op.reads):
            return
        reads: list[LiveRef] = []
        try:
            refs = self._storages.with_refs(args, reads)
            named = dict(zip(kwargs, self._storages.with_refs(kwargs.values(), reads)))
            result = self._storages.ref(value)
        except OddTensor:
            return
        made = Op(op.traits, refs, named, reads, [], [result], op.site, None, op.serial)
        self._makers.setdefault(_key(result), made)

    def tape_of(self, value: float, events: EventBuilder) -> Tape | None:
        """The ops behind a computed constant that is still in memory, and holds this value."""
        computed = [op for op in self._makers.values() if op.reads and op.outputs[0].dtype in REAL]
        living = [op for op in computed if op.outputs[0].storage.is_alive()]
        for op in living[:_MOST_SEARCHED]:
            result = op.outputs[0]
            storage = result.storage.untyped()
            if storage is None or result.generation != result.storage.generation:
                continue
            if (result.on(storage) == value).any():
                return self._tape(op, events)
        return None

    def _tape(self, last: LiveOp, events: EventBuilder) -> Tape | None:
        ops = [last]
        for op in ops:
            ops += {self._makers[_key(ref)] for ref in op.reads} - set(ops)
            if len(ops) > _LONGEST_TAPE:
                return None
        ops.sort(key=lambda op: op.serial)
        numbers = {_key(op.outputs[0]): number for number, op in enumerate(ops)}
        tape = Tape([], {}, {number: str(key[0].device) for key, number in numbers.items()})
        for op in ops:
            parts = [op.args, op.kwargs, op.reads, op.results]
            args, kwargs, reads, results = substitute(
                parts, TensorRef, lambda ref: ref.numbered(numbers[_key(ref)])
            )
            tape.entries.append(Op(op.traits, args, kwargs, reads, [], results, events.at(op.site)))
        return tape


def _is_repeatable(traits: OpTraits, value: Any) -> bool:
    is_pure = not (traits.writes or traits.random or traits.blank)
    if not (traits.replayable and is_pure):
        return False
    return type(value) is Tensor and value.layout is torch.strided and value.numel() <= _LARGEST
