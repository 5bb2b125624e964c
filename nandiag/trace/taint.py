"""Follow non-finite values from tensor to tensor while the script runs, by one flag for each.

It knows tensors, not elements, so it lists suspects where several origins meet. The tape settles
between them later; this is the answer that remains if the tape cannot be run.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from nandiag import harm
from nandiag.diagnosis import Kind
from nandiag.harm import Nature
from nandiag.job.position import Site
from nandiag.tape import operators
from nandiag.tape.provenance import Origin, earliest, start
from nandiag.trace.record import LiveOp, LiveOrigin, LiveProvenance, LiveRef, StorageInfo, Taint

# What a tensor held before the op ran. "mask" is an Inf that looks intended.
Sight = Literal["finite", "nan", "inf", "mask", "unknown"]
Look = Callable[[LiveRef], Sight]

_MOST_PROVENANCES = 8
_MOST_REGIONS = 64
_MOST_PLACES = 200


@dataclass
class Place:
    """One line that has made NaNs."""

    first: LiveOrigin
    count: int = 0


class TaintTracker:
    """Follows which storages hold non-finite values, and where each of those came from."""

    def __init__(self) -> None:
        self.dirty = False  # Something unintended was written since this was last cleared.
        self.places: dict[object, Place] = {}
        self._tainted: weakref.WeakSet[StorageInfo] = weakref.WeakSet()

    def note(
        self, op: LiveOp, kinds: Sequence[tuple[LiveRef, Kind | None]], look: Look
    ) -> LiveOrigin | None:
        """Account for one op's outputs. Returns the origin, if it made one."""
        incoming: list[LiveProvenance] = []
        if any(kind for _, kind in kinds):
            unread = _unread(op)
            for ref in op.reads:
                if not any(ref is other for other in unread):
                    incoming += self._provenances_in(ref, op, look(ref))
        made: dict[Kind, tuple[LiveProvenance, ...]] = {}
        origin = None
        for kind in ("nan", "inf"):
            if any(kind == found for _, found in kinds):
                origin = origin or self._origin(op, kind, incoming, look)
                made[kind] = self._descend(op, kind, incoming, origin)
        for ref, found in kinds:
            self.mark(ref, made[found] if found else ())
        provenances = [p for found in made.values() for p in found]
        if not any(
            origin in (provenance.origin, provenance.first_nan, provenance.spent)
            for provenance in provenances
        ):
            return None
        if origin and origin.kind == "nan":
            self._count(origin)
        return origin

    def _origin(
        self, op: LiveOp, kind: Kind, incoming: list[LiveProvenance], look: Look
    ) -> LiveOrigin:
        constant = not incoming and (
            op.traits.has_nonfinite_scalar(op.args, op.kwargs)
            or any(ref.storage.nature == "literal" and look(ref) != "finite" for ref in op.reads)
        )
        nature = harm.nature_of(
            kind,
            from_constant=constant,
            fills=op.traits.fills,
            in_optimizer=bool(op.site.optimizer),
        )
        return Origin(op.serial, op.site, kind, nature, op.traits.name)

    def _descend(
        self, op: LiveOp, kind: Kind, incoming: list[LiveProvenance], origin: LiveOrigin
    ) -> tuple[LiveProvenance, ...]:
        if not incoming:
            return (start(origin),)
        if kind == "inf":
            provenances = [p for p in incoming if not p.first_nan] or incoming
        elif any(p.first_nan for p in incoming):
            provenances = incoming
        else:
            real = [p for p in incoming if not p.intended]
            provenances = [p.turned(origin) for p in real or incoming[:1]]
        provenances = [p.through(origin, op.traits, op.site.moment) for p in provenances]
        return tuple(earliest(provenances)[:_MOST_PROVENANCES])

    def _provenances_in(self, ref: LiveRef, op: LiveOp, sight: Sight) -> list[LiveProvenance]:
        if sight == "finite":
            return []
        provenances = self.provenances(ref)
        if sight in ("inf", "mask"):
            provenances = [p for p in provenances if not p.first_nan] or provenances
        is_arrival = not (provenances or sight == "unknown" or ref.storage.nature == "literal")
        if not is_arrival:
            return provenances
        if any(target.storage.nature == "received" for target in op.written):
            # A backend's own buffer, copied out as the wait ends.
            ref.storage.nature = "received"
        return [self.arrive(ref, sight, op.site, op.serial - 1)]

    def arrive(
        self, ref: LiveRef, sight: Sight, site: Site, serial: int, counts: bool = True
    ) -> LiveProvenance:
        """Account for non-finite values that no op is known to have written."""
        info = ref.storage
        nature: Nature = "written" if sight == "mask" else "arrived"
        op = None
        if info.nature == "blank" and info.site:
            nature, op, site = "blank", "aten.empty.memory_format", info.site
        elif info.nature == "received":
            nature = "received"
        origin = Origin(serial, site, "nan" if sight == "nan" else "inf", nature, op, ref)
        is_nan_from_outside = sight == "nan" and nature == "arrived"
        if counts and is_nan_from_outside:
            self._count(origin)
        self.mark(ref, (start(origin),))
        return start(origin)

    def provenances(self, ref: LiveRef) -> list[LiveProvenance]:
        if not ref.storage.taints:
            return []
        low, high = ref.span
        found: list[LiveProvenance] = []
        for taint in ref.storage.taints:
            first, last = taint.ref.span
            if first < high and low < last:
                found += taint.provenances
        return found

    def mark(self, ref: LiveRef, provenances: tuple[LiveProvenance, ...]) -> None:
        """Note that `ref` was written, and now holds only these provenances, maybe none."""
        info = ref.storage
        kept = [taint for taint in info.taints if not _covers(ref, taint.ref)]
        if provenances:
            kept.append(Taint(ref, provenances))
            self._tainted.add(info)
            self.dirty = self.dirty or not all(p.intended for p in provenances)
        info.taints = tuple(kept[-_MOST_REGIONS:])
        info.clean = info.clean and not kept

    def taints(self) -> Iterable[Taint]:
        """The taints of the storages that are still in memory."""
        for info in list(self._tainted):
            if info.taints and info.untyped() is not None:
                yield from info.taints
            else:
                self._tainted.discard(info)

    def take_dirty(self) -> bool:
        """Whether something unintended was written since this was last asked."""
        dirty, self.dirty = self.dirty, False
        return dirty

    def _count(self, origin: LiveOrigin) -> None:
        site = origin.site
        key = (origin.op, site.grad_fn, site.stack) if origin.op else None
        if key in self.places or len(self.places) < _MOST_PLACES:
            self.places.setdefault(key, Place(origin)).count += 1


def was_made_in_setup(provenance: LiveProvenance) -> bool:
    """Whether an op computed the value before training began, so that no batch brought it about."""
    return provenance.origin.nature == "made" and provenance.origin.site.in_setup


def _unread(op: LiveOp) -> list[LiveRef]:
    """The operands whose non-finite values can't have reached the op's results."""
    traits = op.traits
    names = [(index, name) for index, name in traits.writes if name in traits.unread]
    values = [op.args[i] if i < len(op.args) else op.kwargs.get(name) for i, name in names]
    return [*operators.flatten(values), *traits.side_operands(op.args)]


def _covers(outer: LiveRef, inner: LiveRef) -> bool:
    if outer.window == inner.window:
        return True
    (low, high), (first, last) = outer.span, inner.span
    return low <= first and last <= high and outer.numel * outer.dtype.itemsize >= high - low
