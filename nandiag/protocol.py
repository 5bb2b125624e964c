"""What the command line asks of the script's process, and what that process answers."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nandiag import plain
from nandiag.diagnosis import Diagnosis

JOB_VARIABLE = "NANDIAG_JOB"  # The path of the scratch folder.
OWNER_VARIABLE = "NANDIAG_SCRIPT_PID"  # Tells the script itself from the processes it starts.
RECEIVED = "received_from_another_rank"  # The cause given by a rank that is not to blame.


@dataclass(frozen=True)
class Job:
    command: Literal["run", "watch", "replay"] = "run"
    folder: str = "."  # Where the user ran the command. Scripts may change directory.
    script: str | None = None
    module: str | None = None
    args: tuple[str, ...] | None = None
    steps: int | None = None
    device: str | None = None
    nproc: int | None = None
    ignore: tuple[str, ...] = ()
    staging: str | None = None  # The start of the path that a new checkpoint is written to.
    launched: bool = False  # This command is itself one rank of somebody's launcher.
    checkpoint: str | None = None
    dtype: str | None = None
    pdb: bool = False
    skip_ahead: bool = False
    trust_pickle: bool = False


@dataclass(frozen=True)
class Answer:
    """One process's view of the run."""

    diagnosis: Diagnosis
    rank: int = 0
    explains_exit: bool = False  # It has seen the exception that the process is dying of.
    only_sent: bool = False  # Its fault is a value that it sent, which counts if that did harm.
    staged: str | None = None  # Its checkpoint.
    time: float = 0.0
    exit_status: int = 0  # What it gave to `sys.exit`.


@dataclass(frozen=True)
class Death:
    rank: int
    status: int  # Negative for a signal.


@dataclass(frozen=True)
class Reply:
    answers: tuple[Answer, ...] = ()  # Its own first, then those that it has from other ranks.
    usage_error: str | None = None
    bug: str | None = None
    recorded_script: str | None = None
    recorded_args: tuple[str, ...] | None = None
    left: tuple[int, ...] = ()  # Ranks that ended well, and did not wait for the verdict.
    deaths: tuple[Death, ...] = ()  # From the launcher of --nproc.


@dataclass(frozen=True)
class Scratch:
    """The files through which the processes of one command talk."""

    folder: Path

    @property
    def job(self) -> Path:
        return self.folder / "job.json"

    @property
    def lifeline(self) -> Path:
        """Locked for as long as the command lives."""
        return self.folder / "lifeline"

    @property
    def mailbox(self) -> Path:
        return self.folder / "mailbox"

    @property
    def done(self) -> Path:
        """Exists once the verdict is in and every process may be ended."""
        return self.folder / "done"

    def of(self, pid: int | str, what: Literal["steps", "crash"]) -> Path:
        return self.folder / f"{pid}.{what}"

    def send(self, reply: Reply) -> None:
        line = json.dumps([os.getpid(), plain.dump(reply)])
        with contextlib.suppress(OSError), self.job.open() as turn:  # The command may be gone.
            fcntl.flock(turn, fcntl.LOCK_EX)  # A pipe would mix long lines.
            with self.mailbox.open("w") as mailbox:
                mailbox.write(f"\n{line}\n")

    def all(self, what: Literal["steps", "crash"]) -> list[Path]:
        return sorted(self.folder.glob(f"*.{what}"))
