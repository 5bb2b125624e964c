"""The verdict of a replay: whether the recorded fault came back."""

from __future__ import annotations

from typing import Literal

from nandiag.diagnosis import Event

Outcome = Literal["reproduced", "different_fault", "not_reproduced"]


def compare(recorded: Event | None, found: Event | None, same_source: bool) -> Outcome:
    """An edited script's lines have moved, so there the line's text stands for its number."""

    def identity(event: Event) -> tuple[object, ...]:
        text = next((line.text.strip() for line in event.source if line.number == event.line), None)
        place = (event.file, event.line) if same_source else text
        return event.step, event.phase, event.layer, event.grad_fn or event.op, event.op and place

    if found is None:
        return "not_reproduced"
    same = recorded is None or identity(recorded) == identity(found)
    return "reproduced" if same else "different_fault"
