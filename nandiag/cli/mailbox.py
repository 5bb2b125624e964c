"""The command's end of the scratch folder, through which the script's processes answer."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import select
import shutil
import tempfile
from pathlib import Path

from nandiag import files, plain
from nandiag.protocol import Reply, Request, Scratch

log = logging.getLogger(__name__)


class Mailbox:
    """Makes the scratch folder, and receives replies. It is a pipe, so a full disk loses none."""

    def __init__(self, request: Request) -> None:
        self.scratch = Scratch(Path(tempfile.mkdtemp(prefix="nandiag-")))
        self.replies: dict[int, Reply] = {}  # The latest of each process, by its id.
        self._request = request
        self._counters: dict[int, int] = {}  # Each followed process's open count of steps.
        self._pipes: list[int] = []
        self._unread = b""
        self._undo = contextlib.ExitStack()
        self._undo.callback(shutil.rmtree, self.scratch.folder, ignore_errors=True)
        try:
            self._fill()
        except OSError:
            self.close()
            raise

    def _open(self, path: Path, flags: int) -> int:
        descriptor = os.open(path, flags)
        self._undo.callback(os.close, descriptor)
        return descriptor

    def _fill(self) -> None:
        scratch = self.scratch
        scratch.folder.mkdir(0o700, parents=True, exist_ok=True)
        if not scratch.lifeline.exists():
            files.lock(self._open(scratch.lifeline, os.O_CREAT | os.O_WRONLY))
        if not scratch.mailbox.exists():
            os.mkfifo(scratch.mailbox)
            # As a writer too, so that it never reads as ended.
            self._pipes.append(self._open(scratch.mailbox, os.O_RDWR))
        if not scratch.job.exists():
            scratch.write_request(self._request)

    def close(self) -> None:
        self._undo.close()

    def repair(self) -> None:
        """Make any missing files anew: in a week, something may empty the temporary folder."""
        with contextlib.suppress(OSError):
            self._fill()

    def receive(self, timeout: float) -> list[Reply]:
        """The replies that have come since the last call."""
        while ready := select.select(self._pipes, [], [], timeout)[0]:
            self._unread += os.read(ready[0], 1 << 20)
        *lines, self._unread = self._unread.split(b"\n")
        new = []
        for line in filter(None, lines):
            try:
                pid, fields = json.loads(line)
            except ValueError:
                log.debug("a process was killed in the middle of its reply")
                continue
            self.replies[pid] = plain.load(Reply, fields)
            new.append(self.replies[pid])
        self.find_followed()
        return new

    def find_followed(self) -> None:
        for path in self.scratch.all("steps"):
            if int(path.stem) not in self._counters:
                with contextlib.suppress(OSError):
                    self._counters[int(path.stem)] = self._open(path, os.O_RDONLY)

    @property
    def followed(self) -> list[int]:
        """The ids of the processes that have registered, whether or not they still run."""
        return list(self._counters)

    def steps(self) -> dict[int, int]:
        """How many steps each followed process has done, by its id."""
        return {pid: _number_at(0, own) for pid, own in self._counters.items()}

    def percent_searched(self) -> int:
        return max((_number_at(20, own) for own in self._counters.values()), default=0)


def _number_at(offset: int, descriptor: int) -> int:
    return int(os.pread(descriptor, 20, offset).strip(b"\0") or 0)
