"""What Python would have done on its way out, for a script that is killed instead."""

from __future__ import annotations

import gc
import io
import logging
import sys

from nandiag.debugging import swallowing

log = logging.getLogger(__name__)

# Workers' queues leave semaphores in /dev/shm, and their sockets a temporary folder.
_OUTLIVE_US = ("SemLock._cleanup", "_remove_temp_dir")


def flush_files() -> None:
    """What the script has written to its logs must not die with it in a buffer."""
    logs = [thing for thing in gc.get_objects() if type(thing) is io.TextIOWrapper]
    for stream in (sys.stdout, sys.stderr, *logs):
        with swallowing(log, "flushing a file"):  # Closed, or on a full disk.
            if stream in (sys.stdout, sys.stderr) or stream.writable():
                stream.flush()


def release_worker_files() -> None:
    util = sys.modules.get("multiprocessing.util")
    for finalizer in list(getattr(util, "_finalizer_registry", {}).values()):
        if getattr(finalizer._callback, "__qualname__", "") in _OUTLIVE_US:
            with swallowing(log, "removing a worker's file"):
                finalizer()
