"""What the command line asks of a child process, and what that process answers."""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from nandiag import files, plain
from nandiag.diagnosis import Command, Diagnosis

JOB_VARIABLE = "NANDIAG_JOB"  # The path of the scratch folder.
OWNER_VARIABLE = "NANDIAG_SCRIPT_PID"  # Tells the script itself from the processes it starts.
DEBUG_VARIABLE = "NANDIAG_DEBUG"  # Set for the processes of a command with --debug.
OWN_VARIABLES = (JOB_VARIABLE, OWNER_VARIABLE, DEBUG_VARIABLE)  # Those that nandiag sets.
WAIT_VARIABLE = "NANDIAG_STOP_WAIT"  # Seconds that work in flight gets at a stop.
RECEIVED = "received_from_another_rank"  # The cause given by a rank that is not to blame.

_TRIES, _RETRY = 40, 0.05  # Seconds.

OnFault = Literal["stop", "skip", "continue"]
CaptureSize = Literal["full", "small", "none"]


@dataclass(frozen=True)
class Launch:
    """The script to start, and how."""

    script: str | None = None
    module: str | None = None
    args: tuple[str, ...] | None = None
    nproc: int | None = None
    is_rank: bool = False  # This command is itself one rank of somebody's launcher.
    command: tuple[str, ...] = ()  # With --exec: all its words, in place of the above.
    is_seeded: bool = False  # The global random generators start from a fixed seed.

    @property
    def words(self) -> tuple[str, ...]:
        """What the user gave after `--`. No report may show it."""
        return self.command or self.args or ()


@dataclass(frozen=True)
class Restore:
    """A checkpoint whose state is put under the script."""

    checkpoint: str
    skip_ahead: bool = False
    trust_pickle: bool = False
    step: int = 0  # Of one of the user's own.
    runs_up: bool = False  # The script has to get to that step by itself.
    is_far: bool = False  # Many steps may come before the fault, so they run as under `watch`.


@dataclass(frozen=True)
class Search:
    """How `probe` looks for edits that do harm."""

    bold: bool = False
    budget: float = 10.0  # Seconds.


@dataclass(frozen=True)
class Finding:
    """An edited batch on which `probe` has seen harm."""

    diagnosis: Diagnosis
    staged: str | None  # Its checkpoint.


@dataclass(frozen=True)
class ScriptRequest:
    """Follow a script: `run`, `watch`, `probe` and `replay --script`."""

    command: Command = "run"
    folder: str = "."  # Where the user ran the command. Scripts may change directory.
    launch: Launch = Launch()
    steps: int | None = None
    device: str | None = None
    ignore: tuple[str, ...] = ()
    staging: str | None = None  # The start of the path that a new checkpoint is written to.
    restore: Restore | None = None
    on_fault: OnFault = "stop"
    capture: CaptureSize = "full"
    journal: str | None = None  # The folder for copies of the files that the script changes.
    search: Search | None = None


@dataclass(frozen=True)
class CheckRequest:
    """Before a script starts, make sure that its device exists and its checkpoint opens."""

    device: str | None = None
    restore: Restore | None = None


@dataclass(frozen=True)
class ReplayRequest:
    """Run the tape in a checkpoint of nandiag's, or scan any other."""

    checkpoint: str
    trust_pickle: bool = False
    device: str | None = None
    dtype: str | None = None
    pdb: bool = False


Request = ScriptRequest | CheckRequest | ReplayRequest
_REQUESTS = {kind.__name__: kind for kind in get_args(Request)}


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
    went_on: bool = False  # After its fault.
    is_interim: bool = False  # The script is still running.
    # If it went on after its fault only until a later one stopped it: that one's own report.
    stopped_by: Diagnosis | None = None
    stopped_by_staged: str | None = None
    findings: tuple[Finding, ...] = ()


@dataclass(frozen=True)
class Death:
    rank: int
    status: int  # Negative for a signal.


@dataclass(frozen=True)
class Reply:
    """One message from a child process to the command."""

    answers: tuple[Answer, ...] = ()  # Its own first, then those that it has from other ranks.
    usage_error: str | None = None
    bug: str | None = None
    recorded_launch: Launch | None = None  # None if a script can't be run on this checkpoint.
    restore: Restore | None = None  # For the user's own: the file to start from, with its step.
    sample: tuple[str, ...] = ()  # Training data, so for the user's eyes only.
    left: tuple[int, ...] = ()  # Ranks that ended well, and did not wait for the verdict.
    deaths: tuple[Death, ...] = ()  # From the launcher of --nproc.
    unfollowed: tuple[int, ...] = ()  # Ranks that run without nandiag.
    has_other_commands: bool = False  # Some of its job's ranks answer to those.
    is_news: bool = False  # Its interim answer is the one to show to the user at once.


@dataclass(frozen=True)
class Outcome:
    """All that the command knows once its child has ended."""

    replies: tuple[Reply, ...]
    status: int | None  # The child's exit status, negative for a signal; None if we ended it.
    steps: int
    silent: int  # Processes that ran steps and never answered.
    crash: str  # Python's dump of the stack at a fatal signal.
    interrupted: int | None  # The signal that asked us to stop.
    unreached: tuple[str, ...] = ()  # The names of processes that imported torch without us.


@dataclass(frozen=True)
class Scratch:
    """The files through which the processes of one command talk."""

    folder: Path

    @property
    def job(self) -> Path:
        return self.folder / "job.json"

    @property
    def lifeline(self) -> Path:
        """The file that is locked for as long as the command lives."""
        return self.folder / "lifeline"

    @property
    def mailbox(self) -> Path:
        return self.folder / "mailbox"

    @property
    def done(self) -> Path:
        """The file that exists once the verdict is in and every process may be ended."""
        return self.folder / "done"

    def of(self, pid: int | str, what: Literal["steps", "crash"]) -> Path:
        return self.folder / f"{pid}.{what}"

    def register(self) -> int:
        """Tell the command that this process is followed. Returns the file for its step count."""
        return os.open(self.of(os.getpid(), "steps"), os.O_CREAT | os.O_WRONLY)

    def mark_this_process(self) -> mmap.mmap:
        """Map the request into memory. The command can see that, and a fork keeps it."""
        with self.job.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def write_request(self, request: Request) -> None:
        content = [type(request).__name__, plain.dump(request)]
        self.job.write_text(json.dumps(content), encoding="utf-8")

    def read_request(self) -> Request:
        kind, fields = json.loads(self.job.read_text(encoding="utf-8"))
        request: Request = plain.load(_REQUESTS[kind], fields)
        return request

    def send(self, reply: Reply) -> None:
        """Send the command a reply. It tries again while a deleted folder is being made anew."""
        line = json.dumps([os.getpid(), plain.dump(reply)])
        for _ in range(_TRIES):
            with contextlib.suppress(OSError), self.job.open() as turn:
                files.lock(turn.fileno())  # A pipe would mix long lines.
                pipe = os.open(self.mailbox, os.O_WRONLY | os.O_NONBLOCK)  # Fails with no reader.
                os.set_blocking(pipe, True)
                with open(pipe, "w") as mailbox:
                    mailbox.write(f"\n{line}\n")
                return
            time.sleep(_RETRY)

    def all(self, what: Literal["steps", "crash"]) -> list[Path]:
        return sorted(self.folder.glob(f"*.{what}"))
