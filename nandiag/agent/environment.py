"""Reach the Python processes that the script starts with an environment of its own making."""

from __future__ import annotations

import os
import subprocess
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from nandiag.compat.patching import wrap
from nandiag.protocol import DEBUG_VARIABLE, JOB_VARIABLE, OWNER_VARIABLE

_BOOT = str(Path(__file__).with_name("boot"))
_PATH = "PYTHONPATH"


def keep_for_children(undo: ExitStack) -> None:
    """`os.environ` goes on showing the script what it has set."""

    def popen(original: Any, *args: Any, **kwargs: Any) -> None:
        if (given := kwargs.get("env")) is not None:
            own = (JOB_VARIABLE, OWNER_VARIABLE, DEBUG_VARIABLE)
            ours = {name: os.environ[name] for name in own if name in os.environ}
            theirs = {os.fsdecode(name): value for name, value in given.items()}
            kwargs["env"] = {**ours, **theirs, _PATH: _with_boot(theirs.get(_PATH, ""))}
        original(*args, **kwargs)

    def putenv(original: Any, name: Any, value: Any) -> None:
        original(name, _with_boot(value) if os.fsdecode(name) == _PATH else value)

    def unsetenv(original: Any, name: Any) -> None:
        if os.fsdecode(name) == _PATH:
            os.putenv(name, "")
        else:
            original(name)

    wrap(undo, subprocess.Popen, "__init__", popen)
    wrap(undo, os, "putenv", putenv)
    wrap(undo, os, "unsetenv", unsetenv)


def _with_boot(value: Any) -> str:
    path = os.fsdecode(value)
    others = [entry for entry in path.split(os.pathsep) if entry != _BOOT] if path else []
    return os.pathsep.join([_BOOT, *others])
