"""Save and restore the state of the global random number generators."""

from __future__ import annotations

import ctypes
import random
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

_CPU = torch.device("cpu")
_DRAWS_PER_SKIP = 10_007
_TWISTER_BYTES = 625 * 4  # Its key and its position.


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
        return RngState(_torch_states(device), random.getstate(), _numpy_state())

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


class RngReader:
    """Reads the generators in every step. NumPy's is slow to read, so only once it has moved."""

    def __init__(self) -> None:
        self._twister: bytes | None = None
        self._numpy: dict[str, Any] | None = None

    def read(self, device: torch.device | None) -> RngState:
        twister = _twister_of_numpy()
        # A normal number that NumPy has kept back is used up without a move of the twister.
        if twister is None or twister != self._twister or (self._numpy or {}).get("has_gauss"):
            self._twister, self._numpy = twister, _numpy_state()
        return RngState(_torch_states(device), random.getstate(), self._numpy)


def _twister_of_numpy() -> bytes | None:
    """The memory of NumPy's global generator, if that is the usual Mersenne Twister."""
    numpy: Any = sys.modules.get("numpy.random")
    generator: Any = numpy.get_bit_generator() if hasattr(numpy, "get_bit_generator") else None
    if numpy is None or type(generator) is not numpy.MT19937:
        return None
    return ctypes.string_at(generator.ctypes.state_address, _TWISTER_BYTES)


def skip_draws(count: int, device: torch.device | None) -> None:
    """Move torch's generators on, to a place that no other count leads to. They keep their seed."""
    for own in dict.fromkeys((_CPU, device or _CPU)):
        for _ in range(count):
            torch.rand(_DRAWS_PER_SKIP, device=own)


def _numpy_state() -> dict[str, Any] | None:
    numpy = sys.modules.get("numpy.random")
    return numpy.get_state(legacy=False) if numpy else None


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
