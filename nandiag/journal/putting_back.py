"""Restore what a journal has recorded, and keep what stood in its place."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nandiag.journal.copying import (
    copy_whole,
    free_name,
    has_same_content,
    inode_of,
    is_folder,
    is_same_file,
    link_or_copy,
    move,
    sync,
)
from nandiag.journal.records import Entry, Journal

_SAVED = "saved-by-script"


@dataclass
class Restoration:
    """What came of putting the files back."""

    back: list[Path] = field(default_factory=list)  # Those that had been changed or deleted.
    failed: dict[Path, OSError] = field(default_factory=dict)
    saved: Path | None = None  # The folder with what stood in their place, and with new files.


def put_back(journal: Journal, out: Path, caches: Sequence[Path] = ()) -> Restoration:
    """Restore every recorded path, and move what stood there to a new folder in `out`.

    New files in `caches` are left alone. The journal is deleted unless a step fails.
    """
    with journal.locked():
        result = _Restorer(journal, caches).run(out)
    if not result.failed:
        journal.delete()
    return result


class _Restorer:
    """One attempt to put a journal's files back."""

    def __init__(self, journal: Journal, caches: Sequence[Path]) -> None:
        self._journal, self._caches = journal, caches
        self._saved = journal.folder / _SAVED  # Until `out`, which the script may change, is back.
        self._result = Restoration()

    def run(self, out: Path) -> Restoration:
        entries = sorted(self._journal.entries.items())  # A folder comes before what is in it.
        for path, entry in entries:
            if self._result.failed.keys().isdisjoint(path.parents):
                with self._noting_failure(path):
                    self._restore(path, entry)
        if self._saved.exists():
            self._result.saved = self._saved
            if not self._result.failed:
                with self._noting_failure(out / _SAVED):
                    target = free_name(out / _SAVED)
                    move(self._saved, target)
                    self._result.saved = target
        for path, entry in reversed(entries):
            is_public = entry.mode & stat.S_ISVTX  # Such as /tmp, whose times are everybody's.
            is_still_a_folder = stat.S_ISDIR(entry.mode) and is_folder(path)
            if is_still_a_folder and not is_public:
                _set_metadata(path, entry)
        return self._result

    @contextlib.contextmanager
    def _noting_failure(self, path: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._result.failed[path] = error

    def _restore(self, path: Path, entry: Entry) -> None:
        if not entry.mode:
            self._clear_new(path)
        elif stat.S_ISDIR(entry.mode):
            self._restore_folder(path)
        elif os.path.lexists(self._journal.copy_of(path)):  # Or an earlier attempt put it back.
            self._restore_file(path, entry)

    def _clear_new(self, path: Path) -> None:
        is_cached = any(path.is_relative_to(cache) for cache in self._caches)
        if is_cached or not os.path.lexists(path):
            return
        holds_a_cache = any(c.is_relative_to(path) and c.exists() for c in self._caches)
        if is_folder(path) and holds_a_cache:
            for child in list(path.iterdir()):
                self._clear_new(child)
        elif is_folder(path) and not os.listdir(path):
            path.rmdir()
        else:
            move(path, self._place_for(path))

    def _restore_folder(self, path: Path) -> None:
        if not is_folder(path):
            self._move_aside(path)
            path.mkdir(parents=True)
        elif not os.access(path, os.W_OK | os.X_OK):
            with contextlib.suppress(OSError):  # It gets its old mode at the end.
                path.chmod(path.stat().st_mode | stat.S_IRWXU)

    def _restore_file(self, path: Path, entry: Entry) -> None:
        copy = self._journal.copy_of(path)
        was_changed = not has_same_content(path, copy)
        shared = self._shared_file(path, entry)
        if shared:
            if not has_same_content(shared, copy):
                self._rewrite(shared, path)
            if not is_same_file(shared, path):
                self._move_aside(path)
                link_or_copy(shared, path)
        elif was_changed:
            self._replace(path, entry)
        _set_metadata(path, entry)
        if was_changed:
            self._result.back.append(path)

    def _shared_file(self, path: Path, entry: Entry) -> Path | None:
        """A name by which the original of a file with hard links can still be reached."""
        if entry.shared_inode is None:
            return None
        for name in (path, self._journal.link_to(entry.shared_inode)):
            with contextlib.suppress(OSError):
                if inode_of(name.lstat()) == entry.shared_inode:
                    return name
        return None

    def _replace(self, path: Path, entry: Entry) -> None:
        """Swap the two versions, which needs no room on the journal's file system."""
        copy = self._journal.copy_of(path)
        try:
            self._move_aside(path)
        except OSError as error:
            is_fixed_in_place = error.errno in (errno.EBUSY, errno.EACCES, errno.EPERM)
            are_both_files = stat.S_ISREG(entry.mode) and stat.S_ISREG(path.lstat().st_mode)
            if not (is_fixed_in_place and are_both_files):
                raise
            self._rewrite(path, path)  # It is mounted, or its folder is not ours to change.
        else:
            _set_metadata(copy, entry)
            move(copy, path)

    def _rewrite(self, file: Path, path: Path) -> None:
        """Write the old content of `path` into `file`, so that all of its names show it."""
        copy_whole(file, self._place_for(path))
        if not os.access(file, os.W_OK):
            file.chmod(stat.S_IRUSR | stat.S_IWUSR)
        shutil.copyfile(self._journal.copy_of(path), file)
        sync(file)

    def _move_aside(self, path: Path) -> None:
        if os.path.lexists(path):
            move(path, self._place_for(path))

    def _place_for(self, path: Path) -> Path:
        """A free name for what stands at `path`. A file or a link may have its folder's name."""
        start, place = self._journal.folder.parent, self._saved
        for name in path.parent.relative_to(start if start in path.parents else "/").parts:
            place = place / name if is_folder(place / name) else free_name(place / name)
        return free_name(place / path.name)


def _set_metadata(path: Path, entry: Entry) -> None:
    """Give it its old owner, mode and times, as far as this user may."""
    now = path.lstat()
    if (now.st_uid, now.st_gid) != tuple(entry.owner):
        with contextlib.suppress(OSError):
            os.lchown(path, *entry.owner)
    if now.st_mode != entry.mode and not stat.S_ISLNK(now.st_mode):
        with contextlib.suppress(OSError):
            path.chmod(stat.S_IMODE(entry.mode))
    if now.st_mtime_ns != entry.times[1]:
        with contextlib.suppress(OSError):
            os.utime(path, ns=(entry.times[0], entry.times[1]), follow_symlinks=False)
