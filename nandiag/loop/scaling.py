"""Count the updates that GradScaler skips."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from nandiag.loop.position import Site
from nandiag.loop.steps import Moment
from nandiag.tensors.scalars import Reading


class Skips:
    def __init__(self) -> None:
        self.site: Site | None = None  # The running `scaler.step`.
        self.hook_fired = False
        self.flag: Reading | None = None  # A fused optimizer's own word that it skipped.
        self.total = 0
        self.applied = 0
        self.collapsed = False
        self._since: dict[object, Moment] = {}  # By optimizer: one may skip alone.

    @property
    def since(self) -> Moment | None:
        """The first skip of the unbroken run of skips that is going on."""
        return next(iter(self._since.values()), None)

    @contextmanager
    def attempt(self, site: Site) -> Iterator[None]:
        self.site, self.hook_fired, self.flag = site, False, None
        try:
            yield
        finally:
            self.site = None

    def count(self, site: Site, optimizer: object) -> bool:
        """Returns whether the attempt that just ended was skipped."""
        skipped = not self.hook_fired or bool(self.flag and any(self.flag.values))
        if skipped:
            self.total += 1
            self._since.setdefault(optimizer, site.moment)
        else:
            self.applied += 1
            self._since.pop(optimizer, None)
        return skipped
