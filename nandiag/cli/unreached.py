"""Notice the job's Python processes that import torch without nandiag, as after `python -I`."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from pathlib import Path

from nandiag import processes, redaction
from nandiag.protocol import Scratch

_INTERVAL = 0.2  # Seconds. Importing torch takes longer.
_SHARE_OF_A_CORE = 0.01


class UnreachedProcesses:
    """Looks at what each process has in memory. Only Linux shows that."""

    def __init__(self, scratch: Scratch) -> None:
        self.commands: dict[str, None] = {}
        self._mark = os.fsencode(f"{scratch.folder.name}/{scratch.job.name}")
        self._reached: set[tuple[int, bytes]] = set()  # By id and command line.
        self._suspects: set[tuple[int, bytes]] = set()
        self._due = 0.0

    def look(self) -> None:
        """Call this often. A process counts if it is seen twice: one that exits loses its mark."""
        began = time.monotonic()
        if began < self._due or sys.platform != "linux":
            return
        reached, suspects, used = set(), set(), time.process_time()
        for pid in processes.descendants():
            with contextlib.suppress(OSError):
                process = pid, Path(f"/proc/{pid}/cmdline").read_bytes()
                maps = b"" if process in self._reached else Path(f"/proc/{pid}/maps").read_bytes()
                if process in self._reached or self._mark in maps:
                    reached.add(process)
                elif b"/libtorch_python" in maps:
                    suspects.add(process)
        self.commands.update((_shown(words), None) for _, words in suspects & self._suspects)
        self._reached, self._suspects = reached, suspects
        self._due = began + max(_INTERVAL, (time.process_time() - used) / _SHARE_OF_A_CORE)


def _shown(command_line: bytes) -> str:
    program, *args = os.fsdecode(command_line).rstrip("\0").split("\0")
    return redaction.name_of([redaction.program_of(program), *args])
