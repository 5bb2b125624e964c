"""Wait for the script to import torch, since it may first set variables that torch reads."""

from __future__ import annotations

import atexit
import os
import signal
import sys
import time
from contextlib import ExitStack
from typing import Any, NoReturn

from nandiag import frames, processes
from nandiag.agent import environment, journaling
from nandiag.agent.lifeline import connect, hold_lifeline, leave
from nandiag.compat import required
from nandiag.compat.importing import after_import
from nandiag.protocol import (
    JOB_VARIABLE,
    OWNER_VARIABLE,
    Answer,
    Death,
    Reply,
    Scratch,
    ScriptRequest,
)
from nandiag.verdict.run import died_before_torch

_FOR_GOOD = ExitStack()  # Never closed.


def start() -> None:
    """Runs as Python starts, in the script's process and in each that it spawns."""
    try:
        request, scratch = connect(os.environ[JOB_VARIABLE])
    except OSError:  # A process that outlived the command, or one that it started.
        return
    assert isinstance(request, ScriptRequest)
    launch, pid = request.launch, str(os.getpid())
    _FOR_GOOD.enter_context(scratch.mark_this_process())
    environment.keep_for_children(_FOR_GOOD)
    if launch.nproc and "TORCHELASTIC_RUN_ID" not in os.environ:
        hold_lifeline(scratch, request.staging)
        _hear_no_signals()
        _report_deaths(scratch)
        return
    if request.journal:  # At once: a script may clear its folder before it imports torch.
        own = [str(scratch.folder), *filter(None, [request.staging])]
        journaling.install(_FOR_GOOD, request.journal, own, lambda why: _refuse(scratch, why))
    is_script = not launch.command and os.environ.setdefault(OWNER_VARIABLE, pid) == pid
    if is_script:
        hold_lifeline(scratch, request.staging)
        os.close(scratch.register())

    if launch.is_seeded and (is_script or (launch.command and OWNER_VARIABLE not in os.environ)):
        _seed_generators()

    def end_without_torch() -> None:
        error = getattr(sys, "last_value", None)
        if is_script and isinstance(error, Exception) and pid == str(os.getpid()):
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
    """Each as its module is imported, so that a seed of the script's own comes later, and wins."""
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
    """Asked before any import of ours binds one of torch's private names."""
    reason = required.unsupported()
    if reason and must_be:
        _refuse(scratch, reason)
    return reason is None


def _refuse(scratch: Scratch, reason: str) -> NoReturn:
    scratch.send(Reply(usage_error=reason))
    leave(scratch)


def _hear_no_signals() -> None:
    """The command passes them to the ranks. torchrun would die of some, and hurry the ranks."""
    relayed, set_handler = processes.relayed_signals(), signal.signal
    for number in relayed:
        if signal.getsignal(number) is not signal.SIG_IGN:
            set_handler(number, lambda *_: None)  # The ranks would inherit SIG_IGN.

    def unless_relayed(number: Any, handler: Any) -> Any:
        return signal.getsignal(number) if number in relayed else set_handler(number, handler)

    signal.signal = unless_relayed  # type: ignore[assignment]


def _report_deaths(scratch: Scratch) -> None:
    """Only torchrun knows how a rank died. Our report says it, in place of torchrun's traceback."""
    original = sys.excepthook

    def hook(kind: Any, error: BaseException, traceback: Any) -> None:
        if kind.__name__ == "ChildFailedError":
            failures = getattr(error, "failures", {}).items()
            scratch.send(Reply(deaths=tuple(Death(rank, f.exitcode) for rank, f in failures)))
        elif kind.__name__ != "SignalException":
            original(kind, error, traceback)

    sys.excepthook = hook
