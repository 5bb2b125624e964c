"""Wait for the script to import torch, since it may first set variables that torch reads."""

from __future__ import annotations

import atexit
import os
import sys
import time
from typing import Any

from nandiag import frames
from nandiag.agent.importing import after_import
from nandiag.agent.lifeline import connect, hold_lifeline, leave
from nandiag.compat import required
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


def start() -> None:
    """Runs as Python starts, in the script's process and in each that it spawns."""
    try:
        request, scratch = connect(os.environ[JOB_VARIABLE])
    except OSError:  # A process that outlived the command, or one that it started.
        return
    assert isinstance(request, ScriptRequest)
    is_launcher = request.launch.nproc is not None and "TORCHELASTIC_RUN_ID" not in os.environ
    pid = str(os.getpid())
    is_script = not is_launcher and os.environ.setdefault(OWNER_VARIABLE, pid) == pid
    if is_launcher or is_script:
        hold_lifeline(scratch, request.staging)
    if is_launcher:
        _report_deaths(scratch)
        return

    def end_without_torch() -> None:
        error = getattr(sys, "last_value", None)
        if is_script and isinstance(error, Exception) and pid == str(os.getpid()):
            diagnosis = died_before_torch(frames.describe(error))
            scratch.send(Reply((Answer(diagnosis, explains_exit=True, time=time.time()),)))

    def attach() -> None:
        atexit.unregister(end_without_torch)
        if _torch_is_usable(scratch, must_be=is_script):
            from nandiag.agent.agent import Agent

            Agent(request, scratch).attach(is_script)

    atexit.register(end_without_torch)
    after_import("torch", attach)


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
        scratch.send(Reply(usage_error=reason))
        leave(scratch)
    return reason is None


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
