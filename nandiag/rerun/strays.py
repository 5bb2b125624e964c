"""Find the tensors that a call made but did not return, when the call is made again.

A model may leave a result in an attribute, or a hook in its own list, for the script to use later.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

from torch import Tensor

from nandiag.compat import names
from nandiag.compat.compiling import uncompiled
from nandiag.compat.modes import DispatchMode
from nandiag.rerun.attributes import Table
from nandiag.tensors.containers import tensors_in


class Stray(NamedTuple):
    """Stands for a tensor that an earlier call made but left in an attribute or a hook's list."""

    call: int
    node: int  # Autograd's number for its node, counted from that call's first.
    tensor: Tensor


def node_of(tensor: Tensor) -> int | None:
    """`as_subclass` is no call that can be recorded, so its result has the node of its source."""
    with suppress(RuntimeError):  # A stale view has no node to ask for.
        if tensor.requires_grad and (node := tensor.grad_fn) is not None:
            while source := _aliased(node):
                node = source
            return names.node_number(node)
    return None


def _aliased(node: Any) -> Any:
    """The node that computed what `node` is a mere alias of, if it is one."""
    source = node.next_functions[0][0] if node.name() == "AliasBackward0" else None
    return source if source is not None and source.next_functions else None


class _ResultKeeper(DispatchMode):
    """Keeps the results of all ops that have one of these shapes and dtypes."""

    def __init__(self, like: Iterable[Tensor], kept: list[Tensor]) -> None:
        super().__init__()
        self._wanted, self._kept = set(map(_form_of, like)), kept

    @uncompiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        value = op(*args, **(kwargs or {}))
        self._kept += (t for t in tensors_in(value) if _form_of(t) in self._wanted)
        return value


class StrayFinder:
    """Matches each stray to the new tensor that has the same place in the autograd graph."""

    def __init__(self) -> None:
        self._expected: dict[int, list[Stray]] = {}  # By the call that makes them.
        self._found: dict[tuple[object, ...], Tensor] = {}

    def expect(self, strays: Iterable[Stray]) -> None:
        for stray in strays:
            self._expected.setdefault(stray.call, []).append(stray)

    @contextmanager
    def during(self, call: int, tables: Sequence[Table], can_see_ops: bool) -> Iterator[None]:
        """Compiled code shows no ops, so what it leaves is found only in its modules' `tables`."""
        strays = self._expected.get(call)
        if not strays:
            yield
            return
        first_node = names.next_node_number()
        candidates: list[Tensor] = []
        keeper = _ResultKeeper((stray.tensor for stray in strays), candidates)
        with keeper.beneath_others() if can_see_ops else nullcontext():
            yield
        candidates += tensors_in(list(tables), any_object=True)
        wanted = set(map(_key_of, strays))
        for tensor in candidates:
            node = node_of(tensor)
            if node is not None and (key := (call, node - first_node, _form_of(tensor))) in wanted:
                self._found.setdefault(key, tensor)

    def find(self, stray: Stray) -> Tensor:
        """The old values stand in for one that was not made again."""
        return self._found.get(_key_of(stray), stray.tensor)


def _form_of(tensor: Tensor) -> object:
    return not tensor.is_nested and (tensor.shape, tensor.dtype)


def _key_of(stray: Stray) -> tuple[object, ...]:
    return stray.call, stray.node, _form_of(stray.tensor)
