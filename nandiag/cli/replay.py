"""`nandiag replay`: run a stored step again or scan a checkpoint, alone or under a script."""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path

from nandiag import redaction, words
from nandiag.cli import checks, delivery
from nandiag.cli.delivery import Reports
from nandiag.cli.keeping import KeptFiles
from nandiag.cli.launching import launch_worker
from nandiag.cli.options import Options
from nandiag.cli.run import Notes, follow_script, script_request
from nandiag.cli.signals import Signals
from nandiag.diagnosis import Diagnosis, with_notes
from nandiag.errors import UsageError
from nandiag.protocol import CheckRequest, Launch, Outcome, ReplayRequest, Restore, ScriptRequest
from nandiag.render.wording import printable
from nandiag.verdict import merging

Args = tuple[str, ...] | None


def replay(checkpoint: str, options: Options, trust_pickle: bool) -> int:
    if not Path(checkpoint).exists():
        raise UsageError(f"No such checkpoint: {checkpoint}")
    has_script = options.script or options.module or options.exec
    command = _under_script if has_script else _alone
    return command(checkpoint, options, trust_pickle)


def _alone(checkpoint: str, options: Options, trust_pickle: bool) -> int:
    if options.skip_ahead or options.nproc:
        raise UsageError(f"{'--nproc' if options.nproc else '--skip-ahead'} needs --script.")
    out = _prepare_outputs(Path(checkpoint), options)
    request = ReplayRequest(checkpoint, trust_pickle, options.device, options.dtype, options.pdb)
    outcome = launch_worker(request, Signals())
    diagnosis = _verdict(outcome, checkpoint)
    recorded = outcome.replies[0].recorded_launch if outcome.replies else Launch()
    hidden = redaction.hidden_names(recorded.args or ()) if recorded else []
    if hidden:
        diagnosis = with_notes(diagnosis, _give_again(hidden, "With --script, give them again"))
    command = _next_command(diagnosis, options, recorded, trust_pickle)
    return Reports(options, out).deliver(delivery.with_next_command(diagnosis, command))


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
    args, missing = _arguments(options.args, recorded.args if recorded else None)
    options = replace(options, args=args)
    request = script_request("replay", options)
    launch = replace(request.launch, is_seeded=bool(recorded and recorded.is_seeded))
    request = replace(request, launch=launch, restore=restore)
    reminders: Notes = ()
    if missing:
        reminders = (_give_again(missing, "The script runs without. Give them again"),)
        _say(reminders)
    return _test_with_files_kept(request, signals, options, out, reminders)


def _test_with_files_kept(
    request: ScriptRequest, signals: Signals, options: Options, out: Path, reminders: Notes
) -> int:
    """Run the script, and put its files back however that ends. Returns the exit code."""
    assert request.restore
    kept = KeptFiles(Path(request.restore.checkpoint), out, request.launch)
    restore = replace(request.restore, checkpoint=str(kept.copy))
    request = replace(request, restore=restore, journal=str(kept.journal.folder))

    def put_back(notes: Notes) -> Notes:
        about_files = kept.put_back()
        if request.launch.is_rank:  # The report may be another rank's.
            _say(about_files)
        return (*about_files, *reminders, *map(kept.as_named, notes))

    try:
        return follow_script(request, signals, options, out, afterwards=put_back)
    except UsageError as error:
        raise UsageError("\n".join([kept.as_named(str(error)), *kept.put_back()])) from None
    finally:
        _say(kept.put_back())


def _arguments(given: Args, recorded: Args) -> tuple[Args, list[str]]:
    """The script's arguments, and the names of the secret ones that it has to do without."""
    if recorded is None:
        return given, []
    if given is not None and not redaction.are_only_secrets(given, recorded):
        return given, []
    args = redaction.give_again(recorded, given or ())
    supplied = redaction.hidden_names(redaction.hide(given or ()))
    return args, [name for name in redaction.hidden_names(recorded) if name not in supplied]


def _give_again(names: list[str], advice: str) -> str:
    return (
        f"The checkpoint keeps no secrets, so it lacks {words.listing(names)}. {advice} after --. "
        "If you give nothing else there, the other arguments stay as recorded."
    )


def _say(notes: Notes) -> None:
    for note in notes:
        print(f"nandiag: {printable(note)}", file=sys.stderr, flush=True)


def _prepare_outputs(checkpoint: Path, options: Options) -> Path:
    """Check the outputs. Returns a folder for a new fault that leaves the replayed one in place."""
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
    command: list[object] = ["replay", diagnosis.target]
    if recorded.command:
        command += ["--exec"]
    elif recorded.module:
        command += ["-m", recorded.module]
    else:
        command += ["--script", recorded.script or "train.py"]
    command += ["--device", options.device] if options.device else []
    command += ["--trust-pickle"] if trust_pickle else []
    command += ["--steps", 20] if diagnosis.scan else []
    return [*command, "--", *redaction.outline(recorded.command)] if recorded.command else command
