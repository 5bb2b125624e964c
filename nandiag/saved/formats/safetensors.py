"""The safetensors format: a length, a JSON header, and the tensors' bytes."""

from __future__ import annotations

import json
import math

import torch

from nandiag.saved.formats.mapped import flat_tensor

_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def is_safetensors(data: memoryview) -> bool:
    return bytes(data[4:9]) == b"\0\0\0\0{"  # No header is 4 GB long.


def read_safetensors(data: memoryview, notes: list[str]) -> dict[str, torch.Tensor]:
    body = 8 + int.from_bytes(data[:8], "little")
    if body > len(data):
        raise ValueError("its header is cut short")
    header = json.loads(bytes(data[8:body]))
    header.pop("__metadata__", None)
    tensors, position = {}, 0
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        start, end = entry["data_offsets"]
        if start != position or end < start:
            raise ValueError("its tensors overlap or leave gaps")
        position = end
        dtype = getattr(torch, _DTYPES.get(entry["dtype"], ""), None)
        if dtype is None:
            notes.append(f"{name} was not read: its type, {entry['dtype']}, is not supported.")
            continue
        count = math.prod(map(int, entry["shape"]))
        if count * dtype.itemsize != end - start:
            raise ValueError(f"the shape of {name} does not fit its data")
        tensors[name] = flat_tensor(data, body + start, count, dtype).view(entry["shape"])
    if body + position != len(data):
        raise ValueError("its length is not the one in its header")
    return tensors
