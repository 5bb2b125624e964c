"""Check each op's outputs: at once on the CPU, and in batches on an accelerator."""

from __future__ import annotations

import math
from collections.abc import Callable

from torch import Tensor

from nandiag.diagnosis import Kind
from nandiag.observe import probe
from nandiag.observe.probe import INEXACT, Gauge, Reading
from nandiag.trace import ops
from nandiag.trace.chains import Birth
from nandiag.trace.ledger import Ledger, Sight
from nandiag.trace.record import Call, Ref
from nandiag.trace.reel import Reel

_MOST_UNREAD = 20_000


class Checker:
    def __init__(self, ledger: Ledger, reel: Reel, gauge: Gauge) -> None:
        self._ledger, self._reel, self._gauge = ledger, reel, gauge
        self._unread: list[tuple[Call, list[Ref], Reading] | Callable[[], None]] = []

    def check(self, call: Call, outputs: list[tuple[Ref, Tensor]]) -> Birth | None:
        """Returns a birth only if it is known at once, while the op's operands are at hand."""
        remote = self._gauge.is_remote
        if outputs and remote(outputs[0][1]):
            self._defer(
                call, [(ref, t) for ref, t in outputs if ref.dtype in INEXACT and t.numel()]
            )
            return None
        proven = call.facts.moves and not self._unread and _from_finite_values(call)
        kinds = [(ref, None if proven else probe.kind_of(tensor)) for ref, tensor in outputs]
        if any(kind for _, kind in kinds):
            self.flush()
        return self._account(call, kinds, True)

    def _defer(self, call: Call, outputs: list[tuple[Ref, Tensor]]) -> None:
        if outputs:
            reading = self._gauge.peaks([tensor for _, tensor in outputs])
            self._unread.append((call, [ref for ref, _ in outputs], reading))
            if len(self._unread) > _MOST_UNREAD:
                self.flush()

    @property
    def behind(self) -> bool:
        return bool(self._unread)

    def in_turn(self, action: Callable[[], None]) -> None:
        """Run `action` once the ledger has caught up with the ops so far."""
        if self._unread:
            self._unread.append(action)
        else:
            action()

    def flush(self) -> None:
        if not self._unread:
            return
        unread, self._unread = self._unread, []
        self._gauge.read()
        for item in unread:
            if callable(item):
                item()
                continue
            call, refs, reading = item
            kinds = [probe.kind_of_range(peak, peak) for peak in reading.values]
            self._account(call, list(zip(refs, kinds)), False)

    def _account(self, call: Call, kinds: list[tuple[Ref, Kind | None]], now: bool) -> Birth | None:
        if not any(kind or ref.slot.taints for ref, kind in kinds):
            birth = None
        else:
            written = {ref.slot for ref in call.written}
            birth = self._ledger.note(
                call, kinds, lambda ref: self.look(ref, now and ref.slot not in written)
            )
        for ref, kind in kinds:
            slot = ref.slot
            if not kind and not slot.clean and not slot.taints:
                storage = slot.storage()
                # A new tensor is all of its storage; a written one may be only a part.
                slot.clean = not call.written or storage is None or is_whole(ref, storage.nbytes())
                slot.nature = None if slot.clean else slot.nature
        return birth

    def look(self, ref: Ref, intact: bool) -> Sight:
        """What an operand held. If it may have changed since, trust the record or ask the tape."""
        if ref.dtype not in INEXACT:
            return "finite"
        slot = ref.slot
        storage = slot.storage()
        if not intact:
            if slot.clean or slot.taints:
                return "finite" if slot.clean else "unknown"
            leaf = self._reel.current.leaves.get((slot, ref.generation))
            storage = leaf.storage if leaf else storage if slot.site is None else None
        if storage is None or storage.nbytes() < ref.span[1]:
            return "unknown"
        tensor = ref.on(storage)
        kind = probe.kind_of(tensor)
        if kind == "inf" and not slot.taints and probe.is_sentinel(tensor):
            return "mask"
        return kind or "finite"


def is_whole(ref: Ref, nbytes: int) -> bool:
    return math.prod(ref.size) * ref.dtype.itemsize >= nbytes


def _from_finite_values(call: Call) -> bool:
    for ref in call.reads:
        if not ref.slot.clean and ref.dtype in INEXACT:
            return False
    return not ops.has_nonfinite_scalar(call.args, call.kwargs)
