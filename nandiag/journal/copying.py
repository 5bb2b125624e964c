"""Compare, copy and move files so that a kill or a full disk leaves no half of one."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import shutil
import stat
import zlib
from collections.abc import Iterator
from pathlib import Path

_CHUNK = 1 << 20


def inode_of(found: os.stat_result) -> str:
    """A name that all hard links to a file share."""
    return f"{found.st_dev}-{found.st_ino}"


def is_folder(path: Path) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def tree_of(path: Path) -> Iterator[Path]:
    yield path
    if is_folder(path):
        for child in path.iterdir():
            yield from tree_of(child)


def free_name(path: Path) -> Path:
    numbered = (Path(f"{path}-{number}") for number in itertools.count(1))
    return next(name for name in itertools.chain([path], numbered) if not os.path.lexists(name))


def is_same_file(one: Path, other: Path) -> bool:
    try:
        return os.path.samestat(one.lstat(), other.lstat())
    except OSError:
        return False


def has_same_content(path: Path, copy: Path) -> bool:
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


def sync(file: Path) -> None:
    with file.open("rb") as written:
        os.fsync(written.fileno())


def copy_whole(source: Path, target: Path) -> None:
    """Copy a file or a symbolic link. The target appears only once it is whole."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".nandiag-partial-{zlib.crc32(bytes(source)):08x}")
    partial.unlink(missing_ok=True)  # From an attempt that was killed.
    try:
        shutil.copyfile(source, partial, follow_symlinks=False)
        if not partial.is_symlink():
            sync(partial)
        with contextlib.suppress(OSError):  # Not every file system has modes.
            shutil.copystat(source, partial, follow_symlinks=False)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def try_link(source: Path, target: Path) -> bool:
    """Make a hard link. False if it can't be done, as between two file systems."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:
        return is_same_file(source, target)
    return True


def link_or_copy(source: Path, target: Path) -> None:
    if not try_link(source, target):
        copy_whole(source, target)


def move(source: Path, target: Path) -> None:
    """Move anything to a free name. Between file systems, a file goes once its copy is whole."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        source.rename(target)
        return
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
    if is_folder(source):
        target.mkdir()
        for child in list(source.iterdir()):
            move(child, target / child.name)
        source.rmdir()
        return
    if source.is_symlink() or source.is_file():
        copy_whole(source, target)
    source.unlink()
