"""Open a checkpoint of any layout. Whatever is wrong with it becomes a UsageError."""

from __future__ import annotations

import mmap
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from nandiag.errors import UsageError
from nandiag.saved.formats import distributed, folder, torch_save
from nandiag.saved.formats.safetensors import is_safetensors, read_safetensors
from nandiag.saved.inventory import Inventory
from nandiag.saved.wording import listed, one_line

_TRUST = "If you trust the file, --trust-pickle opens it with torch.load, which runs code from it."


@dataclass(frozen=True, eq=False)
class Saved:
    """An open checkpoint. Its tensors map the file, which must not be rewritten while in use."""

    path: Path
    content: Any
    notes: tuple[str, ...] = ()  # What was not opened.
    container: str | None = None  # The layout, where the format alone tells it.
    stats: dict[Path, os.stat_result] = field(default_factory=dict)  # Of the mapped files.
    maps: tuple[mmap.mmap, ...] = ()

    def release_memory(self) -> None:
        """Give back the pages that have been read. They are read again when they are needed."""
        for own in self.maps:
            own.madvise(mmap.MADV_DONTNEED)

    @property
    def resumed_by(self) -> str | None:
        """The library whose trainer can go on from it, if any."""
        if self.layout == "Trainer folder":
            return "transformers"
        is_whole = self.layout == "Lightning checkpoint" and "optimizer_states" in self.content
        return "lightning" if is_whole else None

    def check_unchanged(self) -> None:
        """Refuse a file that was overwritten. Reading one cut short would kill the process."""
        for path, then in self.stats.items():
            now = path.stat() if path.exists() else then
            in_place = now.st_ino == then.st_ino  # A file that was replaced stays mapped.
            if in_place and (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
                raise UsageError(f"{path} was overwritten before it was loaded. Replay a copy.")

    @cached_property
    def inventory(self) -> Inventory:
        return Inventory(self.content)

    @property
    def layout(self) -> str:
        if self.container:
            return self.container
        if isinstance(self.content, dict) and "pytorch-lightning_version" in self.content:
            return "Lightning checkpoint"
        weights = self.inventory.weights
        if any(found.from_module for found in weights):
            return "pickled model"
        is_flat = len(weights) == 1 and not weights[0].path
        if is_flat and not self.inventory.optimizers:
            return "state dict"
        return "nested dict" if isinstance(self.content, dict) else "torch.save file"


class NoCheckpoint(UsageError):
    """A file that neither torch.save nor safetensors wrote."""


def open_saved(path: Path, *, trust: bool = False, whole: bool = False) -> Saved:
    """Open a file or a folder. No code from it runs unless `trust` is set.

    Of a folder, only its own model and optimizer are opened, unless the `whole` of it is wanted.
    """
    notes: list[str] = []
    stats: dict[Path, os.stat_result] = {}
    maps: list[mmap.mmap] = []

    def map_file(file: Path) -> mmap.mmap:
        maps.append(_map(file))
        stats[file.absolute()] = file.stat()
        return maps[-1]

    def read(file: Path) -> tuple[Any, str | None]:
        return _read(file, map_file(file), trust, notes)

    def read_the_rest(content: dict[str, Any]) -> None:
        unopened = []
        for other in (p for p in folder.checkpoints_below(path) if p.absolute() not in stats):
            name = other.relative_to(path).as_posix()
            if not whole:
                unopened.append(name)
                continue
            try:
                is_distributed = other.is_dir()
                found = _read_distributed(other, map_file) if is_distributed else read(other)[0]
                content[name] = found
            except NoCheckpoint:
                unopened.append(name)
        if unopened:
            notes.append(f"Not opened: {listed(unopened)}.")

    container: str | None
    try:
        if distributed.is_distributed(path):
            content, container = _read_distributed(path, map_file), "distributed checkpoint"
        elif path.is_dir():
            content, container = {}, "folder of checkpoints"
            has_others = whole and set(folder.checkpoints_below(path)) - {path}
            if folder.has_model(path) or not has_others:
                content, container = folder.read_folder(path, lambda file: read(file)[0])
            read_the_rest(content)
        else:
            content, container = read(path)
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    return Saved(path, content, tuple(notes), container, stats, tuple(maps))


def _read_distributed(path: Path, map_file: Callable[[Path], mmap.mmap]) -> Any:
    try:
        return distributed.read_distributed(path, lambda file: memoryview(map_file(file)))
    except (UsageError, OSError):
        raise
    except Exception as error:  # A damaged index can make any step fail, in any way.
        raise _damaged(path, error) from None


def _read(path: Path, file: mmap.mmap, trust: bool, notes: list[str]) -> tuple[Any, str | None]:
    data = memoryview(file)
    if is_safetensors(data):
        try:
            return read_safetensors(data, notes), "safetensors"
        except Exception as error:  # A damaged header can make any step fail, in any way.
            raise _damaged(path, error) from None
    if torch_save.is_zip(data) or torch_save.is_legacy(data):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That sparse tensors are in beta, and the like.
            return _read_pickled(path, file, trust, notes), None
    if bytes(data[:23]) == b"version https://git-lfs":
        raise UsageError(f"{path} is a Git LFS pointer. Fetch the real file with `git lfs pull`.")
    raise NoCheckpoint(f"{path} is not a checkpoint: neither torch.save nor safetensors wrote it.")


def _map(path: Path) -> mmap.mmap:
    if not path.exists():
        raise UsageError(f"{path} does not exist.")
    if not path.is_file():
        raise UsageError(f"{path} is not a regular file.")
    if path.stat().st_size == 0:
        raise UsageError(f"{path} is empty.")
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def _read_pickled(path: Path, file: mmap.mmap, trust: bool, notes: list[str]) -> Any:
    data, failure = memoryview(file), None
    try:
        zipped = torch_save.is_zip(data)
        content, unknown = (
            torch_save.read_zip(path, data) if zipped else torch_save.read_legacy(file)
        )
    except Exception as error:  # A damaged pickle can make any step fail, in any way.
        failure = error
    if not failure and not unknown:
        return content
    advice = _TRUST
    if trust:
        try:
            return torch.load(path, map_location="cpu", weights_only=False)
        except Exception as error:  # Often a class that only the user's script defines.
            advice = f"With --trust-pickle, torch.load failed: {one_line(error)}."
    if failure:
        raise UsageError(f"{_damaged(path, failure)}\n{advice}")
    names = listed(sorted(unknown), limit=3)
    notes.append(f"Objects in {path.name} were read as data, not built: {names}. {advice}")
    return content


def _damaged(path: Path, error: Exception) -> UsageError:
    reason = one_line(error if type(error) is ValueError else f"{type(error).__name__}: {error}")
    return UsageError(f"{path} is truncated, damaged or not a checkpoint: {reason}.")
