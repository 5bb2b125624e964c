"""Keep messages short when the names and errors in them come from a file."""

from __future__ import annotations

from collections.abc import Iterable

from nandiag.words import listing


def listed(names: Iterable[str], limit: int = 5) -> str:
    return listing([one_line(name) for name in dict.fromkeys(names)], limit)


def one_line(text: object, limit: int = 160) -> str:
    printable = "".join(c if c.isprintable() else " " for c in str(text)[: 2 * limit])
    line = " ".join(printable.split()).rstrip(".")
    return line if len(line) <= limit else f"{line[:limit]}..."
