"""Tell the script's errors from nandiag's, and keep nandiag's frames out of the script's."""

from __future__ import annotations

import os
import sys
import threading
import warnings
from contextlib import ExitStack
from types import FrameType, TracebackType
from typing import Any

import torch

from nandiag import frames
from nandiag.compat.patching import wrap
from nandiag.devices import patches as devices

# Memory ran out wherever it happened to, and a wait for the device only brings the news.
_NOBODYS_BUG = (
    MemoryError,
    RecursionError,
    torch.OutOfMemoryError,
    getattr(torch, "AcceleratorError", MemoryError),
)
_STAND_INS = os.path.dirname(devices.__file__) + os.sep  # They raise what the originals would.


def without_own_frames(traceback: TracebackType | None) -> TracebackType | None:
    entries = []
    while traceback is not None:
        if not frames.is_own_file(traceback.tb_frame.f_code.co_filename):
            entries.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(entries):
        line = entry.tb_lineno or -1  # Ctrl-C may come at a jump, which has no line.
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, line)
    return traceback


def is_our_bug(error: BaseException) -> bool:
    """Whether nandiag's code raised it, other than by passing one of the script's calls on.

    A function written in C has no frame, so its error seems to come from our wrapper. Wrappers
    pass calls on as `original(*args)`, and that tells them from our own work.
    """
    code, offset = frames.of_traceback(error.__traceback__)[:2] or (None, 0)
    if code is None or not frames.is_own_file(code.co_filename):
        return False
    passed_on = code.co_filename.startswith(_STAND_INS) or frames.is_star_call(code, offset)
    can_be_a_bug = isinstance(error, Exception) and not isinstance(error, _NOBODYS_BUG)
    return can_be_a_bug and not passed_on


def install(undo: ExitStack) -> None:
    def print_exception(original: Any, kind: Any, error: BaseException, traceback: Any) -> None:
        if not is_our_bug(error):
            error.__traceback__ = traceback = without_own_frames(traceback)
        original(kind, error, traceback)

    def is_ours_or_warnings(filename: str) -> bool:
        return frames.is_own_file(filename) or "warnings" in filename

    def format_warning(original: Any, message: Any, category: Any, *place: Any) -> Any:
        frame: FrameType | None = sys._getframe()
        if frames.is_own_file(place[0]):
            while frame and is_ours_or_warnings(frame.f_code.co_filename):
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
