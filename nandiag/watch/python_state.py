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
from nandiag.loop.reachable import COLLECTIONS, MAPPINGS, GlobalVariable, ModelState, is_generator
from nandiag.tensors import stats
from nandiag.tensors.containers import tensors_in


class Kept(NamedTuple):
    """What a container, a variable or a generator held."""

    holder: Any
    content: Any  # A generator's state. For anything else, a list of its keys and values.

    @staticmethod
    def of(holder: Any) -> Kept:
        kind = type(holder)
        if kind in COLLECTIONS:
            return Kept(holder, list(holder))
        if kind in MAPPINGS:
            return Kept(holder, [*holder, *holder.values()])
        if kind is GlobalVariable:
            return Kept(holder, [holder.scope[holder.name]] if holder.name in holder.scope else [])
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
        holder = self.holder
        return (id(holder.scope), holder.name) if type(holder) is GlobalVariable else id(holder)

    def tensors(self) -> Iterator[Tensor]:
        return iter(()) if is_generator(self.holder) else tensors_in(self.content, 2)

    def changed(self, change: Callable[[Tensor], Any], kinds: Any = Tensor) -> Kept:
        if is_generator(self.holder) or type(self.holder) is set:
            return self
        return Kept(self.holder, [change(v) if isinstance(v, kinds) else v for v in self.content])

    def is_like(self, other: Kept) -> bool:
        if is_generator(self.holder):
            return False
        return len(self.content) == len(other.content) and all(
            map(is_, self.content, other.content)
        )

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
        holder, content, kind = self.holder, self.content, type(self.holder)
        if kind in COLLECTIONS or kind in MAPPINGS:
            if not self.is_like(Kept.of(holder)):
                _refill(holder, content)
        elif kind is GlobalVariable:
            for value in content:
                holder.scope[holder.name] = value
        elif kind is CellType:
            for value in content:
                holder.cell_contents = value
        elif isinstance(holder, random.Random):
            holder.setstate(content)
        elif hasattr(holder, "set_state"):
            holder.set_state(content)
        else:
            holder.bit_generator.state = content


def _refill(container: Any, content: list[Any]) -> None:
    container.clear()
    if type(container) in MAPPINGS:
        for key, value in zip(content, content[len(content) // 2 :]):
            container[key] = value
    elif type(container) is set:
        container.update(content)
    else:
        container.extend(content)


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
        now = ((Kept.of(left.holder), left) for left in self._left.values())
        return [own for own, left in now if not own.is_like(left)]

    def since_last_call(self, kept: Iterable[Kept]) -> list[Kept]:
        pairs = ((own, self._left.pop(own.key, None)) for own in kept)
        return [own for own, left in pairs if left is None or not own.is_like(left)]

    def after_call(self, holders: Sequence[Any]) -> None:
        left = (Kept.of(holder) for holder in holders if not is_generator(holder))
        self._left.update((own.key, own) for own in left)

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
