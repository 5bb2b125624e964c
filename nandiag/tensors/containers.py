"""Find and replace the tensors in a batch, a model's output or a call's arguments."""

from __future__ import annotations

import contextlib
import copy
from argparse import Namespace
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from types import MappingProxyType, MemberDescriptorType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from nandiag.compat.tensors import dense_parts
from nandiag.tensors.stats import INEXACT

Named = tuple[str, Tensor]

_ATOMS = frozenset({int, float, bool, str, type(None), torch.dtype, torch.device, slice})
_BUILT_IN = (OrderedDict, defaultdict, dict, object)
_RECORDS = (torch.distributions.Distribution, SimpleNamespace, Namespace)


def attribute_table(value: Any) -> dict[str, Any] | None:
    """Its `__dict__`, without asking a `__getattr__` of its own. None if it has only slots."""
    return object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else None


def fields_of(value: Any) -> Mapping[Any, Any] | None:
    """The entries of a mapping or the fields of a dataclass. None for anything else."""
    if isinstance(value, dict | UserDict):
        return dict(_entries(value))
    if isinstance(value, Mapping):
        return value
    return attribute_table(value) or {} if _is_dataclass(value) else None


def _entries(mapping: Mapping[Any, Any]) -> Iterable[tuple[Any, Any]]:
    """What it stores. Its own `__getitem__` is not called, since that may load or augment."""
    if isinstance(mapping, dict):
        return (OrderedDict if isinstance(mapping, OrderedDict) else dict).items(mapping)
    if isinstance(mapping, UserDict):
        return _entries(mapping.data)
    if isinstance(mapping, MappingProxyType):
        return mapping.items()
    held = _attributes(mapping)
    return [pair for k, v in held for pair in (_entries(v) if isinstance(v, dict) else [(k, v)])]


def _is_dataclass(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__")


def _contents(value: Any, any_object: bool) -> tuple[str, Iterable[tuple[Any, Any]]]:
    """How to write a key of this container in a path, and its keys with their items."""
    if isinstance(value, list | tuple):
        return "{}[{}]", enumerate(value)
    if isinstance(value, Mapping):
        return "{}[{!r}]", _entries(value)
    if any_object:
        is_container = not isinstance(value, nn.Module | type)
    else:
        is_container = isinstance(value, _RECORDS) or _is_dataclass(value)
    return "{}.{}", list(_attributes(value)) if is_container else ()


def _attributes(value: Any) -> Iterator[tuple[str, Any]]:
    yield from (attribute_table(value) or {}).items()
    for own in (own for own in type(value).__mro__ if "__slots__" in vars(own)):
        for name, slot in vars(own).items():
            if isinstance(slot, MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # Never set.
                    yield name, slot.__get__(value)


def tensors_in(value: Any, depth: int = 4, *, any_object: bool = False) -> Iterator[Tensor]:
    """In a fixed order. With `any_object`, the attributes of unknown classes are searched too."""
    if isinstance(value, Tensor):
        yield value
    elif depth and type(value) not in _ATOMS:
        for _, item in _contents(value, any_object)[1]:
            yield from tensors_in(item, depth - 1, any_object=any_object)


def named_tensors(
    value: Any, name: str, depth: int = 4, opens: Callable[[type], bool] | None = None
) -> Iterator[tuple[str, Tensor]]:
    """The same tensors, each with a path such as `batch['image']`.

    The attributes of an unknown class are searched if `opens` says so of it.
    """
    if isinstance(value, Tensor):
        yield name, value
    elif depth and type(value) not in _ATOMS:
        path, items = _contents(value, bool(opens and opens(type(value))))
        for key, item in items:
            yield from named_tensors(item, path.format(name, key), depth - 1, opens)


def named_floats(
    value: Any, name: str = "", depth: int = 4, opens: Callable[[type], bool] | None = None
) -> Iterator[tuple[str, Tensor]]:
    """The dense floating-point parts of those tensors."""
    for path, tensor in named_tensors(value, name, depth, opens):
        yield from ((path, part) for part in dense_parts(tensor) if part.dtype in INEXACT)


def rebuild(
    value: Any, change: Callable[[Any], Any], kinds: tuple[type, ...] = (Tensor,), depth: int = 7
) -> Any:
    """A copy of the containers in `value`, with `change` applied to each of `kinds` in them."""
    kind = type(value)
    if isinstance(value, kinds):
        return change(value)
    if not depth or kind in _ATOMS:
        return value
    if kind is tuple or kind is list:  # `watch` runs this for every call, so it spares calls.
        items = list(value)
        for index, item in enumerate(items):
            if type(item) is Tensor:
                items[index] = change(item)
            elif type(item) not in _ATOMS:
                items[index] = rebuild(item, change, kinds, depth - 1)
        return kind(items)
    if kind is dict:
        if _ATOMS.issuperset(map(type, value.values())):
            return value.copy()
        return {key: rebuild(item, change, kinds, depth - 1) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return tuple.__new__(kind, rebuild(list(value), change, kinds, depth))
    if isinstance(value, nn.Module | torch.optim.Optimizer):
        return value
    if is_copied(value):
        return _rebuild_object(value, lambda item: rebuild(item, change, kinds, depth - 1))
    return value


def is_copied(value: Any) -> bool:
    """Whether `rebuild` copies this object. A copy's `__del__` would act on the original's."""
    is_container = isinstance(value, MutableMapping) or _is_dataclass(value)
    return is_container and not hasattr(type(value), "__del__")


def _rebuild_object(value: Any, change: Callable[[Any], Any]) -> Any:
    """Runs none of its class's own code, which may check what it is given, or count the calls."""
    kind = type(value)
    base: Any = next(own for own in kind.__mro__ if own in _BUILT_IN)
    try:
        twin = base.__new__(kind)
    except TypeError:  # It is written in C.
        return value
    if base is not object:
        for key, item in base.items(value):
            base.__setitem__(twin, key, change(item))
    for own in kind.__mro__:
        for slot in vars(own).values():
            if isinstance(slot, MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # Never set, or read-only.
                    slot.__set__(twin, change(slot.__get__(value)))
    if kind.__dictoffset__:
        vars(twin).update({key: change(item) for key, item in vars(value).items()})
    return twin


def copy_with_fields(value: Any) -> tuple[Any, MutableMapping[Any, Any]]:
    """A shallow copy of a mapping or a dataclass, and the table through which to change it."""
    twin = copy.copy(value) if is_copied(value) else value
    return twin, twin if isinstance(twin, MutableMapping) else attribute_table(twin) or {}
