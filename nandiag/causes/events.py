"""Explain an event without its operands: bad data or state, a custom kernel, or a distant mask."""

from __future__ import annotations

import math
from dataclasses import replace

from nandiag import words
from nandiag.causes.phrases import index
from nandiag.causes.scene import Explanation
from nandiag.diagnosis import Event

CUSTOM_KERNEL = "custom_kernel"
GRAPH_REPLAY = "CUDAGraph.replay"


def explained(event: Event) -> Event:
    found = explain_kernel(event) if event.op else explain_arrival(event)
    return replace(event, cause=found.cause, why=found.why, remedy=found.remedy)


def explain_arrival(event: Event) -> Explanation:
    """Explain a value that no observed op made: it came in the data, or was in the state."""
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
    """Where and how many the bad values are, such as " at [3, 2] (5 of 64 values)"."""
    place = f" at {index(event.element)}" if event.element else ""
    held = event.output
    bad = held and (held.nan if event.kind == "nan" else held.inf)
    if not held or not bad or (size := math.prod(held.shape)) < 2:
        return place
    return f"{place} ({bad:,} of {size:,} values)"


def explain_kernel(event: Event) -> Explanation:
    """Explain a value from a custom kernel or a CUDA graph, whose inside torch does not show."""
    kind = words.kind(event.kind)
    if event.op == GRAPH_REPLAY:
        return Explanation(
            "inside_cuda_graph",
            f"The {kind} was made during the replay of a CUDA graph, whose ops can't be checked.",
            "Run the same step without the graph, under `nandiag run`, to get the op.",
        )
    return Explanation(
        CUSTOM_KERNEL,
        f"The result of {event.op} held {kind}. Torch does not show what happens inside it: its "
        "code computed that value, or left that memory unwritten.",
        "Compare it with a plain PyTorch version on the same input, and check that it writes "
        "every element of its result.",
    )


def far_from_mask(event: Event, used: Event) -> Event:
    """Add that it began with an infinite constant, which the op `used` first took as a number."""
    place = f" at {used.file}:{used.line}" if used.file else ""
    story = f"It all began with an infinite constant, which {used.op}{place} took as a number."
    return replace(
        event,
        why=f"{event.why} {story}" if event.why else story,
        remedy=f"Keep the constant from getting through{place}: leave the masked elements out, "
        "and see that no row is masked whole.",
    )
