"""The folder that `torch.distributed.checkpoint` writes: an index, and files of chunks."""

from __future__ import annotations

import io
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nandiag.saved.formats import torch_save
from nandiag.saved.formats.inert_pickle import InertUnpickler

Chunk = tuple[tuple[int, ...], Any]  # Its offset in the whole tensor, and its content.


def _indexes(folder: Path) -> list[Path]:
    """The one for all ranks, or else one for each."""
    whole = folder / ".metadata"
    return [whole] if whole.is_file() else sorted(folder.glob("__*.metadata"))


def is_distributed(folder: Path) -> bool:
    return folder.is_dir() and bool(_indexes(folder))


def _read_index(folder: Path) -> dict[str, dict[Any, Any]]:
    index: dict[str, dict[Any, Any]] = {}
    for path in _indexes(folder):
        members = InertUnpickler(path.read_bytes(), lambda reference: None).load().members
        for part in ("storage_data", "state_dict_metadata", "planner_data"):
            index.setdefault(part, {}).update(members.get(part) or {})
    return index


def read_distributed(folder: Path, map_file: Callable[[Path], memoryview]) -> dict[str, Any]:
    """The state as it was given to `save`. A sharded tensor needs `with_values`."""
    index = _read_index(folder)
    files: dict[str, memoryview] = {}
    chunks: dict[str, list[Chunk]] = {}
    for item, place in index["storage_data"].items():
        name, start = Path(place.members["relative_path"]).name, place.members["offset"]
        if place.members.get("transform_descriptors"):
            raise ValueError("its chunks are compressed or encrypted")
        if name not in files:
            files[name] = map_file(folder / name)
        data = files[name][start : start + place.members["length"]]
        content, _ = torch_save.read_zip(io.BytesIO(data), data)
        offset = tuple(item.members.get("offset") or ())
        chunks.setdefault(item.members["fqn"], []).append((offset, content))
    state: dict[str, Any] = {}
    for key, described in index["state_dict_metadata"].items():
        size = described.members.get("size")
        *parents, last = index["planner_data"].get(key, (key,))
        inner = state
        for parent in parents:
            inner = inner.setdefault(parent, {})
        inner[last] = chunks[key][0][1] if size is None else _whole(key, size, chunks[key])
    return {key: _with_lists(value) for key, value in state.items()}


def _whole(key: str, size: tuple[int, ...], chunks: list[Chunk]) -> Tensor:
    chunks = list(dict(chunks).items())  # Each rank may have saved the same one.
    if sum(chunk.numel() for _, chunk in chunks) != math.prod(size):
        raise ValueError(f"the chunks of {key} do not add up")
    first: Tensor = chunks[0][1]
    if len(chunks) == 1:
        return first
    whole = torch.empty(size, dtype=first.dtype, device="meta")
    vars(whole)["chunks"] = chunks
    return whole


def has_values(tensor: Tensor) -> bool:
    return not tensor.is_meta or "chunks" in vars(tensor)


def with_values(tensor: Tensor) -> Tensor:
    """A sharded tensor put together, which is left until its values are needed. Others as is."""
    chunks = vars(tensor).get("chunks") if tensor.is_meta else None
    if chunks is None:
        return tensor
    whole = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    for offset, chunk in chunks:
        whole[tuple(slice(start, start + n) for start, n in zip(offset, chunk.shape))] = chunk
    return whole


def _with_lists(value: Any) -> Any:
    """Turn dicts whose keys count from 0 back into lists, such as an optimizer's groups."""
    if not isinstance(value, dict):
        return value
    items = {key: _with_lists(item) for key, item in value.items()}
    is_list = bool(items) and set(items) == set(range(len(items)))
    return [items[place] for place in range(len(items))] if is_list else items
