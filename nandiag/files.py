"""Write results so that a reader finds a whole file or none, and no earlier fault is lost."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nandiag import plain

IS_POSIX = True
try:
    import fcntl
except ImportError:
    IS_POSIX = False

REPORT, CHECKPOINT = "report.json", "checkpoint.pt"


def as_json(value: Any) -> str:
    return json.dumps(plain.dump(value), indent=2, allow_nan=False) + "\n"


def _new_name() -> str:
    """Two machines or containers that share a folder often have the same process ids."""
    return secrets.token_hex(6)


def is_stream(path: Path) -> bool:
    """Whether it is a pipe or a device. /dev/stdout is one even while it leads to a file."""
    named = str(path).startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/"))
    return named or (path.exists() and not path.is_file())


def write_whole(path: Path, text: str) -> None:
    if is_stream(path):
        with path.open("a", encoding="utf-8") as stream:
            stream.write(text)
        return
    path = path.resolve()  # A link stays a link.
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{_new_name()}.partial")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def staging_prefix(out: Path) -> str:
    return str(out.absolute() / f".{CHECKPOINT}.{_new_name()}.")


def remove_staged(prefix: str) -> None:
    start = Path(prefix)
    for path in start.parent.glob(f"{start.name}*"):
        with contextlib.suppress(OSError):
            path.unlink()


def _remove_abandoned(out: Path) -> None:
    """Delete what a command left when it and its script were killed in the middle of a write."""
    for path in out.glob(".*.partial"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > 24 * 3600:
                path.unlink()


def lock(descriptor: int, *, shared: bool = False) -> None:
    """Wait for the file's lock, and hold it until the file is closed."""
    fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)


@contextlib.contextmanager
def alone_in(folder: Path) -> Iterator[None]:
    """Shut out the other commands that ask for this folder."""
    if not IS_POSIX:  # Windows can't open a folder.
        yield
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            lock(descriptor)
        yield
    finally:
        os.close(descriptor)


def publish(out: Path, report: str, staged: Path | None) -> None:
    """Put a fault's files into `out`. Those of the fault before get the next free number."""
    out.mkdir(parents=True, exist_ok=True)
    incoming = out / f".{REPORT}.{_new_name()}.partial"
    try:
        incoming.write_text(report, encoding="utf-8")
        with alone_in(out):
            paths = [out / CHECKPOINT, out / REPORT]
            number = 1
            while any(_numbered(path, number).exists() for path in paths):
                number += 1
            for path in paths:
                if path.exists():
                    path.rename(_numbered(path, number))
            if staged:
                staged.rename(out / CHECKPOINT)
            incoming.rename(out / REPORT)
    finally:
        incoming.unlink(missing_ok=True)
    _remove_abandoned(out)


def find_report(out: Path, report: str) -> tuple[Path, Path] | None:
    """Where a published report and its checkpoint are now. A later fault may have moved them."""
    for path in out.glob("report*.json"):
        if path.read_bytes() == report.encode():
            return path, out / CHECKPOINT.replace(".", f"{path.stem.removeprefix('report')}.")
    return None


def _numbered(path: Path, number: int) -> Path:
    return path.with_stem(f"{path.stem}-{number}")
