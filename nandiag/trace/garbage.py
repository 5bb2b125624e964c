"""Keep the tracer's record from setting off Python's garbage collector.

The record is some thirty small objects for each op, all freed as the next step begins. Python takes
them for growth, and searches the whole heap every few steps, which can be a quarter of the time.
"""

from __future__ import annotations

import gc
from contextlib import ExitStack

_ALLOWANCE = 50_000  # Objects that a step may add before the collector runs.


class Collector:
    """Holds the collector back during a step, and lets it catch up between steps."""

    def __init__(self) -> None:
        self._raised: tuple[int, ...] | None = None  # The thresholds as we set them.

    def install(self, undo: ExitStack) -> None:
        self._raise()
        undo.callback(self._lower)

    def catch_up(self) -> None:
        """Call this when the record has been dropped, so that only the script's objects count."""
        if self._raised is not None:
            self._lower()
            _ = {self}  # Python decides whether to collect when a container is made.
            self._raise()

    def _raise(self) -> None:
        first, *rest = gc.get_threshold()
        self._raised = (first and first + _ALLOWANCE, *rest)  # 0 switches the collector off.
        gc.set_threshold(*self._raised)

    def _lower(self) -> None:
        raised, self._raised = self._raised, None
        if raised is not None and raised[0] and gc.get_threshold() == raised:  # Or the script's.
            gc.set_threshold(raised[0] - _ALLOWANCE, *raised[1:])
