"""Ranks tell each other that the run is over through a store, which needs no collective."""

from __future__ import annotations

import _thread
import contextlib
import json
import os
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from nandiag import plain
from nandiag.compat import ranks
from nandiag.job.ranks import own_address
from nandiag.protocol import Answer, Reply

_POLL = 0.05
_ALARM_POLL = 0.25
_SILENCE = 8.0  # Seconds. A rank that has said nothing for this long after the alarm is dead.
_LINGER = 10.0  # For a rank that ends well. The others may be waiting for it in a collective.
_GRACE = 2.0  # For a rank that has only just joined the process group.
_CONNECT_WAIT = timedelta(seconds=10)
_LONGEST_WAIT = 1800.0


class Peers:
    """This rank's link to the others: it sounds and hears the alarm, and collects their answers."""

    def __init__(self, command: str, on_alarm: Callable[[bool], None]) -> None:
        """`command` names the command above this rank. `on_alarm` is told whether to stop."""
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        is_launchers = os.getenv("TORCHELASTIC_USE_AGENT_STORE") == "True"
        self._store = ranks.default_store() if is_launchers else _store_of_our_own(self.rank)
        self._command, self._on_alarm = command, on_alarm
        self._hosts_store = self.rank == 0 and not is_launchers
        self._asking, self._posted = threading.Lock(), False
        # A launcher that restarts the job keeps its store, with all that the last attempt said.
        self._before = {key: self._count(key) for key in ("alarms", "stops")}
        for key in ("answer", "alive", "read", "left"):
            self._store.delete_key(f"nandiag/{key}/{self.rank}")
        if self.rank == 0:
            self._store.delete_key("nandiag/reported")
        self._say(f"followed/{self.rank}")
        is_new = self._count(f"rank {self.rank} of {command}", 1) == 1
        self._own_ranks = self._count(f"ranks of {command}", is_new)
        _thread.start_new_thread(self._listen, ())  # Unlisted, like the lifeline.

    def _count(self, key: str, more: int = 0) -> int:
        return int(self._store.add(f"nandiag/{key}", more))

    def _has_heard(self, key: str) -> bool:
        return self._count(key) > self._before[key]

    @property
    def has_other_commands(self) -> bool:
        """Whether some ranks answer to another command, as with one for each node or task."""
        with self._asking, contextlib.suppress(RuntimeError):
            self._own_ranks = self._count(f"ranks of {self._command}")
        return self._own_ranks < self.size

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
                    if self._has_heard("alarms"):
                        must_stop = self._has_heard("stops")
                        break
                time.sleep(_ALARM_POLL)
            self._say(f"alive/{self.rank}")
            self._on_alarm(must_stop)

    def stop_listening(self) -> None:
        with self._asking:
            self._posted = True

    def sound_alarm(self, must_stop: bool) -> None:
        """Ask all ranks for their answers. After a mere error, their launcher decides the rest."""
        with contextlib.suppress(RuntimeError):
            self._count("stops", must_stop)
            self._count("alarms", 1)
        self._say(f"alive/{self.rank}")

    def is_first_to_report(self) -> bool:
        """True for the one rank that asks first."""
        with self._asking, contextlib.suppress(RuntimeError):
            return self._count("reported", 1) == 1
        return True

    def post(self, answer: Answer) -> None:
        self.stop_listening()
        brief = answer if answer.diagnosis.fault or self.rank == 0 else _without_history(answer)
        self._say(f"answer/{self.rank}", json.dumps(plain.dump(brief)))

    def collect(self, own: Answer) -> Reply:
        """All ranks' answers. Without an alarm, only the last ranks to end get them."""
        waiting = set(range(self.size)) - {self.rank}
        answers, unfollowed = [own], []
        began, alarm_at = time.monotonic(), None
        with contextlib.suppress(RuntimeError):
            while waiting:
                alarm_at = alarm_at or (time.monotonic() if self._has_heard("alarms") else None)
                must_stay = alarm_at or self._hosts_store
                if not must_stay and time.monotonic() - began > _LINGER:
                    self._say(f"left/{self.rank}")
                    return Reply((own,), left=(self.rank,))
                waited = time.monotonic() - alarm_at if alarm_at else 0.0
                for rank in sorted(waiting):
                    if self._has(f"answer/{rank}"):
                        text = self._store.get(f"nandiag/answer/{rank}")
                        answers.append(plain.load(Answer, json.loads(text)))
                    elif time.monotonic() - began > _GRACE and not self._has(f"followed/{rank}"):
                        unfollowed.append(rank)
                    elif waited < (_LONGEST_WAIT if self._has(f"alive/{rank}") else _SILENCE):
                        break
                    waiting.remove(rank)
                time.sleep(_POLL if waiting else 0)
            left = self._part([answer.rank for answer in answers[1:]])
            return Reply(tuple(answers), left=left, unfollowed=tuple(unfollowed))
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


def _store_of_our_own(rank: int) -> Any:
    """One that rank 0 hosts. The job's own must end with its group, for the next to be made."""
    theirs, key = ranks.default_store(), "nandiag/store"
    if rank == 0:
        interface, host = own_address()
        family = socket.AF_INET6 if ":" in interface else socket.AF_INET
        server = socket.create_server((interface, 0), family=family)
        port = server.getsockname()[1]
        options: Any = {"wait_for_workers": False, "master_listen_fd": server.detach()}
        store = dist.TCPStore(host, port, is_master=True, timeout=_CONNECT_WAIT, **options)
        theirs.set(key, json.dumps([host, port]))
        return store
    deadline = time.monotonic() + _SILENCE
    while not theirs.check([key]):
        if time.monotonic() > deadline:  # Rank 0 runs without nandiag.
            return theirs
        time.sleep(_POLL / 10)
    host, port = json.loads(theirs.get(key))
    return dist.TCPStore(host, port, timeout=_CONNECT_WAIT)


def _without_history(answer: Answer) -> Answer:
    return replace(answer, diagnosis=replace(answer.diagnosis, history=None))
