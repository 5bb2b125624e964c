"""Start the child process, wait for it, and leave nothing behind."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from nandiag import processes
from nandiag.cli.mailbox import Mailbox
from nandiag.cli.progress import StatusLine
from nandiag.cli.signals import Relay, Signals
from nandiag.errors import OwnBug, UsageError
from nandiag.protocol import (
    DEBUG_VARIABLE,
    JOB_VARIABLE,
    OWNER_VARIABLE,
    CheckRequest,
    Outcome,
    ReplayRequest,
    Reply,
    Request,
    Scratch,
    ScriptRequest,
)

log = logging.getLogger(__name__)

_PACKAGE = Path(__file__).parent.parent
_POLL = 0.02


def launch_script(request: ScriptRequest, signals: Signals) -> Outcome:
    launch = request.launch
    target = ["-m", launch.module] if launch.module else [str(launch.script)]
    launcher = []
    if launch.nproc:
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={launch.nproc}"]
        launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        target = ["--module", "--", launch.module] if launch.module else ["--", *target]

    def start(scratch: Scratch) -> subprocess.Popen[bytes]:
        environment = _environment(request, _PACKAGE / "agent" / "boot") | {
            JOB_VARIABLE: str(scratch.folder)
        }
        return subprocess.Popen(
            [*_python(), *launcher, *target, *(launch.args or ())], env=environment
        )

    status_line = StatusLine(
        sys.stderr,
        request.command,
        request.steps,
        shown=not (launch.is_rank or log.isEnabledFor(logging.DEBUG)),
    )
    return _launch(request, start, status_line, signals)


def launch_worker(request: CheckRequest | ReplayRequest, signals: Signals) -> Outcome:
    """For what needs torch but no script."""

    def start(scratch: Scratch) -> subprocess.Popen[bytes]:
        # Not `-m`, which would let a file in the current folder stand in for a module.
        return subprocess.Popen(
            [sys.executable, "-c", _WORKER, str(scratch.folder), str(_PACKAGE.parent)],
            env=_environment(request, None),
        )

    return _launch(request, start, StatusLine(sys.stderr, "replay", None, shown=False), signals)


_WORKER = (
    "import sys; sys.path.append(sys.path.pop(0)); sys.path.insert(-1, sys.argv[2]); "
    "from nandiag.agent import bootstrap; bootstrap.start_worker(sys.argv[1])"
)


def _python() -> list[str]:
    """torchrun starts us with -u, and means the script."""
    return [sys.executable, *(["-u"] if getattr(sys.stdout, "write_through", False) else [])]


def _environment(request: Request, boot: Path | None) -> dict[str, str]:
    own = (JOB_VARIABLE, OWNER_VARIABLE, DEBUG_VARIABLE)
    environment = {name: value for name, value in os.environ.items() if name not in own}
    if log.isEnabledFor(logging.DEBUG):
        environment[DEBUG_VARIABLE] = "1"
    if boot:
        environment["PYTHONPATH"] = os.pathsep.join(
            filter(None, [str(boot), os.getenv("PYTHONPATH")])
        )
    if request.device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    return environment


def _launch(
    request: Request,
    start: Callable[[Scratch], subprocess.Popen[bytes]],
    status_line: StatusLine,
    signals: Signals,
) -> Outcome:
    processes.adopt_orphans()
    with _scratch(request) as (scratch, mailbox), status_line:
        child = start(scratch)
        log.debug("process %d has %s", child.pid, request)
        try:
            _wait(child, scratch, mailbox, status_line, signals)
            status = child.poll()
        finally:
            _end_everything(child)
        replies = mailbox.replies()
        _raise_errors(replies.values())
        return Outcome(
            replies=tuple(replies.values()),
            status=None if scratch.done.exists() else status,
            steps=_steps(scratch),
            silent=sum(
                path.stat().st_size > 0 and int(path.stem) not in replies
                for path in scratch.all("steps")
            ),
            crash="".join(path.read_text(errors="replace") for path in scratch.all("crash")),
            interrupted=next(iter(signals.interruptions), None),
        )


@contextlib.contextmanager
def _scratch(request: Request) -> Iterator[tuple[Scratch, Mailbox]]:
    with contextlib.ExitStack() as stack:
        try:
            folder = tempfile.TemporaryDirectory(prefix="nandiag-", ignore_cleanup_errors=True)
            scratch = Scratch(Path(stack.enter_context(folder)))
            scratch.write_request(request)
            fcntl.flock(stack.enter_context(scratch.lifeline.open("w")), fcntl.LOCK_EX)
            mailbox = stack.enter_context(contextlib.closing(Mailbox(scratch.mailbox)))
        except OSError as error:
            raise UsageError(
                f"Can't write a temporary folder: {error.strerror}. Set TMPDIR."
            ) from None
        yield scratch, mailbox


def _wait(
    child: subprocess.Popen[bytes],
    scratch: Scratch,
    mailbox: Mailbox,
    status_line: StatusLine,
    signals: Signals,
) -> None:
    """After one signal the script may be saving, and takes its time. A second ends the wait."""
    relay = Relay(child)
    while (
        _is_running(child, scratch, signals)
        and not scratch.done.exists()
        and len(signals.interruptions) < 2
    ):
        relay.pass_on(signals.take_due())
        status_line.update(lambda: _steps(scratch))
        mailbox.receive(_POLL)


def _is_running(child: subprocess.Popen[bytes], scratch: Scratch, signals: Signals) -> bool:
    """A script that ends well may leave ranks at work, as Lightning's first rank does."""
    if child.poll() is None:
        return True
    if child.returncode or signals.interruptions:
        return False
    return any(processes.is_running(int(path.stem)) for path in scratch.all("steps"))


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


def _raise_errors(replies: Iterable[Reply]) -> None:
    for reply in replies:
        if reply.usage_error:
            raise UsageError(reply.usage_error)
        if reply.bug:
            raise OwnBug(reply.bug)
