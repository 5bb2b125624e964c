"""The log behind `--debug`, and the versions behind `--version`."""

from __future__ import annotations

import logging
import platform
from importlib import metadata

_log = logging.getLogger("nandiag")
# A script that sets its root logger to DEBUG has not asked for our log.
_log.setLevel(_log.level or logging.WARNING)


def start_log() -> None:
    """Write nandiag's decisions, patches and swallowed errors to stderr."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("nandiag[%(process)d] %(module)s: %(message)s"))
    _log.addHandler(handler)
    _log.setLevel(logging.DEBUG)
    _log.propagate = False  # Or a script's own handlers would print each line again.


def version_of(package: str) -> str:
    """Found without importing the package."""
    return next((found.version for found in metadata.distributions(name=package)), "unknown")


def versions() -> str:
    python = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    return f"nandiag {version_of('nandiag')}, torch {version_of('torch')}, {python}"
