"""Find the Python state that a model's code can change: containers and random generators."""

from __future__ import annotations

import dis
import functools
import itertools
import random
import sys
import weakref
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nandiag import frames
from nandiag.compat import names
from nandiag.tensors.containers import attribute_table

MAPPINGS = frozenset({dict, OrderedDict, defaultdict, Counter})
COLLECTIONS = frozenset({list, set, deque})

_ATOMS = frozenset({int, float, bool, str, bytes, type(None), Tensor, nn.Parameter})
_HEAP_TYPE = 1 << 9  # The flag of a class that was made at run time.
_MOST_ITEMS = 1024  # A larger container is data, which is not worth a copy in each step.
_MOST_SEARCHED, _MOST_VISITS, _DEPTH = 32, 256, 5


class GlobalVariable(NamedTuple):
    """One that a function assigns to."""

    scope: dict[str, Any]
    name: str


def _native_base(kind: type) -> Any:
    """The first of its base classes that is not written in Python. At the last, `object`."""

    def is_native(base: type) -> bool:
        has_native_new = isinstance(vars(base).get("__new__"), BuiltinFunctionType)
        return has_native_new or not base.__flags__ & _HEAP_TYPE

    return next(filter(is_native, kind.__mro__))


native_base: Callable[[type], Any] = functools.lru_cache(maxsize=1024)(_native_base)


def is_generator(value: Any) -> bool:
    numpy = sys.modules.get("numpy.random")
    kinds = (
        torch.Generator,
        random.Random,
        *((numpy.Generator, numpy.RandomState) if numpy else ()),
    )
    return issubclass(type(value), kinds) and type(value) is not random.SystemRandom


def state_below(roots: Iterable[Any]) -> list[Any]:
    """The containers, generators and variables that these lead to, by way of the user's code."""
    found: dict[object, Any] = {}
    seen: set[int] = set()
    todo = deque((root, _DEPTH) for root in roots if type(root) not in _ATOMS)
    for _ in range(len(todo) + _MOST_VISITS):
        if not todo:
            break
        value, depth = todo.popleft()
        kind = type(value)
        if kind is GlobalVariable:
            found[id(value.scope), value.name] = value
        elif id(value) not in seen:
            seen.add(id(value))
            is_container = kind in MAPPINGS or kind in COLLECTIONS
            if (
                len(value) <= _MOST_ITEMS
                if is_container
                else kind is CellType or is_generator(value)
            ):
                found[id(value)] = value
            inner = _inside(value) if depth else ()
            todo += [(item, depth - 1) for item in inner if type(item) not in _ATOMS]
    return list(found.values())


def state_in_parts(argument: Any) -> list[Any]:
    """The containers and attribute tables inside an object, such as the layers of a cache.

    Its parts are the objects of its own package. Any other, such as a logger, is left alone.
    """
    package = _package_of(argument)
    found: dict[int, Any] = {id(vars(argument)): vars(argument)}
    todo = deque(vars(argument).values() if package != "builtins" else ())
    while todo and len(found) <= _MOST_VISITS:
        value = todo.popleft()
        kind = type(value)
        if kind in _ATOMS or issubclass(kind, nn.Module | Tensor):
            continue
        if issubclass(kind, tuple):
            todo += value[:_MOST_ITEMS]
            continue
        holder: Any = attribute_table(value) if _package_of(value) == package else value
        is_table = type(holder) in MAPPINGS
        is_small = (is_table or type(holder) in COLLECTIONS) and len(holder) <= _MOST_ITEMS
        if is_small and id(holder) not in found:
            found[id(holder)] = holder
            todo += holder.values() if is_table else holder
    return list(found.values())[1:]


def _package_of(value: Any) -> str:
    return str(type(value).__module__).partition(".")[0]


def _inside(value: Any) -> list[Any]:
    kind = type(value)
    if kind in MAPPINGS:
        return list(itertools.islice(value.values(), _MOST_SEARCHED))
    if kind in COLLECTIONS or kind is tuple:
        return list(itertools.islice(value, _MOST_SEARCHED))
    if kind is CellType:
        with suppress(ValueError):  # Its variable has no value yet.
            return [value.cell_contents]
    if kind is FunctionType:
        return _variables_of(value)
    if kind is MethodType:
        return [value.__func__, value.__self__]
    if kind is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    if kind in (SimpleNamespace, Namespace):
        return [vars(value)]
    if frames.is_user_class(kind) and not issubclass(kind, nn.Module | type):
        return [attribute_table(value), *_members_of(kind)]
    return []


def _variables_of(function: FunctionType) -> list[Any]:
    code, scope = function.__code__, function.__globals__
    wrapped = vars(function).get("__wrapped__")
    if not frames.is_user_file(code.co_filename):
        return [wrapped]
    read, assigned = global_names(code)
    return [
        *(function.__closure__ or ()),
        *(function.__defaults__ or ()),
        *map(scope.get, read),
        *(GlobalVariable(scope, name) for name in assigned),
    ]


@functools.lru_cache(maxsize=1024)
def global_names(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The global variables that it and its inner functions read, and those that they assign."""
    steps = list(dis.get_instructions(code))
    read = frozenset(step.argval for step in steps if step.opname == "LOAD_GLOBAL")
    assigned = frozenset(step.argval for step in steps if step.opname == "STORE_GLOBAL")
    for inner in (global_names(own) for own in code.co_consts if isinstance(own, CodeType)):
        read, assigned = read | inner[0], assigned | inner[1]
    return read, assigned


def _members_of(kind: type) -> Iterator[Any]:
    """The methods and class attributes that the user wrote, but for those that only build it."""
    for own in filter(frames.is_user_class, kind.__mro__):
        members = vars(own).items()
        yield from (v for k, v in members if k == "__call__" or not k.startswith("__"))


class ModelState:
    """Knows where one model has such state, so that each call has only those places to look at."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(names.modules_in(model))
        kinds = {kind for kind in map(type, modules) if frames.is_user_class(kind)}
        self.has_user_code = bool(kinds)
        self._attributes = [
            (weakref.ref(module), name)
            for module in modules
            for name, value in names.own_attributes(module)
            if _may_change(name, value, type(module) in kinds) and state_below([value])
        ]
        self._kinds = [weakref.ref(kind) for kind in kinds if _has_state(_members_of(kind))]
        # Backward hooks may leave results on the weights, such as per-sample gradients.
        self._hooked = [weakref.ref(m) for m in modules if names.has_backward_hooks(m)]

    def now(self) -> list[Any]:
        has_any = self._attributes or self._kinds or self._hooked
        if not has_any:
            return []
        roots = [
            vars(m).get(name) for known, name in self._attributes if (m := known()) is not None
        ]
        roots += [member for known in self._kinds if (k := known()) for member in _members_of(k)]
        hooked = (module for known in self._hooked if (module := known()) is not None)
        on_weights = [vars(weight) for module in hooked for weight in module.parameters(False)]
        return state_below(roots) + on_weights


def _has_state(members: Iterable[Any]) -> bool:
    """A method that calls `super()` has a cell for its class, which never changes."""
    state = state_below(members)
    return any(type(own) is not CellType or not _holds_a_class(own) for own in state)


def _holds_a_class(cell: CellType) -> bool:
    return any(isinstance(value, type) for value in _inside(cell))


def _may_change(name: str, value: Any, is_users: bool) -> bool:
    """A library's modules have many containers of settings, and few of state."""
    if name in names.HOOK_TABLES:
        return any(map(_is_users_code, value.values()))
    is_public_list = type(value) is list and not name.startswith("_")
    return is_users or is_public_list or is_generator(value)


def _is_users_code(hook: Any) -> bool:
    code = getattr(hook, "__code__", None)
    return frames.is_user_file(code.co_filename) if code else frames.is_user_class(type(hook))
