"""Tell the models and optimizers of this run from those that were only lying in memory."""

from __future__ import annotations

import weakref
from typing import Any


class Scope:
    """Everything belongs to the run, unless `overlook_existing` has been called."""

    def __init__(self) -> None:
        self._own: weakref.WeakValueDictionary[int, Any] | None = None  # None if all things are.
        self.older: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # Used.

    def overlook_existing(self) -> None:
        """From now on, count only what is made or used: a notebook holds earlier attempts too."""
        self._own = weakref.WeakValueDictionary()

    def overlooks(self, key: int) -> bool:
        """Whether the thing with this id is left out."""
        return self._own is not None and key not in self._own

    def made(self, thing: object) -> None:
        if self._own is not None:
            self._own[id(thing)] = thing

    def used(self, thing: object) -> bool:
        """Returns whether it was left out until now."""
        if thing is None or not self.overlooks(id(thing)):
            return False
        self.older[id(thing)] = thing
        self.made(thing)
        return True
