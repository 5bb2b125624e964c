"""Hugging Face's and Lightning's trainers, which count steps of their own across resumes."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from nandiag.compat.importing import after_import
from nandiag.compat.patching import wrap

_MODULES = (
    "transformers.trainer",
    "lightning.pytorch.trainer.trainer",
    "pytorch_lightning.trainer.trainer",
)
_RESUME: dict[str | None, tuple[str, str]] = {
    "transformers": ("train", "resume_from_checkpoint"),
    "lightning": ("fit", "ckpt_path"),
}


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


def resume_from(undo: ExitStack, path: Path, library: str | None, done: Callable[[], None]) -> None:
    """Give the checkpoint to that library's trainer as it first starts, in place of any other."""
    method, argument = _RESUME.get(library, ("", ""))
    unused = [str(path)]

    def start(original: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs)
        if unused:
            given.arguments[argument] = unused.pop()
            done()
        return original(*given.args, **given.kwargs)

    def patch(module: str) -> None:
        wrap(undo, sys.modules[module].Trainer, method, start)

    for module in (module for module in _MODULES if library and library in module):
        undo.callback(after_import(module, partial(patch, module)))


def batches_done(trainer: Any) -> int:
    """How many of the epoch's batches a resumed trainer counts as done, yet would draw again."""
    is_lightnings = hasattr(trainer, "fit_loop") and trainer.training
    return int(trainer.fit_loop.epoch_loop.batch_progress.current.ready) if is_lightnings else 0


def caveat_of_resume(library: str | None) -> str:
    if library == "lightning":
        return "Lightning saves no random state, so shuffled data came in another order."
    return "The learning rate and its schedule were those of the checkpoint."
