"""Count the updates that GradScaler skips."""

from __future__ import annotations

from nandiag.loop.steps import Moment


class Skips:
    """The numbers of skipped and applied updates, and when the present run of skips began."""

    def __init__(self) -> None:
        self.total = 0
        self.applied = 0
        self._since: dict[object, Moment] = {}  # By optimizer: one may skip alone.

    @property
    def since(self) -> Moment | None:
        """The first skip of the unbroken run of skips that is going on."""
        return next(iter(self._since.values()), None)

    def count(self, optimizer: object, moment: Moment, skipped: bool) -> None:
        if skipped:
            self.total += 1
            self._since.setdefault(optimizer, moment)
        else:
            self.applied += 1
            self._since.pop(optimizer, None)
