"""`nandiag run` and `nandiag watch`: start a script, and deliver the verdict on it."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Literal

from nandiag import files
from nandiag.cli import checks, delivery
from nandiag.cli.launching import launch_script, launch_worker
from nandiag.cli.options import Options
from nandiag.cli.signals import Signals
from nandiag.diagnosis import EXIT_CODES, Diagnosis
from nandiag.errors import UsageError
from nandiag.protocol import CheckRequest, Launch, ScriptRequest
from nandiag.verdict import merging

Notes = tuple[str, ...]


def run(command: Literal["run", "watch"], options: Options, config: Path | None) -> int:
    checks.check_script(options)
    checks.check_outputs(options, config)
    is_rank = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    if is_rank and options.nproc:
        raise UsageError("Under torchrun, leave out --nproc: the launcher has started the ranks.")
    checks.remove_stale_reports(options)
    signals = Signals()
    needs_check = options.device not in (None, "cpu")
    if needs_check and launch_worker(CheckRequest(options.device), signals).interrupted:
        return EXIT_CODES["interrupted"]
    launch = Launch(options.script, options.module, options.args, options.nproc, is_rank)
    request = ScriptRequest(
        command, os.getcwd(), launch, options.steps, options.device, options.ignore
    )
    return follow_script(request, signals, options, Path(options.out), config)


def follow_script(
    request: ScriptRequest,
    signals: Signals,
    options: Options,
    out: Path,
    config: Path | None = None,
    afterwards: Callable[[Notes], Notes] = lambda notes: notes,
) -> int:
    """Returns the exit code. `afterwards` runs once the script has ended, and may add notes."""
    staging, launch = files.staging_prefix(out), request.launch
    rank = os.environ["RANK"] if launch.is_rank else None
    try:
        outcome = launch_script(replace(request, staging=staging), signals)
        who = "The script" if rank is None else f"Rank {rank}"
        diagnosis, speaker = merging.merge(outcome, who, launch.is_rank)
        target, notes = launch.script or launch.module, afterwards(diagnosis.notes)
        diagnosis = replace(diagnosis, command=request.command, target=target, notes=notes)
        if rank is not None and not merging.is_our_turn(outcome, speaker, rank):
            return delivery.stay_quiet(diagnosis)
        staged = speaker.staged if speaker and diagnosis.fault else None
        if staged:
            diagnosis = replace(diagnosis, checkpoint=str(out / files.CHECKPOINT))
        words = _next_command(diagnosis, request, config)
        return delivery.deliver(delivery.with_next_command(diagnosis, words), options, out, staged)
    finally:
        files.remove_staged(staging)


def _next_command(
    diagnosis: Diagnosis, request: ScriptRequest, config: Path | None
) -> list[object]:
    fault, launch = diagnosis.fault, request.launch
    if fault is None or fault.origin:
        return ["replay", diagnosis.checkpoint] if diagnosis.checkpoint else []
    flags = {
        "--steps": fault.step + 1,
        "--device": request.device,
        "--nproc": launch.nproc,
        "--config": config,
    }
    words: list[object] = ["run", "-m", launch.module] if launch.module else ["run", launch.script]
    words += [word for flag, value in flags.items() if value for word in (flag, value)]
    return [*words, "--", *launch.args] if launch.args else words
