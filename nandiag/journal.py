"""Keep the files that a script changes while a fix is tested, and put them back afterwards.

There is one rule: no version of a file is ever destroyed. A file is copied before the script may
change it, and what stands in its place afterwards is moved aside before the copy goes back. The
order of the steps is such that the process may be killed between any two, and can begin again.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import json
import os
import shutil
import stat
import tempfile
import threading
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

from nandiag import files

if files.IS_POSIX:  # The command must get as far as saying that it does not work on Windows.
    import fcntl

_PREFIX = ".nandiag-kept-"
_SAVED = "saved-by-script"
_CHUNK = 1 << 20


@dataclass(frozen=True)
class Entry:
    """What stood at a path before the script first changed it."""

    path: str
    mode: int = 0  # As in `st_mode`, so with the type of the file. 0 if there was nothing.
    times: Sequence[int] = (0, 0)  # Of access and of change, in nanoseconds.
    owner: Sequence[int] = (-1, -1)
    shared_inode: str | None = None  # For a file with several hard links.


@dataclass
class Restoration:
    """What came of putting the files back."""

    back: list[Path] = field(default_factory=list)  # Those that had been changed or deleted.
    failed: dict[Path, OSError] = field(default_factory=dict)
    saved: Path | None = None  # The folder with what stood in their place, and with new files.


class Journal:
    """A folder that holds the earlier versions. All of the script's processes write to it.

    `records` has a line for each path that was about to change, and for each writer that can't be
    followed. `before/` has the copies, each under its absolute path. `inodes/` has one more link
    to each file with hard links, by which its other names get the old content back.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.entries: dict[Path, Entry] = {}
        self.programs: list[str] = []  # That the script started.
        self.databases: list[str] = []  # That the script opened.
        self.made_at: Path | None = None
        self._by_inode: dict[str, Entry] = {}
        self._bytes_read = 0
        self._thread = threading.local()
        self._claim: IO[bytes] | None = None

    @staticmethod
    def create(parent: Path) -> Journal:
        """Make a journal under a name that no other has had, and claim it."""
        journal = Journal(Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent.resolve())))
        try:
            journal.claim()
            (journal.folder / "records").touch()
            with journal.locked():
                journal._append({"made_at": str(journal.folder)})
        except OSError:
            shutil.rmtree(journal.folder)
            raise
        return journal

    @staticmethod
    def abandoned_in(parent: Path) -> Iterator[Path]:
        """The folders of this user's journals that no living command has claimed."""
        for folder in sorted(parent.glob(f"{_PREFIX}*")):
            journal = Journal(folder)
            with contextlib.suppress(OSError), contextlib.closing(journal):
                if journal.is_usable() and journal.claim():
                    yield folder

    def is_usable(self) -> bool:
        """Whether the folder is a journal, and this user's. Another's could name any file."""
        records = self.folder / "records"
        return records.is_file() and records.stat().st_uid == os.geteuid()

    def claim(self) -> bool:
        """Mark it as in use until `close` or this process's death. False if it is in use."""
        self._claim = (self.folder / "claim").open("ab")
        try:
            fcntl.flock(self._claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # Some network file systems have no locks.
            return not isinstance(error, BlockingIOError)
        return True

    def close(self) -> None:
        if self._claim:
            self._claim.close()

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
                self.made_at = Path(record["made_at"])
            elif "program" in record:
                self.programs.append(record["program"])
            elif "database" in record:
                self.databases.append(record["database"])
            else:
                entry = self.entries[Path(record["path"])] = Entry(**record)
                if entry.shared_inode:
                    self._by_inode.setdefault(entry.shared_inode, entry)

    def _append(self, record: dict[str, Any]) -> None:
        line = f"\n{json.dumps(record)}".encode()
        while line:
            line = line[self._thread.records.write(line) :]
        self._read_on()

    def add_program(self, name: str) -> None:
        """Record that another program runs, whose writes can't be seen."""
        with self.locked():
            if name not in self.programs:
                self._append({"program": name})

    def add_database(self, name: str) -> None:
        """Record that a database is opened, whose writes can't be seen."""
        with self.locked():
            if name not in self.databases:
                self._append({"database": name})

    def copy_of(self, path: Path) -> Path:
        return self.folder / "before" / path.relative_to("/")

    def link_to(self, shared_inode: str) -> Path:
        return self.folder / "inodes" / shared_inode

    def keep(self, path: Path, *, is_removed: bool = False) -> None:
        """Record what stands at `path`, which is about to change. Only the first call counts.

        No folder on the way to it may be a symbolic link. After an OSError, it must not change.
        """
        with self.locked():
            if path in self.entries:
                if not is_removed and _is_same_file(path, self.copy_of(path)):
                    _copy(path, self.copy_of(path))  # It was only linked, for a failed removal.
            elif not self._is_in_new_folder(path):
                if path.parent not in self.entries and os.path.isdir(path.parent):
                    self._record(path.parent)  # For its times.
                self._record(path, is_removed)

    def keep_move(self, source: Path, target: Path) -> None:
        """Record both ends of a rename, with all that is in a folder."""
        with self.locked():
            for path in list(_tree(source)):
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
                _link_or_copy(self.copy_of(real), copy)
            elif real.is_dir():
                copy.mkdir()
                for child in path.iterdir():
                    if not child.name.startswith(_PREFIX):
                        add(child, copy / child.name)

        copy = self.folder / "reading" / original.resolve().name
        add(original.resolve(), copy)
        return copy

    def _is_in_new_folder(self, path: Path) -> bool:
        """Such a folder is moved aside as a whole, so what happens in it needs no record."""
        recorded = (self.entries[parent] for parent in path.parents if parent in self.entries)
        return any(not stat.S_ISDIR(entry.mode) for entry in recorded)

    def _record(self, path: Path, is_removed: bool = False) -> None:
        if not os.path.lexists(path):
            self._append(vars(Entry(str(path))))
            return
        found, copy = path.lstat(), self.copy_of(path)
        times, owner = (found.st_atime_ns, found.st_mtime_ns), (found.st_uid, found.st_gid)
        entry = Entry(str(path), found.st_mode, times, owner)
        is_file, inode = stat.S_ISREG(found.st_mode), f"{found.st_dev}-{found.st_ino}"
        if is_file and inode in self._by_inode:  # It may have been written by its other name.
            first = self._by_inode[inode]
            entry = replace(first, path=str(path))
            _link_or_copy(self.copy_of(Path(first.path)), copy)
        elif is_file and found.st_nlink > 1:
            entry = replace(entry, shared_inode=inode)
            _copy(path, copy)
            _try_link(path, self.link_to(inode))
        elif is_file and is_removed:  # Nothing will write to it again, so a link is as good.
            _link_or_copy(path, copy)
        elif is_file or stat.S_ISLNK(found.st_mode):
            _copy(path, copy)
        elif not stat.S_ISDIR(found.st_mode):  # A pipe, a socket or a device holds no data.
            return
        self._append(vars(entry))

    def put_back(self, out: Path, staying: Sequence[Path] = ()) -> Restoration:
        """Restore every recorded path, and move what stood there to a new folder in `out`.

        New files in or at `staying` are left alone. The journal is deleted unless a step fails.
        """
        with self.locked():
            result = _Restorer(self, staying).run(out)
            if not result.failed:
                for name in ("reading", "inodes", "before"):  # The records go last.
                    shutil.rmtree(self.folder / name, ignore_errors=True)
        if not result.failed:
            self.close()  # NFS would keep an open file, and with it the folder.
            shutil.rmtree(self.folder, ignore_errors=True)
        return result


class _Restorer:
    """One attempt to put a journal's files back."""

    def __init__(self, journal: Journal, staying: Sequence[Path]) -> None:
        self._journal, self._staying = journal, staying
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
                    target = _free_name(out / _SAVED)
                    _move(self._saved, target)
                    self._result.saved = target
        for path, entry in reversed(entries):
            is_public = entry.mode & stat.S_ISVTX  # Such as /tmp, whose times are everybody's.
            if stat.S_ISDIR(entry.mode) and _is_folder(path) and not is_public:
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
        if not os.path.lexists(path) or any(map(path.is_relative_to, self._staying)):
            return
        inside = [other for other in self._staying if other.is_relative_to(path)]
        if _is_folder(path) and any(map(os.path.exists, inside)):
            for child in list(path.iterdir()):
                self._clear_new(child)
        elif _is_folder(path) and not os.listdir(path):
            path.rmdir()
        else:
            _move(path, self._place_for(path))

    def _restore_folder(self, path: Path) -> None:
        if not _is_folder(path):
            self._move_aside(path)
            path.mkdir(parents=True)
        elif not os.access(path, os.W_OK | os.X_OK):
            with contextlib.suppress(OSError):  # It gets its old mode at the end.
                path.chmod(path.stat().st_mode | stat.S_IRWXU)

    def _restore_file(self, path: Path, entry: Entry) -> None:
        copy = self._journal.copy_of(path)
        was_changed = not _has_same_content(path, copy)
        shared = self._shared_file(path, entry)
        if shared:
            if not _has_same_content(shared, copy):
                self._rewrite(shared, path)
            if not _is_same_file(shared, path):
                self._move_aside(path)
                _link_or_copy(shared, path)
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
                found = name.lstat()
                if f"{found.st_dev}-{found.st_ino}" == entry.shared_inode:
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
            _move(copy, path)

    def _rewrite(self, file: Path, path: Path) -> None:
        """Write the old content of `path` into `file`, so that all of its names show it."""
        _copy(file, self._place_for(path))
        if not os.access(file, os.W_OK):
            file.chmod(stat.S_IRUSR | stat.S_IWUSR)
        shutil.copyfile(self._journal.copy_of(path), file)
        _sync(file)

    def _move_aside(self, path: Path) -> None:
        if os.path.lexists(path):
            _move(path, self._place_for(path))

    def _place_for(self, path: Path) -> Path:
        start = self._journal.folder.parent
        return _free_name(self._saved / path.relative_to(start if start in path.parents else "/"))


@contextlib.contextmanager
def _exclusively(file: IO[bytes]) -> Iterator[None]:
    with contextlib.suppress(OSError):  # Some network file systems have no locks.
        fcntl.flock(file, fcntl.LOCK_EX)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # Closing would not do, if a fork has the file too.
            fcntl.flock(file, fcntl.LOCK_UN)


def _is_folder(path: Path) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _tree(path: Path) -> Iterator[Path]:
    yield path
    if _is_folder(path):
        for child in path.iterdir():
            yield from _tree(child)


def _free_name(path: Path) -> Path:
    numbered = (Path(f"{path}-{number}") for number in itertools.count(1))
    return next(name for name in itertools.chain([path], numbered) if not os.path.lexists(name))


def _is_same_file(one: Path, other: Path) -> bool:
    try:
        return os.path.samestat(one.lstat(), other.lstat())
    except OSError:
        return False


def _has_same_content(path: Path, copy: Path) -> bool:
    """Compares the bytes, since a write through a memory map need not change a file's times."""
    if not os.path.lexists(path):
        return False
    now, then = path.lstat(), copy.lstat()
    if (stat.S_IFMT(now.st_mode), now.st_size) != (stat.S_IFMT(then.st_mode), then.st_size):
        return False
    if stat.S_ISLNK(now.st_mode):
        return os.readlink(path) == os.readlink(copy)
    with path.open("rb") as one, copy.open("rb") as other:
        while chunk := one.read(_CHUNK):
            if chunk != other.read(_CHUNK):
                return False
    return True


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


def _sync(file: Path) -> None:
    with file.open("rb") as written:
        os.fsync(written.fileno())


def _copy(source: Path, target: Path) -> None:
    """Copy a file or a symbolic link. The target appears only once it is whole."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".nandiag-partial-{zlib.crc32(bytes(source)):08x}")
    partial.unlink(missing_ok=True)  # From an attempt that was killed.
    try:
        shutil.copyfile(source, partial, follow_symlinks=False)
        if not partial.is_symlink():
            _sync(partial)
        with contextlib.suppress(OSError):  # Not every file system has modes.
            shutil.copystat(source, partial, follow_symlinks=False)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _try_link(source: Path, target: Path) -> bool:
    """Make a hard link. False if it can't be done, as between two file systems."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:
        return _is_same_file(source, target)
    return True


def _link_or_copy(source: Path, target: Path) -> None:
    if not _try_link(source, target):
        _copy(source, target)


def _move(source: Path, target: Path) -> None:
    """Move anything to a free name. Between file systems, a file goes once its copy is whole."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        source.rename(target)
        return
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
    if _is_folder(source):
        target.mkdir()
        for child in list(source.iterdir()):
            _move(child, target / child.name)
        source.rmdir()
        return
    if source.is_symlink() or source.is_file():
        _copy(source, target)
    source.unlink()
