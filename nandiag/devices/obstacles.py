"""Tell an error that the change of device caused from one that is the script's own."""

from __future__ import annotations

import re

from nandiag import frames
from nandiag.devices.patches.target import Target

_ACCELERATOR = re.compile(r"(?<![a-z])(cuda|cudnn|nccl|nvidia|(?:gpus?|mps|xpu)(?![a-z]))", re.I)
_NEEDS_ACCELERATOR = re.compile(r"accelerator device|No supported gpu|active drivers|pin_memory")
_NO_HALF_KERNEL = re.compile(r"not implemented for '(Half|BFloat16)'")
_NOT_MOVED = re.compile(
    r"same device|different device|two devices|device type|\bcpu\b.*\b(tensor|device)"
    r"|(tensor|device).*\bcpu\b|Could not run '|not currently (implemented|supported)"
    r"|support float64|forked subprocess|should be the same|Cannot swap",
    re.I,
)


def obstacle(error: BaseException, target: Target) -> str | None:
    chain = frames.readable(frames.of_traceback(error.__traceback__))
    lines = str(error).strip().splitlines() or [""]
    message = lines[0]
    if "TorchScript" in message:  # Its own traceback comes first.
        message = next((line for line in lines if line.startswith("RuntimeError: ")), message)
    if isinstance(error, (NameError, SyntaxError)) or getattr(error, "filename", None):
        return None  # A name or a path may hold any word.
    # `assert x.is_cuda` has no message: its line says what it wanted.
    evidence = message
    if isinstance(error, AssertionError) and chain:
        evidence += f" {chain[-1].code}"
    if not _caused_by_device(evidence, target):
        return None
    where = f" at {place}" if (place := frames.place_of(error)) else ""
    what = f"{type(error).__name__}: {message or evidence.strip()}"
    return f"The script could not be moved to {target}{where} ({what})."


def _caused_by_device(evidence: str, target: Target) -> bool:
    # The target's own errors, such as running out of memory, are the script's.
    own = ["cuda", "cudnn", "nccl", "nvidia"] if target.type == "cuda" else [target.type]
    if target.type != "cpu":
        own += ("gpu", "gpus")
    if any(word.lower() not in own for word in _ACCELERATOR.findall(evidence)):
        return True
    if target.believed and _NO_HALF_KERNEL.search(evidence):
        return True
    return bool((_NEEDS_ACCELERATOR if target.type == "cpu" else _NOT_MOVED).search(evidence))
