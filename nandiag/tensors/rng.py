"""Save and restore the state of the global random number generators."""

from __future__ import annotations

import math
import operator
import pickle
import random
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_CPU = torch.device("cpu")
_DRAWS_PER_SKIP = 10_007
_READINGS_UNTIL_UNUSED = 200  # About 100 steps.
_SECONDS_BETWEEN_READINGS = 0.02  # Of a generator that seems unused.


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
    """Reads the generators in every step, and spares the ones that the script leaves alone.

    Python's and NumPy's states are slow to read: twice a step, they add a fifth to a small model's
    time. One that has never moved in training is read only every few milliseconds, until it does.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._python = _Generator(random.getstate, operator.eq)
        self._numpy = _Generator(_numpy_state, _is_same_numpy_state)

    def read(self, device: torch.device | None) -> RngState:
        now = self._clock()
        return RngState(_torch_states(device), self._python.state(now), self._numpy.state(now))


class _Generator:
    def __init__(self, read: Callable[[], Any], is_same: Callable[[Any, Any], bool]) -> None:
        self._read, self._is_same = read, is_same
        self._state: Any = None
        self._readings, self._has_moved = 0, False
        self._next_reading = -math.inf

    def state(self, now: float) -> Any:
        if self._has_moved:
            return self._read()
        if now >= self._next_reading:
            before, self._state = self._state, self._read()
            self._has_moved = before is not None and not self._is_same(before, self._state)
            self._readings += 1
            if self._readings >= _READINGS_UNTIL_UNUSED:
                self._next_reading = now + _SECONDS_BETWEEN_READINGS
        return self._state


def skip_draws(count: int, device: torch.device | None) -> None:
    """Move torch's generators on, to a place that no other count leads to. They keep their seed."""
    for own in dict.fromkeys((_CPU, device or _CPU)):
        for _ in range(count):
            torch.rand(_DRAWS_PER_SKIP, device=own)


def _numpy_state() -> dict[str, Any] | None:
    numpy = sys.modules.get("numpy.random")
    return numpy.get_state(legacy=False) if numpy else None


def _is_same_numpy_state(first: dict[str, Any], second: dict[str, Any]) -> bool:
    return pickle.dumps(first) == pickle.dumps(second)  # `==` fails on the array in it.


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
