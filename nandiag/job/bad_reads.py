"""Tell a script that gave up over a non-finite value from one whose data ran out."""

from __future__ import annotations

from dataclasses import dataclass, field

from nandiag import frames, harm
from nandiag.job.position import Site
from nandiag.source import guards
from nandiag.source.reactions import Reaction, reaction_to

_MOST_PLACES = 16


@dataclass
class BadRead:
    """A place at which the script has read a non-finite value, or the result of a test of one."""

    site: Site  # Of the first time.
    record: object  # What the back end needs to explain that one.
    passes: set[int] = field(default_factory=set)  # The forward passes in which it did so.
    was_last_batch: bool = False  # The latest time, of its DataLoader's epoch.

    def has_ended_training(self, crash: BaseException | None) -> bool:
        if guards.of_reading(self.site.stack):
            return True
        reaction = reaction_to(self.site.stack)
        if crash:
            was_raised = guards.ended_at_raise(frames.of_traceback(crash.__traceback__))
            return was_raised and reaction >= Reaction.MAY_STOP
        if reaction is Reaction.MAY_STOP and not self.was_last_batch:
            return True
        is_endless = bool(reaction) and len(self.passes) >= harm.SKIPS_IN_A_ROW
        return is_endless or reaction is Reaction.STOPS


class BadReads:
    """Those since the script last trained."""

    def __init__(self) -> None:
        self.by_place: dict[str | None, BadRead] = {}

    def note(self, site: Site, record: object, model_calls: int, is_last_batch: bool) -> None:
        place = frames.place(site.stack)
        if place in self.by_place or len(self.by_place) < _MOST_PLACES:
            read = self.by_place.setdefault(place, BadRead(site, record))
            read.passes.add(model_calls)
            read.was_last_batch = is_last_batch

    def training_goes_on(self) -> None:
        self.by_place.clear()

    def given_up_at(self, error: BaseException | None) -> str | None:
        """The place of the one over which the script has ended, perhaps with this error."""
        crash = None if isinstance(error, SystemExit) else error
        ended = (place for place, read in self.by_place.items() if read.has_ended_training(crash))
        return next(ended, None)
