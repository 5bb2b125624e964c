"""`nandiag replay`: run a stored step again or scan a checkpoint, alone or under a script."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from nandiag.cli import backup, checks, delivery
from nandiag.cli.launching import launch_worker
from nandiag.cli.options import Options
from nandiag.cli.run import Notes, follow_script
from nandiag.cli.signals import Signals
from nandiag.diagnosis import Diagnosis
from nandiag.errors import UsageError
from nandiag.protocol import CheckRequest, Launch, Outcome, ReplayRequest, Restore, ScriptRequest
from nandiag.verdict import merging


def replay(checkpoint: str, options: Options, trust_pickle: bool) -> int:
    options = replace(options, script=options.script or None, module=None, nproc=None)
    if not Path(checkpoint).exists():
        raise UsageError(f"No such checkpoint: {checkpoint}")
    command = _under_script if options.script else _alone
    return command(checkpoint, options, trust_pickle)


def _alone(checkpoint: str, options: Options, trust_pickle: bool) -> int:
    if options.skip_ahead:
        raise UsageError("--skip-ahead needs --script.")
    out = _prepare_outputs(Path(checkpoint), options)
    request = ReplayRequest(checkpoint, trust_pickle, options.device, options.dtype, options.pdb)
    outcome = launch_worker(request, Signals())
    diagnosis = _verdict(outcome, checkpoint)
    recorded = outcome.replies[0].recorded_script if outcome.replies else None
    words = _next_command(diagnosis, options, recorded, trust_pickle)
    return delivery.deliver(delivery.with_next_command(diagnosis, words), options, out, None)


def _under_script(checkpoint: str, options: Options, trust_pickle: bool) -> int:
    checks.check_script(options)
    if options.dtype or options.pdb:
        raise UsageError("--dtype and --pdb work on the tape, so they can't be used with --script.")
    out, signals = _prepare_outputs(Path(checkpoint), options), Signals()
    restore = Restore(checkpoint, options.skip_ahead, trust_pickle)
    outcome = launch_worker(CheckRequest(options.device, restore), signals)
    if outcome.interrupted:
        return delivery.deliver(_verdict(outcome, checkpoint), options, out, None)
    recorded_args = outcome.replies[0].recorded_args if outcome.replies else None
    launch = Launch(options.script, args=recorded_args if options.args is None else options.args)
    with backup.backed_up(Path(checkpoint)) as kept:

        def put_back(notes: Notes) -> Notes:
            return (*kept.put_back(), *map(kept.as_named, notes))

        request = ScriptRequest(
            "replay",
            os.getcwd(),
            launch,
            options.steps,
            options.device,
            options.ignore,
            restore=replace(restore, checkpoint=str(kept.copy)),
        )
        return follow_script(request, signals, options, out, afterwards=put_back)


def _prepare_outputs(checkpoint: Path, options: Options) -> Path:
    """Returns the folder for a new fault. The one being replayed keeps its place and its name."""
    checks.check_outputs(options, checkpoint)
    checks.remove_stale_reports(options)
    out = Path(options.out)
    is_taken = out.resolve() in (checkpoint.resolve().parent, checkpoint.resolve())
    return out / "replay" if is_taken else out


def _verdict(outcome: Outcome, checkpoint: str) -> Diagnosis:
    diagnosis, _ = merging.merge(outcome, "The replay")
    return replace(diagnosis, command="replay", target=checkpoint)


def _next_command(
    diagnosis: Diagnosis, options: Options, script: str | None, trust_pickle: bool
) -> list[object]:
    words: list[object] = ["replay", diagnosis.target, "--script", script or "train.py"]
    words += ["--device", options.device] if options.device else []
    words += ["--trust-pickle"] if trust_pickle else []
    return [*words, "--steps", 20] if diagnosis.scan else words if diagnosis.fault else []
