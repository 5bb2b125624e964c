"""The few phrases that messages in every package are made of."""

from __future__ import annotations

from collections.abc import Sequence

REPAIR_DATA = (
    "Repair or leave out such values when loading: they are often a marker for missing data, or "
    "in another unit."
)
UNREPEATABLE = (
    "That points to a race, unwritten memory, faulty hardware, or a write that torch does not see."
)


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or f'{noun}s'}"


def listing(items: Sequence[object], limit: int | None = None) -> str:
    """Join up to `limit` items, as in "a, b and 3 more"."""
    shown = ", ".join(map(str, items[:limit]))
    hidden = len(items) - len(items[:limit])
    return f"{shown} and {hidden:,} more" if hidden else shown


def kind(value: str) -> str:
    return "NaN" if value == "nan" else "Inf"


def without_module(path: str) -> str:
    """A path as format 1 checkpoints and older configs may have it: with no part `module`."""
    return ".".join(part for part in path.split(".") if part not in ("module", "_module"))


def layer(name: str) -> str:
    return f"layer {name}" if name else "the root module"


def lowered(sentence: str) -> str:
    """The sentence as it goes on after a colon. A name in capitals keeps them."""
    return sentence if sentence[1:2].isupper() else sentence[0].lower() + sentence[1:]
