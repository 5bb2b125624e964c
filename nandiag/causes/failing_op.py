"""An op seen at its offending element, the same way whichever variant of it ran."""

from __future__ import annotations

import cmath
import contextlib
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from nandiag.causes.phrases import index
from nandiag.causes.scene import Operation, Scene
from nandiag.causes.summary import is_finite

# What the foreach ops call the arguments of their plain twins.
_PLAIN_NAMES = {"scalar": "other", "scalars": "other", "tensors1": "end", "weights": "weight"}
_FUSED_UPDATES = ("fused_adam", "fused_adamw", "fused_adagrad", "fused_sgd")
# Elementwise, but not tagged as such in every version of torch.
_ELEMENTWISE = {
    *("to_copy", "to", "type_as", "copy", "fill", "masked_fill", "rsub", "floor_divide", "square"),
    *("softplus", "gelu", "silu", "mish", "elu", "hardswish", "leaky_relu", "prelu_kernel"),
    *_FUSED_UPDATES,
}


class OpArguments:
    """One op. Of a foreach or fused op's lists, only the `item`-th tensors are visible."""

    def __init__(
        self,
        operation: Operation,
        item: int = 0,
        shape: Sequence[int] = (),
        element: Sequence[int] = (),
    ) -> None:
        self.operation, self.item = operation, item
        self.shape, self.element = tuple(shape), tuple(element)
        # "aten._foreach_div_.List" and "aten.div.Tensor" are both "div".
        name = operation.op.split(".")[1].strip("_")
        self.name = name.removeprefix("foreach_")
        self.listed = name != self.name or name in _FUSED_UPDATES
        self.arguments: dict[str, Any] = {}
        self.keys: dict[str, str] = {}  # As in the schema and in `producers`: "self[3]".
        for key, value in operation.arguments.items():
            plain = _PLAIN_NAMES.get(key, key) if self.listed else key
            if key == "scalars" and self.name.startswith("addc"):
                plain = "value"
            is_per_tensor = isinstance(value, list | tuple) or key == "scalars"
            if self.listed and is_per_tensor:
                if item >= len(value):
                    continue
                key, value = f"{key}[{item}]", value[item]
            if isinstance(value, list | tuple) and any(isinstance(v, Tensor) for v in value):
                for i, tensor in enumerate(value):
                    self.arguments[f"{key}[{i}]"], self.keys[f"{key}[{i}]"] = tensor, f"{key}[{i}]"
            elif key not in ("out", "grad_input"):
                self.arguments[plain], self.keys[plain] = value, key

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def get(self, name: str, default: Any = None) -> Any:
        value = self.arguments.get(name)
        return default if value is None else value

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {name: v for name, v in self.arguments.items() if isinstance(v, Tensor)}

    @property
    def first(self) -> Tensor:
        """The main operand, whatever the schema calls it."""
        return next(iter(self.tensors.values()))

    @cached_property
    def elementwise(self) -> bool:
        if self.name in _ELEMENTWISE:
            return True
        if self.name in ("max", "min"):  # Reductions, but for one overload.
            return "other" in self.arguments
        packet = getattr(torch.ops.aten, self.name, None)
        overloads = (getattr(packet, name) for name in packet.overloads()) if packet else ()
        return any(torch.Tag.pointwise in overload.tags for overload in overloads)

    def pick(self, value: Any) -> Any:
        """The number in `value` that broadcasts to the element."""
        if not isinstance(value, Tensor):
            return value
        sizes = list(zip(value.shape[::-1], self.shape[::-1], self.element[::-1]))
        if len(sizes) < value.ndim or any(size not in (1, full) for size, full, _ in sizes):
            raise LookupError(f"{list(value.shape)} does not broadcast to {list(self.shape)}")
        return value[tuple(i if size > 1 else 0 for size, _, i in reversed(sizes))].item()

    def at(self, name: str) -> Any:
        return self.pick(self.arguments[name])

    def producer(self, name: str) -> OpArguments | None:
        """The op that wrote an argument. Views lie in between, so its elements don't line up."""
        operation = self.operation.producers.get(self.keys.get(name, ""))
        return OpArguments(operation, self.item) if operation else None


class FailingOp(OpArguments):
    """The op of a scene."""

    def __init__(self, scene: Scene) -> None:
        lists = [v for v in scene.operation.arguments.values() if isinstance(v, list | tuple) and v]
        item = scene.output_index % len(lists[0]) if lists else 0
        super().__init__(scene.operation, item, scene.output.shape, scene.element)
        self.item = item if self.listed else 0
        self.scene, self.kind, self.dtype = scene, scene.kind, scene.output.dtype
        self.phase = scene.operation.phase
        self.where = f" at {index(scene.element)}" if scene.element else ""
        # "SqrtBackward0" is "sqrt", and "LinalgEighBackward0" is "linalgeigh".
        self.node = re.sub(r"Backward\d*$", "", scene.operation.grad_fn or "").lower()
        self.forward = (
            OpArguments(scene.forward, 0, self.shape, self.element) if scene.forward else None
        )

    @cached_property
    def numbers(self) -> dict[str, Any]:
        """An elementwise op's operands at the element; otherwise its Python floats alone."""
        found = {}
        for name, value in self.arguments.items():
            if isinstance(value, float | complex) or (self.elementwise and name in self.tensors):
                with contextlib.suppress(LookupError):
                    found[name] = self.pick(value)
        if self.name == "copy":
            found.pop("self", None)  # Only overwritten.
        return found

    @cached_property
    def born_here(self) -> bool:
        """Whether every value that went into the element was finite."""
        if self.elementwise:
            return all(map(cmath.isfinite, self.numbers.values()))
        return all(map(is_finite, self.tensors.values()))

    @property
    def is_new_inf(self) -> bool:
        return self.kind == "inf" and self.born_here

    def lane_index(self) -> tuple[int | slice, ...]:
        """Where the values lie that a reduction or a softmax combined into the element."""
        rank, dim = self.first.ndim, self.get("dim", ())
        dims = {d % max(rank, 1) for d in ([dim] if isinstance(dim, int) else dim)} or range(rank)
        rest = list(self.element)
        if len(rest) == rank:
            rest = [i for d, i in enumerate(rest) if d not in dims]
        return tuple(slice(None) if d in dims else rest.pop(0) for d in range(rank))

    @property
    def lane(self) -> Tensor:
        return self.first[self.lane_index()]
