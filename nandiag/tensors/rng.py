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
    """Reads the generators in every step. Python's and NumPy's are slow to read, and seldom used.

    So their memory is compared with what it held, and they are read only once they have moved.
    """

    def __init__(self) -> None:
        self._python: tuple[Any, ...] | None = None
        self._numpy: dict[str, Any] | None = None
        own = vars(random)["_inst"]
        size = type(own).__mro__[1].__basicsize__ - object.__basicsize__
        self._python_memory = _Memory(own, id(own) + object.__basicsize__, size)
        self._numpy_memory: _Memory | None = None

    def read(self, device: torch.device | None) -> RngState:
        # Both keep a normal number back, which is used up without any move of the twister.
        python_keeps_one = self._python and self._python[2] is not None
        numpy_keeps_one = self._numpy and self._numpy["has_gauss"]
        if self._python_memory.has_changed() or python_keeps_one:
            self._python = random.getstate()
        if self._has_numpy_moved() or numpy_keeps_one:
            self._numpy = _numpy_state()
        return RngState(_torch_states(device), self._python, self._numpy)

    def _has_numpy_moved(self) -> bool:
        numpy: Any = sys.modules.get("numpy.random")
        if not hasattr(numpy, "get_bit_generator"):
            return numpy is not None
        generator, memory = numpy.get_bit_generator(), self._numpy_memory
        if memory is None or memory.owner is not generator:
            if type(generator) is not numpy.MT19937:
                return True
            address = generator.ctypes.state_address
            memory = self._numpy_memory = _Memory(generator, address, _TWISTER_BYTES)
        return memory.has_changed()


class _Memory:
    """A stretch of an object's memory."""

    def __init__(self, owner: object, address: int, size: int) -> None:
        self.owner, self._view = owner, (ctypes.c_char * size).from_address(address)
        self._before = b""

    def has_changed(self) -> bool:
        before, self._before = self._before, self._view.raw
        return before != self._before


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
