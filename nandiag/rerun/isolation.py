"""Keep a second run from acting on the world: its output is dropped, and all else is refused."""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch

from nandiag.compat.hooks import file_writers
from nandiag.compat.patching import wrap
from nandiag.debugging import without_warnings
from nandiag.job import channel
from nandiag.rerun.stand_ins import CannotBeCopied, other_threads

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Python's audit events for all that changes a file, starts a program or talks to one.
_ACTS = frozenset(
    """os.chmod os.chown os.exec os.fork os.kill os.link os.mkdir os.posix_spawn os.remove os.rename
    os.rmdir os.symlink os.system os.truncate os.utime open socket.connect socket.sendto
    sqlite3.connect subprocess.Popen""".split()  # noqa: SIM905
)
_CACHE_KEEPERS = ("importlib", "_frozen_importlib", "torch._", "triton", "filelock")


def isolate(scope: ExitStack) -> None:
    """Until `scope` closes. The script's other threads are not affected."""
    isolation = _Isolation()
    listeners = _audit_listeners()
    listeners.append(isolation.on_event)
    scope.callback(listeners.remove, isolation.on_event)
    file_writers.install(scope, isolation.before_write)
    wrap(scope, logging.Logger, "callHandlers", isolation.call_handlers)
    wrap(scope, torch, "save", isolation.save)
    wrap(scope, builtins, "open", isolation.open)
    wrap(scope, io, "open", isolation.open)
    scope.enter_context(contextlib.redirect_stdout(_Muted(sys.stdout, isolation)))
    scope.enter_context(contextlib.redirect_stderr(_Muted(sys.stderr, isolation)))
    scope.enter_context(without_warnings())


def hold_signals(scope: ExitStack) -> None:
    """Have the script's handlers run once `scope` closes, so that what they set is not undone."""
    if threading.current_thread() is not threading.main_thread():
        return
    held: list[int] = []

    def raise_held() -> None:
        for number in held:
            signal.raise_signal(number)

    scope.callback(raise_held)
    for number in signal.valid_signals():
        handler = signal.getsignal(number)
        if callable(handler) and handler is not signal.default_int_handler:
            scope.callback(signal.signal, number, handler)
            signal.signal(number, lambda received, _: held.append(received))


@functools.cache
def _audit_listeners() -> list[Callable[[str, Any], None]]:
    """Those who hear of each act. An audit hook can't be removed, so the process gets only one."""
    listeners: list[Callable[[str, Any], None]] = []

    def hook(event: str, args: Any) -> None:
        if listeners and event in _ACTS:
            listeners[-1](event, args)

    sys.addaudithook(hook)
    return listeners


class _Isolation:
    def __init__(self) -> None:
        self._others = other_threads()

    @property
    def applies(self) -> bool:
        """Whether the caller is part of the second run."""
        return threading.get_ident() not in self._others

    def on_event(self, event: str, args: Any) -> None:
        if not self.applies or _changes_nothing(event, args):
            return
        if not (_is_for_a_cache() or _is_for_a_vote()):
            raise CannotBeCopied(f"it calls {event}, which can't be taken back")

    def before_write(self, file: Any) -> None:
        """A library is about to write from C++ or Rust."""
        if isinstance(file, str | os.PathLike) and self.applies:
            raise CannotBeCopied(f"it writes {file}, which can't be taken back")

    def call_handlers(self, original: Any, logger: logging.Logger, record: Any) -> None:
        if not self.applies or logger.name.partition(".")[0] == "nandiag":
            original(logger, record)

    def save(self, original: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if not (self.applies and isinstance(f, str | os.PathLike)):
            original(obj, f, *args, **kwargs)

    def open(self, original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        only_writes = not (isinstance(file, int) or set(mode).isdisjoint("wax") or "+" in mode)
        is_the_steps_write = only_writes and self.applies
        if is_the_steps_write and not _is_for_a_cache():
            file, mode = os.devnull, mode.replace("x", "w")
        return original(file, mode, *args, **kwargs)


def _changes_nothing(event: str, args: Any) -> bool:
    if event == "open":
        file, _, flags = args
        return isinstance(file, int) or file == os.devnull or not flags & _WRITES
    return event == "os.mkdir" and os.path.isdir(args[0])


def _is_for_a_cache() -> bool:
    """Whether an import or a compiler is at work on files of its own."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if frame.f_globals.get("__name__", "").startswith(_CACHE_KEEPERS):
            return True
        if package != "nandiag" and package not in sys.stdlib_module_names:
            return False
        frame = frame.f_back
    return False


def _is_for_a_vote() -> bool:
    """Whether nandiag itself is calling another rank."""
    return any(frame.f_globals is vars(channel) for frame, _ in traceback.walk_stack(None))


class _Muted(io.StringIO):
    """Passes on only what the script's other threads write."""

    def __init__(self, stream: Any, isolation: _Isolation) -> None:
        super().__init__()
        self._stream, self._isolation = stream, isolation

    def write(self, text: str) -> int:
        return len(text) if self._isolation.applies else int(self._stream.write(text))
