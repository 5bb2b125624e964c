"""Python's and NumPy's global random states, read as raw bytes.

They are read twice a step, and `getstate` and `get_state` each take as long as a small layer.
"""

from __future__ import annotations

import ctypes
import functools
import random
import struct
import sys
from typing import Any

_PYTHON = struct.Struct("i624I")  # The Mersenne Twister's position, then its key.
_NUMPY = struct.Struct("624Ii")  # The other way round.
_generator: Any = random._inst
_python_memory = (ctypes.c_char * _PYTHON.size).from_address(id(_generator) + object.__basicsize__)

PythonState = tuple[bytes, float | None]  # With the Gaussian number that it has in store.


def read_python() -> PythonState:
    return _python_memory.raw, _generator.gauss_next


def as_getstate(state: PythonState) -> tuple[Any, ...]:
    position, *key = _PYTHON.unpack(state[0])
    return _generator.VERSION, (*key, position), state[1]


def from_getstate(state: Any) -> PythonState:
    _, (*key, position), gaussian = state
    return _PYTHON.pack(position, *key), gaussian


def write_python(state: PythonState) -> None:
    random.setstate(as_getstate(state))


def read_numpy() -> bytes | None:
    module = sys.modules.get("numpy.random")
    memory = _memory_of(module.mtrand._rand._bit_generator) if module else None
    return None if memory is None else memory.raw


@functools.lru_cache(maxsize=1)
def _memory_of(generator: Any) -> ctypes.Array[ctypes.c_char] | None:
    if type(generator).__name__ != "MT19937":
        return None
    return (ctypes.c_char * _NUMPY.size).from_address(generator.ctypes.state_address)


def as_numbers(state: bytes) -> list[int]:
    return list(_NUMPY.unpack(state))


def from_numbers(numbers: list[int]) -> bytes:
    return _NUMPY.pack(*numbers)


def write_numpy(state: bytes) -> None:
    if (module := sys.modules.get("numpy.random")) and read_numpy() is not None:
        *key, position = as_numbers(state)
        module.set_state(("MT19937", key, position))
