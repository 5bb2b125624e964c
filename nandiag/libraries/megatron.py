"""Megatron and Transformer Engine, which keep gradients elsewhere than in `grad`."""

from __future__ import annotations

from torch import Tensor


def moved_gradient(parameter: Tensor) -> Tensor | None:
    """For a parameter whose `grad` is None."""
    fields = vars(parameter)
    gradient = fields.get("decoupled_grad")
    gradient = fields.get("main_grad") if gradient is None else gradient
    return gradient if isinstance(gradient, Tensor) else None
