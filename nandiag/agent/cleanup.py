"""What Python would have done on its way out, for a script that is killed instead."""

from __future__ import annotations

import gc
import io
import logging
import sys
import threading
from typing import Any

from nandiag.debugging import swallowing

log = logging.getLogger(__name__)

_LONGEST_FLUSH = 30.0  # Seconds.
# From the outside in. A compressed file or an archive can be read only once it is closed.
_WRITERS = (
    ("flush", "torch.utils.tensorboard.writer.SummaryWriter tensorboardX.writer.SummaryWriter"),
    ("flush", "io.TextIOWrapper"),
    ("close", "zipfile.ZipFile tarfile.TarFile"),
    ("close", "gzip.GzipFile bz2.BZ2File lzma.LZMAFile"),
    ("flush", "io.BufferedWriter io.BufferedRandom"),
)
# Workers' queues leave semaphores in /dev/shm, and their sockets a temporary folder.
_OUTLIVE_US = ("SemLock._cleanup", "_remove_temp_dir")


def flush_files() -> None:
    """Flush the script's open files, so that its logs do not die with it in a buffer."""
    flusher = threading.Thread(target=_flush_all, daemon=True)
    try:
        flusher.start()  # A thread that is stuck may hold a file's lock.
    except RuntimeError:  # Python is shutting down.
        _flush_all()
        return
    flusher.join(_LONGEST_FLUSH)


def _flush_all() -> None:
    everything = gc.get_objects()
    kinds = set(map(type, everything))
    _finish("flush", [sys.stdout, sys.stderr])
    _finish("shutdown", [logging])
    for method, classes in _WRITERS:
        wanted = {kind for kind in kinds if issubclass(kind, _imported(classes))}
        _finish(method, [thing for thing in everything if type(thing) in wanted])


def _imported(classes: str) -> tuple[type, ...]:
    paths = (name.rpartition(".") for name in classes.split())
    return tuple(getattr(sys.modules[m], name) for m, _, name in paths if m in sys.modules)


def _finish(method: str, writers: list[Any]) -> None:
    for writer in writers:
        with swallowing(log, "flushing a file"):  # Closed, or on a full disk.
            if not isinstance(writer, io.IOBase) or writer.writable():
                getattr(writer, method)()


def release_worker_files() -> None:
    util = sys.modules.get("multiprocessing.util")
    for finalizer in list(getattr(util, "_finalizer_registry", {}).values()):
        if getattr(finalizer._callback, "__qualname__", "") in _OUTLIVE_US:
            with swallowing(log, "removing a worker's file"):
                finalizer()
