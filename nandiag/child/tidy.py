"""Keep nandiag's traces out of the script's tracebacks and warnings, and off the machine."""

from __future__ import annotations

import contextlib
import gc
import io
import multiprocessing.util
import sys
import threading
import warnings
from contextlib import ExitStack
from types import FrameType, TracebackType
from typing import Any

from nandiag import frames
from nandiag.internals.patching import wrap

_PASSING = (
    "run(",
    "original(",
    "function(",
    "op(",
    "decompose(",
    "_op_dk(",
    "clip(",
    "around(",
    "raise",
)


def without_own_frames(traceback: TracebackType | None) -> TracebackType | None:
    entries = []
    while traceback is not None:
        if not frames.is_own_file(traceback.tb_frame.f_code.co_filename):
            entries.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(entries):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback


def is_our_bug(error: BaseException) -> bool:
    """Whether it was raised by a line of ours that does more than pass the script's call on."""
    code, offset = frames.of_traceback(error.__traceback__)[:2] or (None, 0)
    if code is None or not isinstance(error, Exception) or not frames.is_own_file(code.co_filename):
        return False
    if isinstance(error, MemoryError | RecursionError) or "out of memory" in str(error):
        return False
    is_stand_in = "device" in code.co_filename or "cuda" in code.co_filename
    return not is_stand_in and not any(text in frames.text_at(code, offset) for text in _PASSING)


def install(undo: ExitStack) -> None:
    def print_exception(original: Any, kind: Any, error: BaseException, traceback: Any) -> None:
        if not is_our_bug(error):
            error.__traceback__ = traceback = without_own_frames(traceback)
        original(kind, error, traceback)

    def format_warning(original: Any, message: Any, category: Any, *place: Any) -> Any:
        frame: FrameType | None = sys._getframe()
        if frames.is_own_file(place[0]):
            while frame and (
                frames.is_own_file(name := frame.f_code.co_filename) or "warnings" in name
            ):
                frame = frame.f_back
            place = (frame.f_code.co_filename, frame.f_lineno, None) if frame else place
        return original(message, category, *place)

    wrap(undo, sys, "excepthook", print_exception)
    wrap(undo, warnings, "formatwarning", format_warning)


def on_thread_error(undo: ExitStack, errors: list[BaseException]) -> None:
    def note(original: Any, details: threading.ExceptHookArgs) -> None:
        if details.exc_value is not None and not isinstance(details.exc_value, SystemExit):
            errors.append(details.exc_value)
        original(details)

    wrap(undo, threading, "excepthook", note)


def flush_files() -> None:
    """What the script has written to its logs must not die with it in a buffer."""
    logs = [thing for thing in gc.get_objects() if type(thing) is io.TextIOWrapper]
    for stream in (sys.stdout, sys.stderr, *logs):
        with contextlib.suppress(Exception):  # Closed, or on a full disk.
            if stream in (sys.stdout, sys.stderr) or stream.writable():
                stream.flush()


def release_semaphores() -> None:
    """Those of spawned workers' queues are files in /dev/shm, which outlive a killed script."""
    for finalizer in list(getattr(multiprocessing.util, "_finalizer_registry", {}).values()):
        if getattr(finalizer._callback, "__qualname__", "") == "SemLock._cleanup":
            with contextlib.suppress(Exception):
                finalizer()
