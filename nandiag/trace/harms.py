"""Put the harm that the supervisor has seen on the record, with the chains that led to it."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from nandiag import causes
from nandiag.diagnosis import Kind
from nandiag.observe import probe
from nandiag.observe.census import Held
from nandiag.observe.harm import Harm
from nandiag.observe.ignoring import Ignore
from nandiag.observe.position import Site
from nandiag.trace.births import bad_elements, first_true
from nandiag.trace.chains import Birth, Chain, earliest, start
from nandiag.trace.checker import Checker
from nandiag.trace.kernels import Kernels
from nandiag.trace.ledger import Ledger
from nandiag.trace.record import Check, Ref
from nandiag.trace.reel import Reel
from nandiag.trace.slots import Slots

_MOST_STATE_CHECKED = 64 << 20  # Bytes of harmed state that a tape follows; the rest is named.


class Harms:
    def __init__(
        self,
        kernels: Kernels,
        slots: Slots,
        checker: Checker,
        ledger: Ledger,
        reel: Reel,
        ignore: Ignore,
    ) -> None:
        self.checks: list[Check] = []  # In the order in which they were found.
        self._kernels, self._slots, self._checker = kernels, slots, checker
        self._ledger, self._reel, self._ignore = ledger, reel, ignore

    def found_in_state(self, held: Held, tensor: Tensor, kind: Kind, site: Site) -> None:
        """Values that were loaded or set into a model are its state's, no longer data."""
        self._checker.flush()
        ref = self._slots.ref(tensor)
        chains = self._ledger.chains(ref)
        if not chains:
            sight = "mask" if kind == "inf" and probe.is_sentinel(tensor) else kind
            chains = [self._ledger.arrive(ref, sight, site, self._reel.serial + 1, counts=False)]
        renamed = [_as_state(chain, held, tensor, kind, site) for chain in chains]
        if renamed != chains:
            self._reel.disown(ref.slot)
        self._ledger.mark(ref, tuple(renamed))

    def confirm(self, harm: Harm) -> bool:
        """Put the harm on the record. False if the values turn out to be intended."""
        self._kernels.check_written(victim.tensor for victim in harm.victims)
        self._checker.flush()
        refs: list[tuple[str, Ref]] = []
        chains: list[Chain] = []
        size = 0
        for victim in list(harm.victims):
            if victim.held:
                self.found_in_state(victim.held, victim.tensor, victim.kind, harm.site)
            ref = self._slots.ref(victim.tensor)
            own = self._ledger.chains(ref) or [
                self._ledger.arrive(ref, victim.kind, harm.site, self._reel.serial + 1)
            ]
            if all(self._is_meant(chain, harm, victim.held) for chain in own):
                harm.victims.remove(victim)
            elif not victim.held or size < _MOST_STATE_CHECKED:
                size += victim.tensor.nbytes
                refs.append((victim.name, ref))
                chains += own
        if refs:
            refs += [(name, self._slots.ref(tensor)) for name, tensor in harm.beside]
            self.add(Check(harm.reached, refs, harm.site, harm.only, tuple(earliest(chains))))
        return bool(refs)

    def _is_meant(self, chain: Chain, harm: Harm, held: Held | None) -> bool:
        """Sentinels and unused memory are no harm. A NaN written into weights or statistics is."""
        origin = chain.origin
        if held and chain.intended:
            return True
        if held and origin.nature in ("written", "blank") and not held.must_be_finite:
            return True
        layer = origin.site.layer if harm.reached in ("output", "buffer") else None
        return self._ignore.matches(layer and layer.path)

    def add(self, check: Check) -> None:
        self._reel.add_check(check)
        self._reel.held = True
        self.checks.append(check)


def _as_state(chain: Chain, held: Held, tensor: Tensor, kind: Kind, site: Site) -> Chain:
    origin = chain.origin
    unnamed = origin.site.phase == "state" and "tensor" not in origin.details
    if chain.intended or chain.entered is not None or not (unnamed or origin.is_data):
        return chain
    stack = origin.site.stack if origin.op else ()
    found = {
        "output": causes.summarise(held.name, tensor),
        "element": first_true(bad_elements(tensor)),
    }
    details = {**found, **origin.details, "tensor": held.name}
    site = replace(site, phase="state", layer=held.layer, stack=stack, optimizer=None)
    nature = "state" if origin.nature in ("made", "arrived") else origin.nature
    return start(Birth(origin.serial, site, kind, nature, origin.op, origin.ref, details))
