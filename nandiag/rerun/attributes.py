"""The attributes that each recorded call of a model found, to give it the same ones again."""

from __future__ import annotations

from collections.abc import Sequence
from operator import is_
from typing import Any

from nandiag.compat import names

Table = dict[str, Any]  # An object's attributes, or a module's parameters or buffers.
ABSENT = object()


class Changes(dict[str, Any]):
    """The entries that the script has set or deleted since the last call with this table."""


def changes(old: Table, new: Table) -> Changes:
    if len(old) == len(new) and all(map(is_, old.values(), new.values())):
        return Changes()
    found = ((key, new.get(key, ABSENT)) for key in old.keys() | new.keys())
    return Changes((key, value) for key, value in found if value is not old.get(key, ABSENT))


def remove_hooks(tables: Sequence[Table], ids: range) -> None:
    """Take away the hooks that a call registered, since its second run registers them again."""
    for hooks in (table.get(name, {}) for table in tables for name in names.ALL_HOOK_TABLES):
        for key in [key for key in hooks if key in ids]:
            del hooks[key]


class Attributes:
    """Only a table's first call gets a copy. More would keep alive what every call left in it."""

    def __init__(self) -> None:
        self._left: dict[int, Table] = {}  # By the table's id: how its latest call left it.

    def before_call(self, tables: list[Table]) -> list[Table]:
        """For each table, a shallow copy or its Changes."""
        if not self._left:
            return list(map(dict.copy, tables))
        return [self.since_last_call(table, table) for table in tables]

    def since_last_call(self, table: Table, content: Table) -> Table:
        left = self._left.pop(id(table), None)
        return dict.copy(content) if left is None else changes(left, content)

    def after_call(self, tables: list[Table]) -> None:
        self._left.update(zip(map(id, tables), map(dict.copy, tables)))

    def copy(self) -> Attributes:
        other = Attributes()
        other.extend(self)
        return other

    def extend(self, later: Attributes) -> None:
        self._left |= later._left
