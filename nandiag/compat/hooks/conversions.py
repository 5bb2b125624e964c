"""Show the cast that `torch.tensor` hides, where it turns finite Python numbers into Inf."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from nandiag.compat.compiling import transparent
from nandiag.compat.modes import building_graph
from nandiag.compat.stand_ins import replace_callable, wrap_callable
from nandiag.compat.tensors import inside_transform, unobserved

_NARROW = (torch.float32, torch.float16, torch.bfloat16)
_CONSTRUCTORS = ("tensor", "as_tensor")


def tap(undo: ExitStack) -> None:
    """Make an overflowing call in float64 and then cast it, so that an op makes the same Inf."""
    for name in _CONSTRUCTORS:
        replace_callable(undo, torch, name, _tapped(getattr(torch, name)))


def before_reading(undo: ExitStack, reads: Callable[[Tensor], None]) -> None:
    """`reads` is given each tensor whose values go to Python or NumPy without an op."""

    @transparent
    def read(original: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            reads(tensor)
        return original(tensor, *args, **kwargs)

    for name in ("tolist", "numpy"):
        wrap_callable(undo, Tensor, name, read)


def as_tapped(function: Callable[..., Any]) -> Callable[..., Any]:
    """The tapped form of a function that was noted down before the tap was there."""
    name = None if isinstance(function, torch.nn.Module) else getattr(function, "__name__", None)
    is_constructor = name in _CONSTRUCTORS and getattr(torch, name) == function
    return getattr(torch, str(name)) if is_constructor else function


def _tapped(original: Any) -> Any:
    @transparent
    def call(*args: Any, **kwargs: Any) -> Any:
        made = original(*args, **kwargs)
        is_plain_call = not torch.compiler.is_compiling() and len(args) == 1
        if not (is_plain_call and _may_overflow(args[0], made)):
            return made
        with unobserved():
            if not made.isinf().any():
                return made
            wide = original(args[0], dtype=torch.float64, device="cpu")
            if not (made.isinf().cpu() & wide.isfinite()).any():
                return made
        return wide.to(made.device, made.dtype).requires_grad_(made.requires_grad)

    return call


def _may_overflow(data: Any, made: Tensor) -> bool:
    """Whether the cast may hide an overflow. A single number is a constant, like a mask's -1e9."""
    if isinstance(data, Tensor) or building_graph() or inside_transform():
        return False
    return type(made) is Tensor and made.dtype in _NARROW and made.dim() > 0 and not made.is_meta
