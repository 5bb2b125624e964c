"""`nandiag replay` without a script: run the stored tape, and compare what happens."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nandiag import devices, saved
from nandiag.diagnosis import Diagnosis, Event
from nandiag.engine.faults import experiment_on
from nandiag.errors import UsageError
from nandiag.experiments.bench import Terms
from nandiag.tape import checkpoint, scenes
from nandiag.tape.checkpoint import Checkpoint
from nandiag.tape.interpreter import Interpreter, OutOfMemory, Unrunnable
from nandiag.tape.investigate import Findings, investigate, undisturbed
from nandiag.tape.ops import Op, Tape
from nandiag.verdict.replay import TapeReplay, of_tape


def choose_device(tape: Tape, name: str | None) -> tuple[torch.device, list[str]]:
    recorded = max(tape.devices.values(), key=lambda device: device != "cpu")
    if name:
        return devices.resolve(name), []
    try:
        return devices.resolve(recorded), []
    except UsageError:
        return torch.device("cpu"), [f"It was recorded on {recorded}, which this machine lacks."]


def replay(
    stored: Checkpoint,
    device_name: str | None,
    dtype_name: str | None,
    say: Callable[[str], None] = lambda text: None,
) -> Diagnosis:
    """Run the stored tape. `say` is told how the experiments are getting on."""
    return of_tape(_run_tape(stored, device_name, dtype_name, Terms(has_budget=False, say=say)))


def _run_tape(
    stored: Checkpoint, device_name: str | None, dtype_name: str | None, terms: Terms
) -> TapeReplay:
    tape, result = stored.tape, TapeReplay(stored.diagnosis, dtype_name, is_small=stored.is_small)
    result = replace(result, has_stand_ins=_is_reconstructed(stored))
    if tape is None:
        return replace(result, obstacle="The step could not be recorded. Replay it with --script.")
    device, notes = choose_device(tape, device_name)
    if stored.torch_version.split("+")[0] != str(torch.__version__).split("+")[0]:
        notes.append(
            f"It was recorded with torch {stored.torch_version}; this is {torch.__version__}."
        )
    result = replace(result, device=str(device), notes=tuple(notes))
    try:
        findings = investigate(tape, device, getattr(torch, dtype_name) if dtype_name else None)
    except OutOfMemory as error:
        if device_name is None and device.type != "cpu":
            again = _run_tape(stored, "cpu", dtype_name, terms)
            return replace(again, notes=(f"{device} has no memory for it.", *again.notes))
        raise UsageError(f"{error}.") from None
    except Unrunnable as error:
        return replace(result, obstacle=f"{error}.")
    is_the_recorded_step = not (dtype_name or stored.is_small or findings.redrawn)
    return replace(
        result,
        tried=experiment_on(tape, findings, terms, device) if is_the_recorded_step else None,
        notes=(*notes, *(f"{note}." for note in findings.notes), *_limits(findings)),
        ops=sum(isinstance(entry, Op) for entry in tape.entries),
        fault=findings.fault,
        doubted=findings.doubted,
        redrawn=findings.redrawn,
        worked_when_recorded=tape.reproduced,
    )


def _is_reconstructed(stored: Checkpoint) -> bool:
    """Whether `watch` found the fault inside an update, which it can only make again on guesses."""
    fault = stored.diagnosis.fault
    origin = fault.origin if fault else None
    is_in_update = origin is not None and origin.phase == "optimizer"
    return stored.diagnosis.command != "run" and is_in_update and not stored.snapshot.complete


def _limits(findings: Findings) -> list[str]:
    notes = []
    origin = findings.fault and findings.fault.origin
    is_off_the_tape = origin and origin.op and not origin.reexecuted
    if is_off_the_tape:
        notes.append(
            "The origin's op is not on the tape and was not run again; its stored value was."
        )
    if findings.redrawn:
        notes.append("Another device draws other random numbers, so dropout differs.")
    return notes


def operands_of(stored: Checkpoint, device_name: str | None) -> tuple[Event, dict[str, Any]]:
    tape = stored.tape
    if tape is None:
        raise UsageError("This checkpoint holds no tape, so there are no operands to show.")
    device, _ = choose_device(tape, device_name)
    try:
        findings = investigate(tape, device)
    except Unrunnable as error:
        raise UsageError(f"{error}.") from None
    if not findings.fault or not findings.fault.origin or not findings.provenance:
        raise UsageError("The fault was not reproduced, so there is no culprit to show.")
    origin, index = findings.fault.origin, findings.entry
    with undisturbed(tape, device):
        interpreter = Interpreter(tape, device)
        if index is None:
            return origin, {
                "result": interpreter.tensor(findings.provenance.origin.found_in).clone()
            }
        found = scenes.operations(tape, interpreter, [index])
        scene = scenes.scene(tape, found, index, origin.kind, findings.trail)
    if scene is None:
        raise UsageError(f"{origin.op} varies from run to run, and stayed finite this time.")
    return origin, {**scene.operation.arguments, "result": scene.output}


def culprit_operands(path: Path, device_name: str) -> dict[str, Any]:
    content = saved.open_saved(path).content
    if not checkpoint.is_ours(content):
        raise UsageError(f"{path} was not written by nandiag, so it has no culprit.")
    return operands_of(checkpoint.read(content, path), device_name)[1]
