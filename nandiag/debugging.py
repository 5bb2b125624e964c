"""The log behind `--debug`, and the versions behind `--version`."""

from __future__ import annotations

import contextlib
import logging
import platform
import warnings
from collections.abc import Iterator
from importlib import metadata

_log = logging.getLogger("nandiag")
# A script that sets its root logger to DEBUG has not asked for our log.
_log.setLevel(_log.level or logging.WARNING)
BUG = logging.INFO  # The level of our own errors that cost only a detail of the report.


def start_log() -> None:
    """Write nandiag's decisions, patches and swallowed errors to stderr."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("nandiag[%(process)d] %(module)s: %(message)s"))
    _log.addHandler(handler)
    _log.setLevel(logging.DEBUG)
    _log.propagate = False  # Or a script's own handlers would print each line again.


@contextlib.contextmanager
def swallowing(log: logging.Logger, what: str, *, expected: bool = True) -> Iterator[None]:
    """Log an error instead of raising it. One that is not `expected` is a bug, and fails a test."""
    try:
        yield
    except Exception:
        log.log(logging.DEBUG if expected else BUG, "%s failed", what, exc_info=True, stacklevel=3)


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    """Hide the warnings of work that runs again. Changing the filters would repeat old ones."""
    shown, warnings.showwarning = warnings.showwarning, lambda *args, **kwargs: None
    try:
        yield
    finally:
        warnings.showwarning = shown


def version_of(package: str) -> str:
    """A package's version, found without importing it."""
    return next((found.version for found in metadata.distributions(name=package)), "unknown")


def versions() -> str:
    python = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    return f"nandiag {version_of('nandiag')}, torch {version_of('torch')}, {python}"
