"""An infinite constant that turns to NaN only in a later phase, where nothing can be mended."""

from __future__ import annotations

from dataclasses import replace

from nandiag.diagnosis import Event


def far_from_mask(event: Event, used: Event) -> Event:
    """`used` is the first op that took the constant as a number rather than as a mask."""
    place = f" at {used.file}:{used.line}" if used.file else ""
    story = f"It all began with an infinite constant, which {used.op}{place} took as a number."
    return replace(
        event,
        why=f"{event.why} {story}" if event.why else story,
        remedy=f"Keep the constant from getting through{place}: leave the masked elements out, "
        "and see that no row is masked whole.",
    )
