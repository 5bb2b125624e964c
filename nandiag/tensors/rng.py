"""Save and restore the state of the global random number generators."""

from __future__ import annotations

import random
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

_CPU = torch.device("cpu")


class RngState(NamedTuple):
    """The state of torch's, Python's and NumPy's global generators."""

    devices: dict[str, Tensor]  # Torch's.
    python: tuple[Any, ...] | None
    numpy: dict[str, Any] | None

    @staticmethod
    def of_torch(device: torch.device | None) -> RngState:
        return RngState(_torch_states(device), None, None)

    @staticmethod
    def now(device: torch.device | None) -> RngState:
        numpy = sys.modules.get("numpy.random")
        numpy_state = numpy.get_state(legacy=False) if numpy else None
        return RngState(_torch_states(device), random.getstate(), numpy_state)

    def restore(self) -> None:
        for device, state in self.devices.items():
            set_rng_state(torch.device(device), state)
        if self.python:
            random.setstate(self.python)
        numpy = sys.modules.get("numpy.random")
        if self.numpy and numpy:
            same_kind = (
                numpy.get_state(legacy=False)["bit_generator"] == self.numpy["bit_generator"]
            )
            if same_kind:
                numpy.set_state(self.numpy)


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
