"""Hugging Face's own names for settings of torch's."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import PurePath

from nandiag.diagnosis import Frame

# Each with the file that passes it on: the trainer takes it as an argument, a model in its config.
_SETTINGS = {
    "optimizer eps": ("adam_epsilon", "transformers/trainer.py"),
    "zero_infinity": ("model.config.ctc_zero_infinity", "transformers/models/*/modeling_*.py"),
}


def setting_for(name: str, stack: Sequence[Frame]) -> str | None:
    """The name by which a script sets this, if the library made the call for it."""
    setting, pattern = _SETTINGS[name]
    return setting if any(PurePath(frame.file).match(pattern) for frame in stack) else None
