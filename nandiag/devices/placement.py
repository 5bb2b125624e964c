"""Install everything that keeps a script on one device."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

import torch

from nandiag.devices.obstacles import obstacle
from nandiag.devices.substitutions import Substitutions
from nandiag.devices.target import Target
from nandiag.internals import cuda_runtime, device_arguments, device_distributed, device_moving
from nandiag.internals.device_autocast import Autocast


class Placement:
    def __init__(self, target: Target, substitutions: Substitutions, autocast: Autocast) -> None:
        self._target = target
        self._substitutions = substitutions
        self._autocast = autocast

    @property
    def substitutions(self) -> tuple[str, ...]:
        """One sentence for each kind of substitution made so far."""
        return self._substitutions.sentences()

    def obstacle(self, error: BaseException) -> str | None:
        """Where and why the script could not be moved, if that is what `error` means."""
        return obstacle(error, self._target)

    def casting(self) -> Callable[[], AbstractContextManager[None]]:
        """A snapshot of the substituted autocast state, to enter later and as often as needed."""
        return self._autocast.snapshot()


def place(device: torch.device, undo: ExitStack) -> Placement:
    """Keep the script on `device` until `undo` closes."""
    substitutions = Substitutions()
    target = Target(device, substitutions)
    device_arguments.install(target, undo)
    device_distributed.install(target, undo)
    if device.type != "cuda":
        cuda_runtime.install(target, undo)
    if device.type == "cpu":
        device_arguments.hide_accelerators(undo)
    else:
        device_moving.install(target, undo)
    return Placement(target, substitutions, Autocast(target, undo))
