"""Find and end the processes of a job, and spare those that it detached."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

_PR_SET_CHILD_SUBREAPER = 36


class _Process(NamedTuple):
    parent: int
    group: int
    ignores_hangup: bool = False  # As under nohup.


def adopt_orphans() -> None:
    """On Linux, keep ranks whose parent has died as our descendants, where we can find them."""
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


def _table() -> dict[int, _Process]:
    """All running processes by id, without those that only wait for their status to be read."""
    if sys.platform != "linux":
        with subprocess.Popen(
            ["ps", "-Ao", "pid=,ppid=,pgid=,stat="], stdout=subprocess.PIPE
        ) as ps:
            rows = [line.split() for line in ps.communicate()[0].splitlines()]
        return {
            int(pid): _Process(int(parent), int(group))
            for pid, parent, group, state in rows
            if int(pid) != ps.pid and not state.startswith(b"Z")  # `ps` lists itself.
        }
    table = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            fields = (entry / "stat").read_bytes().rpartition(b")")[2].split()
            ignores_hangup = bool(int(fields[30]) >> (signal.SIGHUP - 1) & 1)
            if fields[0] != b"Z":
                table[int(entry.name)] = _Process(int(fields[1]), int(fields[2]), ignores_hangup)
    return table


def _launchers(pid: int, table: dict[int, _Process]) -> list[int] | None:
    """The processes between this one and us. None if it is no descendant of ours."""
    chain: list[int] = []
    while pid in table and (pid := table[pid].parent) != os.getpid():
        chain.append(pid)
    return chain if pid == os.getpid() else None


def ours(pids: Iterable[int]) -> list[int]:
    """Those that still run below this process. The id of one that has ended may be reused."""
    table = _table()
    return [pid for pid in pids if pid in table and _launchers(pid, table) is not None]


def descendants() -> list[int]:
    table = _table()
    return [pid for pid in table if _launchers(pid, table) is not None]


def outermost(pids: Iterable[int]) -> list[int]:
    """Those that none of the others started."""
    table, given = _table(), set(pids)
    return [pid for pid in given if given.isdisjoint(_launchers(pid, table) or ())]


def with_helpers(pids: Iterable[int]) -> list[int]:
    """These processes, and all that they started and did not detach.

    A process is detached by a group or session of its own, by nohup, or by its parent's end.
    """
    table = _table()
    found = [pid for pid in pids if pid in table]
    for pid in found:
        found += [
            child
            for child, own in table.items()
            if own.parent == pid and child not in found and not _is_detached(own, table[pid])
        ]
    return found


def _is_detached(child: _Process, parent: _Process) -> bool:
    return child.group != parent.group or (child.ignores_hangup and not parent.ignores_hangup)


def launchers_of(pids: Iterable[int]) -> list[int]:
    """The shells and launchers through which this process started them."""
    table = _table()
    return list({launcher for pid in pids for launcher in _launchers(pid, table) or ()})


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def kill(pids: list[int]) -> None:
    """Kill them, but freeze all first, so that none lives to complain of another's death."""
    send(pids, signal.SIGSTOP)
    send(pids, signal.SIGKILL)


def relayed_signals() -> set[int]:
    """The signals to pass on: all that can be caught, but for those about the process itself."""
    own = "KILL STOP CHLD PIPE SEGV BUS FPE ILL ABRT TRAP SYS XFSZ TSTP TTIN TTOU WINCH"
    return set(map(int, signal.valid_signals())) - {
        getattr(signal, f"SIG{name}") for name in own.split()
    }
