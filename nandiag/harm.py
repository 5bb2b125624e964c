"""The config's `ignore` patterns."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase


class Ignore:
    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = patterns
        self.used: set[str] = set()

    def matches(self, name: str | None) -> bool:
        """A pattern for a layer also covers everything inside that layer."""
        if name is None:
            return False
        parts = name.split(".")
        names = [".".join(parts[: count + 1]) for count in range(len(parts))]
        for pattern in self._patterns:
            if any(own == pattern or fnmatchcase(own, pattern) for own in names):
                self.used.add(pattern)
                return True
        return False
