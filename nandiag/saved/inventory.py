"""Find the weights, the optimizer states and the other tensors in whatever a file holds."""

from __future__ import annotations

import re
from collections import deque
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor

from nandiag.compat.unpickling import module_members
from nandiag.saved.formats.inert_pickle import StandIn

KeyPath = tuple[str, ...]

_MAX_DEPTH = 100
_STEP_KEYS = ("global_step", "step", "iter_num", "iteration")
_COPY = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?|shadow|target|teacher|best)(?![a-z])", re.I)


@dataclass(eq=False)
class Weights:
    """A dict with tensors in it, which may be a state dict, or the state of a pickled module."""

    path: KeyPath
    items: dict[str, Any]
    from_module: bool = False

    @property
    def label(self) -> str:
        return ".".join(self.path)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {key: value for key, value in self.items.items() if isinstance(value, Tensor)}

    @cached_property
    def is_state_dict(self) -> bool:
        """False for a mixed bag such as `{"epoch": 3, "loss": tensor}`."""
        keys = self.tensors
        return self.from_module or len(keys) == len(self.items) or any("." in key for key in keys)


@dataclass(eq=False)
class ParameterState:
    """What an optimizer keeps for one parameter."""

    index: int
    group: int
    state: dict[Any, Any]
    name: str | None = None  # Only if the optimizer was given names.


@dataclass(eq=False)
class OptimizerState:
    path: KeyPath
    groups: list[dict[Any, Any]]
    slots: list[ParameterState] = field(default_factory=list)

    @property
    def label(self) -> str:
        return ".".join(self.path)


def is_copy(label: str) -> bool:
    """Whether the name is that of a second set of weights, such as a moving average."""
    return _COPY.search(label) is not None


def members(value: Any) -> dict[Any, Any]:
    """The items, elements or attributes of any value, real or stood in for."""
    if isinstance(value, dict):
        return value
    if isinstance(value, (list, tuple, deque)):
        return dict(enumerate(value))
    if isinstance(value, StandIn):
        return {**dict(enumerate(value.parts)), **value.members}
    if isinstance(value, (Tensor, type, ModuleType, FunctionType)):
        return {}
    return dict(getattr(value, "__dict__", {}))


def is_plain(value: Any, depth: int = 0) -> bool:
    """Whether no stand-in is in it, so that it may be handed to the user's objects."""
    if isinstance(value, StandIn) or depth > 8:
        return False
    if isinstance(value, (dict, list, tuple)):
        return all(is_plain(member, depth + 1) for member in members(value).values())
    return not (isinstance(value, type) and issubclass(value, StandIn))


class Inventory:
    """Sorts every tensor in `content` into `weights`, `optimizers`, `others` or `cached`."""

    def __init__(self, content: Any) -> None:
        self.weights: list[Weights] = []
        self.optimizers: list[OptimizerState] = []
        self.others: list[tuple[KeyPath, Tensor]] = []  # In lists, or on their own.
        self.cached: list[tuple[KeyPath, Tensor]] = []  # On a module, but not in its state dict.
        self.step = _step(members(content))
        self.too_deep = False
        self._seen: dict[int, Any] = {}  # The values are kept so that their ids stay taken.
        self._visit((), content, cached=False)

    def _is_new(self, value: Any, depth: int) -> bool:
        self.too_deep |= depth > _MAX_DEPTH
        if depth > _MAX_DEPTH or id(value) in self._seen:
            return False
        self._seen[id(value)] = value
        return True

    def _visit(self, path: KeyPath, value: Any, cached: bool) -> None:
        if isinstance(value, Tensor):
            if id(value) not in self._seen:
                (self.cached if cached else self.others).append((path, value))
            return
        inside = members(value)
        if not inside or not self._is_new(value, len(path)):
            return
        if module_members(inside):
            self._visit_model(path, inside)
            return
        if optimizer := _optimizer(path, inside):
            self.optimizers.append(optimizer)
            # Wrappers add to the dict, for example a copy of the weights in full precision.
            inside = {k: v for k, v in inside.items() if k not in ("state", "param_groups")}
        named = {key: member for key, member in inside.items() if isinstance(key, str)}
        if not cached and any(isinstance(member, Tensor) for member in named.values()):
            self.weights.append(Weights(path, named))
            inside = {k: v for k, v in inside.items() if not (k in named and isinstance(v, Tensor))}
        for key, member in inside.items():
            self._visit((*path, _key_name(key)), member, cached)

    def _visit_model(self, path: KeyPath, root: dict[Any, Any]) -> None:
        state: dict[str, Any] = {}
        modules: list[tuple[KeyPath, dict[Any, Any]]] = []

        def collect(prefix: KeyPath, attributes: dict[Any, Any]) -> None:
            parameters, buffers, children = module_members(attributes) or ({}, {}, {})
            modules.append((prefix, attributes))
            for name, tensor in (parameters | buffers).items():
                if isinstance(tensor, Tensor):
                    state[".".join((*prefix, _key_name(name)))] = self._seen[id(tensor)] = tensor
            for name, child in children.items():
                if self._is_new(child, len(path) + len(prefix)):
                    collect((*prefix, _key_name(name)), members(child))

        collect((), root)
        if state:
            self.weights.append(Weights(path, state, from_module=True))
        for prefix, attributes in modules:
            for name, value in attributes.items():
                # A tensor subclass that was stood in for is still among the parameters.
                is_state = any(value is own for own in (module_members(attributes) or ())[:1])
                self._visit((*path, *prefix, _key_name(name)), value, cached=not is_state)


def _key_name(key: Any) -> str:
    is_short = isinstance(key, int) and key.bit_length() < 64
    return str(key) if isinstance(key, str) or is_short else type(key).__name__


def _step(top: dict[Any, Any]) -> int:
    for step in map(top.get, _STEP_KEYS):
        if isinstance(step, Integral) and 0 <= int(step) < 2**63:
            return int(step)
    return 0


def _optimizer(path: KeyPath, inside: dict[Any, Any]) -> OptimizerState | None:
    """Recognise an optimizer's state dict, or a pickled optimizer."""
    state, groups = inside.get("state"), inside.get("param_groups")
    if not (isinstance(state, dict) and isinstance(groups, list)):
        return None
    if not all(isinstance(g, dict) and isinstance(g.get("params"), list) for g in groups):
        return None
    found = OptimizerState(path, groups)
    for number, group in enumerate(groups):
        names = members(group.get("param_names"))
        for position, key in enumerate(group["params"]):
            kept = state.get(key, {}) if isinstance(key, (int, str, Tensor)) else None
            if not isinstance(kept, dict):
                return None
            name = names.get(position, key)
            slot = ParameterState(
                len(found.slots), number, kept, name if isinstance(name, str) else None
            )
            found.slots.append(slot)
    # State that belongs to no parameter would go unscanned: treat it all as ordinary dicts.
    return found if sum(bool(s.state) for s in found.slots) >= _filled(state) else None


def _filled(state: dict[Any, Any]) -> int:
    return sum(bool(members(kept)) or isinstance(kept, Tensor) for kept in state.values())
