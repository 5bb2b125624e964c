"""The folders that Transformers' Trainer, `save_pretrained` and Accelerate write."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nandiag.errors import UsageError
from nandiag.saved.wording import listed

_WEIGHTS = (
    "model.safetensors",
    "pytorch_model.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "diffusion_pytorch_model.safetensors",
)
_OPTIMIZERS = ("optimizer.pt", "optimizer.bin")
_NO_WEIGHTS = ("training_args.", "rng_state", "random_states", "scheduler.", "scaler.")
_STATE = "trainer_state.json"
_TENSOR_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".distcp")


def read_folder(folder: Path, read_file: Callable[[Path], Any]) -> tuple[dict[str, Any], str]:
    """The folder's model and optimizer as one nested dict, and the name of its layout."""
    shards = _weight_files(folder)
    content: dict[str, Any] = {"model": {}}
    for name in shards:
        shard = read_file(folder / name)
        if not isinstance(shard, dict):
            raise UsageError(f"{folder / name} does not hold a state dict.")
        content["model"].update(shard)
    optimizer = next((name for name in _OPTIMIZERS if (folder / name).exists()), None)
    if optimizer:
        content["optimizer"] = read_file(folder / optimizer)
    if not (folder / _STATE).exists():
        return content, "model folder"
    content["global_step"] = _read_json(folder / _STATE).get("global_step")
    return content, "Trainer folder"


def has_model(folder: Path) -> bool:
    return any(
        (folder / f"{name}{end}").exists() for name in _WEIGHTS for end in ("", ".index.json")
    )


def is_part_of_model(file: Path) -> bool:
    """Whether it is one of the files that `read_folder` reads."""
    folder = file.parent
    return has_model(folder) and file.name in (*_weight_files(folder), *_OPTIMIZERS)


def checkpoints_below(folder: Path) -> list[Path]:
    """Every file that may hold tensors, and every distributed checkpoint, at any depth."""
    found = set()
    for path in folder.rglob("*"):
        is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        may_hold_weights = path.suffix in _TENSOR_SUFFIXES and not path.name.startswith(_NO_WEIGHTS)
        if may_hold_weights and not is_hidden:
            found.add(path.parent if path.suffix == ".distcp" else path)
    return sorted(found)


def _weight_files(folder: Path) -> list[str]:
    for name in _WEIGHTS:
        if (folder / name).exists():
            return [name]
        index = folder / f"{name}.index.json"
        if index.exists():
            shards = _read_json(index).get("weight_map")
            if not isinstance(shards, dict):
                raise UsageError(f"{index} is damaged: it has no weight_map.")
            return sorted({Path(str(shard)).name for shard in shards.values()})
    inside = _checkpoints_in(folder)
    if any(name.endswith(".distcp") for name in inside):
        raise UsageError(f"{folder} has no .metadata file, so its save was never finished.")
    way_out = f" Name one of these in it: {listed(inside)}." if inside else ""
    raise UsageError(f"{folder} is a folder without {_WEIGHTS[0]} or {_WEIGHTS[1]}.{way_out}")


def _checkpoints_in(folder: Path) -> list[str]:
    return sorted(
        path.name
        for path in folder.iterdir()
        if path.suffix in _TENSOR_SUFFIXES or path.name.startswith("checkpoint-")
    )


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError):
        raise UsageError(f"{path} is damaged: it does not hold a JSON object.") from None
