"""NumPy's global random state, read as raw bytes: `get_state` takes as long as a small layer."""

from __future__ import annotations

import ctypes
import struct
import sys

_LAYOUT = struct.Struct("624Ii")  # The Mersenne Twister's key, then its position.


def read() -> bytes | None:
    module = sys.modules.get("numpy.random")
    generator = module and module.mtrand._rand._bit_generator
    if generator is None or type(generator).__name__ != "MT19937":
        return None
    return ctypes.string_at(generator.ctypes.state_address, _LAYOUT.size)


def as_numbers(state: bytes) -> list[int]:
    return list(_LAYOUT.unpack(state))


def as_bytes(numbers: list[int]) -> bytes:
    return _LAYOUT.pack(*numbers)


def write(state: bytes) -> None:
    if (module := sys.modules.get("numpy.random")) and read() is not None:
        *key, position = as_numbers(state)
        module.set_state(("MT19937", key, position))
