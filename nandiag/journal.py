"""Keep the files that a script changes while a fix or an edit is tested, and put them back."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from nandiag import files, words

_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".distcp", ".bin")


@dataclass(frozen=True)
class Journal:
    """A folder with three trees, in which each file has its own absolute path.

    `before` has the files as they were. Empty files in `new` stand for those that did not exist,
    and in `saves` for those that tensors were saved to.
    """

    folder: Path

    @staticmethod
    def in_folder(parent: Path) -> Journal:
        """It is made only once there is something to keep."""
        return Journal(parent.resolve() / f".nandiag-kept-{os.getpid()}")

    def _entry(self, tree: str, path: Path) -> Path:
        return self.folder / tree / path.relative_to("/")

    def keep(self, path: Path, *, is_removed: bool = False, is_save: bool = False) -> None:
        """Call this before the file is written, moved or removed. The first call counts."""
        before, new = self._entry("before", path), self._entry("new", path)
        self.folder.mkdir(exist_ok=True)
        with (self.folder / "lock").open("w") as lock:
            files.lock(lock.fileno())  # Another rank may be about to write the same file.
            if is_save:
                _mark(self._entry("saves", path))
            if os.path.lexists(before) or new.is_file():
                return
            if not os.path.lexists(path):
                _mark(new)
            elif path.is_symlink() or path.is_file():
                _copy(path, before, may_link=is_removed)

    def is_a_save(self, path: Path) -> bool:
        return path.suffix in _SUFFIXES or self._entry("saves", path).is_file()

    def _paths(self, tree: str) -> Iterator[Path]:
        root = self.folder / tree
        found = (path for path in root.rglob("*") if path.is_symlink() or path.is_file())
        return ("/" / path.relative_to(root) for path in found)

    def _checkpoint_files(self) -> list[Path]:
        """The saves, and what lies in a folder with one, unless the job itself is in there."""
        changed = {*self._paths("before"), *self._paths("new")}
        saves = set(filter(self.is_a_save, changed))
        folders = {path.parent for path in saves if not Path.cwd().is_relative_to(path.parent)}
        links = {path for path in changed if path.is_symlink() or self._was_link(path)}
        return sorted(saves | links | {path for path in changed if path.parent in folders})

    def _was_link(self, path: Path) -> bool:
        return self._entry("before", path).is_symlink()

    def roll_back(self, aside: Path, spared: Path) -> tuple[str, ...]:
        """Move the script's checkpoints to `aside`, and the earlier ones back. Returns notes."""
        if not self.folder.exists():
            return ()
        names = (Path(f"{aside}-{number}") for number in itertools.count(1))
        aside = next(name for name in itertools.chain([aside], names) if not name.exists())
        paths = [p for p in self._checkpoint_files() if not p.is_relative_to(spared.resolve())]
        moved = [path for path in paths if os.path.lexists(path) and not self._is_as_before(path)]
        back = [p for p in paths if os.path.lexists(self._entry("before", p))]
        back = [path for path in back if not self._is_as_before(path)]
        try:
            for path in moved:
                _move(path, aside / _shown(path).lstrip("/"))
            for path in back:
                _move(self._entry("before", path), path)
        except OSError as error:
            kept = self.folder.rename(self.folder.with_name(self.folder.name.lstrip(".")))
            return (f"Could not put the job's checkpoints back: {error}. They are in {kept}.",)
        for folder in sorted({path.parent for path in moved}, reverse=True):
            with contextlib.suppress(
                OSError
            ):  # Only an empty one goes. A job would resume from it.
                folder.rmdir()
        shutil.rmtree(self.folder)
        notes = [f"What the script saved during this test was moved to {aside}."] * bool(moved)
        shown = words.listing([_shown(path) for path in back], 2)
        return (*[f"The script had replaced or deleted {shown}. All is back."] * bool(back), *notes)

    def undo(self) -> tuple[str, ...]:
        """Delete every file that the script made, and put back all others. Returns notes."""
        try:
            made = list(self._paths("new"))
            for path in made:
                path.unlink(missing_ok=True)
            for path in [path for path in self._paths("before") if not self._is_as_before(path)]:
                _move(self._entry("before", path), path)
        except OSError as error:
            kept = self.folder.rename(self.folder.with_name(self.folder.name.lstrip(".")))
            return (f"Could not put the script's files back: {error}. They are in {kept}.",)
        for folder in sorted({path.parent for path in made if self.is_a_save(path)}, reverse=True):
            with contextlib.suppress(OSError):  # A job would resume from an empty one.
                folder.rmdir()
        shutil.rmtree(self.folder, ignore_errors=True)
        return ()

    def _is_as_before(self, path: Path) -> bool:
        """As after a write that the script never came to make."""
        before = self._entry("before", path)
        if not (os.path.lexists(before) and os.path.lexists(path)):
            return False
        then, now = before.lstat(), path.lstat()
        return (then.st_size, then.st_mtime_ns) == (now.st_size, now.st_mtime_ns)


def _shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _mark(entry: Path) -> None:
    entry.parent.mkdir(parents=True, exist_ok=True)
    entry.touch()


def _copy(source: Path, target: Path, may_link: bool) -> None:
    """A hard link costs nothing, but only serves for a file that is not written again."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if may_link and not source.is_symlink():
        with contextlib.suppress(OSError):  # It lies on another file system.
            os.link(source, target)
            return
    try:
        shutil.copy2(source, target, follow_symlinks=False)
    except BaseException:
        target.unlink(missing_ok=True)
        raise


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(source, target)
