"""What Trainer, Lightning and DeepSpeed know about a run: its step, and its skipped updates."""

from __future__ import annotations

import logging
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from nandiag.debugging import swallowing

log = logging.getLogger(__name__)

_MODULES = (
    "transformers.trainer",
    "lightning.pytorch.trainer.trainer",
    "pytorch_lightning.trainer.trainer",
)
_REMEMBERED = 1000  # Lightning counts each optimizer's update, so its lead can grow every step.


def trainer_classes() -> tuple[type, ...]:
    """Those that the script has imported."""
    found = (getattr(sys.modules.get(module), "Trainer", None) for module in _MODULES)
    return tuple(kind for kind in found if isinstance(kind, type))


def _global_step(trainer: Any) -> int | None:
    """None unless it is training."""
    if hasattr(trainer, "fit_loop"):
        is_fitting = trainer.state.fn == "fit" and trainer.state.status == "running"
        return int(trainer.global_step) if is_fitting else None
    return int(trainer.state.global_step) if trainer.is_in_train else None


def _engines(models: Callable[[], list[Any]]) -> list[Any]:
    kind = getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", None)
    return [model for model in models() if isinstance(model, kind)] if kind else []


def takes_gradients(models: Callable[[], list[Any]]) -> bool:
    """Whether DeepSpeed may move each gradient away from its weight as soon as it is there."""
    return bool(_engines(models))


def skipped_steps(models: Callable[[], list[Any]]) -> int:
    return sum(engine.skipped_steps for engine in _engines(models))


def loss_scale(models: Callable[[], list[Any]]) -> float | None:
    scales = (getattr(engine.optimizer, "loss_scale", None) for engine in _engines(models))
    return next((float(scale) for scale in scales if scale is not None), None)


class FrameworkSteps:
    """Remembers by how much the framework's count was ahead of ours at each step."""

    def __init__(self) -> None:
        # Our step at which each lead began. A lead of None means that no framework was training.
        self.leads: deque[tuple[int, int | None]] = deque(maxlen=_REMEMBERED)

    @property
    def lead(self) -> int | None:
        return self.leads[-1][1] if self.leads else None

    def note_step(self, step: int, trainers: Iterable[weakref.ref[Any]]) -> None:
        counts = set()
        for trainer in filter(None, (known() for known in trainers)):
            with swallowing(log, "asking a trainer for its step"):  # It may be half built.
                counts.add(_global_step(trainer))
        known = [count for count in counts if count is not None]
        lead = known[0] - step if len(known) == 1 else None
        if lead != self.lead:
            self.leads.append((step, lead))

    def jump(self, step: int, lead: int | None) -> None:
        """Our count goes on from a recorded step, which had this lead."""
        self.leads.clear()
        self.leads.append((step, lead))
