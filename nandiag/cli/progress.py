"""One status line at the foot of the terminal, below the rows where the script's output scrolls."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable
from typing import TextIO

_INTERVAL = 0.25
_BAR = 20  # Columns.
_SAVE, _RESTORE, _CLEAR = "\x1b7", "\x1b8", "\x1b[2K"


class StatusLine:
    """Shows the number of steps done. It draws nothing unless it has a terminal."""

    def __init__(self, stream: TextIO | None, command: str, total: int | None, shown: bool) -> None:
        plain = os.getenv("NO_COLOR") or os.getenv("TERM", "dumb") == "dumb"
        can_draw = shown and not plain and stream and stream.isatty()
        self._stream = stream if can_draw else None
        self._command, self._total = command, total
        self._rows = 0
        self._began = self._drawn = time.monotonic()

    def __enter__(self) -> StatusLine:
        if self._stream:
            signal.signal(signal.SIGTSTP, self._suspend)
            signal.signal(signal.SIGWINCH, self._resized)
        return self

    def update(self, steps: Callable[[], int], percent: Callable[[], int] | None = None) -> None:
        """Draw the line again if that is due. A search and a replay have a bar."""
        now = time.monotonic()
        if self._stream is None or now - self._drawn < _INTERVAL:
            return
        self._drawn = now
        with contextlib.suppress(OSError):
            columns, rows = os.get_terminal_size(self._stream.fileno())
            if rows < 4 or os.tcgetpgrp(self._stream.fileno()) != os.getpgrp():  # A background job.
                return
            if rows != self._rows:  # Make room below the cursor, then fence the last row off.
                self._write(f"\x1bD\x1b[A{_SAVE}\x1b[1;{rows - 1}r{_RESTORE}")
                self._rows = rows
            total = f" of {self._total}" if self._total and steps() <= self._total else ""
            seconds = now - self._began
            has_bar = percent or (total and self._command == "replay")
            share = percent() if percent else 100 * steps() // (self._total or 1)
            bar = f"[{'#' * (share * _BAR // 100):.<{_BAR}}] " if has_bar else ""
            text = f"nandiag {self._command}: {bar}{steps()}{total} steps checked, {seconds:.0f} s"
            self._write(
                f"{_SAVE}\x1b[{rows};1H{_CLEAR}\x1b[2m{text[: columns - 1]}\x1b[0m{_RESTORE}"
            )

    def __exit__(self, *_: object) -> None:
        self._erase()

    def _suspend(self, *_: object) -> None:
        """Handle Ctrl-Z: give the shell its whole screen back, and stop."""
        self._erase()
        os.kill(os.getpid(), signal.SIGSTOP)

    def _resized(self, *_: object) -> None:
        """Erase the old line, which a resize leaves below the cursor, in the script's way."""
        if self._rows:
            with contextlib.suppress(OSError):
                self._write(f"{_SAVE}\x1b[r{_RESTORE}\x1b[J")
        self._rows = 0

    def _erase(self) -> None:
        if self._rows:
            with contextlib.suppress(OSError):
                self._write(f"{_SAVE}\x1b[{self._rows};1H{_CLEAR}\x1b[r{_RESTORE}")
        self._rows = 0

    def _write(self, text: str) -> None:
        """Write in one piece, so that the script's output can't land in the middle."""
        assert self._stream
        os.write(self._stream.fileno(), text.encode())
