"""Ranks tell each other that the run is over through their store, which needs no collective."""

from __future__ import annotations

import contextlib
import json
import threading
import time
from collections.abc import Callable
from dataclasses import replace

import torch.distributed as dist

from nandiag import plain
from nandiag.internals import ranks
from nandiag.job import Answer

_POLL = 0.05
_ALARM_POLL = 0.25
_SILENCE = 8.0  # Seconds. A rank that has said nothing for this long after the alarm is dead.
_LONGEST_WAIT = 1800.0


class Peers:
    def __init__(self, on_alarm: Callable[[], None]) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._store = ranks.default_store()  # Holding it also keeps rank 0's server up.
        self._on_alarm = on_alarm
        threading.Thread(target=self._listen, name="nandiag peers", daemon=True).start()

    def _has(self, key: str) -> bool:
        return bool(self._store.check([f"nandiag/{key}"]))

    def _say(self, key: str, text: str = "") -> None:
        with contextlib.suppress(RuntimeError):  # The store went down with a rank.
            self._store.set(f"nandiag/{key}", text)

    def _listen(self) -> None:
        with contextlib.suppress(RuntimeError):
            while not self._has("alarm"):
                time.sleep(_ALARM_POLL)
            self._say(f"alive/{self.rank}")
            self._on_alarm()

    def sound_alarm(self) -> None:
        self._say("alarm")
        self._say(f"alive/{self.rank}")

    def post(self, answer: Answer) -> None:
        brief = answer if answer.diagnosis.fault or self.rank == 0 else _without_history(answer)
        self._say(f"answer/{self.rank}", json.dumps(plain.dump(brief)))

    def collect(self) -> list[Answer]:
        """The other ranks' answers. Before an alarm they may take as long as they like."""
        waiting = set(range(self.size)) - {self.rank}
        answers = []
        alarm_at = None
        with contextlib.suppress(RuntimeError):
            while waiting:
                alarm_at = alarm_at or (time.monotonic() if self._has("alarm") else None)
                waited = time.monotonic() - alarm_at if alarm_at else 0.0
                for rank in sorted(waiting):
                    if self._has(f"answer/{rank}"):
                        text = self._store.get(f"nandiag/answer/{rank}")
                        answers.append(plain.load(Answer, json.loads(text)))
                    elif waited < (_LONGEST_WAIT if self._has(f"alive/{rank}") else _SILENCE):
                        continue
                    waiting.remove(rank)
                time.sleep(_POLL if waiting else 0)
            self._part([answer.rank for answer in answers])
        return answers

    def _part(self, others: list[int]) -> None:
        """Stay until everyone has read everything: this process may be the store's host."""
        self._say(f"read/{self.rank}")
        deadline = time.monotonic() + 2
        while not all(self._has(f"read/{r}") for r in others) and time.monotonic() < deadline:
            time.sleep(_POLL)


def _without_history(answer: Answer) -> Answer:
    return replace(answer, diagnosis=replace(answer.diagnosis, history=None))
