"""What each command does: check its input, run a child, and deliver the verdict."""

from __future__ import annotations

import os
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from typing import Literal

from nandiag import files
from nandiag.cli import backup, checks, delivery, merging
from nandiag.cli.launching import launch_script, launch_worker
from nandiag.cli.options import Options
from nandiag.cli.signals import Signals
from nandiag.diagnosis import EXIT_CODES, Diagnosis
from nandiag.errors import UsageError
from nandiag.protocol import Job


def run(command: Literal["run", "watch"], options: Options, config: Path | None) -> int:
    checks.check_script(options)
    checks.check_outputs(options, config)
    launched = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    if launched and options.nproc:
        raise UsageError("Under torchrun, leave out --nproc: the launcher has started the ranks.")
    checks.remove_stale_reports(options)
    job = replace(_job(command, options), launched=launched)
    signals = Signals()
    if options.device not in (None, "cpu"):
        outcome = launch_worker(job, signals)
        merging.raise_errors(outcome)
        if outcome.interrupted:
            return EXIT_CODES["interrupted"]
    return _run_script(job, signals, options, Path(options.out), config)


def replay(checkpoint: str, options: Options, trust_pickle: bool) -> int:
    options = replace(options, script=options.script or None, module=None, nproc=None)
    path = Path(checkpoint)
    if not path.exists():
        raise UsageError(f"No such checkpoint: {checkpoint}")
    if options.script:
        checks.check_script(options)
    if options.skip_ahead and not options.script:
        raise UsageError("--skip-ahead needs --script.")
    if options.script and (options.dtype or options.pdb):
        raise UsageError("--dtype and --pdb work on the tape, so they can't be used with --script.")
    checks.check_outputs(options, path)
    checks.remove_stale_reports(options)
    out = Path(options.out)
    if out.resolve() in (path.resolve().parent, path.resolve()):
        out /= "replay"  # The fault being replayed keeps its place and its name.
    job = replace(_job("replay", options), checkpoint=checkpoint, trust_pickle=trust_pickle)
    signals = Signals()
    outcome = launch_worker(job, signals)
    merging.raise_errors(outcome)
    if not options.script or outcome.interrupted:
        diagnosis, _ = merging.verdict(outcome, job)
        diagnosis = replace(diagnosis, command="replay", target=checkpoint)
        recorded = outcome.replies[0].recorded_script if outcome.replies else None
        words = _after_replay(diagnosis, options, recorded, trust_pickle)
        return delivery.deliver(_with_next(diagnosis, words), options, out, None)
    if options.args is None and outcome.replies:
        job = replace(job, args=outcome.replies[0].recorded_args)
    with backup.backed_up(path) as kept:
        job = replace(job, checkpoint=str(kept.copy))
        return _run_script(job, signals, options, out, None, kept)


def _job(command: Literal["run", "watch", "replay"], options: Options) -> Job:
    shared = {name: value for name, value in vars(options).items() if name in vars(Job())}
    return Job(command, os.getcwd(), **shared)


def _run_script(
    job: Job,
    signals: Signals,
    options: Options,
    out: Path,
    config: Path | None,
    kept: backup.CheckpointBackup | None = None,
) -> int:
    job = replace(job, staging=files.staging_prefix(out))
    assert job.staging
    try:
        outcome = launch_script(job, signals)
        merging.raise_errors(outcome)
        diagnosis, speaker = merging.verdict(outcome, job)
        notes = diagnosis.notes
        if kept:
            notes = (*kept.put_back(), *map(kept.as_named, notes))
        target = job.script or job.module
        diagnosis = replace(diagnosis, command=job.command, target=target, notes=notes)
        if job.launched and not merging.is_our_turn(outcome, speaker):
            return delivery.stay_quiet(diagnosis)
        staged = speaker.staged if speaker and diagnosis.fault else None
        if staged:
            diagnosis = replace(diagnosis, checkpoint=str(out / files.CHECKPOINT))
        return delivery.deliver(
            _with_next(diagnosis, _after_script(diagnosis, job, config)), options, out, staged
        )
    finally:
        files.remove_staged(job.staging)


def _after_replay(
    diagnosis: Diagnosis, options: Options, script: str | None, trust_pickle: bool
) -> list[object]:
    words: list[object] = ["replay", diagnosis.target, "--script", script or "train.py"]
    words += ["--device", options.device] if options.device else []
    words += ["--trust-pickle"] if trust_pickle else []
    return [*words, "--steps", 20] if diagnosis.scan else words if diagnosis.fault else []


def _after_script(diagnosis: Diagnosis, job: Job, config: Path | None) -> list[object]:
    fault = diagnosis.fault
    if fault is None or fault.origin:
        return ["replay", diagnosis.checkpoint] if diagnosis.checkpoint else []
    flags = {
        "--steps": fault.step + 1,
        "--device": job.device,
        "--nproc": job.nproc,
        "--config": config,
    }
    words: list[object] = ["run", "-m", job.module] if job.module else ["run", job.script]
    words += [word for flag, value in flags.items() if value for word in (flag, value)]
    return [*words, "--", *job.args] if job.args else words


def _with_next(diagnosis: Diagnosis, words: list[object]) -> Diagnosis:
    """The last line of a report is the command to run next."""
    if not words:
        return diagnosis
    program = "python -m nandiag" if sys.argv[0].endswith("__main__.py") else "nandiag"
    return replace(diagnosis, next_command=f"{program} {shlex.join(map(str, words))}")
