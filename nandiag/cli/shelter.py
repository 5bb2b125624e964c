"""The script may save over the very checkpoint that is being replayed, or delete it."""

from __future__ import annotations

import contextlib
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


class Shelter:
    def __init__(self, original: Path, copy: Path) -> None:
        self._original, self.copy = original, copy
        self._before = _fingerprint(original)

    def put_back(self) -> tuple[str, ...]:
        """Returns a note if the script had touched the checkpoint."""
        original = self._original
        if not self.copy.exists() or _fingerprint(original) == self._before:
            return ()
        note = f"The script deleted {original}; it has been put back."
        if original.exists():
            names = (
                original.with_name(f"{original.name}.from-script-{n}") for n in range(1, 1 << 30)
            )
            aside = original.rename(next(name for name in names if not name.exists()))
            note = f"The script saved over {original}; it has been put back, and the new one is {aside}."
        original.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(self.copy, original)
        return (note,)


@contextlib.contextmanager
def sheltered(path: Path) -> Iterator[Shelter]:
    """The copy lies outside the script's folders, which it may clear as it starts."""
    folder = Path(tempfile.mkdtemp(prefix="nandiag-kept-"))
    shelter = Shelter(path.resolve(), folder / path.resolve().name)
    try:
        _copy(path, shelter.copy)
    except OSError as error:
        shutil.rmtree(folder)
        raise UsageError(
            f"Can't keep a safe copy of {path} in {folder.parent}: {error}. Set TMPDIR."
        ) from None
    try:
        yield shelter
    finally:
        shelter.put_back()
        shutil.rmtree(folder)
