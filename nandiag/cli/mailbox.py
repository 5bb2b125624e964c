"""Receives the replies of the script's processes. It is a pipe, so a full disk loses none."""

from __future__ import annotations

import contextlib
import json
import os
import select
from pathlib import Path

from nandiag import plain
from nandiag.protocol import Reply


class Mailbox:
    def __init__(self, path: Path) -> None:
        os.mkfifo(path)
        self._pipe = os.open(path, os.O_RDWR)  # As a writer too, so that it never reads as ended.
        self._received = bytearray()

    def close(self) -> None:
        os.close(self._pipe)

    def receive(self, timeout: float) -> None:
        while select.select([self._pipe], [], [], timeout)[0]:
            self._received += os.read(self._pipe, 1 << 16)

    def replies(self) -> dict[int, Reply]:
        """The last one of each process, by its id."""
        self.receive(0)
        found = {}
        for line in self._received.splitlines():
            with contextlib.suppress(ValueError):  # Its writer was killed half way.
                pid, reply = json.loads(line)
                found[pid] = reply
        return {pid: plain.load(Reply, reply) for pid, reply in found.items()}
