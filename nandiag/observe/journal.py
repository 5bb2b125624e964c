"""What each step started from, beyond the tensors on its tape: RNG state and batches."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nandiag.internals import twisters
from nandiag.observe.clock import Moment

_MOST_BATCHES = 256
_PAGE_BYTES = 512 << 20
_CPU = torch.device("cpu")


class Randomness(NamedTuple):
    """The state of every global random number generator."""

    devices: dict[str, Tensor]  # Torch's.
    python: twisters.PythonState | None
    numpy: bytes | None

    @staticmethod
    def of_torch(device: torch.device | None) -> Randomness:
        return Randomness(_torch_states(device), None, None)

    @staticmethod
    def now(device: torch.device | None) -> Randomness:
        return Randomness(_torch_states(device), twisters.read_python(), twisters.read_numpy())

    def restore(self) -> None:
        for device, state in self.devices.items():
            set_rng_state(torch.device(device), state)
        if self.python:
            twisters.write_python(self.python)
        if self.numpy:
            twisters.write_numpy(self.numpy)


def _torch_states(device: torch.device | None) -> dict[str, Tensor]:
    states = {"cpu": torch.default_generator.get_state()}
    if device is not None and device != _CPU and (state := rng_state(device)) is not None:
        states[str(device)] = state
    return states


def rng_state(device: torch.device) -> Tensor | None:
    if device.type == "cpu":
        return torch.get_rng_state()
    getter = getattr(getattr(torch, device.type, None), "get_rng_state", None)
    return getter(device) if getter else None


def set_rng_state(device: torch.device, state: Tensor) -> None:
    """Does nothing for a device that this machine lacks."""
    if device.type == "cpu":
        torch.set_rng_state(state)
    elif (module := getattr(torch, device.type, None)) and module.is_available():
        module.set_rng_state(state, device)


@dataclass(frozen=True, eq=False)
class Batch:
    """What one `next()` on a DataLoader gave."""

    content: Any
    indices: Any
    reload: Callable[[], Any] | None = None


@dataclass(eq=False, slots=True)
class Page:
    """The notes of one step, or of the part of it that leads to one optimizer's update."""

    moment: Moment
    rng_before_data: Randomness | None  # As the step before ended.
    rng: Randomness | None = None  # At the first model call.
    # A framework may fetch a batch ahead, so the page also holds the last ones before it.
    batches: deque[Batch] = field(default_factory=lambda: deque(maxlen=_MOST_BATCHES))
    inputs: list[tuple[str, Tensor]] = field(default_factory=list)  # Of the outermost model calls.
    replaced: dict[int, Tensor] = field(default_factory=dict)  # A new buffer's id: the old buffer.
    models: dict[int, object] = field(default_factory=dict)  # Kept alive to the step's end.
    first_call: int = 0  # Its first model call's number in the run,
    calls_before: int = 0  # and in its step.
    calls: int = 0
    fetches: int = 0
    ahead: int = 0  # Fetches since the latest model call. Trainer takes a step's all first.
    bytes: int = 0  # Of the batches and the models' inputs.
    trains: bool = False  # A model was called with gradients on.

    @property
    def is_heavy(self) -> bool:
        return self.bytes > _PAGE_BYTES

    def following(self, moment: Moment, rng_before_data: Randomness | None) -> Page:
        page = Page(moment, rng_before_data)
        if self.batches:
            page.batches.extend(list(self.batches)[-2 - self.ahead :])
        return page
