"""Start the child process, pass signals on to it, and wait for its answer."""

from __future__ import annotations

import contextlib
import logging
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from nandiag import processes, redaction
from nandiag.cli.mailbox import Mailbox
from nandiag.cli.progress import StatusLine
from nandiag.cli.signals import Signals, Witness
from nandiag.errors import OwnBug, UsageError
from nandiag.protocol import (
    DEBUG_VARIABLE,
    JOB_VARIABLE,
    OWN_VARIABLES,
    CheckRequest,
    Launch,
    Outcome,
    ReplayRequest,
    Reply,
    Request,
    Scratch,
    ScriptRequest,
)

log = logging.getLogger(__name__)

_PACKAGE = Path(__file__).parent.parent
_POLL = 0.05
_LONGEST_DEATH = 1.0  # Seconds that killed processes get to let go of their memory.
_LOOK_INTERVAL = 0.2  # Seconds between looks for unreached processes. Importing torch takes longer.
_SHARE_OF_A_CORE = 0.01


def launch_script(
    request: ScriptRequest,
    signals: Signals,
    on_reply: Callable[[Reply], None] = lambda reply: None,
) -> Outcome:
    """Run the script to its end. `on_reply` gets each reply as it comes."""
    launch, is_logging = request.launch, log.isEnabledFor(logging.DEBUG)

    def start(scratch: Scratch) -> subprocess.Popen[bytes]:
        environment = _environment(request, _PACKAGE / "agent" / "boot") | {
            JOB_VARIABLE: str(scratch.folder)
        }
        if launch.is_seeded:
            environment.setdefault("PYTHONHASHSEED", "0")
        words = _words(launch)
        try:
            return subprocess.Popen(words, env=environment)
        except OSError as error:
            hint = " If it is a shell script, put sh or bash before it." * bool(launch.command)
            raise UsageError(f"Can't start {words[0]}: {error.strerror}.{hint}") from None

    status_line = StatusLine(
        sys.stderr,
        request.command,
        _steps_to_show(request),
        shown=not (launch.is_rank or is_logging),
    )
    return _launch(request, start, status_line, signals, on_reply)


def _steps_to_show(request: ScriptRequest) -> int | None:
    """How many steps the run is expected to take, at least."""
    restore = request.restore
    before = restore.step if restore and restore.runs_up else 0
    return before + (request.steps or 0) or None


def _words(launch: Launch) -> list[str]:
    if launch.command:
        return list(launch.command)
    target = ["-m", launch.module] if launch.module else [str(launch.script)]
    launcher = []
    if launch.nproc:
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={launch.nproc}"]
        launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        target = ["--module", "--", launch.module] if launch.module else ["--", *target]
    return [*_python(), *launcher, *target, *(launch.args or ())]


def launch_worker(request: CheckRequest | ReplayRequest, signals: Signals) -> Outcome:
    """Run a request that needs torch but no script, in a process of its own."""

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
    """The interpreter's command. It passes on our -u, which torchrun means for the script."""
    return [sys.executable, *(["-u"] if getattr(sys.stdout, "write_through", False) else [])]


def _environment(request: Request, boot: Path | None) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name not in OWN_VARIABLES}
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
    on_reply: Callable[[Reply], None] = lambda reply: None,
) -> Outcome:
    processes.adopt_orphans()
    launch = request.launch if isinstance(request, ScriptRequest) else Launch()
    is_search = isinstance(request, ScriptRequest) and request.search is not None
    try:
        mailbox = Mailbox(request)
    except OSError as error:
        raise UsageError(f"Can't write a temporary folder: {error.strerror}. Set TMPDIR.") from None
    scratch = mailbox.scratch
    with (
        contextlib.closing(mailbox),
        contextlib.closing(Witness(own_session=bool(launch.nproc))) as witness,
        status_line,
    ):
        job = _Job(start(scratch), launch, mailbox, signals)
        unreached = UnreachedProcesses(scratch)
        log.debug("process %d has %s", job.child.pid, _for_the_log(request))
        try:
            while not scratch.done.exists() and job.is_running():
                job.pass_on_signals(witness)
                status_line.update(
                    lambda: max(mailbox.steps().values(), default=0),
                    mailbox.percent_searched if is_search else None,
                )
                mailbox.repair()
                if isinstance(request, ScriptRequest):
                    unreached.look()
                for reply in mailbox.receive(_POLL):
                    on_reply(reply)
            status = None if scratch.done.exists() else job.child.poll()
        finally:
            job.end()
        mailbox.receive(0)
        steps = mailbox.steps()
        replies = mailbox.replies
        if isinstance(request, ScriptRequest):
            replies = {pid: reply for pid, reply in replies.items() if _still_holds(reply, status)}
        _raise_errors(replies.values())
        return Outcome(
            replies=tuple(replies.values()),
            status=status,
            steps=max(steps.values(), default=0),
            silent=sum(count > 0 and pid not in replies for pid, count in steps.items()),
            crash="".join(path.read_text(errors="replace") for path in scratch.all("crash")),
            interrupted=signals.interruption,
            unreached=tuple(unreached.commands),
        )


def _still_holds(reply: Reply, status: int | None) -> bool:
    """A process may take back its "clean so far" with an empty reply. A failed job ends it too."""
    is_clean_so_far = any(a.is_interim and not a.diagnosis.fault for a in reply.answers)
    return status == 0 if is_clean_so_far else reply != Reply()


def _for_the_log(request: Request) -> Request:
    """The request without the script's arguments. People attach the log to bug reports."""
    if not isinstance(request, ScriptRequest):
        return request
    command = redaction.outline(request.launch.command)
    return replace(request, launch=replace(request.launch, args=None, command=command))


class _Job:
    """The child process, and the processes below it that nandiag follows."""

    def __init__(
        self, child: subprocess.Popen[bytes], launch: Launch, mailbox: Mailbox, signals: Signals
    ) -> None:
        self.child = child
        self._launch, self._mailbox, self._signals = launch, mailbox, signals
        self._relayed: set[int] = set()  # To the child.

    def _followed(self) -> list[int]:
        self.child.poll()  # Or the next line would take its exit status away.
        others = (pid for pid in self._mailbox.followed if pid != self.child.pid)
        return [pid for pid in others if processes.is_running(pid)]

    def is_running(self) -> bool:
        """Whether the child or a followed process still runs.

        Ranks may outlive a script that ends well, and a script the shell that a signal ended.
        """
        status = self.child.poll()
        if status is None:
            return True
        is_shell_ended = self._launch.command and (status < 0 or self._signals.interruption)
        self._mailbox.find_followed()
        return bool((status == 0 or is_shell_ended) and processes.ours(self._followed()))

    def pass_on_signals(self, witness: Witness) -> None:
        status = self.child.poll()
        if status is not None and -status in self._relayed:  # A shell dies, and passes nothing on.
            self._relayed.remove(-status)
            processes.send(self._scripts(), -status)
        for number in self._signals.for_us_alone(witness):
            log.debug("signal %d is passed on", number)
            if status is None and not self._launch.nproc:
                self._relayed.add(number)
                self.child.send_signal(number)
            else:
                processes.send(self._scripts(), number)
        is_before_first_rank = self._launch.nproc and not self._mailbox.followed
        if self._signals.interruption and is_before_first_rank:
            self.end()  # torchrun hears no signal.

    def _scripts(self) -> list[int]:
        return processes.outermost(processes.ours(self._followed()))

    def end(self) -> None:
        """End what still trains, with its helpers and its launchers. All else lives on."""
        self._mailbox.find_followed()
        trainers = processes.ours(self._followed())
        child = [self.child.pid] if self.child.poll() is None else []
        # A shell's other children end by themselves, as a `gzip` that the output is piped into.
        is_shell = (
            self._launch.command and trainers and self.child.pid not in self._mailbox.followed
        )
        doomed = processes.with_helpers(trainers if is_shell else [*child, *trainers])
        doomed += [*child, *processes.launchers_of(trainers)]
        processes.kill(doomed)
        self.child.wait()
        deadline = time.monotonic() + _LONGEST_DEATH
        while any(map(processes.is_running, doomed)) and time.monotonic() < deadline:
            time.sleep(0.005)


def _raise_errors(replies: Iterable[Reply]) -> None:
    for reply in replies:
        if reply.usage_error:
            raise UsageError(reply.usage_error)
        if reply.bug:
            raise OwnBug(reply.bug)


class UnreachedProcesses:
    """Notices the job's processes that import torch without nandiag, as after `python -I`.

    It looks at what each has in memory, which only Linux shows.
    """

    def __init__(self, scratch: Scratch) -> None:
        self.commands: dict[str, None] = {}
        self._mark = os.fsencode(f"{scratch.folder.name}/{scratch.job.name}")
        self._reached: set[tuple[int, bytes]] = set()  # By id and command line.
        self._suspects: set[tuple[int, bytes]] = set()
        self._due = 0.0

    def look(self) -> None:
        """Check the processes if it is time. One counts if seen twice: exiting drops the mark."""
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
        self._due = began + max(_LOOK_INTERVAL, (time.process_time() - used) / _SHARE_OF_A_CORE)


def _shown(command_line: bytes) -> str:
    program, *args = os.fsdecode(command_line).rstrip("\0").split("\0")
    return redaction.name_of([redaction.program_of(program), *args])
