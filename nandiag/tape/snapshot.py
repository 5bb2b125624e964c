"""The training state from before the failing step, and the batch, as plain data."""

from __future__ import annotations

import dataclasses
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from nandiag.internals import twisters
from nandiag.observe.journal import Randomness

_POSITION = ("step", "last_step", "updates", "backwards", "grads", "calls", "call", "trains")


@dataclass
class Snapshot:
    # Where in the run it was taken: the step, and the counts that lead a script to that point.
    position: dict[str, int] = field(default_factory=dict)
    complete: bool = True  # False if part of the update had already overwritten it.
    models: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    optimizers: list[dict[str, Any]] = field(default_factory=list)
    scalers: list[dict[str, Tensor]] = field(default_factory=list)
    rng: dict[str, Any] = field(default_factory=dict)  # At the step's first model call.
    rng_before_data: dict[str, Any] = field(default_factory=dict)
    batches: list[dict[str, Any]] = field(default_factory=list)
    inputs: list[Tensor] = field(default_factory=list)

    @staticmethod
    def checked(data: Any) -> Snapshot:
        snapshot = Snapshot(**data)
        for name, kind in typing.get_type_hints(Snapshot).items():
            if not isinstance(getattr(snapshot, name), typing.get_origin(kind) or kind):
                raise TypeError(f"its {name} has the wrong type")
        if not all(isinstance(snapshot.position[key], int) for key in _POSITION):
            raise TypeError("its position has the wrong type")
        return snapshot


def dump_rng(state: Randomness | None) -> dict[str, Any]:
    if state is None:
        return {}
    numpy = twisters.as_numbers(state.numpy) if state.numpy else None
    python = twisters.as_getstate(state.python) if state.python else None
    return {"torch": state.devices, "python": python, "numpy": numpy}


def load_rng(data: dict[str, Any]) -> Randomness | None:
    if not data:
        return None
    python = twisters.from_getstate(data["python"]) if data["python"] else None
    numpy = twisters.from_numbers(data["numpy"]) if data["numpy"] else None
    return Randomness(data["torch"], python, numpy)


def as_plain(value: Any, export: Callable[[Tensor], Tensor | None], depth: int = 6) -> Any:
    """Containers, tensors, text and numbers; None for anything else."""
    if isinstance(value, Tensor):
        return export(value)
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    if not depth:
        return None
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        value = getattr(value, "__dict__", {})
    if isinstance(value, Mapping):
        items = ((k, v) for k, v in value.items() if type(k) in (str, int))
        return {key: as_plain(item, export, depth - 1) for key, item in items}
    if isinstance(value, list | tuple):
        return [as_plain(item, export, depth - 1) for item in value]
    return None
