"""Count the updates that are skipped, by GradScaler or by the script."""

from __future__ import annotations

from typing import NamedTuple

from nandiag.job.counter import Moment


class Skipping(NamedTuple):
    """An unbroken run of updates that were skipped for their gradients."""

    since: Moment
    by_scaler: bool  # By GradScaler, and not by the script or its framework.


class Skips:
    """The numbers of skipped and applied updates, and when the present run of skips began."""

    def __init__(self) -> None:
        self.total = 0
        self.applied = 0
        self.first: Moment | None = None
        self._runs: dict[object, tuple[Moment, int]] = {}  # By optimizer: one may skip alone.

    @property
    def is_skipping(self) -> bool:
        return bool(self._runs)

    @property
    def since(self) -> Moment | None:
        """The first skip of the unbroken run of skips that is going on."""
        return next((since for since, _ in self._runs.values()), None)

    def run_of(self, optimizer: object) -> tuple[Moment, int] | None:
        """When its present run of skips began, and how long that is."""
        return self._runs.get(optimizer)

    def count(self, optimizer: object, moment: Moment, skipped: bool) -> None:
        if skipped:
            self.total += 1
            self.first = self.first or moment
            since, length = self._runs.get(optimizer, (moment, 0))
            self._runs[optimizer] = since, length + 1
        else:
            self.applied += 1
            self._runs.pop(optimizer, None)
