"""While a fix is tested, tell the journal of each file before the script changes it."""

from __future__ import annotations

import contextlib
import fcntl
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NoReturn

from nandiag import redaction
from nandiag.compat.hooks import file_writers
from nandiag.compat.patching import wrap
from nandiag.journal.records import Journal

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_NOT_FILES = ("/proc/", "/sys/", "/dev/std", "/dev/fd/")
# Libraries ask these about the machine. They write nothing.
_ONLY_READ = ("uname", "ldconfig", "lscpu", "nvidia-smi")
# Clients of databases, and libraries that open their files from C.
_UNSEEN_LIBRARIES = (
    "_dbm", "_gdbm", "duckdb", "h5py", "lmdb", "psycopg", "psycopg2", "pymongo", "pymysql", "redis",
)  # fmt: skip


def install(
    undo: ExitStack, folder: str, own: list[str], refuse: Callable[[str], NoReturn]
) -> None:
    """Follow this process's writes from now on.

    `own` has the starts of the paths that nandiag itself writes to. If a file can't be kept,
    `refuse` gets the reason, and ends the run: the script might catch an exception, and go on.
    """
    watch = _FileWatch(Journal(Path(folder)), own, refuse)
    sys.addaudithook(watch.on_event)
    file_writers.install(undo, watch.keep_with_target)
    wrap(undo, os, "open", watch.around_open)
    os.supports_dir_fd.add(os.open)  # Libraries look for it there.


class _FileWatch:
    """Turns Python's audit events, which come before the call, into the journal's records."""

    def __init__(self, journal: Journal, own: list[str], refuse: Callable[[str], NoReturn]) -> None:
        self._journal, self._refuse = journal, refuse
        self._own = tuple(map(os.path.realpath, own))
        self._thread = threading.local()
        self._handlers: dict[str, Callable[..., None]] = {
            "open": self._on_open,
            "os.truncate": lambda name, length: self.keep_with_target(name),
            "os.chmod": lambda name, mode, dir_fd: self.keep_with_target(name, dir_fd),
            "os.chown": lambda name, user, group, dir_fd: self.keep_with_target(name, dir_fd),
            "os.utime": lambda name, times, ns, dir_fd: self.keep_with_target(name, dir_fd),
            "os.remove": self._on_remove,
            "os.rmdir": self._on_remove,
            "os.mkdir": lambda name, mode, dir_fd: self._on_create(name, dir_fd),
            "os.symlink": lambda target, name, dir_fd: self._on_create(name, dir_fd),
            "os.link": self._on_link,
            "os.rename": self._on_rename,
            "sqlite3.connect": self._on_database,
            "import": self._on_import,
            "os.system": self._on_program,
            "os.exec": lambda program, command, env: self._on_program(command),
            "os.posix_spawn": lambda program, command, env: self._on_program(command),
            "subprocess.Popen": lambda program, command, cwd, env: self._on_program(command),
        }

    def on_event(self, event: str, args: tuple[Any, ...]) -> None:
        if event in self._handlers:
            self._handlers[event](*args)

    def around_open(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Remember the `dir_fd` of an `os.open`, which its audit event lacks."""
        self._thread.dir_fd = kwargs.get("dir_fd")
        try:
            return original(*args, **kwargs)
        finally:
            self._thread.dir_fd = None

    def _on_open(self, name: Any, mode: str | None, flags: int) -> None:
        if flags & _WRITES and not isinstance(name, int):  # A descriptor was seen as it opened.
            self._keep(_locate(name, getattr(self._thread, "dir_fd", None), follow=True))

    def _on_remove(self, name: Any, dir_fd: int | None) -> None:
        self._keep(_locate(name, dir_fd), is_removed=True)

    def _on_create(self, name: Any, dir_fd: int | None) -> None:
        path = _locate(name, dir_fd)
        if path is None or os.path.lexists(path):
            return
        leads_to_our_files = any(own.startswith(f"{path}/") for own in self._own)
        if not leads_to_our_files:  # As a new folder, it would be moved aside with them.
            self._keep(path)

    def _on_link(self, source: Any, name: Any, source_dir_fd: int, dir_fd: int) -> None:
        path = _locate(name, dir_fd)
        if path and self._needs_keeping(path):  # The journal makes links of its own.
            self.keep_with_target(source, source_dir_fd)  # It may be written by its new name.
            self._on_create(name, dir_fd)

    def _on_rename(self, old: Any, new: Any, old_dir_fd: int, new_dir_fd: int) -> None:
        source, target = _locate(old, old_dir_fd), _locate(new, new_dir_fd)
        if source is None or target is None:
            return
        if self._needs_keeping(source, is_removed=True) and self._needs_keeping(target):
            with self._or_refuse(f"keep a copy of {source} and {target}"):
                self._journal.keep_move(source, target)
        else:
            self._keep(source)
            self._keep(target)

    def _on_program(self, command: Any) -> None:
        name = redaction.program_of(command)
        if name not in _ONLY_READ:
            self._add_unseen(f"the program {name}")

    def _on_database(self, database: Any) -> None:
        name, _, options = os.fsdecode(database).removeprefix("file:").partition("?")
        is_in_memory = name in ("", ":memory:") or "mode=memory" in options
        if not is_in_memory and "mode=ro" not in options:
            self._add_unseen(f"the database {name}")

    def _on_import(self, module: str, *details: Any) -> None:
        if module in _UNSEEN_LIBRARIES and importlib.util.find_spec(module):
            self._add_unseen(f"the library {module.lstrip('_')}")

    def _add_unseen(self, writer: str) -> None:
        with self._or_refuse(f"record the use of {writer}"):
            self._journal.add_unseen(writer)

    def keep_with_target(self, name: Any, dir_fd: int | None = None) -> None:
        """Keep both, for a call that may change either a symbolic link or what that leads to."""
        self._keep(_locate(name, dir_fd))
        self._keep(_locate(name, dir_fd, follow=True))

    def _keep(self, path: Path | None, is_removed: bool = False) -> None:
        if path and self._needs_keeping(path, is_removed):
            with self._or_refuse(f"keep a copy of {path}"):
                self._journal.keep(path, is_removed=is_removed)

    def _needs_keeping(self, path: Path, is_removed: bool = False) -> bool:
        folder = self._journal.folder
        takes_the_journal_along = is_removed and folder.is_relative_to(path)
        if path.is_relative_to(folder) or takes_the_journal_along:
            if folder.exists() and not self._journal.is_writing:
                self._refuse(
                    f"The script was stopped before it could change {folder}, where nandiag keeps "
                    "your files during the test. Run the command from another folder."
                )
            return False
        return not str(path).startswith(self._own) and "__pycache__" not in path.parts

    @contextlib.contextmanager
    def _or_refuse(self, task: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # A process that the script detached may outlive the test and its folders.
            if self._journal.folder.exists() or any(map(os.path.exists, self._own)):
                self._refuse(
                    f"Can't {task} in {self._journal.folder.parent}: {error.strerror}. The script "
                    "was stopped before it made that change. Make room there, or have the script "
                    "write to another place."
                )


def _locate(name: Any, dir_fd: int | None = None, follow: bool = False) -> Path | None:
    """The absolute path that a call means, or None if it means no file.

    With `follow`, a symbolic link at the end stands for its target.
    """
    if not isinstance(name, int | str | bytes | os.PathLike):
        return None
    try:
        given = _path_of(name) if isinstance(name, int) else os.fsdecode(name)
        if dir_fd is not None and dir_fd >= 0:
            given = os.path.join(_path_of(dir_fd), given)
        if not given or given.startswith(_NOT_FILES):
            return None
        parent, last = os.path.split(given.rstrip("/"))
        if follow or last in ("", ".", ".."):
            return Path(os.path.realpath(given))
        return Path(os.path.realpath(parent), last)
    except (OSError, ValueError):  # The script's own call fails too.
        return None


def _path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    path = os.readlink(f"/proc/self/fd/{descriptor}")
    return path if os.path.lexists(path) else ""  # A pipe, or a file that has no name.
