"""The lists of tensors that are checked every step, made once."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from nandiag.internals import names
from nandiag.internals.tensors import PLAIN_TYPES, dense_parts, is_sharded
from nandiag.observe.census import Census, Held, Layer, parameters_of
from nandiag.observe.harm import Named, floats_of
from nandiag.observe.probe import WIDE

_ROOMY = WIDE | {torch.bfloat16}
_SMALL_BUFFER = 1 << 16  # Elements.


class Inventory:
    def __init__(self, census: Census) -> None:
        self._census = census
        self._generation = -1
        self._names: dict[int, tuple[str, str, Layer | None]] = {}  # By the parameter's id.
        self._versions: dict[str, tuple[int, int]] = {}
        self._optimizers = 0

    def _refresh(self) -> None:
        census = self._census
        if self._generation != census.generation:
            self._generation = census.generation
            self._names = {
                id(held.tensor): (held.name, f"gradient of {census.label(held)}", held.layer)
                for held in census.parameters()
            }
            self._optimizers = len(census.optimizers)

    @property
    def optimizer_count(self) -> int:
        self._refresh()
        if self._optimizers > 1:  # One may have been replaced since.
            self._optimizers = len(self._census.optimizers)
        return self._optimizers

    def _name(self, parameter: Tensor) -> tuple[str, str, Layer | None]:
        return self._names.get(id(parameter)) or ("parameter", "gradient of a parameter", None)

    def gradients(self, parameters: list[Tensor]) -> tuple[list[Named], Sequence[Layer | None]]:
        self._refresh()
        named, layers = [], []
        for parameter in parameters:
            if (gradient := parameter.grad) is not None:
                _, name, layer = self._name(parameter)
                plain = type(gradient) is Tensor and gradient.layout is torch.strided
                for part in (gradient,) if plain else dense_parts(gradient):
                    named.append((name, part))
                    layers.append(layer)
        return named, layers

    def parameters(self, optimizer: Optimizer) -> list[tuple[Held, Tensor]]:
        self._refresh()
        found = []
        for parameter in parameters_of(optimizer):
            if parameter.grad is not None:
                name, _, layer = self._name(parameter)
                held = Held("parameter", name, layer, parameter)
                found += (
                    [(held, parameter)] if type(parameter) in PLAIN_TYPES else floats_of([held])
                )
        return found

    def busy_buffers(self) -> list[tuple[Held, Tensor]]:
        """The buffers, without the large ones that have not been written: masks and tables."""
        found = []
        for held, tensor in floats_of(self._census.buffers()):
            if tensor.numel() > _SMALL_BUFFER:
                state = (id(tensor), names.version(tensor))
                if self._versions.get(held.name) == state:
                    continue
                self._versions[held.name] = state
            found.append((held, tensor))
        return found

    def optimizer_state(self) -> list[tuple[Held, Tensor]]:
        return floats_of(self._census.optimizer_state())

    def everything(self) -> list[tuple[Held, Tensor]]:
        return floats_of(self._census.everything())

    @staticmethod
    def is_sharded(optimizer: Optimizer) -> bool:
        groups = (group["params"] for group in optimizer.param_groups)
        return any(type(p[0]) not in PLAIN_TYPES and is_sharded(p[0]) for p in groups if p)

    @staticmethod
    def is_stock(optimizer: Optimizer) -> bool:
        """Whether it is one of torch's own, on weights with at least float32's range."""
        return type(optimizer).__module__.startswith("torch.optim.") and all(
            parameter.dtype in _ROOMY for parameter in parameters_of(optimizer)
        )
