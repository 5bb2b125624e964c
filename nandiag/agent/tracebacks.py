"""Tell the script's errors from nandiag's, and keep nandiag's frames out of the script's."""

from __future__ import annotations

import os
import re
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

# The lines by which our wrappers pass the script's own calls on.
_PASSING = re.compile(r"\b(run|original|function|op|decompose|_op_dk|clip|load|around)\(|^raise\b")
_STAND_INS = os.path.dirname(devices.__file__) + os.sep  # They raise what the originals would.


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
    if isinstance(error, getattr(torch, "AcceleratorError", ())):  # Our wait only brought the news.
        return False
    is_stand_in = code.co_filename.startswith(_STAND_INS)
    return not is_stand_in and not _PASSING.search(frames.text_at(code, offset))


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
