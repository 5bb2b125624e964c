"""Count how many values the clamps and the like of a fix change."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from nandiag import frames
from nandiag.debugging import swallowing
from nandiag.diagnosis import Event
from nandiag.tape.ops import Op, Tape
from nandiag.trace.record import LiveOp
from nandiag.verdict.evidence import Guard

log = logging.getLogger(__name__)

_GUARDS = {"nan_to_num": "nan_to_num"} | dict.fromkeys(("clamp", "clamp_min", "clamp_max"), "clamp")
_NEAR = 3  # Lines from the recorded origin's.


class GuardCounter:
    """Looks at the guards that a recorded tape does not have, so that a fix must have added."""

    def __init__(self, tape: Tape, origin: Event) -> None:
        self._origin = origin
        self._recorded = {
            (_GUARDS[op.traits.base], line.text.strip())
            for op in tape.entries
            if isinstance(op, Op) and op.traits.base in _GUARDS
            for line in op.site.source
            if line.number == op.site.line
        }
        self.found: dict[str, Guard] = {}  # By place, the call that changed the largest share.

    def count(self, op: LiveOp, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """If this op, which is about to run, is a new guard, count the values that it changes."""
        name = _GUARDS.get(op.traits.base)
        if name is None or op.site.phase != "forward":
            return
        if type(args[0]) is list or "out" in kwargs:
            return
        given: Tensor = args[0]
        frame = frames.blamed(frames.readable(op.site.stack))
        if frame is None or (name, frame.code) in self._recorded or not given.numel():
            return
        is_near = frame.function == self._origin.function and (
            abs(frame.line - (self._origin.line or 0)) <= _NEAR
        )
        if not (given.requires_grad or is_near):  # It may serve a metric.
            return
        with swallowing(log, "counting what a guard changes"):
            result = op.traits.run(given.clone(), *args[1:], **kwargs)
            place = frames.place(op.site.stack) or ""
            guard = Guard(name, place, int((result != given).sum()), result.numel())
            both = (guard, self.found.get(place, guard))
            self.found[place] = max(both, key=lambda own: own.changed / own.size)
