"""`nandiag replay`: run a stored step again or scan a checkpoint, alone or under a script."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from nandiag.cli import backup, checks, delivery
from nandiag.cli.delivery import Reports
from nandiag.cli.launching import launch_worker
from nandiag.cli.options import Options
from nandiag.cli.run import Notes, follow_script, script_request
from nandiag.cli.signals import Signals
from nandiag.diagnosis import Diagnosis
from nandiag.errors import UsageError
from nandiag.journal import Journal
from nandiag.protocol import CheckRequest, Launch, Outcome, ReplayRequest, Restore
from nandiag.verdict import merging

_SAVED_BY_SCRIPT = "saved-by-script"


def replay(checkpoint: str, options: Options, trust_pickle: bool) -> int:
    if not Path(checkpoint).exists():
        raise UsageError(f"No such checkpoint: {checkpoint}")
    command = _under_script if options.script or options.module or options.exec else _alone
    return command(checkpoint, options, trust_pickle)


def _alone(checkpoint: str, options: Options, trust_pickle: bool) -> int:
    if options.skip_ahead or options.nproc:
        raise UsageError(f"{'--nproc' if options.nproc else '--skip-ahead'} needs --script.")
    out = _prepare_outputs(Path(checkpoint), options)
    request = ReplayRequest(checkpoint, trust_pickle, options.device, options.dtype, options.pdb)
    outcome = launch_worker(request, Signals())
    diagnosis = _verdict(outcome, checkpoint)
    recorded = outcome.replies[0].recorded_launch if outcome.replies else Launch()
    words = _next_command(diagnosis, options, recorded, trust_pickle)
    return Reports(options, out).deliver(delivery.with_next_command(diagnosis, words))


def _under_script(checkpoint: str, options: Options, trust_pickle: bool) -> int:
    checks.check_script(options)
    if options.dtype or options.pdb:
        raise UsageError("--dtype and --pdb work on the tape, so they can't be used with --script.")
    out, signals = _prepare_outputs(Path(checkpoint), options), Signals()
    restore = Restore(checkpoint, options.skip_ahead, trust_pickle)
    outcome = launch_worker(CheckRequest(options.device, restore), signals)
    if outcome.interrupted:
        return Reports(options, out).deliver(_verdict(outcome, checkpoint))
    recorded = outcome.replies[0].recorded_launch if outcome.replies else None
    recorded_args = recorded.args if recorded else None
    options = replace(options, args=recorded_args if options.args is None else options.args)
    with backup.backed_up(Path(checkpoint)) as kept:
        journal = Journal.in_folder(Path.cwd() if os.access(".", os.W_OK) else kept.copy.parent)

        def put_back(notes: Notes) -> Notes:
            own = kept.put_back()
            others = journal.roll_back(out / _SAVED_BY_SCRIPT, Path(checkpoint))
            return (*own, *others, *map(kept.as_named, notes))

        restore = replace(restore, checkpoint=str(kept.copy))
        request = script_request("replay", options)
        launch = replace(request.launch, is_seeded=bool(recorded and recorded.is_seeded))
        request = replace(request, launch=launch, restore=restore, journal=str(journal.folder))
        try:
            return follow_script(request, signals, options, out, afterwards=put_back)
        finally:
            put_back(())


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
    diagnosis: Diagnosis, options: Options, recorded: Launch | None, trust_pickle: bool
) -> list[object]:
    if recorded is None or not (diagnosis.scan or diagnosis.fault):
        return []
    words: list[object] = ["replay", diagnosis.target]
    if recorded.command:
        words += ["--exec"]
    elif recorded.module:
        words += ["-m", recorded.module]
    else:
        words += ["--script", recorded.script or "train.py"]
    words += ["--device", options.device] if options.device else []
    words += ["--trust-pickle"] if trust_pickle else []
    words += ["--steps", 20] if diagnosis.scan else []
    return [*words, "--", *recorded.command] if recorded.command else words
