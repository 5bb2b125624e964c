"""Wait for the script to import torch, since it may first set variables that torch reads."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import fcntl
import importlib.util
import os
import shutil
import sys
import time
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from nandiag import debugging, files, frames, processes
from nandiag.protocol import (
    DEBUG_VARIABLE,
    JOB_VARIABLE,
    OWNER_VARIABLE,
    Answer,
    Death,
    Reply,
    Request,
    Scratch,
    ScriptRequest,
)
from nandiag.verdict.run import died_before_torch


def connect(folder: str) -> tuple[Request, Scratch]:
    """Read the command's request, and start the log if the command has one."""
    scratch = Scratch(Path(folder))
    request = scratch.read_request()
    if os.environ.get(DEBUG_VARIABLE):
        debugging.start_log()
    return request, scratch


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
        from nandiag.agent.agent import Agent

        atexit.unregister(end_without_torch)
        Agent(request, scratch).attach(is_script)

    atexit.register(end_without_torch)
    if "torch" in sys.modules:  # A .pth file or the user's sitecustomize was quicker.
        attach()
    else:
        sys.meta_path.insert(0, _AfterImport("torch", attach))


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


def hold_lifeline(scratch: Scratch, staging: str | None = None) -> None:
    """If the command is killed, nothing of ours is left running or lying about."""

    def wait() -> None:
        with contextlib.suppress(FileNotFoundError), scratch.lifeline.open() as lifeline:
            fcntl.flock(lifeline, fcntl.LOCK_SH)
        processes.kill_descendants()
        if staging:
            files.remove_staged(staging)
        shutil.rmtree(scratch.folder, ignore_errors=True)
        os.kill(os.getpid(), 9)

    _thread.start_new_thread(wait, ())  # Unlisted: some scripts join every thread they can find.


class _AfterImport:
    """A finder that lets the real ones find a module, and acts once it has been run."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action = name, action
        self._searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        run = loader.exec_module

        def run_then_act(module: Any) -> None:
            del loader.exec_module
            run(module)
            sys.meta_path.remove(self)
            self._action()

        loader.exec_module = run_then_act
        return spec
