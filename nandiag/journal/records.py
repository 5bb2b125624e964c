"""The journal: what stood at each path before the script changed it, with a copy of each file."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import stat
import tempfile
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from nandiag import files
from nandiag.journal.copying import (
    copy_whole,
    inode_of,
    is_same_file,
    link_or_copy,
    tree_of,
    try_link,
)

if files.IS_POSIX:  # The command must get as far as saying that it does not work on Windows.
    import fcntl

PREFIX = ".nandiag-kept-"


@dataclass(frozen=True)
class Entry:
    """What stood at a path before the script first changed it."""

    path: str
    mode: int = 0  # As in `st_mode`, so with the type of the file. 0 if there was nothing.
    times: Sequence[int] = (0, 0)  # Of access and of change, in nanoseconds.
    owner: Sequence[int] = (-1, -1)
    shared_inode: str | None = None  # For a file with several hard links.


class Journal:
    """A folder that holds the earlier versions. All of the script's processes write to it.

    `records` has a line for each path that was about to change, and for each writer that can't be
    followed. `before/` has the copies, each under its absolute path. `inodes/` has one more link
    to each file with hard links, by which its other names get the old content back.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.entries: dict[Path, Entry] = {}
        self.unseen: list[str] = []  # Programs and databases, whose writes can't be followed.
        self.made_at: str | None = None
        self.job: str | None = None  # Set if the ranks of one job share it.
        self._by_inode: dict[str, Entry] = {}
        self._bytes_read = 0
        self._thread = threading.local()
        self._claim: IO[bytes] | None = None

    @staticmethod
    def create(parent: Path, job: str | None = None) -> Journal:
        """Make a journal under a name that no other has had, and claim it."""
        journal = Journal(Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent.resolve())))
        try:
            journal.claim(shared=True)
            (journal.folder / "records").touch()
            with journal.locked():
                journal._append({"made_at": str(journal.folder), "job": job})
        except OSError:
            journal.delete()
            raise
        return journal

    @staticmethod
    def all_in(parent: Path) -> list[Journal]:
        """This user's journals. Another's could name any file."""
        found = []
        for folder in sorted(parent.resolve().glob(f"{PREFIX}*")):
            with contextlib.suppress(OSError):
                if (folder / "records").stat().st_uid == os.geteuid():
                    found.append(Journal(folder))
        return found

    def claim(self, *, shared: bool = False) -> bool:
        """Mark it as in use until `close` or this process's death. False if another has it."""
        self.close()
        self._claim = (self.folder / "claim").open("a+b")
        try:
            fcntl.flock(self._claim, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            return False
        except OSError:  # Some network file systems have no locks.
            pass
        return True

    def is_in_use(self) -> bool:
        """Whether a living command has claimed it."""
        with contextlib.closing(Journal(self.folder)) as other:
            return not other.claim()

    def close(self) -> None:
        """Give up the claim."""
        if self._claim:
            self._claim.close()

    def delete(self) -> None:
        """Remove the folder. The records go last, so that a rest of it is still found."""
        for name in ("reading", "inodes", "before"):
            shutil.rmtree(self.folder / name, ignore_errors=True)
        self.close()  # NFS would keep an open file, and with it the folder.
        shutil.rmtree(self.folder, ignore_errors=True)

    @property
    def is_writing(self) -> bool:
        """Whether this thread is in the middle of the journal's own work."""
        return getattr(self._thread, "records", None) is not None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Shut out other threads and processes, and catch up with what they have recorded."""
        if self.is_writing:  # Also when a signal handler saves a file in the middle of a copy.
            yield
            return
        try:
            self._thread.records = ()
            with (self.folder / "records").open("r+b", buffering=0) as records:
                self._thread.records = records
                with _exclusively(records):
                    self._read_on()
                    yield
        finally:
            self._thread.records = None

    def _read_on(self) -> None:
        self._thread.records.seek(self._bytes_read)
        lines = self._thread.records.read()
        self._bytes_read += len(lines)
        for line in lines.splitlines():
            try:
                record = json.loads(line)
            except ValueError:  # Its writer was stopped, and so never changed the file.
                continue
            if "made_at" in record:
                self.made_at, self.job = record["made_at"], record["job"]
            elif "unseen" in record:
                self.unseen.append(record["unseen"])
            else:
                entry = self.entries[Path(record["path"])] = Entry(**record)
                if entry.shared_inode:
                    self._by_inode.setdefault(entry.shared_inode, entry)

    def _append(self, record: dict[str, Any]) -> None:
        line = f"\n{json.dumps(record)}".encode()
        while line:
            line = line[self._thread.records.write(line) :]
        self._read_on()

    def add_unseen(self, writer: str) -> None:
        """Record a writer that can't be followed, in words such as "the program cp"."""
        with self.locked():
            if writer not in self.unseen:
                self._append({"unseen": writer})

    def copy_of(self, path: Path) -> Path:
        """Where the earlier version of `path` is kept."""
        return self.folder / "before" / path.relative_to("/")

    def link_to(self, shared_inode: str) -> Path:
        """Where the journal has its own link to a file with hard links."""
        return self.folder / "inodes" / shared_inode

    def keep(self, path: Path, *, is_removed: bool = False) -> None:
        """Record what stands at `path`, which is about to change. Only the first call counts.

        No folder on the way to it may be a symbolic link. After an OSError, it must not change.
        """
        with self.locked():
            if self._is_in_new_folder(path):
                return
            if path.parent not in self.entries and os.path.isdir(path.parent):
                self._record(path.parent)  # For its times.
            if path not in self.entries:
                self._record(path, is_removed)
            elif not is_removed and is_same_file(path, self.copy_of(path)):
                copy_whole(path, self.copy_of(path))  # A failed removal left only a link.

    def keep_move(self, source: Path, target: Path) -> None:
        """Record both ends of a rename, with all that is in a folder."""
        with self.locked():
            for path in list(tree_of(source)):
                self.keep(path)
                self.keep(target / path.relative_to(source), is_removed=True)

    def keep_for_reading(self, original: Path) -> Path:
        """Keep a file or a folder now, and return a copy that the script can't harm.

        Once it is kept, it comes back even if a program that we can't follow deletes it.
        """

        def add(path: Path, copy: Path) -> None:
            self.keep(path.parent.resolve() / path.name)
            real = path.resolve()
            self.keep(real)
            copy.parent.mkdir(parents=True, exist_ok=True)
            if real.is_file():
                link_or_copy(self.copy_of(real), copy)
            elif real.is_dir():
                copy.mkdir()
                for child in path.iterdir():
                    if not child.name.startswith(PREFIX):
                        add(child, copy / child.name)

        copy = self.folder / "reading" / original.resolve().name
        with self.locked():
            if not copy.exists():  # Or another rank has made it.
                add(original.resolve(), copy)
        return copy

    def _is_in_new_folder(self, path: Path) -> bool:
        """Whether it lies in a new folder. That is moved aside whole, so it needs no record."""
        recorded = (self.entries[parent] for parent in path.parents if parent in self.entries)
        return any(not stat.S_ISDIR(entry.mode) for entry in recorded)

    def _record(self, path: Path, is_removed: bool = False) -> None:
        if not os.path.lexists(path):
            self._append(vars(Entry(str(path))))
            return
        found, copy = path.lstat(), self.copy_of(path)
        times, owner = (found.st_atime_ns, found.st_mtime_ns), (found.st_uid, found.st_gid)
        entry = Entry(str(path), found.st_mode, times, owner)
        is_file, inode = stat.S_ISREG(found.st_mode), inode_of(found)
        if is_file and inode in self._by_inode:  # It may have been written by its other name.
            first = self._by_inode[inode]
            entry = replace(first, path=str(path))
            link_or_copy(self.copy_of(Path(first.path)), copy)
        elif is_file and found.st_nlink > 1:
            entry = replace(entry, shared_inode=inode)
            copy_whole(path, copy)
            try_link(path, self.link_to(inode))
        elif is_file and is_removed:  # Nothing will write to it again, so a link is as good.
            link_or_copy(path, copy)
        elif is_file or stat.S_ISLNK(found.st_mode):
            copy_whole(path, copy)
        elif not stat.S_ISDIR(found.st_mode):  # A pipe, a socket or a device holds no data.
            return
        self._append(vars(entry))


@contextlib.contextmanager
def _exclusively(file: IO[bytes]) -> Iterator[None]:
    with contextlib.suppress(OSError):  # Some network file systems have no locks.
        fcntl.flock(file, fcntl.LOCK_EX)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # Closing would not do, if a fork has the file too.
            fcntl.flock(file, fcntl.LOCK_UN)
