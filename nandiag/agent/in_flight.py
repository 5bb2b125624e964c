"""Before a stop, wait for the work that the script has under way, such as a background save."""

from __future__ import annotations

import concurrent.futures
import contextlib
import gc
import io
import itertools
import multiprocessing.process
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from types import CodeType, FrameType
from typing import Any, NamedTuple, NoReturn

from nandiag import frames, processes, redaction, words
from nandiag.compat.patching import wrap
from nandiag.protocol import WAIT_VARIABLE

LONGEST_WAIT = 60.0  # Seconds.
_SAVE_FACTOR = 10  # A save that is known to be one gets this many times as long.
_DAEMON_WAIT = 1.0  # For a daemon thread that may be writing out its queue of log lines.
_QUIET = 0.5  # The wait is not worth a word until then.
_POLL = 0.05
_MOST_HELPERS = 1000
# A thread whose innermost frame is in one of these modules is waiting for work, or for others.
_WAITING = ("threading", "queue", "selectors", "concurrent.futures", "multiprocessing", "nandiag")
_SAVING = ("torch.serialization", "torch.distributed.checkpoint", "safetensors", "shutil")


class _Work(NamedTuple):
    name: str
    seconds: float  # How long it is worth waiting for.
    is_worth_a_word: bool = True  # Unlike a daemon thread, which nobody expects to finish.


def park() -> NoReturn:
    """Keep the calling thread from doing anything more. The wait takes it for idle."""
    while True:
        time.sleep(3600)


class WorkInFlight:
    """Knows the script's helper processes, and waits for them and for its threads."""

    def __init__(self) -> None:
        self._helpers: dict[int, str] = {}  # By process id: the program's or the function's name.
        self._handlers: set[CodeType] = set()  # The code of the script's signal handlers.
        self._is_cut_short = False

    def install(self, undo: ExitStack) -> None:
        """Track the script's own helper processes. Libraries start services that never end."""

        def popen(original: Any, process: Any, *args: Any, **kwargs: Any) -> None:
            original(process, *args, **kwargs)
            self._note_helper(process.pid, redaction.program_of(process.args))

        def start(original: Any, process: Any) -> None:
            original(process)
            if not process.daemon:
                self._note_helper(process.pid, process.name)

        wrap(undo, subprocess.Popen, "__init__", popen)
        wrap(undo, multiprocessing.process.BaseProcess, "start", start)

    def _note_helper(self, pid: int, name: str) -> None:
        callers = (frame.f_code.co_filename for frame in _outwards(sys._getframe()))
        if frames.is_user_file(next(itertools.dropwhile(frames.is_own_file, callers), "<>")):
            self._helpers = dict(list(self._helpers.items())[-_MOST_HELPERS:])
            self._helpers[pid] = name

    def hold_signals(self) -> None:
        """Replace the script's signal handlers, which would save the state as it is now."""
        self._handlers = frames.signal_handlers()
        if threading.current_thread() is threading.main_thread():
            for number in processes.relayed_signals():
                # Under nohup, helpers that ignore a hangup while we don't would seem detached.
                if signal.getsignal(number) is not signal.SIG_IGN:
                    signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, _: object) -> None:
        self._is_cut_short |= number == signal.SIGINT

    def wait(self) -> list[str]:
        """Wait for the work in flight. Returns the names of what had not ended in time."""
        longest = float(os.environ.get(WAIT_VARIABLE) or LONGEST_WAIT)
        began, idle_polls, announced = time.monotonic(), 0, False
        futures = [weakref.ref(f) for f in gc.get_objects() if type(f) is concurrent.futures.Future]
        work: list[_Work] = []
        while idle_polls < 2 and not self._is_cut_short:  # One may fall between two queued jobs.
            time.sleep(_POLL if idle_polls or work else 0)
            work = [*self._threads(longest), *self._processes(longest)]
            if not work and any(f.running() for ref in futures if (f := ref())):
                work.append(_Work("a job of an executor", longest))
            waited = time.monotonic() - began
            due = [own for own in work if own.seconds > waited]
            idle_polls = 0 if due else idle_polls + 1
            if waited > _QUIET and not announced:
                announced = _announce([own for own in due if own.is_worth_a_word])
        return [own.name for own in work if own.is_worth_a_word]

    def _processes(self, longest: float) -> Iterator[_Work]:
        attached = processes.with_helpers([os.getpid()]) if self._helpers else []
        return (
            _Work(f"process {self._helpers[p]}", longest) for p in attached if p in self._helpers
        )

    def _threads(self, longest: float) -> Iterator[_Work]:
        innermost = sys._current_frames()
        for thread in threading.enumerate():
            frame = innermost.get(thread.ident or 0)
            if frame is None or thread is threading.current_thread():
                continue
            stack, name = list(_outwards(frame)), f"thread {thread.name}"
            if frame.f_code is park.__code__:
                continue
            if any(map(self._is_saving, stack)):
                yield _Work(f"a save in {name}", longest * _SAVE_FACTOR)
            elif thread is threading.main_thread():
                continue  # It trains, or is waiting for a thread or a rank that does.
            elif _is_waiting(frame) and not isinstance(thread, threading.Timer):
                continue
            elif not thread.daemon or any(map(_holds_open_file, stack)):
                yield _Work(name, longest)
            elif not isinstance(thread, threading.Timer):
                yield _Work(name, _DAEMON_WAIT, is_worth_a_word=False)

    def _is_saving(self, frame: FrameType) -> bool:
        """Whether the frame saves. A signal handler counts: a pre-empted job saves there."""
        return _is_in(frame, _SAVING) or frame.f_code in self._handlers


def _outwards(frame: FrameType) -> Iterator[FrameType]:
    return (own for own, _ in traceback.walk_stack(frame))


def _is_in(frame: FrameType, packages: tuple[str, ...]) -> bool:
    return f"{frame.f_globals.get('__name__')}.".startswith(tuple(f"{p}." for p in packages))


def _is_waiting(innermost: FrameType) -> bool:
    """Whether a thread is idle. One whose innermost frame is `run` is busy in a C function."""
    return _is_in(innermost, _WAITING) and innermost.f_code.co_name != "run"


def _holds_open_file(frame: FrameType) -> bool:
    own = frame.f_locals.values() if frames.is_user_file(frame.f_code.co_filename) else ()
    return any(type(value) is io.BufferedWriter and not value.closed for value in list(own))


def _announce(work: list[_Work]) -> bool:
    if work:
        names = words.listing([own.name for own in work], 4).encode("unicode_escape").decode()
        seconds = max(own.seconds for own in work)
        with contextlib.suppress(OSError):
            text = f"nandiag: training has stopped. Waiting up to {seconds:.0f} s for {names}."
            os.write(2, f"{text} Ctrl-C ends the wait.\n".encode())
    return bool(work)
