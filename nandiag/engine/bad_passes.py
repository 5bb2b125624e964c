"""Tell which updates use the gradients of a backward pass whose loss was not finite."""

from __future__ import annotations

from nandiag.job.counter import Moment, StepCounter


class BadPasses:
    """Numbers the backward passes, and knows which were bad, used by an update, or cleared."""

    def __init__(self, counter: StepCounter) -> None:
        self.clearings = 0  # How often the script cleared gradients that no update had used.
        self._counter = counter
        self._bad = -1  # The latest.
        self._cleared = self._updated = self._used_from = 0  # Numbers of passes.

    def note_bad(self, moment: Moment) -> None:
        self._bad = max(self._bad, moment.passes)

    def note_cleared(self) -> None:
        passes = self._counter.now.passes
        self.clearings += passes > max(self._cleared, self._updated)
        self._cleared = passes

    def note_update(self) -> None:
        self._used_from, self._updated = self._first_in_use(), self._counter.now.passes

    def _first_in_use(self) -> int:
        """Several optimizers may update from the same passes."""
        is_shared = self._counter.now.passes == self._updated
        return max(self._cleared, self._used_from if is_shared else self._updated)

    @property
    def in_use(self) -> bool:
        """Whether an update that begins now would use the gradients of a bad loss."""
        return self._bad >= self._first_in_use()
