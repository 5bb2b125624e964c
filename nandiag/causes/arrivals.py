"""Values that no observed op made: they came in the data, or were in the stored state."""

from __future__ import annotations

import math

from nandiag import words
from nandiag.causes.phrases import index
from nandiag.causes.scene import Explanation
from nandiag.diagnosis import Event


def explain_arrival(event: Event) -> Explanation:
    kind = words.kind(event.kind)
    held = kind + _amount(event)
    if event.phase == "input":
        subject = f"The data in {event.tensor}" if event.tensor else "The data"
        return Explanation(
            "nonfinite_input",
            f"{subject} already held {held} when it arrived, so it was in the source or was made "
            "while loading.",
            f"Repair or drop these samples when loading. Multiplying by a mask does not remove "
            f"{kind}, and torch.nan_to_num makes a made-up number of it.",
        )
    if event.phase == "state":
        return Explanation(
            "nonfinite_state",
            f"{event.tensor or 'The stored state'} already held {held}, and no op of the run wrote "
            "it, so it was loaded, initialised or set outside PyTorch that way.",
            "Load a checkpoint whose values are finite, or initialise this tensor again.",
        )
    return Explanation("unknown")


def _amount(event: Event) -> str:
    """Such as " at [3, 2] (5 of 64 values)"."""
    place = f" at {index(event.element)}" if event.element else ""
    held = event.output
    bad = held and (held.nan if event.kind == "nan" else held.inf)
    if not held or not bad or (size := math.prod(held.shape)) < 2:
        return place
    return f"{place} ({bad:,} of {size:,} values)"
