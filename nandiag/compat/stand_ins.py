"""Replacements for torch's C functions and classes that still pass for the originals.

torch recognises its own functions by looking them up in tables: in the compiler, in
`with torch.device(...)`, in every `__torch_function__`. Some tables are filled before a patch
and some after it, so a replacement has to hash and compare like the original.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from types import FunctionType, MethodType
from typing import Any

from torch.jit import _builtins

from nandiag.compat.patching import replace


class _Builtin:
    """A stand-in for a builtin, which like one does not bind as a class attribute."""

    def __init__(self, original: Any) -> None:
        self.__wrapped__ = original
        self.__module__, self.__doc__ = getattr(original, "__module__", "torch"), original.__doc__

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return other is self or bool(other == self.__wrapped__)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__wrapped__.__reduce_ex__(protocol)


class _Method(_Builtin):
    __call__: Callable[..., Any]

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)


def replace_callable(undo: ExitStack, owner: Any, name: str, call: Callable[..., Any]) -> None:
    """Put `call` in the place of the function or method `owner.name`, written in C or not."""
    original = getattr(owner, name)
    if isinstance(original, FunctionType):
        replace(undo, owner, name, functools.wraps(original)(call))
        return
    base = _Method if isinstance(owner, type) else _Builtin
    stand_in = type("builtin", (base,), {"__call__": staticmethod(call)})(original)
    # TorchScript alone goes by id().
    table = _builtins._get_builtin_table()
    if id(original) in table:
        table[id(stand_in)] = table[id(original)]
        undo.callback(table.pop, id(stand_in))
    replace(undo, owner, name, stand_in)


def wrap_callable(undo: ExitStack, owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Like `patching.wrap`, for what may be written in C."""
    original = getattr(owner, name)
    replace_callable(undo, owner, name, lambda *args, **kwargs: around(original, *args, **kwargs))


def replace_class(
    undo: ExitStack, owner: Any, name: str, build: Callable[..., Any], *, base: bool = False
) -> None:
    """Send calls of a C class to `build`. With `base`, the class can still be inherited from."""
    original = getattr(owner, name)

    def real(cls: Any) -> Any:
        return original if cls is stand_in else None

    metaclass: Any = type(original) if base else type

    class StandIn(metaclass):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return (build if real(cls) else super().__call__)(*args, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, original) if real(cls) else super().__instancecheck__(value)

        def __subclasscheck__(cls, other: type) -> bool:
            return type.__subclasscheck__(real(cls) or cls, other) or other is cls

        def __getattr__(cls, attribute: str) -> Any:
            return getattr(original, attribute)

        def __eq__(cls, other: object) -> bool:
            return other is cls or (cls is stand_in and other is original)

        def __hash__(cls) -> int:
            return hash(original)

    stand_in = StandIn(name, (original,) if base else (), {"__module__": owner.__name__})
    replace(undo, owner, name, stand_in)
