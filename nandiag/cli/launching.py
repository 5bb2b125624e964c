"""Start the child process, wait for it, and leave nothing behind."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from nandiag import files, plain, processes
from nandiag.cli.progress import StatusLine
from nandiag.errors import UsageError
from nandiag.job import JOB_VARIABLE, OWNER_VARIABLE, Job, Reply, Scratch

_PACKAGE = Path(__file__).parent.parent
_POLL = 0.02
_FORWARD_AFTER = 1.0  # Seconds. Ctrl-C reaches the script by itself; `kill -INT` does not.
_PATIENCE = 20.0  # For a script to wind up after Ctrl-C.


@dataclass(frozen=True)
class Outcome:
    replies: tuple[Reply, ...]
    status: int | None  # The child's exit status, negative for a signal; None if we ended it.
    steps: int
    silent: int  # Processes that began a session and never answered.
    crash: str  # Python's dump of the stack at a fatal signal.
    interrupted: bool


def launch_script(job: Job) -> Outcome:
    target = ["-m", job.module] if job.module else [str(job.script)]
    launcher = []
    if job.nproc:
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={job.nproc}"]
        launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        target = ["--module", "--", job.module] if job.module else ["--", *target]

    def start(scratch: Scratch) -> subprocess.Popen[bytes]:
        environment = _environment(job, _PACKAGE / "child" / "boot") | {
            JOB_VARIABLE: str(scratch.folder)
        }
        return subprocess.Popen(
            [sys.executable, *launcher, *target, *(job.args or ())], env=environment
        )

    return _launch(
        job, start, StatusLine(sys.stderr, job.command, job.steps, shown=not job.launched)
    )


def launch_worker(job: Job) -> Outcome:
    """For what needs torch but no script."""

    def start(scratch: Scratch) -> subprocess.Popen[bytes]:
        # Not `-m`, which would let a file in the current folder stand in for a module.
        return subprocess.Popen(
            [sys.executable, "-c", _WORKER, str(scratch.folder), str(_PACKAGE.parent)],
            env=_environment(job, None),
        )

    return _launch(job, start, StatusLine(sys.stderr, job.command, None, shown=False))


_WORKER = (
    "import sys; sys.path.append(sys.path.pop(0)); sys.path.insert(-1, sys.argv[2]); "
    "from nandiag.child import worker; worker.main(sys.argv[1])"
)


def _environment(job: Job, boot: Path | None) -> dict[str, str]:
    environment = {k: v for k, v in os.environ.items() if k not in (JOB_VARIABLE, OWNER_VARIABLE)}
    if boot:
        environment["PYTHONPATH"] = os.pathsep.join(
            filter(None, [str(boot), os.getenv("PYTHONPATH")])
        )
    if job.device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    return environment


def _launch(
    job: Job, start: Callable[[Scratch], subprocess.Popen[bytes]], status_line: StatusLine
) -> Outcome:
    processes.adopt_orphans()
    with _scratch(job) as scratch, _signals() as received, status_line:
        child = start(scratch)
        try:
            _wait(child, scratch, received, status_line)
            status = child.poll()
        finally:
            _end_everything(child)
        replies = [json.loads(path.read_text(encoding="utf-8")) for path in scratch.all("reply")]
        return Outcome(
            replies=tuple(plain.load(Reply, reply) for reply in replies),
            status=None if scratch.done.exists() else status,
            steps=_steps(scratch),
            silent=sum(not path.with_suffix(".reply").exists() for path in scratch.all("steps")),
            crash="".join(path.read_text(errors="replace") for path in scratch.all("crash")),
            interrupted=bool(received),
        )


@contextlib.contextmanager
def _scratch(job: Job) -> Iterator[Scratch]:
    with contextlib.ExitStack() as stack:
        try:
            folder = tempfile.TemporaryDirectory(prefix="nandiag-", ignore_cleanup_errors=True)
            scratch = Scratch(Path(stack.enter_context(folder)))
            scratch.job.write_text(files.as_json(job), encoding="utf-8")
            fcntl.flock(stack.enter_context(scratch.lifeline.open("w")), fcntl.LOCK_EX)
        except OSError as error:
            raise UsageError(
                f"Can't write a temporary folder: {error.strerror}. Set TMPDIR."
            ) from None
        yield scratch


@contextlib.contextmanager
def _signals() -> Iterator[list[tuple[int, float]]]:
    """Signals are noted, not raised, so that a verdict already reached is still delivered."""
    received: list[tuple[int, float]] = []

    def note(number: int, _: object) -> None:
        received.append((number, time.monotonic()))

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            signal.signal(number, note)
    yield received


def _wait(
    child: subprocess.Popen[bytes],
    scratch: Scratch,
    received: list[tuple[int, float]],
    status_line: StatusLine,
) -> None:
    forwarded = False
    while child.poll() is None and not scratch.done.exists():
        if received:
            number, when = received[0]
            waited = time.monotonic() - when
            if received[-1][1] - when > _FORWARD_AFTER / 4 or waited > _PATIENCE:
                return
            if not forwarded and (number != signal.SIGINT or waited > _FORWARD_AFTER):
                forwarded = True
                if not (number == signal.SIGINT and _is_in_foreground()):
                    child.send_signal(number)
        status_line.update(lambda: _steps(scratch))
        time.sleep(_POLL)


def _is_in_foreground() -> bool:
    try:
        return os.tcgetpgrp(sys.stderr.fileno()) == os.getpgrp()
    except OSError:
        return False


def _end_everything(child: subprocess.Popen[bytes]) -> None:
    for _ in range(200):
        if not processes.kill_descendants():
            break
        child.wait()
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        time.sleep(0.005)


def _steps(scratch: Scratch) -> int:
    return max((int(path.read_bytes() or 0) for path in scratch.all("steps")), default=0)
