"""The record of one step's outermost calls, and how to run it again."""

from __future__ import annotations

import copy
import dataclasses
import gc
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nandiag.internals import names
from nandiag.internals.tensors import dense_parts
from nandiag.observe.journal import Randomness
from nandiag.observe.position import Site

_ATOMS = frozenset({int, float, bool, str, type(None), torch.dtype, torch.device, slice})
_UNDO_BUDGET = 32 << 20  # Bytes of tensors that the step's own in-place calls overwrite.


class Output(NamedTuple):
    """Stands for a tensor that an earlier call returned."""

    call: int
    position: int


class Stray(NamedTuple):
    """Stands for a tensor that an earlier call made but left in an attribute or a hook's list."""

    call: int
    node: int  # Autograd's number for its node, counted from that call's first.
    tensor: Tensor


Modes = tuple[bool, bool, tuple[tuple[str, torch.dtype], ...]]  # Grad, inference, autocast.


@dataclass(slots=True)
class Call:
    function: Callable[..., Any]
    args: Any
    kwargs: Any
    site: Site
    modes: Modes
    first_node: int
    rng: Randomness | None = None
    training: bool | None = None  # For a model: the mode that it was in.
    compiled: bool = False


def tensors_of(value: Any, depth: int = 4) -> Iterator[Tensor]:
    """In a fixed order, also from inside a result such as a distribution."""
    if isinstance(value, Tensor):
        yield value
    elif depth and type(value) not in _ATOMS and not isinstance(value, nn.Module | type):
        if isinstance(value, Mapping):
            value = list(value.values())
        elif not isinstance(value, list | tuple):
            value = list(getattr(value, "__dict__", {}).values())
        for item in value:
            yield from tensors_of(item, depth - 1)


def rebuild(value: Any, change: Callable[[Any], Any], depth: int = 5) -> Any:
    """A copy of the containers in `value`, with `change` applied to each tensor or stand-in."""
    kind = type(value)
    if kind is Output or kind is Stray or isinstance(value, Tensor):
        return change(value)
    if not depth:
        return value
    if kind is tuple or kind is list:
        return kind([v if type(v) in _ATOMS else rebuild(v, change, depth - 1) for v in value])
    if kind is dict:
        items = value.items()
        return {k: v if type(v) in _ATOMS else rebuild(v, change, depth - 1) for k, v in items}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return tuple.__new__(kind, [rebuild(item, change, depth - 1) for item in value])
    if isinstance(value, nn.Module | torch.optim.Optimizer):
        return value
    if isinstance(value, MutableMapping):
        twin = copy.copy(value)
        for key, item in list(value.items()):
            twin[key] = rebuild(item, change, depth - 1)
        return twin
    if dataclasses.is_dataclass(kind) and hasattr(value, "__dict__"):
        twin = copy.copy(value)
        vars(twin).update(rebuild(vars(value), change, depth - 1))
        return twin
    return value


class Script:
    """It holds the tensors that came from outside the step, and no result of the step's own."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.leaves: list[Tensor] = []
        self.buffers: list[tuple[dict[str, Any], str, Tensor, Tensor]] | None = None
        self.written: dict[object, Tensor] = {}  # What in-place calls wrote outside the step.
        self.keeps_everything = False  # Harm is on its way, so copies are worth their cost.
        self._rebound: list[tuple[Tensor, Tensor]] = []
        self._outputs: dict[int, tuple[weakref.ref[Tensor], Output]] = {}
        self._undo: list[tuple[Tensor, Tensor]] = []
        self._undo_bytes = 0
        self._leaf_storages: set[int] = set()
        self._leaves_indexed = 0

    def stand_in(self, tensor: Tensor) -> Any:
        known = self._outputs.get(id(tensor))
        if known is not None and known[0]() is tensor:
            return known[1]
        if tensor.requires_grad and torch.is_grad_enabled() and tensor.grad_fn is not None:
            node = names.node_number(tensor.grad_fn)
            for index in range(len(self.calls) - 1, -1, -1):
                if self.calls[index].first_node <= node:
                    return Stray(index, node - self.calls[index].first_node, tensor.detach())
        self.leaves.append(tensor)
        return tensor

    def note_outputs(self, index: int, value: Any) -> bool:
        """Returns whether there were any."""
        position = -1
        if value is None:
            return False
        for position, tensor in enumerate((value,) if type(value) is Tensor else tensors_of(value)):
            known = self._outputs.get(id(tensor))
            if known is None or known[0]() is not tensor:
                self._outputs[id(tensor)] = (weakref.ref(tensor), Output(index, position))
        return position >= 0

    def before_write(self, target: Any) -> None:
        """Keep what an in-place call is about to overwrite, if it came from outside the step."""
        for leaf in self.leaves[self._leaves_indexed :]:
            self._leaf_storages.update(id(part.untyped_storage()) for part in dense_parts(leaf))
        self._leaves_indexed = len(self.leaves)
        for part in (part for tensor in tensors_of(target) for part in dense_parts(tensor)):
            fits = self.keeps_everything or self._undo_bytes + part.nbytes <= _UNDO_BUDGET
            outside = id(part.untyped_storage()) in self._leaf_storages
            if outside and part.is_floating_point() and (part.dim() or part.requires_grad):
                self.written[part.data_ptr(), part.shape] = part
            if fits and outside:
                self._undo_bytes += part.nbytes
                self._undo.append((part, part.detach().clone()))

    def before_rebinding(self, tensor: Tensor) -> None:
        """`tensor.data = ...` is about to run."""
        self.written[id(tensor)] = tensor
        self._rebound.append((tensor, tensor.data))

    def undo_writes(self) -> None:
        for tensor, old in reversed(self._rebound):
            tensor.data = old
        with torch.inference_mode():
            for target, old in reversed(self._undo):
                target.copy_(old)
            for table, key, buffer, old in self.buffers or ():
                table[key] = buffer
                if buffer.shape == old.shape:
                    buffer.copy_(old)

    def run_again(self, run: Callable[[Call, Callable[[], Any]], Any]) -> None:
        """`run` is given each call and a function that makes it."""
        needed = {}
        for index, call in enumerate(self.calls):
            rebuild((call.args, call.kwargs), lambda v, i=index: needed.update({_as_key(v): i}))  # type: ignore[misc]
        results: dict[Output, Tensor] = {}
        first_nodes: list[int] = []

        def real(value: Any) -> Any:
            if type(value) is Stray:
                return _find_stray(value, first_nodes[value.call] + value.node)
            return results[value] if type(value) is Output else value

        for index, call in enumerate(self.calls):
            args, kwargs = rebuild((call.args, call.kwargs), real)
            first_nodes.append(names.next_node_number())
            with ExitStack() as scope:
                _enter(call, scope)
                value = run(call, lambda: call.function(*args, **kwargs))  # noqa: B023
            for position, tensor in enumerate(tensors_of(value)):
                results[Output(index, position)] = tensor
            results = {key: tensor for key, tensor in results.items() if needed.get(key, 0) > index}


def _as_key(value: Any) -> Any:
    return value if type(value) is Output else None


def _find_stray(stray: Stray, node: int) -> Tensor:
    """The same code has just run again, and left the new tensor wherever it left the old."""
    for thing in gc.get_objects():
        with suppress(RuntimeError):  # A stale view has no node to ask for.
            if type(thing) is Tensor and thing.requires_grad and thing.grad_fn is not None:
                same = thing.shape == stray.tensor.shape and thing.dtype == stray.tensor.dtype
                if same and names.node_number(thing.grad_fn) == node:
                    return thing
    return stray.tensor


def modes_now(device_types: tuple[str, ...]) -> Modes:
    autocast: tuple[tuple[str, torch.dtype], ...] = ()
    if names.any_autocast():
        enabled = (kind for kind in device_types if torch.is_autocast_enabled(kind))
        autocast = tuple((kind, torch.get_autocast_dtype(kind)) for kind in enabled)
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast


def _enter(call: Call, scope: ExitStack) -> None:
    grad, inference, autocast = call.modes
    scope.enter_context(torch.inference_mode(inference))
    scope.enter_context(torch.set_grad_enabled(grad))
    wanted = dict(autocast)
    for kind in {"cpu", "cuda", *wanted}:
        scope.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
        scope.callback(torch.set_autocast_dtype, kind, torch.get_autocast_dtype(kind))
        torch.set_autocast_enabled(kind, kind in wanted)
        torch.set_autocast_dtype(kind, wanted.get(kind, torch.get_autocast_dtype(kind)))
    if not wanted:
        torch.clear_autocast_cache()
    model = call.function
    if isinstance(model, nn.Module) and call.training not in (None, model.training):
        for module in model.modules():
            scope.callback(setattr, module, "training", module.training)
            module.training = bool(call.training)
    if call.rng:
        call.rng.restore()
