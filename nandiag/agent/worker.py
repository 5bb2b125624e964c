"""The process for work that needs torch but no script: a replay, a scan or a device check."""

from __future__ import annotations

import contextlib
import os
import pdb
import resource
import sys
import traceback
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import track

from nandiag import devices, saved
from nandiag.diagnosis import Diagnosis
from nandiag.engine import replaying
from nandiag.errors import UsageError
from nandiag.protocol import Answer, CheckRequest, Launch, ReplayRequest, Reply, Restore, Scratch
from nandiag.render.wording import say_at_once
from nandiag.tape import checkpoint, samples
from nandiag.tape.checkpoint import Checkpoint
from nandiag.tape.guard import peak_bytes

_HEADROOM = 4 << 30


def _work(request: CheckRequest | ReplayRequest) -> Reply:
    if request.device:
        devices.resolve(request.device)
    if isinstance(request, ReplayRequest):
        return _replay(request)
    return _check_checkpoint(request.restore) if request.restore else Reply()


def _check_checkpoint(restore: Restore) -> Reply:
    path = Path(restore.checkpoint)
    if is_a_job := bool(saved.checkpoints_of(path)):
        path = _last_clean(path, restore.trust_pickle)
    file = saved.open_saved(path, trust=restore.trust_pickle)
    if checkpoint.is_ours(file.content):
        stored = checkpoint.read(file.content, path)
        if stored.is_small:
            raise UsageError(
                f"{path} was captured with --capture small, so it has no state to run a script on. "
                "Test the fix with `nandiag run`."
            )
        return Reply(recorded_launch=stored.launch)
    step = (
        saved.step_of(path, file.inventory.step, Path(restore.checkpoint) if is_a_job else None)
        or 0
    )
    runs_up = step > 0 and not (restore.skip_ahead or file.resumed_by)
    restore = replace(restore, checkpoint=str(path), step=step, runs_up=runs_up)
    return Reply(restore=replace(restore, is_far=is_a_job or runs_up))


def _scan_job(folder: Path, trust: bool) -> Diagnosis:
    console = Console(stderr=True)
    bar = partial(track, description="Scanning", console=console, transient=True)
    return saved.scan_job(folder, trust, bar if console.is_terminal else iter)


def _last_clean(folder: Path, trust: bool) -> Path:
    scan = _scan_job(folder, trust).scan
    if scan is None or scan.last_clean is None:
        raise UsageError(
            f"{folder} has no clean checkpoint from before the fault. "
            "Run the script from its start under `nandiag watch`."
        )
    return Path(scan.last_clean)


def _replay(request: ReplayRequest) -> Reply:
    path = Path(request.checkpoint)
    if saved.checkpoints_of(path):
        _refuse_flags(path, {"--dtype": request.dtype, "--pdb": request.pdb})
        return Reply((Answer(_scan_job(path, request.trust_pickle)),), recorded_launch=Launch())
    file = saved.open_saved(path, trust=request.trust_pickle, whole=True)
    if not checkpoint.is_ours(file.content):
        _refuse_flags(path, {"--dtype": request.dtype, "--pdb": request.pdb})
        return Reply((Answer(saved.scan(file)),), recorded_launch=Launch())
    stored = checkpoint.read(file.content, path)
    _cap_memory(stored, request.device)
    diagnosis = replaying.replay(stored, request.device, request.dtype, say_at_once)
    has_origin = diagnosis.fault and diagnosis.fault.origin
    if request.pdb and has_origin:
        _debug(stored, request.device)
    launch = None if stored.is_small else stored.launch
    sample = samples.describe(stored.snapshot, diagnosis.fault)
    return Reply((Answer(diagnosis),), recorded_launch=launch, sample=sample)


def _refuse_flags(path: Path, flags: dict[str, object]) -> None:
    for flag, value in flags.items():
        if value:
            raise UsageError(
                f"{flag} needs a checkpoint that nandiag wrote, and {path} is not one."
            )


def _cap_memory(stored: Checkpoint, device: str | None) -> None:
    """Limit this process's memory, so that an op that asks for too much fails, not the machine."""
    if stored.tape is None or sys.platform != "linux":
        return
    if replaying.choose_device(stored.tape, device)[0].type == "cpu":
        in_use = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        wanted = (
            in_use + _HEADROOM + (os.cpu_count() or 1) * (128 << 20) + 32 * peak_bytes(stored.tape)
        )
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if soft == resource.RLIM_INFINITY or wanted < soft:
            resource.setrlimit(resource.RLIMIT_DATA, (wanted, hard))


def _debug(stored: Checkpoint, device: str | None) -> None:
    event, operands = replaying.operands_of(stored, device)
    scope: dict[str, Any] = {"torch": torch, **operands}
    place = f" at {event.file}:{event.line}" if event.file else ""
    heading = f"{event.op or event.tensor}{place}. In scope: {', '.join(operands)}."
    print(heading.encode("unicode_escape").decode())
    with contextlib.suppress(SystemExit):
        pdb.Pdb().run(compile("pass", "<culprit>", "exec"), scope)
    print()  # Piped commands leave the prompt's line open.


def answer(request: CheckRequest | ReplayRequest, scratch: Scratch) -> None:
    try:
        reply = _work(request)
    except UsageError as error:
        reply = Reply(usage_error=str(error))
    except KeyboardInterrupt:
        return
    except Exception:
        reply = Reply(bug=traceback.format_exc())
    scratch.send(reply)
    with contextlib.suppress(OSError, AttributeError):  # Closed, or never open.
        sys.stdout.flush()
    scratch.done.touch()
