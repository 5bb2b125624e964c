"""`nandiag replay`: run a stored step again or scan a checkpoint, alone or under a script."""

from __future__ import annotations

import re
import sys
from dataclasses import replace
from pathlib import Path

from nandiag import redaction, words
from nandiag.cli import checks, delivery
from nandiag.cli.delivery import Reports
from nandiag.cli.keeping import KeptFiles
from nandiag.cli.launching import launch_worker
from nandiag.cli.options import Options
from nandiag.cli.run import Notes, command_to_test, follow_script, script_request
from nandiag.cli.signals import Signals
from nandiag.diagnosis import Diagnosis, with_notes
from nandiag.errors import UsageError
from nandiag.protocol import (
    CheckRequest,
    Launch,
    Outcome,
    ReplayRequest,
    Reply,
    Restore,
    ScriptRequest,
)
from nandiag.render.wording import printable
from nandiag.verdict import merging

_TRAINS = re.compile(r"\.(backward|fit|train)\(")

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
    sample = outcome.replies[0].sample if outcome.replies and options.verbose else ()
    diagnosis = delivery.with_next_command(diagnosis, command)
    return Reports(options, out).deliver(diagnosis, sample=sample)


def _under_script(checkpoint: str, options: Options, trust_pickle: bool) -> int:
    checks.check_script(options)
    if options.dtype or options.pdb:
        raise UsageError("--dtype and --pdb work on the tape, so they can't be used with --script.")
    out, signals = _prepare_outputs(Path(checkpoint), options), Signals()
    restore = Restore(checkpoint, options.skip_ahead, trust_pickle)
    outcome = launch_worker(CheckRequest(options.device, restore), signals)
    if outcome.interrupted:
        return Reports(options, out).deliver(_verdict(outcome, checkpoint))
    reply = next(iter(outcome.replies), Reply())
    recorded, restore = reply.recorded_launch, reply.restore or restore
    args, missing = _arguments(options.args, recorded.args if recorded else None)
    options = replace(options, args=args)
    request = script_request("replay", options)
    launch = replace(request.launch, is_seeded=bool(recorded and recorded.is_seeded))
    request = replace(request, launch=launch, restore=restore)
    reminders: Notes = ()
    if missing:
        reminders = (_give_again(missing, "The script runs without. Give them again"),)
    if Path(restore.checkpoint) != Path(checkpoint):
        reminders += (f"The last clean checkpoint is {restore.checkpoint}.",)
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
    scan = diagnosis.scan
    is_dead_end = scan and (diagnosis.fault or scan.checkpoints) and not scan.last_clean
    if diagnosis.scan:
        recorded = Launch(_script_that_wrote(Path(diagnosis.target or "")))
        if is_dead_end or not recorded.script:
            return []
    command = command_to_test(diagnosis.target, recorded, options.device)
    more = ["--trust-pickle"] if trust_pickle else []
    more += ["--steps", "20"] if diagnosis.scan and not diagnosis.scan.checkpoints else []
    return [*command[:2], *more, *command[2:]] if recorded.command else [*command, *more]


def _script_that_wrote(checkpoint: Path) -> str | None:
    """The script in this folder that it must have come from, if there is no doubt."""
    scripts = {
        path.name: path.read_text(errors="replace")
        for path in Path().glob("*.py")
        if path.is_file()
    }
    training = [name for name, text in scripts.items() if _TRAINS.search(text)]
    naming = [
        name for name in training if checkpoint.parts and checkpoint.parts[0] in scripts[name]
    ]
    usual = [name for name in scripts if name == "train.py"]
    return next((found[0] for found in (naming, usual, training) if len(found) == 1), None)
