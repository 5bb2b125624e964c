"""Which devices this machine has, and whether the one asked for is among them."""

from __future__ import annotations

import torch

from nandiag.devices.patches.target import accelerator_types, device_count
from nandiag.errors import UsageError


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
