"""The record of what was done in place of what the script asked for."""

from __future__ import annotations

import os
import sys
from collections import Counter
from types import FrameType

from nandiag.frames import is_user_file


class Substitutions:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first_lines: dict[str, str] = {}

    def add(self, sentence: str) -> None:
        self._counts[sentence] += 1
        if sentence not in self._first_lines and (line := _user_line(sys._getframe())):
            self._first_lines[sentence] = line

    def sentences(self) -> tuple[str, ...]:
        return tuple(self._sentence(*item) for item in list(self._counts.items()))

    def _sentence(self, sentence: str, count: int) -> str:
        times = "once" if count == 1 else f"{count} times"
        line = self._first_lines.get(sentence)
        return f"{sentence} ({line}, {times})" if line else f"{sentence} ({times})"


def _user_line(frame: FrameType | None) -> str | None:
    while frame is not None:
        if is_user_file(frame.f_code.co_filename):
            return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        frame = frame.f_back
    return None
