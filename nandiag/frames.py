"""Call stacks: captured cheaply for every op, and made readable only for the few that matter."""

from __future__ import annotations

import dis
import functools
import linecache
import os
import signal
import sys
import sysconfig
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, ModuleType, TracebackType
from typing import Any, TypeVar

from nandiag.diagnosis import Event, Frame, SourceLine

# Code objects and instruction offsets in turn, innermost call first. Asking a frame for its line
# number costs a scan of the line table, so that waits until `readable`.
Stack = tuple[Any, ...]

T = TypeVar("T")

_MOST_LINES = 8192
_OWN = os.path.dirname(__file__) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = {"site-packages", "dist-packages"}


def capture(frame: FrameType | None, stop: CodeType | None = None) -> Stack:
    """The calls from `frame` outwards, up to but without the innermost call of `stop`."""
    flat: list[Any] = []
    while frame is not None:
        code = frame.f_code
        if code is stop:
            break
        flat += (code, frame.f_lasti)
        frame = frame.f_back
    return tuple(flat)


def of_traceback(traceback: TracebackType | None) -> Stack:
    flat: Stack = ()
    while traceback is not None:
        flat = (traceback.tb_frame.f_code, traceback.tb_lasti, *flat)
        traceback = traceback.tb_next
    return flat


def calls(stack: Stack) -> Iterator[tuple[CodeType, int]]:
    """Each call's code and offset, outermost first."""
    return zip(stack[-2::-2], stack[::-2])


def comes_after(stack: Stack, other: Stack) -> bool:
    """Whether `stack` lies further down the source, so that no loop has wrapped since `other`."""
    for index in range(-1, -min(len(stack), len(other)), -2):
        if stack[index - 1] is not other[index - 1]:
            return False
        if stack[index] != other[index]:
            return bool(stack[index] > other[index])
    return False


def is_constructing(frame: FrameType) -> bool:
    return any(code.co_name == "__init__" for code in capture(frame)[::2])


def is_own_file(filename: str) -> bool:
    return filename.startswith(_OWN)


def is_torch_file(filename: str) -> bool:
    """Whether it belongs to the torch of this process, or to an installed one on any machine."""
    own = getattr(sys.modules.get("torch"), "__path__", ())
    is_installed = any(f"{os.sep}{name}{os.sep}torch{os.sep}" in filename for name in _INSTALLED)
    return is_installed or any(filename.startswith(folder + os.sep) for folder in own)


@functools.cache
def is_user_file(filename: str) -> bool:
    """Whether this is the user's own code: not an installed package's, Python's or nandiag's."""
    if filename.startswith("<"):
        return filename.startswith(("<ipython", "<stdin>", "<python-input"))
    if is_own_file(filename) or filename.startswith(_STANDARD_LIBRARY):
        return False
    return _INSTALLED.isdisjoint(filename.split(os.sep))


def cell_of(filename: str) -> str | None:
    """The name of the notebook's cell that has this file name, such as "In[3]"."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    found = shell and shell.compile.format_code_name(filename)
    return str(found[1]) if found else None


def is_user_class(kind: type) -> bool:
    """Whether the user wrote this class. One from a notebook or `exec` has no file, and counts."""
    return _is_user_module(kind.__module__)


@functools.cache
def _is_user_module(name: str) -> bool:
    module = sys.modules.get(name)
    file = vars(module).get("__file__") if module else None
    return is_user_file(file) if file else name == "__main__"


def user_files() -> set[str]:
    """The source files of the user's own modules that have been imported."""
    modules = [module for module in list(sys.modules.values()) if type(module) is ModuleType]
    files = (vars(module).get("__file__") for module in modules)
    return {f for f in files if isinstance(f, str) and f.endswith(".py") and is_user_file(f)}


def user_variables() -> list[tuple[str, Any]]:
    """The variables of the user's functions that are running, from the innermost outwards."""
    found: list[tuple[str, Any]] = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if is_user_file(frame.f_code.co_filename):
            found += reversed(list(frame.f_locals.items()))
        frame = frame.f_back
    return found


def by_user_line(describe: Callable[[CodeType, int], T]) -> Callable[[Stack], T | None]:
    """`describe` for a stack's innermost frame of the user's, remembered by the code's identity."""
    known: dict[tuple[int, int], tuple[CodeType, T]] = {}  # Hashing code would read all of it.

    def look_up(stack: Stack) -> T | None:
        for index in range(0, len(stack), 2):
            code = stack[index]
            if is_user_file(code.co_filename):
                key = id(code), stack[index + 1]
                if key not in known:
                    if len(known) > _MOST_LINES:
                        known.clear()
                    known[key] = code, describe(code, key[1])
                return known[key][1]
        return None

    return look_up


def line_of(code: CodeType, offset: int) -> int:
    lines = (line for start, end, line in code.co_lines() if start <= offset < end)
    return next(lines, None) or code.co_firstlineno


@functools.lru_cache(maxsize=_MOST_LINES)
def _frame(filename: str, code: CodeType, offset: int) -> Frame:  # Equal code, other file.
    line = line_of(code, offset)
    text = linecache.getline(filename, line).strip()
    return Frame(filename, line, code.co_name, text, is_user_file(filename))


def is_star_call(code: CodeType, offset: int) -> bool:
    """Whether the instruction at `offset` is a call of the form `function(*args, **kwargs)`."""
    return any(
        (instruction.offset, instruction.opname) == (offset, "CALL_FUNCTION_EX")
        for instruction in dis.get_instructions(code)
    )


def readable(stack: Stack) -> tuple[Frame, ...]:
    """The stack as `Frame`s, outermost first, without nandiag's own and Python's launcher."""
    return tuple(
        _frame(code.co_filename, code, offset)
        for code, offset in calls(stack)
        if not is_own_file(code.co_filename) and not code.co_filename.endswith("runpy>")
    )


def blamed(frames: tuple[Frame, ...]) -> Frame | None:
    """The innermost frame of the user's code, or else the innermost that is not torch's."""
    outside_torch = (f for f in reversed(frames) if not is_torch_file(f.file))
    return next((f for f in reversed(frames) if f.user), None) or next(outside_torch, None)


def called_by_user(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    """The frames inside the user's innermost. There are none if no frame is the user's."""
    own = [number for number, frame in enumerate(frames) if frame.user]
    return frames[own[-1] + 1 :] if own else ()


def in_a_library(frames: tuple[Frame, ...]) -> Frame | None:
    """The innermost frame of a library other than torch, if the user's own line called one."""
    return next((f for f in reversed(called_by_user(frames)) if not is_torch_file(f.file)), None)


def on_line(event: Event) -> str:
    """Where an op ran, such as " on line 41". In a library, that line only calls the model."""
    layer = f" in layer {event.layer}" if event.layer else ""
    if frame := in_a_library(event.stack):
        return f"{layer} at {os.path.basename(frame.file)}:{frame.line}"
    is_nested = sum(frame.function == "forward" for frame in called_by_user(event.stack)) > 1
    return (layer if is_nested else "") + (f" on line {event.line}" if event.line else "")


def summary_of(error: BaseException) -> str:
    """The error's type and the first line of its message."""
    text = error.msg if isinstance(error, SyntaxError) else str(error)
    return ": ".join(
        [type(error).__name__, *(line[:300] for line in (text or "").strip().splitlines()[:1])]
    )


def signal_handlers() -> set[CodeType]:
    """The code of the functions that handle signals now."""
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    found = (getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers)
    return {code for code in found if code}


def came_from_signal_handler(error: BaseException) -> bool:
    """Whether a signal handler raised it. That happens in any running code, which may be ours."""
    return not signal_handlers().isdisjoint(of_traceback(error.__traceback__)[::2])


def same_error(one: BaseException | None, other: BaseException | None) -> bool:
    return type(one) is type(other) and str(one) == str(other)


def place_of(error: BaseException) -> str | None:
    """Where the error was raised, such as "train.py:12"."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{os.path.basename(error.filename)}:{error.lineno}"
    return place(of_traceback(error.__traceback__))


def place(stack: Stack) -> str | None:
    """The file and line to blame for what ran there."""
    frame = blamed(readable(stack))
    return f"{os.path.basename(frame.file)}:{frame.line}" if frame else None


def describe(error: BaseException) -> str:
    place = place_of(error)
    return f"{summary_of(error)} ({place})" if place else summary_of(error)


def context(frame: Frame, around: int = 2) -> tuple[SourceLine, ...]:
    lines = linecache.getlines(frame.file)
    numbers = range(max(1, frame.line - around), min(len(lines), frame.line + around) + 1)
    return tuple(SourceLine(number, lines[number - 1].rstrip()) for number in numbers)
