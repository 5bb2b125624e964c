"""Keep a second run from what can't be put back: iterators, files, and other threads' state."""

from __future__ import annotations

import builtins
import contextlib
import copy
import functools
import io
import itertools
import logging
import os
import sys
import threading
import types
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from nandiag.compat.patching import wrap
from nandiag.debugging import without_warnings
from nandiag.models.reachable import native_base

_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_SIGNS_OF_THREADS = (*_LOCKS, threading.Thread, threading.Condition, threading.Event)
# Objects written in C that a second run may use as they are.
_HARMLESS = (
    *_LOCKS,
    *weakref.ProxyTypes,
    BaseException,
    slice,
    threading.local,
    types.MappingProxyType,
    types.ModuleType,
)
_FLAT_ITERATORS = (itertools.count, type(iter([0])), type(iter((0,))), type(iter(range(0))))
_PLAIN_VALUES = (int, float, bool, str, type(None))
_NO_SUBSTITUTE = object()


class CannotBeCopied(RuntimeError):
    """A second run needs something that would not be the same afterwards."""


def other_threads() -> frozenset[int | None]:
    """The script's threads besides this one. Autograd's own are not among them."""
    threads = (t for t in threading.enumerate() if not type(t).__name__.startswith("_Dummy"))
    return frozenset(thread.ident for thread in threads) - {threading.get_ident()}


def is_shared_with_threads(value: Any) -> bool:
    """Whether it holds a lock or a thread, so that putting it back could undo another's work."""
    fields = getattr(value, "__dict__", {}).values()
    return any(issubclass(type(field), _SIGNS_OF_THREADS) for field in fields)


def has_hidden_state(value: Any) -> bool:
    """For an object that is no container: whether using it may change what Python can't show."""
    kind = type(value)
    base = native_base(kind)
    if hasattr(kind, "__next__") and base is not object:
        return True
    if base in (object, types.SimpleNamespace) or issubclass(kind, _HARMLESS):
        return False
    is_empty = base.__basicsize__ == object.__basicsize__
    is_immutable = is_empty or base.__hash__ not in (None, object.__hash__)
    is_code = callable(value) or hasattr(base, "__get__")
    return not (is_immutable or is_code or kind.__module__.partition(".")[0] == "torch")


def substitute_for(value: Any) -> Any:
    """What a second run can use in its place: a copy of a counter, or a sink for a log file."""
    if type(value) in _FLAT_ITERATORS:
        with contextlib.suppress(TypeError):  # Python 3.14 copies no `count`.
            return copy.copy(value)
    if isinstance(value, io.IOBase) and not value.closed and not value.readable():
        return io.StringIO() if isinstance(value, io.TextIOBase) else io.BytesIO()
    return _NO_SUBSTITUTE


def has_substitute(value: Any) -> bool:
    return substitute_for(value) is not _NO_SUBSTITUTE


class StandIn:
    """Takes an object's place during a second run, which gets its substitute or else an error.

    The script's other threads get the object itself.
    """

    __slots__ = ("_parts",)
    _parts: tuple[Any, Any, frozenset[int | None]]

    def __init__(self, real: Any, others: frozenset[int | None]) -> None:
        object.__setattr__(self, "_parts", (real, substitute_for(real), others))

    def _target(self) -> Any:
        real, substitute, others = self._parts
        if threading.get_ident() in others:
            return real
        if substitute is _NO_SUBSTITUTE:
            raise CannotBeCopied(f"it uses a {type(real).__name__}, which can't be copied")
        return substitute

    def __getattr__(self, name: str) -> Any:
        real = self._parts[0]
        if not hasattr(type(real), name):
            fields = getattr(real, "__dict__", {})
            if type(fields.get(name, self)) in _PLAIN_VALUES:
                return fields[name]
            if name.startswith("__"):  # Only a question about what it is.
                raise AttributeError(name)
        return getattr(self._target(), name)

    def __bool__(self) -> bool:
        return bool(self._parts[0])


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self._target(), name)(*args, **kwargs)


for _name in "call contains enter exit getitem iter len next setattr setitem".split():  # noqa: SIM905
    setattr(StandIn, f"__{_name}__", _forwarded(f"__{_name}__"))


def without_output(scope: ExitStack) -> None:
    """Drop what a second run prints, logs, saves or writes to a file that it opens."""
    others = other_threads()

    def unless_ours(original: Any, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if threading.get_ident() in others else None

    def save(original: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        is_path = isinstance(f, str | os.PathLike)
        return (functools.partial(unless_ours, original) if is_path else original)(
            obj, f, *args, **kwargs
        )

    def open_(original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        writes = not isinstance(file, int) and not set(mode).isdisjoint("wax+")
        if not writes or threading.get_ident() in others or _is_for_a_compiler():
            return original(file, mode, *args, **kwargs)
        if "+" in mode:
            raise CannotBeCopied(f"it changes the file {file}")
        return original(os.devnull, mode.replace("x", "w"), *args, **kwargs)

    wrap(scope, logging.Logger, "callHandlers", _unless_the_scripts(unless_ours))
    wrap(scope, torch, "save", save)
    wrap(scope, builtins, "open", open_)
    wrap(scope, io, "open", open_)
    scope.enter_context(contextlib.redirect_stdout(_Muted(sys.stdout, others)))
    scope.enter_context(contextlib.redirect_stderr(_Muted(sys.stderr, others)))
    scope.enter_context(without_warnings())


def _unless_the_scripts(drop: Callable[..., Any]) -> Callable[..., Any]:
    """nandiag's own log stays on."""

    def call_handlers(original: Any, logger: logging.Logger, record: logging.LogRecord) -> Any:
        is_ours = logger.name.partition(".")[0] == "nandiag"
        return original(logger, record) if is_ours else drop(original, logger, record)

    return call_handlers


def _is_for_a_compiler() -> bool:
    """Whether torch or Triton is opening the file, for a cache that it is going to read again."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package != "nandiag" and package not in sys.stdlib_module_names:
            return package in ("torch", "triton")
        frame = frame.f_back
    return False


class _Muted(io.StringIO):
    """Passes on only what the script's other threads write."""

    def __init__(self, stream: Any, others: frozenset[int | None]) -> None:
        super().__init__()
        self._stream, self._others = stream, others

    def write(self, text: str) -> int:
        return self._stream.write(text) if threading.get_ident() in self._others else len(text)
