"""The script may save over the very checkpoint that is being replayed, or delete it."""

from __future__ import annotations

import contextlib
import itertools
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from nandiag.errors import UsageError


def _fingerprint(path: Path) -> object:
    found = sorted(path.rglob("*")) if path.is_dir() else [path] if path.exists() else []
    return [(str(file), (s := file.stat()).st_size, s.st_mtime_ns, s.st_ino) for file in found]


def _copy(source: Path, target: Path) -> None:
    if source.is_dir():
        shutil.copytree(source, target)
    else:
        shutil.copy2(source, target)


class CheckpointBackup:
    """Keeps a copy of the checkpoint for as long as the script could harm the original."""

    def __init__(self, path: Path, folder: Path) -> None:
        self._typed, self._original = path, path.resolve()
        self.copy, self.is_needed = folder / self._original.name, False
        self._before = _fingerprint(self._original)

    def as_named(self, text: str) -> str:
        """The script's process knows only the copy, and the user only the original."""
        return text.replace(str(self.copy), str(self._typed))

    def put_back(self) -> tuple[str, ...]:
        """Returns a note if the script had touched the checkpoint."""
        original = self._original
        if self.is_needed or not self.copy.exists() or _fingerprint(original) == self._before:
            return ()
        note = f"The script deleted {self._typed}. It is back."
        try:
            if original.exists():
                names = (Path(f"{original}.from-script-{n}") for n in itertools.count(1))
                aside = original.rename(next(name for name in names if not name.exists())).name
                note = f"The script saved over {self._typed}. It is back; the new one is {aside}."
            original.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(self.copy, original)
        except OSError as error:
            self.is_needed = True
            note = f"Could not put {self._typed} back: {error.strerror}. It is at {self.copy}."
        return (note,)


@contextlib.contextmanager
def backed_up(path: Path) -> Iterator[CheckpointBackup]:
    """The copy lies outside the script's folders, which it may clear as it starts."""
    folder = Path(tempfile.mkdtemp(prefix="nandiag-kept-"))
    backup = CheckpointBackup(path, folder)
    try:
        _copy(path, backup.copy)
    except OSError as error:
        shutil.rmtree(folder)
        raise UsageError(
            f"Can't keep a safe copy of {path} in {folder.parent}: {error}. Set TMPDIR."
        ) from None
    try:
        yield backup
    except UsageError as error:
        raise UsageError(backup.as_named(str(error))) from None
    finally:
        backup.put_back()
        if not backup.is_needed:
            shutil.rmtree(folder)
