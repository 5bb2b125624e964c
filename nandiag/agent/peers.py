"""Ranks tell each other that the run is over through their store, which needs no collective."""

from __future__ import annotations

import _thread
import contextlib
import json
import os
import threading
import time
from collections.abc import Callable
from dataclasses import replace

import torch.distributed as dist

from nandiag import plain
from nandiag.compat import ranks
from nandiag.protocol import Answer, Reply

_POLL = 0.05
_ALARM_POLL = 0.25
_SILENCE = 8.0  # Seconds. A rank that has said nothing for this long after the alarm is dead.
_LINGER = 10.0  # For a rank that ends well. The others may be waiting for it in a collective.
_LONGEST_WAIT = 1800.0


class Peers:
    """This rank's link to the others: it sounds and hears the alarm, and collects their answers."""

    def __init__(self, on_alarm: Callable[[], None]) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._store = ranks.default_store()  # Holding it also keeps rank 0's server up.
        self._on_alarm = on_alarm
        self._hosts_store = self.rank == 0 and os.getenv("TORCHELASTIC_USE_AGENT_STORE") != "True"
        self._asking, self._posted = threading.Lock(), False
        _thread.start_new_thread(self._listen, ())  # Unlisted, like the lifeline.

    def _has(self, key: str) -> bool:
        return bool(self._store.check([f"nandiag/{key}"]))

    def _say(self, key: str, text: str = "") -> None:
        with contextlib.suppress(RuntimeError):  # The store went down with a rank.
            self._store.set(f"nandiag/{key}", text)

    def _listen(self) -> None:
        with contextlib.suppress(RuntimeError):
            while True:
                with self._asking:  # Python aborts if it ends while a thread is in the store.
                    if self._posted:
                        return
                    if self._has("alarm"):
                        break
                time.sleep(_ALARM_POLL)
            self._say(f"alive/{self.rank}")
            self._on_alarm()

    def sound_alarm(self) -> None:
        self._say("alarm")
        self._say(f"alive/{self.rank}")

    def is_first_to_report(self) -> bool:
        """True for the one rank that asks first."""
        with self._asking, contextlib.suppress(RuntimeError):
            return bool(self._store.add("nandiag/reported", 1) == 1)
        return True

    def post(self, answer: Answer) -> None:
        with self._asking:
            self._posted = True
        brief = answer if answer.diagnosis.fault or self.rank == 0 else _without_history(answer)
        self._say(f"answer/{self.rank}", json.dumps(plain.dump(brief)))

    def collect(self, own: Answer) -> Reply:
        """All ranks' answers. Without an alarm, only the last ranks to end get them."""
        waiting = set(range(self.size)) - {self.rank}
        answers = [own]
        began, alarm_at = time.monotonic(), None
        with contextlib.suppress(RuntimeError):
            while waiting:
                alarm_at = alarm_at or (time.monotonic() if self._has("alarm") else None)
                must_stay = alarm_at or self._hosts_store
                if not must_stay and time.monotonic() - began > _LINGER:
                    self._say(f"left/{self.rank}")
                    return Reply((own,), left=(self.rank,))
                waited = time.monotonic() - alarm_at if alarm_at else 0.0
                for rank in sorted(waiting):
                    if self._has(f"answer/{rank}"):
                        text = self._store.get(f"nandiag/answer/{rank}")
                        answers.append(plain.load(Answer, json.loads(text)))
                    elif waited < (_LONGEST_WAIT if self._has(f"alive/{rank}") else _SILENCE):
                        continue
                    waiting.remove(rank)
                time.sleep(_POLL if waiting else 0)
            return Reply(tuple(answers), left=self._part([a.rank for a in answers[1:]]))
        return Reply(tuple(answers))

    def _part(self, others: list[int]) -> tuple[int, ...]:
        """Stay until all have read everything, since we may host the store. Returns who left."""
        self._say(f"read/{self.rank}")
        deadline, left = time.monotonic() + 2, []
        with contextlib.suppress(RuntimeError):
            for rank in others:
                while not self._has(f"read/{rank}") and time.monotonic() < deadline:
                    if self._has(f"left/{rank}"):
                        left.append(rank)
                        break
                    time.sleep(_POLL)
        return tuple(left)


def _without_history(answer: Answer) -> Answer:
    return replace(answer, diagnosis=replace(answer.diagnosis, history=None))
