"""End a process's descendants."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """On Linux, workers whose parent has died stay our descendants, where we can find them."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def is_running(pid: int) -> bool:
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, os.WNOHANG)  # An orphan that we adopted stays listed until then.
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def _parents() -> dict[int, int]:
    if sys.platform != "linux":
        with subprocess.Popen(["ps", "-Ao", "pid=,ppid="], stdout=subprocess.PIPE) as ps:
            rows = [line.split() for line in ps.communicate()[0].splitlines()]
        # `ps` lists itself, as a child of ours.
        return {int(pid): int(parent) for pid, parent in rows if int(pid) != ps.pid}
    parents = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            parents[int(entry.name)] = int(
                (entry / "stat").read_bytes().rpartition(b")")[2].split()[1]
            )
    return parents


def descendants() -> list[int]:
    """Parents before their children."""
    parents, found = _parents(), [os.getpid()]
    for pid in found:
        found += [child for child, parent in parents.items() if parent == pid]
    return found[1:]


def kill_descendants() -> bool:
    """All are frozen first, so that none lives to complain of another's death. False if none."""
    found = descendants()
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in found:
            with contextlib.suppress(OSError):
                os.kill(pid, number)
    return bool(found)
