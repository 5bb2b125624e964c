"""How a non-finite value descends from the place where it was born."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from nandiag.diagnosis import Event, Kind
from nandiag.tape.operators import OpTraits

Nature = Literal[
    "made",  # An op computed it.
    "written",  # The user wrote it as a constant.
    "blank",  # It lay in uninitialised memory.
    "arrived",  # It came from outside torch's ops.
    "state",  # It was found in a parameter, a buffer or an optimizer's state.
    "received",  # Another rank sent it.
]


@dataclass(eq=False)
class Origin:
    serial: int  # Orders births, and names the op on the tape.
    site: Any  # A live Site, or an Event on a stored tape.
    kind: Kind
    nature: Nature
    op: str | None = None
    ref: Any = None  # For a value that no op made: where it was found.
    details: dict[str, Any] = field(default_factory=dict)  # Fields for its Event.

    @property
    def is_data(self) -> bool:
        """Whether it belongs to the step whose batch carries it in, whenever it was made."""
        phase = self.site.phase
        return bool(phase == "input" or (self.nature == "arrived" and phase != "state"))


def nature_of(traits: OpTraits, kind: Kind, from_constant: bool, optimizer: str | None) -> Nature:
    """Whether an op's result is still the constant that it was given. A learning rate is not."""
    kept = traits.fills or (kind == "inf" and not optimizer)
    return "written" if from_constant and kept else "made"


@dataclass(frozen=True)
class Provenance:
    origin: Origin
    first_nan: Origin | None
    # For an intended Inf: the first op that used it as a number rather than as a mask.
    spent: Origin | None = None
    # For bad data: the moment when a model took it in, which may be long after it was made.
    entered: Any = None
    # For an origin that was blamed in place of an intended Inf: the chain of that Inf.
    mask: Provenance | None = field(default=None, compare=False)

    @property
    def intended(self) -> bool:
        return self.origin.nature == "written" and self.first_nan is None

    def turned(self, birth: Origin) -> Provenance:
        """This chain after `birth` made NaN of it. An intended Inf is never an origin."""
        if self.first_nan:
            return self
        return replace(start(birth), mask=self) if self.intended else replace(self, first_nan=birth)

    def through(self, birth: Origin, traits: OpTraits, now: Any) -> Provenance:
        """This chain after it passed the op that `birth` stands for, at the moment `now`."""
        if self.intended:
            spends = not self.spent and self.origin is not birth and not traits.carries
            return replace(self, spent=birth) if spends else self
        # Outside any layer, the batch may still be being fetched or moved.
        taken_in = birth.site.layer is not None or birth.site.phase == "backward"
        if taken_in and self.entered is None and self.origin.is_data:
            return replace(self, entered=now)
        return self


def start(birth: Origin) -> Provenance:
    return Provenance(birth, birth if birth.kind == "nan" else None)


def earliest(chains: Iterable[Provenance]) -> list[Provenance]:
    """Without repeats, and with the likeliest culprit first."""
    return sorted(
        dict.fromkeys(chains),
        key=lambda c: (c.intended, c.origin.serial, c.first_nan.serial if c.first_nan else 1 << 62),
    )


def culprit(harms: Sequence[Sequence[Provenance]]) -> Provenance | None:
    """The chain to blame for a step's harms, which are given in the order they happened."""
    ranked = [earliest(chains) for chains in harms if chains]
    if not ranked:
        return None
    best = next((chains[0] for chains in ranked if not chains[0].intended), None)
    if best is None:  # A mask did the harm as it is, without ever turning into NaN.
        mask = ranked[0][0]
        return replace(start(mask.spent or mask.origin), mask=mask)
    same = (chain for chains in ranked for chain in chains if chain.origin is best.origin)
    return earliest(same)[0]


def dated(event: Event, step: int) -> Event:
    """Bad data belongs to the step whose batch carried it in."""
    return replace(event, step=step) if event.phase == "input" else event
