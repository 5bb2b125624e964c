"""Attribution while the script runs. It reads only the record and one flag per tensor.

It knows tensors, not elements, so it lists suspects where several births meet. The tape settles
between them later; this is the answer that remains if the tape cannot be run.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from nandiag.diagnosis import Kind
from nandiag.loop.position import Site
from nandiag.tape import operators
from nandiag.tape.provenance import Nature, Origin, Provenance, earliest, nature_of, start
from nandiag.trace.record import LiveOp, LiveRef, StorageInfo, Taint

# What a tensor held before the op ran. "mask" is an Inf that looks intended.
Sight = Literal["finite", "nan", "inf", "mask", "unknown"]
Look = Callable[[LiveRef], Sight]

_MOST_CHAINS = 8
_MOST_REGIONS = 64
_MOST_PLACES = 200


@dataclass
class Place:
    """One line that has made NaNs."""

    first: Origin
    count: int = 0


class TaintTracker:
    def __init__(self) -> None:
        self.dirty = False  # Something unintended was written since this was last cleared.
        self.places: dict[object, Place] = {}
        self._tainted: weakref.WeakSet[StorageInfo] = weakref.WeakSet()

    def note(
        self, call: LiveOp, kinds: Sequence[tuple[LiveRef, Kind | None]], look: Look
    ) -> Origin | None:
        """Account for one op's outputs. Returns the birth, if it made one."""
        incoming: list[Provenance] = []
        if any(kind for _, kind in kinds):
            unread = _unread(call)
            for ref in call.reads:
                if not any(ref is other for other in unread):
                    incoming += self._chains_in(ref, call, look(ref))
        made: dict[Kind, tuple[Provenance, ...]] = {}
        birth = None
        for kind in ("nan", "inf"):
            if any(kind == found for _, found in kinds):
                birth = birth or self._birth(call, kind, incoming, look)
                made[kind] = self._descend(call, kind, incoming, birth)
        for ref, found in kinds:
            self.mark(ref, made[found] if found else ())
        chains = [chain for found in made.values() for chain in found]
        if not any(birth in (chain.origin, chain.first_nan, chain.spent) for chain in chains):
            return None
        if birth and birth.kind == "nan":
            self._count(birth)
        return birth

    def _birth(self, call: LiveOp, kind: Kind, incoming: list[Provenance], look: Look) -> Origin:
        constant = not incoming and (
            call.traits.has_nonfinite_scalar(call.args, call.kwargs)
            or any(ref.slot.nature == "literal" and look(ref) != "finite" for ref in call.reads)
        )
        nature = nature_of(call.traits, kind, constant, call.site.optimizer)
        return Origin(call.serial, call.site, kind, nature, call.traits.name)

    def _descend(
        self, call: LiveOp, kind: Kind, incoming: list[Provenance], birth: Origin
    ) -> tuple[Provenance, ...]:
        if not incoming:
            return (start(birth),)
        if kind == "inf":
            chains = [chain for chain in incoming if not chain.first_nan] or incoming
        elif any(chain.first_nan for chain in incoming):
            chains = incoming
        else:
            real = [chain for chain in incoming if not chain.intended]
            chains = [chain.turned(birth) for chain in real or incoming[:1]]
        chains = [chain.through(birth, call.traits, call.site.moment) for chain in chains]
        return tuple(earliest(chains)[:_MOST_CHAINS])

    def _chains_in(self, ref: LiveRef, call: LiveOp, sight: Sight) -> list[Provenance]:
        if sight == "finite":
            return []
        chains = self.chains(ref)
        if sight in ("inf", "mask"):
            chains = [chain for chain in chains if not chain.first_nan] or chains
        if chains or sight == "unknown" or ref.slot.nature == "literal":
            return chains
        if any(target.slot.nature == "received" for target in call.written):
            ref.slot.nature = "received"  # A backend's own buffer, copied out as the wait ends.
        return [self.arrive(ref, sight, call.site, call.serial - 1)]

    def arrive(
        self, ref: LiveRef, sight: Sight, site: Site, serial: int, counts: bool = True
    ) -> Provenance:
        """Account for non-finite values that no op is known to have written."""
        slot = ref.slot
        nature: Nature = "written" if sight == "mask" else "arrived"
        op = None
        if slot.nature == "blank" and slot.site:
            nature, op, site = "blank", "aten.empty.memory_format", slot.site
        elif slot.nature == "received":
            nature = "received"
        birth = Origin(serial, site, "nan" if sight == "nan" else "inf", nature, op, ref)
        if counts and sight == "nan" and nature == "arrived":
            self._count(birth)
        self.mark(ref, (start(birth),))
        return start(birth)

    def chains(self, ref: LiveRef) -> list[Provenance]:
        if not ref.slot.taints:
            return []
        low, high = ref.span
        spans = ((taint.ref.span, taint.chains) for taint in ref.slot.taints)
        return [c for (first, last), chains in spans if first < high and low < last for c in chains]

    def mark(self, ref: LiveRef, chains: tuple[Provenance, ...]) -> None:
        """`ref` was written; these chains, maybe none, are all that it now holds."""
        slot = ref.slot
        kept = [taint for taint in slot.taints if not _covers(ref, taint.ref)]
        if chains:
            kept.append(Taint(ref, chains))
            slot.clean = False
            self._tainted.add(slot)
            self.dirty = self.dirty or not all(chain.intended for chain in chains)
        slot.taints = tuple(kept[-_MOST_REGIONS:])

    def taints(self) -> Iterable[Taint]:
        """Those of the storages that are still in memory."""
        for slot in list(self._tainted):
            if slot.taints and slot.storage() is not None:
                yield from slot.taints
            else:
                self._tainted.discard(slot)

    def _count(self, birth: Origin) -> None:
        site = birth.site
        key = (birth.op, site.grad_fn, site.stack) if birth.op else None
        if key in self.places or len(self.places) < _MOST_PLACES:
            self.places.setdefault(key, Place(birth)).count += 1


def _unread(call: LiveOp) -> list[LiveRef]:
    """The operands whose non-finite values can't have reached the op's results."""
    traits = call.traits
    names = [(index, name) for index, name in traits.writes if name in traits.unread]
    values = [call.args[i] if i < len(call.args) else call.kwargs.get(name) for i, name in names]
    return [*operators.flatten(values), *traits.side_operands(call.args)]


def _covers(outer: LiveRef, inner: LiveRef) -> bool:
    if outer[2:6] == inner[2:6]:
        return True
    (low, high), (first, last) = outer.span, inner.span
    return low <= first and last <= high and outer.numel * outer.dtype.itemsize >= high - low
