"""Turn dataclasses into strict JSON values and back."""

from __future__ import annotations

import dataclasses
import functools
import math
import types
import typing
from typing import Any, TypeVar

T = TypeVar("T")

_hints = functools.cache(typing.get_type_hints)


def dump(value: Any) -> Any:
    """Turn a value into JSON data. Non-finite numbers become "nan", "inf" and "-inf"."""
    if dataclasses.is_dataclass(value):
        return {f.name: dump(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: dump(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [dump(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(float(value))
    return value


def load(kind: type[T], data: Any) -> T:
    """The inverse of `dump`. Raises TypeError or ValueError if `data` has another shape."""
    return typing.cast(T, _load(kind, data))


def _load(kind: Any, data: Any) -> Any:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # Always `X | None` here.
        return None if data is None else _load(parts[0], data)
    if origin is typing.Literal:
        if data not in parts:
            raise ValueError(f"{data!r} is not one of {parts}")
        return data
    if origin is tuple:
        return tuple(_load(parts[0], item) for item in expect(data, list))
    if origin is dict:
        return {expect(k, str): _load(parts[1], v) for k, v in expect(data, dict).items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = _hints(kind)
        return kind(**{k: _load(hints[k], v) for k, v in expect(data, dict).items() if k in hints})
    return float(data) if kind is float else expect(data, kind)


def expect(data: Any, kind: Any) -> Any:
    """`data`, if it is of that class or union of classes."""
    if not isinstance(data, kind):
        raise TypeError(f"expected {getattr(kind, '__name__', kind)}, found {type(data).__name__}")
    return data
