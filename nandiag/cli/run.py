"""`nandiag run` and `nandiag watch`: start a script, and deliver the verdict on it."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Literal

from nandiag import files, redaction
from nandiag.cli import checks, delivery
from nandiag.cli.delivery import Reports
from nandiag.cli.launching import launch_script, launch_worker
from nandiag.cli.options import Options
from nandiag.cli.signals import Signals
from nandiag.diagnosis import EXIT_CODES, Command, Diagnosis
from nandiag.errors import UsageError
from nandiag.protocol import CheckRequest, Launch, Reply, ScriptRequest
from nandiag.verdict import merging

Notes = tuple[str, ...]


def run(command: Literal["run", "watch"], options: Options, config: Path | None) -> int:
    checks.check_script(options)
    checks.check_outputs(options, config)
    request = replace(script_request(command, options), on_fault=options.on_fault)
    checks.remove_stale_reports(options)
    signals = Signals()
    needs_check = options.device not in (None, "cpu")
    if needs_check and launch_worker(CheckRequest(options.device), signals).interrupted:
        return EXIT_CODES["interrupted"]
    return follow_script(request, signals, options, Path(options.out), config)


def script_request(command: Command, options: Options) -> ScriptRequest:
    """Make the request, and tell whether this command is one rank of a launcher.

    Some schedulers set RANK for each node, and leave it to the command to start the ranks.
    """
    launch = options.launch
    if launch.nproc and "TORCHELASTIC_RUN_ID" in os.environ:
        raise UsageError("Under torchrun, leave out --nproc: the launcher has started the ranks.")
    may_be_a_node = launch.nproc or (launch.command and "LOCAL_RANK" not in os.environ)
    is_rank = "RANK" in os.environ and "WORLD_SIZE" in os.environ and not may_be_a_node
    return ScriptRequest(
        command,
        os.getcwd(),
        replace(launch, is_rank=is_rank),
        options.steps,
        options.device,
        options.ignore,
        capture=options.capture,
    )


def follow_script(
    request: ScriptRequest,
    signals: Signals,
    options: Options,
    out: Path,
    config: Path | None = None,
    afterwards: Callable[[Notes], Notes] = lambda notes: notes,
) -> int:
    """Run the script, report and return the exit code. At its end, `afterwards` may add notes."""
    staging = files.staging_prefix(out)
    reports = Reports(options, out)

    def complete(diagnosis: Diagnosis, staged: str | None) -> Diagnosis:
        return completed(diagnosis, request, out, staged, config)

    def on_reply(reply: Reply) -> None:
        if reply.is_news:
            (answer,) = reply.answers
            diagnosis = merging.while_going_on(answer, request.on_fault)
            reports.deliver_interim(complete(diagnosis, answer.staged), answer.staged)

    try:
        outcome = launch_script(replace(request, staging=staging), signals, on_reply)
        diagnosis, speaker = merging.merge(outcome, name_of_child(request))
        status = merging.script_exit_code(outcome)
        diagnosis = replace(diagnosis, notes=afterwards(diagnosis.notes), script_exit_code=status)
        if not merging.is_our_turn(outcome, speaker, is_first_rank(request)):
            delivery.stay_quiet(diagnosis)
        else:
            staged = speaker.staged if speaker and diagnosis.fault else None
            if speaker and speaker.stopped_by:
                last = speaker.stopped_by_staged
                reports.deliver_stop(complete(speaker.stopped_by, last), last)
                reports.write(complete(diagnosis, staged), staged)
            else:
                reports.deliver(complete(diagnosis, staged), staged)
        return status if options.keep_exit_code and status is not None else diagnosis.exit_code
    finally:
        files.remove_staged(staging)


def is_first_rank(request: ScriptRequest) -> bool:
    """By the environment. A script that is no rank counts as the first."""
    return not request.launch.is_rank or os.environ["RANK"] == "0"


def name_of_child(request: ScriptRequest) -> str:
    if request.launch.is_rank:
        return f"Rank {os.environ['RANK']}"
    return merging.THE_COMMAND if request.launch.command else "The script"


def completed(
    diagnosis: Diagnosis,
    request: ScriptRequest,
    out: Path,
    staged: str | None,
    config: Path | None,
) -> Diagnosis:
    """Add what only the command knows: how it was called, and where the checkpoint goes."""
    launch = request.launch
    target = launch.script or launch.module or redaction.name_of(launch.command)
    diagnosis = redaction.scrub_diagnosis(diagnosis, launch.words)
    checkpoint = str(out / files.CHECKPOINT) if staged else None
    diagnosis = replace(diagnosis, command=request.command, target=target, checkpoint=checkpoint)
    return delivery.with_next_command(diagnosis, _next_command(diagnosis, request, config))


def _next_command(
    diagnosis: Diagnosis, request: ScriptRequest, config: Path | None
) -> list[object]:
    fault, launch = diagnosis.fault, request.launch
    if fault is None or fault.origin:
        if diagnosis.checkpoint and request.capture == "small":
            return ["replay", diagnosis.checkpoint]
        checkpoint = diagnosis.checkpoint
        return command_to_test(checkpoint, launch, request.device) if checkpoint else []
    flags = {
        "--steps": fault.step + 1,
        "--device": request.device,
        "--nproc": launch.nproc,
        "--config": config,
    }
    words: list[object] = ["run", "-m", launch.module] if launch.module else ["run", launch.script]
    words = ["run", "--exec"] if launch.command else words
    words += [word for flag, value in flags.items() if value for word in (flag, value)]
    if launch.command:
        return [*words, "--", *redaction.outline(launch.command)]
    return [*words, "--", redaction.GAP] if launch.args else words


def command_to_test(checkpoint: str | None, launch: Launch, device: str | None) -> list[object]:
    """The words of the command that runs the script on a checkpoint, and so tests a fix."""
    target = ["-m", launch.module] if launch.module else ["--script", launch.script]
    words: list[object] = ["replay", checkpoint, *(["--exec"] if launch.command else target)]
    words += ["--device", device] if device else []
    words += ["--nproc", launch.nproc] if launch.nproc else []
    return [*words, "--", *redaction.outline(launch.command)] if launch.command else words
