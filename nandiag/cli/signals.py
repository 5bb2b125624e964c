"""A signal for the command is meant for the script, which must get it exactly once."""

from __future__ import annotations

import signal
import subprocess
import time
from dataclasses import dataclass

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_REQUESTS = (signal.SIGUSR1, signal.SIGUSR2)  # Schedulers ask for a checkpoint with these.
_ECHO = 0.25  # Seconds. `timeout` signals us and then our group, which is one signal, not two.


@dataclass
class _Received:
    number: int
    time: float
    taken: bool = False


class Signals:
    """Those that the command receives from now on.

    They are noted, not raised, so that a verdict already reached is still delivered.
    """

    def __init__(self) -> None:
        self._received: list[_Received] = []
        for number in (*_ENDING, *_REQUESTS):
            if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
                signal.signal(number, self._note)

    def _note(self, number: int, _: object) -> None:
        now = time.monotonic()
        if not any(old.number == number and now - old.time < _ECHO for old in self._received):
            self._received.append(_Received(number, now))

    @property
    def interruptions(self) -> list[int]:
        return [received.number for received in self._received if received.number in _ENDING]

    def take_due(self) -> list[int]:
        """Each signal once, when no echo of it can follow."""
        due = [r for r in self._received if not r.taken and time.monotonic() - r.time > _ECHO]
        for received in due:
            received.taken = True
        return [received.number for received in due]


class Relay:
    """Passes on a signal that came to us alone. Ctrl-C comes to the whole group, script included.

    No call tells the two apart, so an idle process of our group is the witness: it dies of those
    that came to the group.
    """

    def __init__(self, child: subprocess.Popen[bytes]) -> None:
        self._child, self._witness = child, _witness()

    def pass_on(self, due: list[int]) -> None:
        for number in due:
            if self._witness.poll() != -number:
                self._child.send_signal(number)
        if due and self._witness.poll() is not None:
            self._witness = _witness()


def _witness() -> subprocess.Popen[bytes]:
    """It reads a pipe that only we hold, so it never outlives us."""
    return subprocess.Popen(["/bin/sh", "-c", "read line"], stdin=subprocess.PIPE)
