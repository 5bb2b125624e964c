"""Note where and with which status a script asks to exit, which `atexit` can no longer see."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from nandiag.compat.patching import wrap
from nandiag.frames import Stack, capture


class Exit:
    """Remembers the status and the place of the script's call to exit."""

    def __init__(self) -> None:
        self.status = 0
        self.frames: Stack = ()  # Those that asked for a failing status.

    def install(self, undo: ExitStack, finish: Callable[[BaseException | None], None]) -> None:
        """`finish` is called before `os._exit`, which runs no handler."""

        def by_unwinding(original: Any, *status: Any) -> None:
            self._note(status[0] if status else None)
            original(*status)

        def at_once(original: Any, status: int) -> None:
            self._note(status)
            finish(sys.exc_info()[1] if status else None)
            original(status)

        wrap(undo, sys, "exit", by_unwinding)
        wrap(undo, os, "_exit", at_once)

    def forget(self) -> None:
        """Training goes on, so any exit was caught."""
        self.status, self.frames = 0, ()

    def _note(self, status: object) -> None:
        self.status = status % 256 if isinstance(status, int) else int(status is not None)
        self.frames = capture(sys._getframe(1)) if self.status else ()
