"""Keep the containers and generators that a call may change, to give it the same ones again."""

from __future__ import annotations

import random
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from operator import is_
from types import CellType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nandiag.compat.tensors import is_dense, unobserved
from nandiag.models.reachable import (
    COLLECTIONS,
    MAPPINGS,
    GlobalVariable,
    ModelState,
    is_generator,
    native_base,
)
from nandiag.tensors import stats
from nandiag.tensors.containers import tensors_in


class Attribute(NamedTuple):
    """A slot of an object, or a variable of a class."""

    owner: Any
    name: str


class Kept(NamedTuple):
    """What a container, a variable or a generator held."""

    holder: Any
    content: Any  # A generator's state. For anything else, a list of its keys and values.

    @staticmethod
    def of(holder: Any) -> Kept:
        """No code of a container's own class runs."""
        kind = type(holder)
        if kind is GlobalVariable:
            return Kept(holder, [holder.scope[holder.name]] if holder.name in holder.scope else [])
        if kind is Attribute:
            return Kept(holder, _value_of(holder))
        base = native_base(kind)
        if base in COLLECTIONS:
            return Kept(holder, list(base.__iter__(holder)))
        if base in MAPPINGS:
            return Kept(holder, [*base.keys(holder), *base.values(holder)])
        if kind is CellType:
            with suppress(ValueError):  # Its variable has no value yet.
                return Kept(holder, [holder.cell_contents])
            return Kept(holder, [])
        if isinstance(holder, random.Random):
            return Kept(holder, holder.getstate())
        is_legacy = hasattr(holder, "get_state")  # Torch's, and NumPy's RandomState.
        return Kept(holder, holder.get_state() if is_legacy else holder.bit_generator.state)

    @property
    def key(self) -> object:
        return key_of(self.holder)

    def tensors(self) -> Iterator[Tensor]:
        return iter(()) if is_generator(self.holder) else tensors_in(self.content, 2)

    def replaced_tensors(self) -> list[Tensor]:
        """The tensors that it held, and that its holder no longer does."""
        if is_generator(self.holder):
            return []
        held = [value for value in self.content if issubclass(type(value), Tensor)]
        now = set(map(id, Kept.of(self.holder).content)) if held else ()
        return [tensor for tensor in held if id(tensor) not in now]

    def changed(self, change: Callable[[Any], Any], kinds: Any = Tensor) -> Kept:
        """The same, with `change` applied to each value of these kinds."""
        if is_generator(self.holder) or type(self.holder) is set:
            return self
        content = [change(v) if issubclass(type(v), kinds) else v for v in self.content]
        return Kept(self.holder, content)

    def is_like(self, other: Kept) -> bool:
        return not is_generator(self.holder) and _are_same(self.content, other.content)

    def take_new_values(self) -> None:
        """Write what has been computed again into the non-finite tensors that it held.

        Later calls were logged with those, and so they get the new values' origin.
        """
        if type(self.holder) not in MAPPINGS:
            return
        for key, old in zip(self.content, self.content[len(self.content) // 2 :]):
            new = self.holder.get(key)
            if not (isinstance(old, Tensor) and isinstance(new, Tensor)) or new is old:
                continue
            with unobserved():
                is_same = is_dense(old) and stats.kind_of(old) and stats.same_values(old, new)
            if is_same and not old.requires_grad:
                old.copy_(new)

    def put_back(self) -> None:
        """Make the holder hold this again."""
        holder = self.holder
        if not is_generator(holder):
            if not _are_same(self.content, Kept.of(holder).content):
                _refill(holder, self.content)
        elif isinstance(holder, random.Random):
            holder.setstate(self.content)
        elif hasattr(holder, "set_state"):
            holder.set_state(self.content)
        else:
            holder.bit_generator.state = self.content


def key_of(holder: Any) -> object:
    """The same for two names of one holder."""
    return (id(holder[0]), holder[1]) if type(holder) in (GlobalVariable, Attribute) else id(holder)


def _are_same(one: Sequence[Any], other: Sequence[Any]) -> bool:
    return len(one) == len(other) and all(map(is_, one, other))


def _value_of(attribute: Attribute) -> list[Any]:
    """Empty if it is not set."""
    owner, name = attribute
    if issubclass(type(owner), type):
        return [vars(owner)[name]] if name in vars(owner) else []
    with suppress(AttributeError):
        return [object.__getattribute__(owner, name)]
    return []


def _refill(holder: Any, content: list[Any]) -> None:
    kind, base = type(holder), native_base(type(holder))
    if kind is GlobalVariable and content:
        holder.scope[holder.name] = content[0]
    elif kind is GlobalVariable:
        del holder.scope[holder.name]
    elif kind is Attribute:
        setter: Any = type if issubclass(type(holder.owner), type) else object
        (setter.__setattr__ if content else setter.__delattr__)(*holder, *content)
    elif kind is CellType and content:
        holder.cell_contents = content[0]
    elif kind is CellType:
        del holder.cell_contents
    elif base in MAPPINGS:
        _refill_mapping(holder, base, content[: len(content) // 2], content[len(content) // 2 :])
    else:
        base.clear(holder)
        (set.update if base is set else base.extend)(holder, content)


def _refill_mapping(mapping: Any, base: Any, keys: list[Any], values: list[Any]) -> None:
    """It is emptied only if its order has changed, since another thread may be reading it."""
    for key in base.keys(mapping) - set(keys):
        base.__delitem__(mapping, key)
    if not all(map(is_, base.keys(mapping), keys)):
        base.clear(mapping)
    for key, value in zip(keys, values):
        base.__setitem__(mapping, key, value)


def keep_generator(kwargs: dict[str, Any]) -> list[Kept]:
    generator = kwargs.get("generator")
    return [Kept.of(generator)] if isinstance(generator, torch.Generator) else []


def as_they_are_now(kept: Iterable[Kept]) -> list[Kept]:
    return [Kept.of(holder) for holder in {own.key: own.holder for own in kept}.values()]


class PythonState:
    """As with attributes, a later call gets a copy only of what the script has changed since."""

    def __init__(self) -> None:
        self._left: dict[object, Kept] = {}  # How the latest call left each.

    def before_call(self, holders: Sequence[Any]) -> list[Kept]:
        return self.since_last_call(map(Kept.of, holders))

    def changed_since_last_call(self) -> list[Kept]:
        changed = []
        for left in self._left.values():
            now = Kept.of(left.holder)
            if not now.is_like(left):
                changed.append(now)
        return changed

    def since_last_call(self, kept: Iterable[Kept]) -> list[Kept]:
        pairs = ((own, self._left.pop(own.key, None)) for own in kept)
        return [own for own, left in pairs if left is None or not own.is_like(left)]

    def after_call(self, holders: Sequence[Any]) -> None:
        left = (Kept.of(holder) for holder in holders if not is_generator(holder))
        self._left.update((own.key, own) for own in left)

    def copy(self) -> PythonState:
        other = PythonState()
        other.extend(self)
        return other

    def extend(self, later: PythonState) -> None:
        self._left |= later._left


class ModelStates:
    """Looks for each model's state again after 1, 2, 4... calls, since some appears only later."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[nn.Module], int, ModelState]] = {}

    def of(self, model: nn.Module) -> ModelState:
        key = id(model)
        known, calls, state = self._known.get(key, (None, 0, None))
        if known is None or state is None or calls.bit_count() == 1:
            state = ModelState(model)
            known = known or weakref.ref(model, lambda _: self._known.pop(key, None))
        self._known[key] = known, calls + 1, state
        return state
