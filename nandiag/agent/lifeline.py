"""Tie a child process to the command: read its request, and end when the command says or dies."""

from __future__ import annotations

import _thread
import contextlib
import os
import shutil
import signal
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from nandiag import debugging, files, processes
from nandiag.agent import cleanup
from nandiag.errors import UsageError
from nandiag.protocol import DEBUG_VARIABLE, Reply, Request, Scratch


def connect(folder: str) -> tuple[Request, Scratch]:
    """Read the command's request, and start the log if the command has one."""
    scratch = Scratch(Path(folder))
    request = scratch.read_request()
    if os.environ.get(DEBUG_VARIABLE):
        debugging.start_log()
    return request, scratch


def hold_lifeline(scratch: Scratch, staging: str | None = None) -> None:
    """Start a thread that kills this process and removes its files if the command dies."""

    def wait() -> None:
        with contextlib.suppress(FileNotFoundError), scratch.lifeline.open() as lifeline:
            files.lock(lifeline.fileno(), shared=True)
        processes.kill(processes.with_helpers([os.getpid()])[1:])
        if staging:
            files.remove_staged(staging)
        shutil.rmtree(scratch.folder, ignore_errors=True)
        os.kill(os.getpid(), signal.SIGKILL)

    _thread.start_new_thread(wait, ())  # Unlisted: some scripts join every thread they can find.


def leave(scratch: Scratch) -> NoReturn:
    """Flush, and ask the command to end all processes at once, so none reacts to this one's end."""
    cleanup.flush_files()
    cleanup.release_worker_files()
    for _ in range(100):  # More than once, in case the folder is being made anew.
        with contextlib.suppress(OSError):
            scratch.done.touch()
        time.sleep(0.1)
    os.kill(os.getpid(), signal.SIGKILL)
    raise AssertionError("unreachable")


def refuse(scratch: Scratch, reason: str) -> NoReturn:
    """End the run with a usage error."""
    scratch.send(Reply(usage_error=reason))
    leave(scratch)


@contextlib.contextmanager
def answering_for_errors(scratch: Scratch) -> Iterator[None]:
    """End the run if the block raises: with a usage error, or else as a bug in nandiag."""
    try:
        yield
    except UsageError as error:
        refuse(scratch, str(error))
    except Exception:
        scratch.send(Reply(bug=traceback.format_exc()))
        leave(scratch)
