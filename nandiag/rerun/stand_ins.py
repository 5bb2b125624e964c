"""Keep a second run from what can't be put back: iterators, files, and other threads' state."""

from __future__ import annotations

import abc
import contextlib
import copy
import io
import itertools
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

from nandiag.models.reachable import native_base
from nandiag.tensors.containers import attribute_table

_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_SIGNS_OF_THREADS = (*_LOCKS, threading.Thread, threading.Condition, threading.Event)
# Objects written in C that a second run may use as they are.
_HARMLESS = (
    *_LOCKS,
    *weakref.ProxyTypes,
    BaseException,
    slice,
    type(vars(abc.ABC)["_abc_impl"]),  # The cache for `isinstance` in each abstract class.
    threading.local,  # The calling thread's fields are saved like any object's.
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
    fields = (attribute_table(value) or {}).values()
    return any(issubclass(type(field), _SIGNS_OF_THREADS) for field in fields)


def has_hidden_state(value: Any) -> bool:
    """For an object that is no container: whether using it may change what Python can't show."""
    kind = type(value)
    base = native_base(kind)
    if base is not object and hasattr(kind, "__next__"):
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
            fields = attribute_table(real) or {}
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
