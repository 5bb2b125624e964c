"""Set aside all that a step's code can reach, to put it back after the step has run again.

Whatever the search meets is either saved, or known not to change, or replaced by a `StandIn`.
"""

from __future__ import annotations

import array
import functools
import gc
import logging
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

from torch import Tensor, nn

from nandiag import frames
from nandiag.compat import names
from nandiag.compat.tensors import dense_parts, is_dense, unobserved
from nandiag.models.reachable import (
    COLLECTIONS,
    MAPPINGS,
    GlobalVariable,
    global_names,
    is_generator,
    native_base,
)
from nandiag.rerun import stand_ins
from nandiag.rerun.logged_call import LoggedCall
from nandiag.rerun.python_state import Attribute, Kept, key_of
from nandiag.rerun.regions import Region
from nandiag.rerun.stand_ins import CannotBeCopied, StandIn
from nandiag.rerun.undo import KeptWrites, rebind, write
from nandiag.tensors.containers import attribute_table

_ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None), CodeType, StandIn})
_BOUND = (MethodType, BuiltinMethodType, MethodWrapperType)
_CACHED_FUNCTION = type(functools.cache(len))
_MOST_OBJECTS = 1_000_000
# NumPy or a kernel may write a tensor with no op, so small ones are copied before anything runs.
_SMALL_TENSOR, _MOST_SMALL_TENSORS = 1 << 16, 4096  # Elements, and tensors.
_LARGEST_ARRAY = 16 << 20  # Bytes. A larger NumPy array is made read-only instead.


class SavedState:
    """Python state and tensors as they were. Larger tensors are copied as they are written."""

    def __init__(self, strict: bool) -> None:
        """`strict`: the job goes on, so a second run must fail rather than change it."""
        self.writes = KeptWrites()
        self._strict, self._other_threads = strict, stand_ins.other_threads()
        self._seen: dict[object, Any] = {}
        self._kept: list[Kept] = []
        self._memory: list[tuple[Tensor, Tensor]] = []  # Each tensor with its `data`,
        self._gradients: list[tuple[Tensor, Tensor | None]] = []  # its `grad`,
        self._values: list[tuple[Tensor, Tensor]] = []  # and a copy if it is small.
        self._arrays: list[tuple[Any, Any]] = []  # Each with a copy, or None if it is read-only.
        self._stand_ins: dict[int, Any] = {}

    def add(self, roots: Iterable[Any]) -> None:
        """Save what these lead to. Raises CannotBeCopied if it is strict and that is too much."""
        todo = deque(roots)
        with unobserved():
            while todo:
                value = todo.popleft()
                if type(value) in _ATOMS or (key := key_of(value)) in self._seen:
                    continue
                if len(self._seen) > _MOST_OBJECTS:
                    if self._strict:
                        raise CannotBeCopied(f"its code can reach over {_MOST_OBJECTS:,} objects")
                    return
                self._seen[key] = value
                todo += self._save(value)

    def put_back(self) -> None:
        """Make all as it was. This can be done again and again."""
        with unobserved():
            self.writes.put_back()
            for tensor, data in self._memory:
                rebind(tensor, data)
            for tensor, values in self._values:
                write(Region(tensor), values)
            for tensor, gradient in self._gradients:
                if tensor.grad is not gradient:
                    tensor.grad = gradient
            for kept in self._kept:
                kept.put_back()
        for own, values in self._arrays:
            if values is None:
                own.flags.writeable = True
            elif _bytes_of(own) != _bytes_of(values):
                own[... if hasattr(own, "flags") else slice(None)] = values

    def _save(self, value: Any) -> Iterable[Any]:
        """Save one object. Returns what it leads to."""
        kind = type(value)
        if _is_holder(value):
            return [*self._save_holder(value), *_fields_of(value)]
        if issubclass(kind, Tensor):
            return self._save_tensor(value)
        if _is_array(value):
            self._save_array(value)
            return ()
        if _is_left_alone(value) or _cannot_be_saved(value):
            return ()
        is_layers_class = issubclass(kind, type) and issubclass(value, nn.Module)
        if is_layers_class or kind is FunctionType:
            self._save_library(value)
        return _inside(value)

    def _save_library(self, code: Any) -> None:
        """Save the variables of the library that has this layer or function, and their contents.

        A layer may leave its auxiliary loss in one of them. They are not searched any deeper.
        """
        package = str(code.__module__).partition(".")[0]
        is_others = package in ("torch", "nandiag") or package in sys.stdlib_module_names
        if is_others or _is_users_module(sys.modules.get(code.__module__)):
            return
        owners: list[Any] = [code] if isinstance(code, type) else []
        if package not in self._seen:
            self._seen[package] = None
            modules = list(sys.modules.items())
            owners += [own for name, own in modules if name.partition(".")[0] == package]
        for owner in owners:
            for name, value in list(getattr(owner, "__dict__", {}).items()):
                if name.startswith("__"):
                    continue
                if type(value) in MAPPINGS or type(value) in COLLECTIONS:
                    self._kept.append(Kept.of(value))
                if _may_be_rebound(value):
                    is_class = owner is code
                    holder = (
                        Attribute(owner, name) if is_class else GlobalVariable(vars(owner), name)
                    )
                    self._kept.append(Kept.of(holder))

    def _save_holder(self, holder: Any) -> Iterable[Any]:
        kept = Kept.of(holder)
        self._kept.append(kept)
        if is_generator(holder) or _ATOMS.issuperset(map(type, kept.content)):
            return ()
        Kept(holder, list(map(self._usable, kept.content))).put_back()
        return list(kept.content)

    def _usable(self, value: Any) -> Any:
        """The value, or what a second run gets in its place."""
        if type(value) in _ATOMS:
            return value
        if id(value) in self._stand_ins:
            return self._stand_ins[id(value)]
        if native_base(type(value)) is tuple and type(value) not in (GlobalVariable, Attribute):
            items = [self._usable(item) for item in value]
            is_same = all(new is old for new, old in zip(items, value))
            return value if is_same else tuple.__new__(type(value), items)
        if not _cannot_be_saved(value):
            return value
        if not (self._strict or stand_ins.has_substitute(value)):  # The job stops anyway.
            return value
        return self._stand_ins.setdefault(id(value), StandIn(value, self._other_threads))

    def _save_tensor(self, tensor: Tensor) -> Iterable[Any]:
        found: list[Any] = [vars(tensor)]
        if nn.parameter.is_lazy(tensor):
            return found
        if is_dense(tensor):
            self._memory.append((tensor, tensor.data))
        if tensor.requires_grad:
            found += names.tensor_hooks(tensor)
            if names.is_base(tensor) and tensor.grad_fn is None:
                self._gradients.append((tensor, tensor.grad))
            return found
        for part in dense_parts(tensor):
            has_room = len(self._values) < _MOST_SMALL_TENSORS
            is_small = 0 < part.numel() <= _SMALL_TENSOR and part.untyped_storage().nbytes() > 0
            is_shared = part.is_cpu and part.is_shared()  # Another process may be writing it.
            is_worth_a_copy = is_small and not is_shared
            if has_room and is_worth_a_copy:
                self._values.append((part.detach(), part.detach().clone()))
        return found

    def _save_array(self, own: Any) -> None:
        if not hasattr(own, "flags"):  # One of Python's own.
            self._arrays.append((own, own[:]))
        elif not own.flags.writeable:
            return
        elif own.nbytes <= _LARGEST_ARRAY and _is_private(own):
            self._arrays.append((own, own.copy()))
        elif self._strict or not _is_private(own):
            own.flags.writeable = False
            self._arrays.append((own, None))
            self._arrays.sort(key=lambda pair: getattr(pair[0], "base", None) is not None)


def _is_holder(value: Any) -> bool:
    """Whether `Kept` can save it."""
    kind = type(value)
    if kind in (GlobalVariable, Attribute, CellType) or is_generator(value):
        return True
    return native_base(kind) in MAPPINGS or native_base(kind) in COLLECTIONS


def _may_be_rebound(value: Any) -> bool:
    """Whether a variable that holds this may be a count or a collection of results."""
    return type(value) in (int, float, type(None), list, dict) or issubclass(type(value), Tensor)


def _is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return issubclass(type(value), (bytearray, array.array, *([numpy.ndarray] if numpy else [])))


def _is_private(own: Any) -> bool:
    """Whether a NumPy array's memory is this process's alone, and no file's."""
    while _is_array(own) and getattr(own, "base", None) is not None:
        own = own.base
    return not own.is_shared() if isinstance(own, Tensor) else _is_array(own)


def _bytes_of(own: Any) -> bytes:
    return bytes(own.tobytes() if hasattr(own, "tobytes") else own)


def _is_left_alone(value: Any) -> bool:
    """Whether it is nandiag's, or a logger, or keeps itself in step with other ranks."""
    kind = type(value)
    if issubclass(kind, nn.Module | tuple) or kind is LoggedCall:
        return False
    is_internal = kind.__module__.startswith(("nandiag.", "torch.distributed.", "torch._"))
    is_internal &= "fsdp" not in kind.__module__  # A second run may end in the middle of its work.
    is_standard_stream = any(value is own for own in (sys.stdout, sys.stderr))
    return is_internal or is_standard_stream or issubclass(kind, logging.Logger)


def _cannot_be_saved(value: Any) -> bool:
    """Whether it, or an object that it is bound to, has state that could not be put back."""
    kind = type(value)
    if kind in _ATOMS or issubclass(kind, (Tensor, nn.Module, type, ModuleType, tuple, frozenset)):
        return False
    is_dealt_with = _is_holder(value) or _is_array(value) or _is_left_alone(value)
    if is_dealt_with:
        return False
    if kind in _BOUND or kind in (functools.partial, FunctionType):
        return any(map(_cannot_be_saved, _bound_to(value)))
    return stand_ins.has_hidden_state(value) or stand_ins.is_shared_with_threads(value)


def _bound_to(function: Any) -> list[Any]:
    """The objects that a callable holds, in places where no other can be put."""
    if type(function) is FunctionType:
        return list(function.__defaults__ or ())
    if type(function) is functools.partial:
        return [function.func, *function.args, *function.keywords.values()]
    return [function.__self__, getattr(function, "__func__", None)]


def _inside(value: Any) -> Iterable[Any]:
    """The holders and other objects that this one leads to."""
    kind = type(value)
    if kind is FunctionType:
        return _variables_of(value)
    if kind in _BOUND or kind is functools.partial:
        return _bound_to(value)
    if kind in (staticmethod, classmethod):
        return [value.__func__]
    if kind is property:
        return [value.fget, value.fset]
    if kind is _CACHED_FUNCTION:  # Its results, but not its own table of them.
        held = gc.get_referents(value)
        return [own for item in held for own in (item.values() if type(item) is dict else [item])]
    if issubclass(kind, threading.local):
        return [vars(value), kind]
    if kind is weakref.ref:
        return [value()]
    if issubclass(kind, tuple | frozenset):
        return list(value)
    if issubclass(kind, type):
        own = (base for base in value.__mro__ if frames.is_user_class(base))
        return [Attribute(base, name) for base in own for name in vars(base)]
    return () if issubclass(kind, ModuleType) else _fields_of(value)


def _fields_of(value: Any) -> list[Any]:
    """Its attributes, its slots and its class."""
    kind = type(value)
    if kind in (GlobalVariable, Attribute) or kind.__module__ == "builtins":
        return []
    slots = (
        Attribute(value, name)
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if type(slot) is MemberDescriptorType
    )
    return [attribute_table(value), kind, *slots]


def _variables_of(function: FunctionType) -> Iterator[Any]:
    """Its closure and defaults, and for the user's own, the global variables that it names."""
    code = function.__code__
    yield vars(function)  # With the function that it wraps.
    if frames.is_own_file(code.co_filename) or frames.is_torch_file(code.co_filename):
        return
    yield from (*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__)
    if not frames.is_user_file(code.co_filename):
        return
    read, assigned = global_names(code)
    names_used = _names_in(code)
    imported = filter(_is_users_module, map(sys.modules.get, names_used))  # Perhaps inside it.
    scopes = [(function.__globals__, read | assigned), *((vars(m), names_used) for m in imported)]
    for scope, wanted in scopes:  # It grows by the user's modules that the code names.
        for name in wanted & scope.keys() | (assigned if scope is function.__globals__ else set()):
            yield GlobalVariable(scope, name)
            module = scope.get(name)
            if _is_users_module(module) and not any(vars(module) is own for own, _ in scopes):
                scopes.append((vars(module), names_used))


def _is_users_module(value: Any) -> bool:
    file = vars(value).get("__file__") if type(value) is ModuleType else None
    return isinstance(file, str) and frames.is_user_file(file)


def _names_in(code: CodeType) -> frozenset[str]:
    inner = (_names_in(own) for own in code.co_consts if isinstance(own, CodeType))
    return frozenset(code.co_names).union(*inner)
