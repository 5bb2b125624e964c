"""Keep messages short when the names and errors in them come from a file."""

from __future__ import annotations

from collections.abc import Iterable


def listed(names: Iterable[str], limit: int = 5) -> str:
    unique = list(dict.fromkeys(names))
    more = f" and {len(unique) - limit} more" if len(unique) > limit else ""
    return ", ".join(map(one_line, unique[:limit])) + more


def one_line(text: object, limit: int = 160) -> str:
    printable = "".join(c if c.isprintable() else " " for c in str(text)[: 2 * limit])
    line = " ".join(printable.split()).rstrip(".")
    return line if len(line) <= limit else f"{line[:limit]}..."
