"""Let a recursive model go as deep as under `python`, although each of its calls passes ours."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from typing import Any

from nandiag.compat.patching import wrap

_FACTOR = 2  # A module call takes three frames, and at most six with our wrappers and hooks.
_LARGEST = 2**31 - 1


def make_room(undo: ExitStack) -> None:
    """Raise the recursion limit, while the script still sets and reads its own."""
    own, set_limit = [sys.getrecursionlimit()], sys.setrecursionlimit

    def set_own(original: Any, limit: int) -> None:
        original(min(limit * _FACTOR, _LARGEST))
        own[0] = limit

    set_own(set_limit, own[0])
    undo.callback(lambda: set_limit(own[0]))
    wrap(undo, sys, "setrecursionlimit", set_own)
    wrap(undo, sys, "getrecursionlimit", lambda original: own[0])
