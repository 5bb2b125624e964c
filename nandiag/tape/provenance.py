"""How a non-finite value descends from the place where it was made."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Protocol

from typing_extensions import TypeVar

from nandiag import harm
from nandiag.diagnosis import Event, Kind, Phase
from nandiag.harm import Nature
from nandiag.tape.operators import OpTraits
from nandiag.tape.refs import StorageT, TensorRef


class Place(Protocol):
    @property
    def phase(self) -> Phase: ...
    @property
    def layer(self) -> object: ...


# Where and when an op ran: an event and a step on a stored tape, a site and a moment in a live run.
SiteT = TypeVar("SiteT", bound=Place, default=Event)
MomentT = TypeVar("MomentT", default=int)


@dataclass(eq=False)
class Origin(Generic[StorageT, SiteT]):
    """The op that made a non-finite value from finite ones, or the place where one arrived."""

    serial: int  # Orders origins, and names the op on the tape.
    site: SiteT
    kind: Kind
    nature: Nature
    op: str | None = None
    ref: TensorRef[StorageT] | None = None  # For a value that no op made: where it was found.
    details: dict[str, Any] = field(default_factory=dict)  # Fields for its Event.

    @property
    def found_in(self) -> TensorRef[StorageT]:
        """The tensor of an origin that is no op on the tape."""
        assert self.ref is not None
        return self.ref

    @property
    def is_data(self) -> bool:
        """Whether it belongs to the step whose batch carries it in, whenever it was made."""
        phase = self.site.phase
        return bool(phase == "input" or (self.nature == "arrived" and phase != "state"))


@dataclass(frozen=True)
class Provenance(Generic[StorageT, SiteT, MomentT]):
    """The history of a non-finite value: its origin, and where it first became NaN."""

    origin: Origin[StorageT, SiteT]
    first_nan: Origin[StorageT, SiteT] | None
    # For an intended Inf: the first op that used it as a number rather than as a mask.
    spent: Origin[StorageT, SiteT] | None = None
    # For bad data: the moment when a model took it in, which may be long after it was made.
    entered: MomentT | None = None
    # For an origin that was blamed in place of an intended Inf: the provenance of that Inf.
    mask: Provenance[StorageT, SiteT, MomentT] | None = field(default=None, compare=False)

    @property
    def intended(self) -> bool:
        return harm.is_intended(self.origin.nature, became_nan=self.first_nan is not None)

    def turned(self, origin: Origin[StorageT, SiteT]) -> Provenance[StorageT, SiteT, MomentT]:
        """This provenance after `origin` made NaN of it. An intended Inf is never an origin."""
        if self.first_nan:
            return self
        return (
            replace(start(origin), mask=self) if self.intended else replace(self, first_nan=origin)
        )

    def through(
        self, origin: Origin[StorageT, SiteT], traits: OpTraits, now: MomentT
    ) -> Provenance[StorageT, SiteT, MomentT]:
        """This provenance after it passed the op that `origin` stands for, at the moment `now`."""
        if self.intended:
            spends = not self.spent and self.origin is not origin and not traits.carries
            return replace(self, spent=origin) if spends else self
        # Outside any layer, the batch may still be being fetched or moved.
        taken_in = origin.site.layer is not None or origin.site.phase == "backward"
        if taken_in and self.entered is None and self.origin.is_data:
            return replace(self, entered=now)
        return self


def start(origin: Origin[StorageT, SiteT]) -> Provenance[StorageT, SiteT, Any]:
    return Provenance(origin, origin if origin.kind == "nan" else None)


def earliest(
    provenances: Iterable[Provenance[StorageT, SiteT, MomentT]],
) -> list[Provenance[StorageT, SiteT, MomentT]]:
    """Sort them with the likeliest culprit first, and drop repeats."""
    return sorted(
        dict.fromkeys(provenances),
        key=lambda p: (p.intended, p.origin.serial, p.first_nan.serial if p.first_nan else 1 << 62),
    )


def culprit(
    harms: Sequence[Sequence[Provenance[StorageT, SiteT, MomentT]]],
) -> Provenance[StorageT, SiteT, MomentT] | None:
    """The provenance to blame for a step's harms, which are given in the order they happened."""
    ranked = [earliest(provenances) for provenances in harms if provenances]
    if not ranked:
        return None
    best = next((provenances[0] for provenances in ranked if not provenances[0].intended), None)
    if best is None:  # A mask did the harm as it is, without ever turning into NaN.
        mask = ranked[0][0]
        return replace(start(mask.spent or mask.origin), mask=mask)
    same = []
    for provenances in ranked:
        same += [provenance for provenance in provenances if provenance.origin is best.origin]
    return earliest(same)[0]


def dated(event: Event, step: int) -> Event:
    """Move an event in the data to `step`, whose batch carried it in."""
    return replace(event, step=step) if event.phase == "input" else event
