"""Check the device that was asked for, keep a script on it, and report what that took."""

from __future__ import annotations

import os
import re
import sys
from collections import Counter
from contextlib import ExitStack
from types import FrameType

import torch

from nandiag import frames
from nandiag.devices.patches import arguments, autocast, cuda_runtime, distributed, moving
from nandiag.devices.patches.target import Target, accelerator_types, device_count
from nandiag.errors import UsageError

_ACCELERATOR = re.compile(r"(?<![a-z])(cuda|cudnn|nccl|nvidia|(?:gpus?|mps|xpu)(?![a-z]))", re.I)
_NEEDS_ACCELERATOR = re.compile(r"accelerator device|No supported gpu|active drivers|pin_memory")
_NO_HALF_KERNEL = re.compile(r"not implemented for '(Half|BFloat16)'")
_NOT_MOVED = re.compile(
    r"same device|different device|two devices|device type|\bcpu\b.*\b(tensor|device)"
    r"|(tensor|device).*\bcpu\b|Could not run '|not currently (implemented|supported)"
    r"|support float64|forked subprocess|should be the same|Cannot swap",
    re.I,
)


class Placement:
    def __init__(self, target: Target, substitutions: Substitutions) -> None:
        self._target = target
        self._substitutions = substitutions

    @property
    def substitutions(self) -> tuple[str, ...]:
        """One sentence for each kind of substitution made so far."""
        return self._substitutions.sentences()

    def obstacle(self, error: BaseException) -> str | None:
        """Where and why the script could not be moved, if that is what `error` means."""
        return _obstacle(error, self._target)


def place(device: torch.device, undo: ExitStack) -> Placement:
    """Keep the script on `device` until `undo` closes."""
    substitutions = Substitutions()
    target = Target(device, substitutions.add)
    arguments.install(target, undo)
    distributed.install(target, undo)
    if device.type != "cuda":
        cuda_runtime.install(target, undo)
    if device.type == "cpu":
        arguments.hide_accelerators(undo)
    else:
        moving.install(target, undo)
    autocast.install(target, undo)
    return Placement(target, substitutions)


def resolve(name: str) -> torch.device:
    """The device called `name`, or a UsageError that lists the ones that are there."""
    try:
        device = torch.device(name)
    except RuntimeError:
        problem = "is not a device name"
    else:
        if device.type == "cpu":
            return torch.device("cpu")
        # torch keeps the index in one byte, so it reads cuda:256 as cuda:0.
        if str(device) == name and (device.index or 0) < device_count(device.type):
            return device
        problem = "is not available"
    present = [
        f"{kind}:{index}" for kind in accelerator_types() for index in range(device_count(kind))
    ]
    raise UsageError(f"--device {name} {problem}. Devices here: {', '.join(['cpu', *present])}.")


def _obstacle(error: BaseException, target: Target) -> str | None:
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
    where = f" at {line}" if (line := frames.place_of(error)) else ""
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


class Substitutions:
    """The record of what was done in place of what the script asked for."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first_lines: dict[str, str] = {}

    def add(self, sentence: str) -> None:
        self._counts[sentence] += 1
        if sentence not in self._first_lines and (line := _user_line(sys._getframe())):
            self._first_lines[sentence] = line

    def sentences(self) -> tuple[str, ...]:
        return tuple(self._sentence(*item) for item in list(self._counts.items()))

    def _sentence(self, sentence: str, count: int) -> str:
        times = "once" if count == 1 else f"{count} times"
        line = self._first_lines.get(sentence)
        return f"{sentence} ({line}, {times})" if line else f"{sentence} ({times})"


def _user_line(frame: FrameType | None) -> str | None:
    while frame is not None:
        if frames.is_user_file(frame.f_code.co_filename):
            return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        frame = frame.f_back
    return None
