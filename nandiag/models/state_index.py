"""The lists of tensors that are checked every step, made once."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from types import CodeType

import torch
from torch import Tensor
from torch.optim import Optimizer

from nandiag import harm, libraries
from nandiag.compat import names
from nandiag.compat.hooks import training
from nandiag.compat.tensors import PLAIN_TYPES, dense_parts
from nandiag.models.registry import (
    Layer,
    ModelRegistry,
    StateTensor,
    by_optimizer,
    floats_of,
    parameters_of,
)
from nandiag.tensors.containers import Named
from nandiag.tensors.stats import WIDE

_ROOMY = WIDE | {torch.bfloat16}
_SMALL_BUFFER = 1 << 16  # Elements.
_UNNAMED = ("parameter", "gradient of a parameter", None)


@dataclass(frozen=True)
class OptimizerTraits:
    stock: bool  # One of torch's own, on weights with at least float32's range.
    guards_itself: bool  # Its `step` looks for non-finite values, so may not apply them.


class StateIndex:
    """Lists the gradients, weights, buffers and optimizer state to check, with their names."""

    def __init__(self, registry: ModelRegistry) -> None:
        self._registry = registry
        self._generation = -1
        self._names: dict[int, tuple[str, str, Layer | None]] = {}  # By the parameter's id.
        self._traits: MutableMapping[Optimizer, OptimizerTraits] = by_optimizer()
        self._versions: dict[str, tuple[int, int]] = {}
        self._members: dict[int, list[int]] = {}  # The ids of each optimizer's parameters.
        self._optimizers = 0
        self._inner: MutableMapping[Optimizer, bool] = by_optimizer()
        self._has_buffers = False

    def _refresh(self) -> None:
        registry = self._registry
        if self._generation != registry.generation:
            self._generation = registry.generation
            self._names = {
                id(tracked.tensor): (
                    tracked.name,
                    f"gradient of {registry.label(tracked)}",
                    tracked.layer,
                )
                for tracked in registry.parameters()
            }
            self._traits.clear()
            self._optimizers = len(registry.optimizers)
            self._has_buffers = any(model.buffers for model in registry.stateful)

    @property
    def optimizer_count(self) -> int:
        """How many optimizers the script itself steps."""
        self._refresh()
        if self._optimizers > 1:  # One may have been replaced since.
            self._optimizers = sum(o not in self._inner for o in self._registry.optimizers)
        return self._optimizers

    def note_inner(self, optimizer: Optimizer) -> None:
        """Another optimizer steps this one."""
        self._inner[optimizer] = True

    def note_outer(self, optimizer: Optimizer) -> bool:
        """The script steps this one itself. Returns whether another optimizer did so far."""
        was_inner = self._inner.pop(optimizer, False)
        self._registry.generation += was_inner
        return was_inner

    @property
    def has_buffers(self) -> bool:
        self._refresh()
        self._has_buffers |= self._registry.list_new_buffers()
        return self._has_buffers

    def traits(self, optimizer: Optimizer) -> OptimizerTraits:
        self._refresh()
        traits = self._traits.get(optimizer)
        if traits is None:
            own = parameters_of(optimizer)
            torchs = type(optimizer).__module__.startswith("torch.optim.")
            stock = torchs and all(parameter.dtype in _ROOMY for parameter in own)
            guards = any(map(harm.guards_itself, _own_code(optimizer)))
            traits = self._traits[optimizer] = OptimizerTraits(stock, guards)
        return traits

    def new_parameters(self, optimizer: Optimizer, parameters: list[Tensor]) -> list[Tensor]:
        """Those that it did not have at its last update, as after a model has grown."""
        now = list(map(id, parameters))
        before = self._members.get(id(optimizer.param_groups), now)
        self._members[id(optimizer.param_groups)] = now
        if now == before:
            return []
        self._registry.generation += 1
        return [p for p, old in zip_longest(parameters, before) if p is not None and id(p) != old]

    def gradients(self, parameters: list[Tensor]) -> tuple[list[Named], Sequence[Layer | None]]:
        self._refresh()
        named, layers, known = [], [], self._names
        for parameter in parameters:
            if (gradient := parameter.grad) is None:
                gradient = libraries.moved_gradient(parameter)
            if gradient is not None:
                _, name, layer = known.get(id(parameter), _UNNAMED)
                for part in (gradient,) if _is_plain(gradient) else dense_parts(gradient):
                    named.append((name, part))
                    layers.append(layer)
        return named, layers

    def gradient_name(self, parameter: Tensor) -> str:
        self._refresh()
        return self._names.get(id(parameter), _UNNAMED)[1]

    def parameters(self, optimizer: Optimizer) -> list[tuple[StateTensor, Tensor]]:
        """Those that it may have just updated. Torch's own go by `grad`, and others may not."""
        found, needs_grad = [], self.traits(optimizer).stock
        for parameter in parameters_of(optimizer):
            if parameter.grad is not None or (parameter.requires_grad and not needs_grad):
                name, _, layer = self._names.get(id(parameter), _UNNAMED)
                tracked = StateTensor("parameter", name, layer, parameter)
                found += [(tracked, parameter)] if _is_plain(parameter) else floats_of([tracked])
        return found

    def busy_buffers(self) -> list[tuple[StateTensor, Tensor]]:
        """The buffers, without the large ones that have not been written: masks and tables."""
        found = []
        for tracked, tensor in floats_of(self._registry.buffers()) if self.has_buffers else ():
            if tensor.numel() > _SMALL_BUFFER:
                state = (id(tensor), names.version(tensor))
                if self._versions.get(tracked.name) == state:
                    continue
                self._versions[tracked.name] = state
            found.append((tracked, tensor))
        return found

    def optimizer_state(self) -> list[tuple[StateTensor, Tensor]]:
        return floats_of(self._registry.optimizer_state())

    def everything(self) -> list[tuple[StateTensor, Tensor]]:
        self._has_buffers |= self._registry.list_new_buffers()
        return floats_of(self._registry.everything())


def _is_plain(tensor: Tensor) -> bool:
    """A quick `is_dense`, for a weight or a gradient."""
    return type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided and not tensor.is_meta


def _own_code(optimizer: Optimizer) -> Iterator[CodeType]:
    """That of its hooks, and of the methods that are not torch's."""
    classes = (kind for kind in type(optimizer).__mro__ if not kind.__module__.startswith("torch."))
    for function in (
        *training.pre_hooks(optimizer),
        *(v for kind in classes for v in vars(kind).values()),
    ):
        if inspect.isroutine(function) and (
            code := getattr(inspect.unwrap(function), "__code__", None)
        ):
            yield code
