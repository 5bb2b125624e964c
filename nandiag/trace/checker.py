"""Check each op's outputs: at once on the CPU, and in batches on an accelerator."""

from __future__ import annotations

import math
from collections.abc import Callable

from torch import Tensor, UntypedStorage

from nandiag.diagnosis import Kind
from nandiag.internals.tensors import unobserved
from nandiag.observe import probe
from nandiag.observe.history import History
from nandiag.observe.probe import INEXACT, Gauge, Reading
from nandiag.trace.chains import Birth
from nandiag.trace.ledger import Ledger, Look, Sight
from nandiag.trace.record import Call, Ref
from nandiag.trace.reel import COPY_BUDGET, Reel

_MOST_UNREAD = 20_000
_RANGED = probe.WIDE | probe.HALF


class Checker:
    def __init__(self, ledger: Ledger, reel: Reel, gauge: Gauge, history: History) -> None:
        self._ledger, self._reel, self._gauge, self._history = ledger, reel, gauge, history
        self._unread: list[tuple[Call, list[Ref], Reading] | Callable[[], None]] = []
        self._sources: list[UntypedStorage] = []
        self._source_bytes = 0

    def check(self, call: Call, outputs: list[tuple[Ref, Tensor]]) -> Birth | None:
        """Returns a birth only if it is known at once, while the op's operands are at hand."""
        if not outputs:
            return None
        if self._gauge.is_remote(outputs[0][1]):
            self._defer(call, [(r, t) for r, t in outputs if r.dtype in INEXACT and t.numel()])
            return None
        if call.facts.moves and not self._unread and _from_finite_values(call):
            kinds: list[tuple[Ref, Kind | None]] = [(ref, None) for ref, _ in outputs]
        else:
            first, tensor = outputs[0]
            site = call.site
            if site.layer is not None and site.phase == "forward" and first.dtype in _RANGED:
                peak = probe.peak_of(tensor)
                self._history.note_output(site.layer, first.dtype, peak)
                kind = probe.kind_of_number(peak)
            else:
                kind = probe.kind_of(tensor)
            if len(outputs) == 1 and not (kind or call.written):  # By far the commonest case.
                first.slot.clean = True
                return None
            kinds = [(first, kind), *((ref, probe.kind_of(other)) for ref, other in outputs[1:])]
            if self._unread and any(kind for _, kind in kinds):
                self.flush()
        return self._account(call, kinds, True)

    def _defer(self, call: Call, outputs: list[tuple[Ref, Tensor]]) -> None:
        if outputs:
            reading = self._gauge.peaks([tensor for _, tensor in outputs])
            self._unread.append((call, [ref for ref, _ in outputs], reading))
            for ref in call.reads:  # What no op made and no tape holds may have to be looked at.
                slot = ref.slot
                if (
                    slot.site is None
                    and slot.leaf is None
                    and (storage := slot.storage()) is not None
                ):
                    self._sources.append(storage)
                    self._source_bytes += 0 if call.facts.gathers else storage.nbytes()
            if len(self._unread) > _MOST_UNREAD or self._source_bytes > COPY_BUDGET:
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
        if self._unread:
            with unobserved():
                self._catch_up()

    def _catch_up(self) -> None:
        unread, self._unread = self._unread, []
        self._gauge.read()
        sources, self._sources, self._source_bytes = self._sources, [], 0
        for item in unread:
            if callable(item):
                item()
                continue
            call, refs, reading = item
            if call.site.layer is not None and call.site.phase == "forward":
                self._history.note_output(call.site.layer, refs[0].dtype, reading.values[0])
            kinds = [probe.kind_of_number(peak) for peak in reading.values]
            self._account(call, list(zip(refs, kinds)), False)
        del sources

    def _account(self, call: Call, kinds: list[tuple[Ref, Kind | None]], now: bool) -> Birth | None:
        birth = None
        for ref, kind in kinds:
            if kind or ref.slot.taints:
                birth = self._ledger.note(call, kinds, self._looker(call, now))
                break
        for ref, kind in kinds:
            slot = ref.slot
            if not kind and not slot.clean and not slot.taints:
                storage = slot.storage()
                # A new tensor is all of its storage; a written one may be only a part.
                slot.clean = not call.written or storage is None or is_whole(ref, storage.nbytes())
                slot.nature = None if slot.clean else slot.nature
        return birth

    def _looker(self, call: Call, now: bool) -> Look:
        written = {ref.slot for ref in call.written}
        return lambda ref: self.look(ref, now and ref.slot not in written)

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
    return not call.facts.has_nonfinite_scalar(call.args, call.kwargs)
