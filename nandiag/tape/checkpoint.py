"""`checkpoint.pt`: write it, and read it back."""

from __future__ import annotations

import os
import platform
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from nandiag import plain, redaction
from nandiag.debugging import version_of
from nandiag.diagnosis import Diagnosis
from nandiag.errors import UsageError
from nandiag.protocol import Launch, ScriptRequest
from nandiag.tape import format as tape_format
from nandiag.tape.ops import Tape
from nandiag.tape.snapshot import Snapshot
from nandiag.tape.witness import Witness

FORMAT = 1
_KEY = "nandiag_format"


@dataclass(frozen=True)
class Checkpoint:
    diagnosis: Diagnosis
    tape: Tape | None  # None if the step could not be recorded.
    snapshot: Snapshot
    launch: Launch
    torch_version: str
    is_small: bool = False  # Its tape has the culprit op alone, and its snapshot is empty.
    witness: Witness | None = None  # The edit of the batch, if `probe` found the fault.


def write(
    path: Path,
    request: ScriptRequest,
    diagnosis: Diagnosis,
    tape: Tape | None,
    snapshot: Snapshot | None,
    witness: Witness | None = None,
) -> None:
    """Save the checkpoint. Without a snapshot, it is a small capture."""
    if snapshot is None and diagnosis.history:
        history = replace(diagnosis.history, activations={}, gradients={})
        diagnosis = replace(diagnosis, history=history)
    diagnosis = redaction.scrub_diagnosis(diagnosis, request.launch.words)
    content = {
        _KEY: FORMAT,
        "diagnosis": plain.dump(diagnosis),
        "command": {
            "command": request.command,
            "script": request.launch.script,
            "module": request.launch.module,
            "args": list(redaction.hide(request.launch.args or ())),
            "exec": list(redaction.outline(request.launch.command)),
            "seeded": request.launch.is_seeded,
        },
        "capture": "full" if snapshot else "small",
        "versions": {
            "nandiag": version_of("nandiag"),
            "torch": str(torch.__version__),
            "python": platform.python_version(),
        },
        "tape": tape and tape_format.dump(tape),
        "state": vars(snapshot or Snapshot.empty()),
        "witness": vars(witness) if witness and snapshot else None,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("wb") as file:  # Torch's own writer hides why a write failed.
            torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def is_ours(content: Any) -> bool:
    return isinstance(content, dict) and _KEY in content


def _launch(command: dict[str, Any]) -> Launch:
    fields = {key: command[key] for key in ("script", "module", "args")}
    later = {"command": command.get("exec", []), "is_seeded": command.get("seeded", False)}
    return plain.load(Launch, fields | later)


def read(content: dict[str, Any], path: Path) -> Checkpoint:
    version = content[_KEY]
    if type(version) is int and version > FORMAT:
        raise UsageError(
            f"{path} has format {version}, and this nandiag reads up to {FORMAT}. Update nandiag."
        )
    try:
        if type(version) is not int or version < 1:
            raise ValueError("no such format")
        diagnosis = plain.load(Diagnosis, content["diagnosis"])
        if diagnosis.fault is None:
            raise ValueError("it records no fault")
        launch = _launch(content["command"])
        return Checkpoint(
            redaction.scrub_diagnosis(diagnosis, launch.words),  # Earlier releases kept secrets.
            None if content["tape"] is None else tape_format.load(content["tape"]),
            Snapshot.checked(content["state"]),
            launch,
            plain.load(str, content["versions"]["torch"]),
            content.get("capture") == "small",
            Witness.checked(content["witness"]) if content.get("witness") else None,
        )
    except UsageError as error:
        raise UsageError(f"{path} is refused: {error}") from None
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        RuntimeError,
        OverflowError,
    ) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise UsageError(f"{path} is a damaged nandiag checkpoint: {reason:.200}") from None
