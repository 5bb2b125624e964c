"""Notice a schedule of the script's own that `--skip-ahead` has left at its start."""

from __future__ import annotations

from collections.abc import Iterable

from nandiag import frames
from nandiag.diagnosis import Frame
from nandiag.tape.ops import Op, Tape
from nandiag.trace.record import LiveOp

Numbers = dict[tuple[str, str], set[float]]  # By the text of a line of the user's, and the op.


class Schedules:
    """Compares the Python numbers that the same lines give to their ops.

    A number that differs from the recorded one is the fix if it stays, and a schedule if it moves.
    """

    def __init__(self, tape: Tape | None) -> None:
        ops = [entry for entry in (tape.entries if tape else ()) if isinstance(entry, Op)]
        self._recorded = _numbers((op, op.site.stack) for op in ops if op.site.phase == "forward")
        self._differing: Numbers | None = None  # In the first step.
        self.line: str | None = None  # One that follows a schedule.

    def note_step(self, ops: Iterable[LiveOp]) -> None:
        forward = (op for op in ops if op.site.phase == "forward")
        now = _numbers((op, frames.readable(op.site.stack)) for op in forward)
        if self._differing is None:
            recorded = self._recorded
            self._differing = {k: v for k, v in now.items() if not recorded.get(k, v) <= v}
        else:
            moved = (
                key[0] for key, first in self._differing.items() if now.get(key, first) != first
            )
            self.line = self.line or next(moved, None)

    @property
    def has_other_numbers(self) -> bool:
        return bool(self._differing)


def _numbers(ops: Iterable[tuple[Op | LiveOp, tuple[Frame, ...]]]) -> Numbers:
    found: Numbers = {}
    for op, stack in ops:
        given = (*op.args, *op.kwargs.values())
        numbers = {value for value in given if type(value) in (int, float) and value == value}
        if op.traits.pointwise and numbers and (frame := frames.blamed(stack)) and frame.user:
            found.setdefault((frame.code, op.name), set()).update(numbers)
    return found
