"""Unpickle without importing or calling anything that the file names."""

from __future__ import annotations

import functools
import io
import pickle
import pickletools
import struct
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

from nandiag.compat.unpickling import TensorBuilders, torch_constant

_NUMPY_CODES = {"i4": "i", "i8": "q", "f4": "f", "f8": "d"}


class StandIn:
    """Takes the place of an object of any other class, and keeps the data it would be made of."""

    members: dict[Any, Any]  # Its attributes, or the items of a mapping.
    parts: list[Any]  # Its constructor's arguments, and the elements of a sequence.

    def __new__(cls, *args: Any, **kwargs: Any) -> StandIn:
        self = super().__new__(cls)
        self.members, self.parts = kwargs, list(args)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> StandIn:
        return type(self)(*args, **kwargs)

    def __setstate__(self, state: Any) -> None:
        # A tuple is usually (__dict__, __slots__).
        for piece in state if isinstance(state, tuple) else (state,):
            if isinstance(piece, dict):
                self.members.update(piece)
            else:
                self.parts.append(piece)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.members[key] = value

    def append(self, value: Any) -> None:
        self.parts.append(value)

    add = append


def _numpy_scalar(dtype: StandIn, raw: Any) -> Any:
    """Read a NumPy number, which a step counter often is."""
    code = _NUMPY_CODES.get(dtype.parts[0])
    return struct.unpack(f"<{code}", raw)[0] if code else dtype


def _plain_builders() -> dict[str, Callable[..., Any]]:
    return {
        "builtins.set": set,
        "builtins.frozenset": frozenset,
        "builtins.complex": complex,
        "builtins.slice": slice,
        # With a number for an argument, the real ones would allocate that much.
        "builtins.bytes": lambda: b"",
        "builtins.bytearray": lambda data=b"": bytearray(memoryview(data)),
        "_codecs.encode": lambda text, _encoding: str.encode(text, "latin1"),
        "collections.OrderedDict": OrderedDict,
        "collections.Counter": Counter,
        "collections.defaultdict": lambda *_factory: {},
        "numpy.core.multiarray.scalar": _numpy_scalar,
        "numpy._core.multiarray.scalar": _numpy_scalar,
    }


class InertUnpickler(pickle.Unpickler):
    """Builds plain data and tensors. `load_storage` resolves torch's references to tensor data."""

    def __init__(
        self, pickled: bytes, load_storage: Callable[[Any], Any], *, tensors: bool = True
    ) -> None:
        pickle_length(io.BytesIO(pickled))
        super().__init__(io.BytesIO(pickled), encoding="utf-8")
        self.stood_in: set[str] = set()
        self._load_storage = load_storage
        self._builders = _plain_builders() | (TensorBuilders().by_name() if tensors else {})

    def persistent_load(self, reference: Any) -> Any:
        return self._load_storage(reference)

    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if full_name in self._builders:
            # A pickle can set attributes on whatever it is handed, so hand it a throwaway.
            return functools.partial(self._builders[full_name])
        in_torch = module in ("torch", "torch.cuda", "torch.storage")
        if in_torch and (constant := torch_constant(name)) is not None:
            return constant
        self.stood_in.add(full_name)
        return type(name, (StandIn,), {})


def pickle_length(stream: Any) -> int:
    """Pass over one pickle, and refuse what would make the unpickler allocate without bound."""
    start = stream.tell()
    for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        slot = argument if opcode.name.endswith("PUT") else None
        is_slot_too_far = slot and slot > count
        if is_slot_too_far or opcode.name.startswith("EXT"):
            raise ValueError("its pickle is malformed")
    return int(stream.tell() - start)


def check_nesting(content: Any, pickled_size: int) -> None:
    """Refuse containers that a recursive reader could never finish."""
    sizes: dict[int, int | None] = {}

    def size(value: Any, depth: int) -> int:
        if not isinstance(value, (dict, list, tuple)):
            return 1
        if id(value) not in sizes and depth < 100:
            sizes[id(value)] = None
            members = value.values() if isinstance(value, dict) else value
            sizes[id(value)] = 1 + sum(size(member, depth + 1) for member in members)
        known = sizes.get(id(value))
        if known is None or known > 10**7 + 100 * pickled_size:
            raise ValueError("its lists or dicts contain themselves, or nest without end")
        return known

    size(content, 0)
