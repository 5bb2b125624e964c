"""In a run that is only a test, tell the journal of each file before the script changes it."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from nandiag.compat.importing import after_import
from nandiag.compat.patching import replace, wrap
from nandiag.journal import Journal

_WRITES = os.O_WRONLY | os.O_RDWR


def install(undo: ExitStack, folder: str, own: list[str]) -> None:
    """`own` has the starts of the paths that nandiag itself writes to."""
    watch = _FileWatch(Journal(Path(folder)), own)
    sys.addaudithook(watch.on_event)

    # These two write from C++ and Rust, where Python's audit events do not reach.
    def save(original: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        watch.before_save(f if isinstance(f, str | os.PathLike) else getattr(f, "name", None))
        return original(obj, f, *args, **kwargs)

    def serialize(original: Any, data: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
        watch.before_save(filename)
        return original(data, filename, *args, **kwargs)

    wrap(undo, torch, "save", save)
    replace(undo, torch.serialization, "save", torch.save)  # Pickle finds it by this name.
    after_import(
        "safetensors.torch",
        lambda: wrap(undo, sys.modules["safetensors.torch"], "serialize_file", serialize),
    )


class _FileWatch:
    """If a file can't be kept, the error reaches the script, and the file stays as it is."""

    def __init__(self, journal: Journal, own: list[str]) -> None:
        self._journal = journal
        cache = os.getenv("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # Downloaded models.
        passed = (str(journal.folder), *own, f"{os.path.realpath(cache)}/", "/dev/", "/proc/")
        self._passed = (*passed, *map(os.path.realpath, own))

    def before_save(self, name: Any) -> None:
        if path := self._path(name, follow=True):
            self._journal.keep(path, is_save=True)

    def on_event(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            is_written = args[2] & _WRITES and not args[2] & os.O_APPEND  # A log may grow.
            if is_written and (path := self._path(args[0], follow=True)) and not path.is_dir():
                self._journal.keep(path)
        elif event in ("os.remove", "shutil.rmtree"):
            # `rmtree` goes on to remove its files by names that are relative to an open folder.
            if args[1:] in ((), (None,), (-1,)) and (path := self._path(args[0])):
                for file in _files_in(path):
                    self._journal.keep(file, is_removed=True)
        elif event == "os.rename" and args[2:] == (-1, -1):
            self._before_rename(self._path(args[0]), self._path(args[1]))
        elif event in ("os.symlink", "os.link") and (path := self._path(args[1])):
            self._journal.keep(path)

    def _before_rename(self, source: Path | None, target: Path | None) -> None:
        if source is None or target is None:
            return
        for file in _files_in(source):
            self._journal.keep(file)
            is_save = self._journal.is_a_save(file)
            self._journal.keep(target / file.relative_to(source), is_removed=True, is_save=is_save)

    def _path(self, name: Any, follow: bool = False) -> Path | None:
        """None for what needs no keeping. `follow`: a link at the end stands for its target."""
        if not isinstance(name, str | bytes | os.PathLike):
            return None
        given = Path(os.path.abspath(os.fsdecode(name)))
        path = given.resolve() if follow else given.parent.resolve() / given.name
        return None if str(path).startswith(self._passed) or "__pycache__" in path.parts else path


def _files_in(path: Path) -> Iterator[Path]:
    if path.is_symlink() or not path.is_dir():
        yield path
    else:
        yield from (own for own in path.rglob("*") if own.is_symlink() or not own.is_dir())
