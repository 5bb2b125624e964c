"""`nandiag replay` without a script: run the stored tape, and compare what happens."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nandiag import devices, saved
from nandiag.diagnosis import Checked, Diagnosis, Event, Replay
from nandiag.errors import UsageError
from nandiag.tape import checkpoint, scenes
from nandiag.tape.checkpoint import Checkpoint
from nandiag.tape.interpreter import Interpreter, OutOfMemory, Unrunnable
from nandiag.tape.investigate import Findings, investigate, undisturbed
from nandiag.tape.ops import Op, Tape
from nandiag.verdict.replay import compare


def choose_device(tape: Tape, name: str | None) -> tuple[torch.device, list[str]]:
    recorded = max(tape.devices.values(), key=lambda device: device != "cpu")
    if name:
        return devices.resolve(name), []
    try:
        return devices.resolve(recorded), []
    except UsageError:
        return torch.device("cpu"), [f"It was recorded on {recorded}, which this machine lacks."]


def replay(stored: Checkpoint, device_name: str | None, dtype_name: str | None) -> Diagnosis:
    recorded, tape = stored.diagnosis, stored.tape
    assert recorded.fault
    outcome = Replay("inconclusive", "tape", dtype_name, None, recorded.fault.origin)
    base = Diagnosis("inconclusive", command="replay", replay=outcome, models=recorded.models)
    if tape is None:
        return replace(base, message="The step could not be recorded. Replay it with --script.")
    device, notes = choose_device(tape, device_name)
    if stored.torch_version.split("+")[0] != str(torch.__version__).split("+")[0]:
        notes.append(
            f"It was recorded with torch {stored.torch_version}; this is {torch.__version__}."
        )
    base = replace(base, device=str(device), notes=tuple(notes))
    try:
        findings = investigate(tape, device, getattr(torch, dtype_name) if dtype_name else None)
    except OutOfMemory as error:
        if device_name is None and device.type != "cpu":
            again = replay(stored, "cpu", dtype_name)
            return replace(again, notes=(f"{device} has no memory for it.", *again.notes))
        raise UsageError(f"{error}.") from None
    except Unrunnable as error:
        return replace(base, message=f"{error}.")
    fault = findings.fault
    notes += [f"{note}." for note in findings.notes] + _limits(findings, dtype_name)
    base = replace(base, notes=tuple(notes), steps_run=1, step_rule=recorded.step_rule)
    ops = sum(isinstance(entry, Op) for entry in tape.entries)
    base = replace(base, checked=Checked(ops, ranks=recorded.checked.ranks))
    if fault is None and findings.redrawn:
        return replace(base, message="It stayed finite here, but with other random numbers.")
    if fault is None and not tape.reproduced:
        return replace(base, message="The tape did not reproduce it when it was recorded either.")
    result = compare(recorded.fault.origin, fault.origin if fault else None, same_source=True)
    base = replace(base, replay=replace(outcome, outcome=result))
    if fault is None:
        return replace(base, verdict="clean")
    if recorded.fault.origin is None:  # `watch` could not pin it, and the tape knows no more.
        fault = replace(fault, origin=None, first_nan=None, confirmed=False, path=())
    if result == "reproduced":
        fault = replace(fault, trend=recorded.fault.trend)
        if fault.reached == "crash":
            fault = replace(fault, harmed=recorded.fault.harmed)
    return replace(base, verdict="nonfinite", fault=fault, history=recorded.history)


def _limits(findings: Findings, dtype_name: str | None) -> list[str]:
    notes = []
    origin = findings.fault and findings.fault.origin
    if origin and origin.op and not origin.reexecuted:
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
