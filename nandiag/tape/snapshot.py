"""The training state from before the failing step, and the batch, as plain data."""

from __future__ import annotations

import typing
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from nandiag.tensors.containers import fields_of
from nandiag.tensors.rng import RngState

_POSITION = ("step", "last_step", "updates", "backwards", "grads", "calls", "call", "trains")

LOOSE = "(no model)"  # Stands for the model of parameters that belong to none.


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
    def empty() -> Snapshot:
        return Snapshot(dict.fromkeys(_POSITION, 0), complete=False)

    @staticmethod
    def checked(data: Any) -> Snapshot:
        snapshot = Snapshot(**data)
        for name, kind in typing.get_type_hints(Snapshot).items():
            if not isinstance(getattr(snapshot, name), typing.get_origin(kind) or kind):
                raise TypeError(f"its {name} has the wrong type")
        if not all(isinstance(snapshot.position[key], int) for key in _POSITION):
            raise TypeError("its position has the wrong type")
        return snapshot


def dump_rng(state: RngState | None) -> dict[str, Any]:
    """The random state as plain data. NumPy's Mersenne Twister is its key, then its position."""
    if state is None:
        return {}
    stored: dict[str, Any] = {"torch": state.devices, "python": state.python, "numpy": None}
    if state.numpy and state.numpy["bit_generator"] == "MT19937":
        twister = state.numpy["state"]
        stored["numpy"] = [*map(int, twister["key"]), int(twister["pos"])]
        if state.numpy["has_gauss"]:
            stored["numpy_normal"] = float(state.numpy["gauss"])
    return stored


def load_rng(data: dict[str, Any]) -> RngState | None:
    if not data:
        return None
    python = numpy = None
    if data["python"]:
        version, key, normal = data["python"]
        python = version, tuple(key), normal
    if data["numpy"]:
        *key, position = data["numpy"]
        numpy = {
            "bit_generator": "MT19937",
            "state": {"key": key, "pos": position},
            "has_gauss": int("numpy_normal" in data),
            "gauss": data.get("numpy_normal", 0.0),
        }
    return RngState(data["torch"], python, numpy)


def as_plain(value: Any, export: Callable[[Tensor], Tensor | None], depth: int = 6) -> Any:
    """A copy that keeps containers, tensors, text and numbers, with None for anything else."""
    if isinstance(value, Tensor):
        return export(value)
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    if not depth:
        return None
    if (fields := fields_of(value)) is not None:
        items = ((k, v) for k, v in fields.items() if type(k) in (str, int))
        return {key: as_plain(item, export, depth - 1) for key, item in items}
    if isinstance(value, list | tuple):
        return [as_plain(item, export, depth - 1) for item in value]
    return None
