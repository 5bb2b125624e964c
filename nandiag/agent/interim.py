"""Keep the command up to date on the faults of a script that goes on training."""

from __future__ import annotations

import time
from collections.abc import Callable

from nandiag.protocol import Answer, Reply, Scratch
from nandiag.verdict.grouping import is_pinned

_INTERVAL = 30.0  # Seconds between two replies that only have higher counts.
_PATIENCE = 5.0  # Seconds for which a rank that can't name the origin lets the others speak.


class InterimReplies:
    """Sends a new fault at once, so that it is shown, and outlasts a kill of the script."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self.is_first_to_report: Callable[[], bool] | None = None  # Only with several ranks.
        self._is_speaker: bool | None = None
        self._unsent: Answer | None = None
        self._sent: tuple[object, ...] = ()
        self._due = 0.0

    def send(self, answer: Answer) -> None:
        self._unsent = answer
        news = answer.time, len(answer.diagnosis.later_faults)
        if news != self._sent:
            self._sent, self._due = news, 0.0
        self.catch_up()

    def catch_up(self) -> None:
        """Send the latest answer if it is due. Call this after each step."""
        answer = self._unsent
        if answer is None or time.time() < self._due:
            return
        assert answer.diagnosis.fault
        ask = self.is_first_to_report
        may_speak = is_pinned(answer.diagnosis.fault) or time.time() > answer.time + _PATIENCE
        can_decide = may_speak or ask is None
        if self._is_speaker is None and can_decide:
            self._is_speaker = ask is None or ask()
        self._scratch.send(Reply((answer,), is_news=bool(self._is_speaker)))
        if self._is_speaker is None:
            self._due = answer.time + _PATIENCE
        else:
            self._unsent, self._due = None, time.time() + _INTERVAL
