"""DeepSpeed, which takes the gradients away, scales the loss and skips updates by itself."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

Models = Callable[[], list[Any]]  # Lists the script's root modules, which takes a little time.


def _engines(models: Models) -> list[Any]:
    kind = getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", None)
    return [model for model in models() if isinstance(model, kind)] if kind else []


def takes_gradients(models: Models) -> bool:
    """Whether it may move each gradient away from its weight as soon as it is there."""
    return bool(_engines(models))


def skipped_steps(models: Models) -> int:
    return sum(engine.skipped_steps for engine in _engines(models))


def loss_scale(models: Models) -> float | None:
    scales = (getattr(engine.optimizer, "loss_scale", None) for engine in _engines(models))
    return next((float(scale) for scale in scales if scale is not None), None)
