"""Tell which updates use the gradients of a backward pass whose loss was not finite."""

from __future__ import annotations

from collections import deque

from nandiag.loop.steps import Moment, StepCounter

_REMEMBERED = 1024  # `watch` learns of a bad loss only at the next update.


def _passes(moment: Moment) -> int:
    return moment.backwards + moment.grads


class BadPasses:
    """Numbers the backward passes, and knows which were bad, used by an update, or cleared."""

    def __init__(self, counter: StepCounter) -> None:
        self.discarded = 0  # How often the script cleared bad gradients in place of an update.
        self.clearings = 0  # How often it cleared any that no update had used.
        self._counter = counter
        self._bad: deque[int] = deque(maxlen=_REMEMBERED)
        self._unused: deque[range] = deque(maxlen=_REMEMBERED)  # Cleared, and not known to be bad.
        self._cleared = self._updated = self._used_from = 0  # Numbers of passes.

    def note_bad(self, moment: Moment) -> None:
        self._bad.append(_passes(moment))
        self._count(_passes(moment))

    def note_cleared(self) -> None:
        unused = range(max(self._cleared, self._updated), _passes(self._counter.now))
        self._cleared = unused.stop
        if unused:
            self.clearings += 1
            self._unused.append(unused)
            if self._bad:
                self._count(self._bad[-1])

    def note_update(self) -> None:
        self._used_from, self._updated = self._first_in_use(), _passes(self._counter.now)

    def _count(self, bad: int) -> None:
        if unused := next((own for own in self._unused if bad in own), None):
            self._unused.remove(unused)
            self.discarded += 1

    def _first_in_use(self) -> int:
        """Several optimizers may update from the same passes."""
        is_shared = _passes(self._counter.now) == self._updated
        return max(self._cleared, self._used_from if is_shared else self._updated)

    @property
    def in_use(self) -> bool:
        """Whether an update that begins now would use the gradients of a bad loss."""
        return bool(self._bad) and self._bad[-1] >= self._first_in_use()
