"""A signal for the command is meant for the script, which must get it as often as it was sent."""

from __future__ import annotations

import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator

from nandiag import processes

_ECHO = 0.1  # Seconds. `timeout` signals us and then our group, which is one signal, not two.
_WITNESS = """
import signal, sys
for number in map(int, sys.stdin):
    came = number in signal.sigpending()
    while number in signal.sigpending():
        signal.sigwait([number])
    print(int(came), flush=True)
"""


class Signals:
    """Collects the signals that the command receives from now on.

    They are noted, not raised, so that a verdict already reached is still delivered.
    """

    def __init__(self) -> None:
        self.interruption: int | None = None  # The first one that asks for the job's end.
        self._waiting: deque[tuple[int, float]] = deque()
        for number in processes.relayed_signals():
            if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
                signal.signal(number, self._note)

    def _note(self, number: int, _: object) -> None:
        self._waiting.append((number, time.monotonic()))
        if number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            self.interruption = self.interruption or number

    def for_us_alone(self, witness: Witness) -> Iterator[int]:
        """The signals that are due to be passed on, each as often as it came."""
        waiting = self._waiting
        while waiting and time.monotonic() - waiting[0][1] > _ECHO:
            number, _ = waiting.popleft()
            if not witness.also_got(number):
                yield number
                continue
            for echo in [entry for entry in waiting.copy() if entry[0] == number]:
                waiting.remove(echo)


class Witness:
    """An idle process that stands beside the script, and so gets the signals that it gets.

    Ctrl-C comes to the whole group, and Slurm's signals to every process of the job. No call tells
    those from one that came to us alone. It reads a pipe that only we hold, and so ends with us.
    """

    def __init__(self, own_session: bool) -> None:
        """Start it, in a session of its own if the script has one, as torchrun's ranks do."""
        before = signal.pthread_sigmask(signal.SIG_BLOCK, processes.relayed_signals())
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _WITNESS],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                start_new_session=own_session,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def also_got(self, number: int) -> bool:
        assert self._process.stdin and self._process.stdout
        try:
            self._process.stdin.write(b"%d\n" % number)
        except OSError:  # Somebody has killed it.
            return False
        return self._process.stdout.readline() == b"1\n"

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
