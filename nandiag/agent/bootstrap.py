"""Wait for the script to import torch, since it may first set variables that torch reads."""

from __future__ import annotations

import atexit
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from nandiag import frames, processes
from nandiag.agent import journaling
from nandiag.agent.lifeline import connect, hold_lifeline, refuse
from nandiag.compat import required
from nandiag.compat.importing import after_import
from nandiag.compat.patching import wrap
from nandiag.protocol import (
    JOB_VARIABLE,
    OWN_VARIABLES,
    OWNER_VARIABLE,
    Answer,
    Death,
    Reply,
    Scratch,
    ScriptRequest,
)
from nandiag.verdict.run import died_before_torch

_FOR_GOOD = ExitStack()  # Never closed.
_BOOT = str(Path(__file__).with_name("boot"))
_PATH = "PYTHONPATH"


def start() -> None:
    """Runs as Python starts, in the script's process and in each that it spawns."""
    try:
        request, scratch = connect(os.environ[JOB_VARIABLE])
    except OSError:  # A process that outlived the command, or one that it started.
        return
    assert isinstance(request, ScriptRequest)
    launch, pid = request.launch, str(os.getpid())
    _FOR_GOOD.enter_context(scratch.mark_this_process())
    _follow_children(_FOR_GOOD)
    if launch.nproc and "TORCHELASTIC_RUN_ID" not in os.environ:
        hold_lifeline(scratch, request.staging)
        _hear_no_signals()
        _report_deaths(scratch)
        return
    if request.journal:  # At once: a script may clear its folder before it imports torch.
        own = [str(scratch.folder), *filter(None, [request.staging])]
        journaling.install(_FOR_GOOD, request.journal, own, lambda why: refuse(scratch, why))
    is_script = not launch.command and os.environ.setdefault(OWNER_VARIABLE, pid) == pid
    if is_script:
        hold_lifeline(scratch, request.staging)
        os.close(scratch.register())

    may_be_the_script = is_script or (launch.command and OWNER_VARIABLE not in os.environ)
    if launch.is_seeded and may_be_the_script:
        _seed_generators()

    def end_without_torch() -> None:
        error = getattr(sys, "last_value", None)
        is_fork = pid != str(os.getpid())
        if is_script and not is_fork and isinstance(error, Exception):
            diagnosis = died_before_torch(frames.describe(error))
            scratch.send(Reply((Answer(diagnosis, explains_exit=True, time=time.time()),)))

    def attach() -> None:
        atexit.unregister(end_without_torch)
        may_train = is_script or (bool(launch.command) and not _is_helper())
        if _torch_is_usable(scratch, must_be=may_train):
            from nandiag.agent.agent import Agent

            Agent(request, scratch, holds_lifeline=is_script).attach(follow_now=may_train)

    atexit.register(end_without_torch)
    after_import("torch", attach)


def _seed_generators() -> None:
    """Seed each generator as its module is imported, so that the script's own seed wins."""
    after_import("random", lambda: sys.modules["random"].seed(0))
    after_import("numpy.random", lambda: sys.modules["numpy.random"].seed(0))
    after_import("torch", lambda: sys.modules["torch"].manual_seed(0))


def _is_helper() -> bool:
    """Under --exec: whether a process that trains, or multiprocessing, started this one."""
    multiprocessing = sys.modules["multiprocessing"]  # torch has imported it.
    is_starting = getattr(multiprocessing.current_process(), "_inheriting", False)
    return bool(OWNER_VARIABLE in os.environ or is_starting or multiprocessing.parent_process())


def start_worker(folder: str) -> None:
    """Runs in the process that replays, scans or checks a device."""
    request, scratch = connect(folder)
    assert not isinstance(request, ScriptRequest)
    hold_lifeline(scratch)
    if _torch_is_usable(scratch, must_be=True):
        from nandiag.agent import worker

        worker.answer(request, scratch)


def _torch_is_usable(scratch: Scratch, must_be: bool) -> bool:
    """Whether this torch is supported. Ask before any import of ours binds a private name."""
    reason = required.unsupported()
    if reason and must_be:
        refuse(scratch, reason)
    return reason is None


def _hear_no_signals() -> None:
    """Keep signals from torchrun, which would die of some. The command passes them to the ranks."""
    relayed, set_handler = processes.relayed_signals(), signal.signal
    for number in relayed:
        if signal.getsignal(number) is not signal.SIG_IGN:
            set_handler(number, lambda *_: None)  # The ranks would inherit SIG_IGN.

    def unless_relayed(number: Any, handler: Any) -> Any:
        return signal.getsignal(number) if number in relayed else set_handler(number, handler)

    signal.signal = unless_relayed  # type: ignore[assignment]


def _report_deaths(scratch: Scratch) -> None:
    """Send the command how each rank died, which only torchrun knows, in place of its traceback."""
    original = sys.excepthook

    def hook(kind: Any, error: BaseException, traceback: Any) -> None:
        if kind.__name__ == "ChildFailedError":
            failures = getattr(error, "failures", {}).items()
            scratch.send(Reply(deaths=tuple(Death(rank, f.exitcode) for rank, f in failures)))
        elif kind.__name__ != "SignalException":
            original(kind, error, traceback)

    sys.excepthook = hook


def _follow_children(undo: ExitStack) -> None:
    """Keep our variables in any environment that the script gives its child processes.

    `os.environ` goes on showing the script what it has set.
    """

    def popen(original: Any, *args: Any, **kwargs: Any) -> None:
        if (given := kwargs.get("env")) is not None:
            ours = {name: os.environ[name] for name in OWN_VARIABLES if name in os.environ}
            theirs = {os.fsdecode(name): value for name, value in given.items()}
            kwargs["env"] = {**ours, **theirs, _PATH: _with_boot(theirs.get(_PATH, ""))}
        original(*args, **kwargs)

    def putenv(original: Any, name: Any, value: Any) -> None:
        original(name, _with_boot(value) if os.fsdecode(name) == _PATH else value)

    def unsetenv(original: Any, name: Any) -> None:
        if os.fsdecode(name) == _PATH:
            os.putenv(name, "")
        else:
            original(name)

    wrap(undo, subprocess.Popen, "__init__", popen)
    wrap(undo, os, "putenv", putenv)
    wrap(undo, os, "unsetenv", unsetenv)


def _with_boot(value: Any) -> str:
    path = os.fsdecode(value)
    others = [entry for entry in path.split(os.pathsep) if entry != _BOOT] if path else []
    return os.pathsep.join([_BOOT, *others])
