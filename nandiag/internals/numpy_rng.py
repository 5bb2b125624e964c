"""NumPy's global random state, read as raw bytes: `get_state` takes as long as a small layer."""

from __future__ import annotations

import ctypes
import functools
import struct
import sys
from typing import Any

_LAYOUT = struct.Struct("624Ii")  # The Mersenne Twister's key, then its position.


def read() -> bytes | None:
    module = sys.modules.get("numpy.random")
    generator = module and module.mtrand._rand._bit_generator
    memory = generator and _memory_of(generator)
    return bytes(memory) if memory else None


@functools.lru_cache(maxsize=1)
def _memory_of(generator: Any) -> Any:
    if type(generator).__name__ != "MT19937":
        return None
    return (ctypes.c_char * _LAYOUT.size).from_address(generator.ctypes.state_address)


def as_numbers(state: bytes) -> list[int]:
    return list(_LAYOUT.unpack(state))


def as_bytes(numbers: list[int]) -> bytes:
    return _LAYOUT.pack(*numbers)


def write(state: bytes) -> None:
    if (module := sys.modules.get("numpy.random")) and read() is not None:
        *key, position = as_numbers(state)
        module.set_state(("MT19937", key, position))
