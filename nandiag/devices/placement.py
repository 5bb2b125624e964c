"""Install everything that keeps a script on one device."""

from __future__ import annotations

from contextlib import ExitStack

import torch

from nandiag.devices.obstacles import obstacle
from nandiag.devices.patches import arguments, autocast, cuda_runtime, distributed, moving
from nandiag.devices.patches.target import Target
from nandiag.devices.substitutions import Substitutions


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
        return obstacle(error, self._target)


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
