"""Hugging Face's and Lightning's trainers, which count steps of their own across resumes."""

from __future__ import annotations

import sys
from typing import Any

_MODULES = (
    "transformers.trainer",
    "lightning.pytorch.trainer.trainer",
    "pytorch_lightning.trainer.trainer",
)


def trainer_classes() -> tuple[type, ...]:
    """Those that the script has imported."""
    found = (getattr(sys.modules.get(module), "Trainer", None) for module in _MODULES)
    return tuple(kind for kind in found if isinstance(kind, type))


def global_step(trainer: Any) -> int | None:
    """Its count of steps. None unless it is training."""
    is_lightnings = hasattr(trainer, "fit_loop")
    if is_lightnings:
        is_fitting = trainer.state.fn == "fit" and trainer.state.status == "running"
        return int(trainer.global_step) if is_fitting else None
    return int(trainer.state.global_step) if trainer.is_in_train else None
