"""The device that was asked for, and which of the script's own choices it overrules."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch

from nandiag.compat import names


def accelerator_types() -> tuple[str, ...]:
    return ("cuda", "mps", "xpu", names.private_backend())


def device_count(kind: str) -> int:
    if kind == "cuda":  # `is_available` would start the driver, and a script may yet fork.
        return torch.cuda.device_count()
    module = getattr(torch, kind, None) if kind in accelerator_types() else None
    return int(module.device_count()) if module and module.is_available() else 0


class Target:
    """The device that `--device` names, which stands in for any other that the script names."""

    def __init__(self, device: torch.device, note: Callable[[str], None]) -> None:
        self.type = device.type
        self.index: int | None = device.index
        self.note = note  # Records a substitution.
        # The type of accelerator that the script believes its tensors are on, if it is wrong.
        self.believed: str | None = None
        self._asked = device

    def __str__(self) -> str:
        return str(self._asked)

    @property
    def _count(self) -> int:
        """The number of devices now. A script may set CUDA_VISIBLE_DEVICES after the import."""
        return device_count(self.type)

    @property
    def device(self) -> torch.device:
        """The device to use. Without an index it goes by the rank, which may be set late."""
        rank = os.environ.get("LOCAL_RANK", "")
        if self.index is None and rank.isdigit() and (count := self._count):
            return torch.device(self.type, int(rank) % count)
        return self._asked

    def overrules(self, named: Any) -> bool:
        """Whether `named` is an accelerator other than the target. Anything else is left alone."""
        if isinstance(named, str):
            named = torch.device(named)
        if isinstance(named, torch.device):
            kind, index = named.type, named.index
            if kind in ("cpu", "meta"):
                return False
        elif type(named) is int:
            kind, index = "cuda", named
        else:
            return False
        if kind != self.type:
            return True
        if self.index is None:
            return bool(index and index >= self._count)
        return (index or 0) != self.index

    def instead_of(self, named: Any, spelling: str) -> Any:
        """`named`, or the target if that overrules it. `spelling` has a `{}` for the name."""
        if not self.overrules(named):
            return named
        kind = "cuda" if isinstance(named, int) else torch.device(named).type
        if kind != self.type:
            self.believed = kind
        verb = "stayed on" if self.type == "cpu" else "went to"
        self.note(f"{spelling.format(kind)} {verb} {self}")
        return self.device
