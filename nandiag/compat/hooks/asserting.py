"""A tap on the two functions that most often meet a NaN with a device-side assert."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from nandiag.compat.compiling import transparent, uncompiled
from nandiag.compat.stand_ins import replace_callable


def tap(undo: ExitStack, before: Callable[[Any, Any, dict[str, Any]], None]) -> None:
    """Call `before` with each such function and its arguments, the first being probabilities."""

    @uncompiled
    def look(original: Any, args: Any, kwargs: dict[str, Any]) -> None:
        # Under a function mode this is called once more, when the mode has seen the call.
        if not torch._C._is_torch_function_mode_enabled():
            before(original, args, kwargs)

    def tapped(original: Any) -> Any:
        @transparent
        def call(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                look(original, args, kwargs)
            return original(*args, **kwargs)

        return call

    for owner, name in (
        (torch._C._nn, "binary_cross_entropy"),
        (torch, "multinomial"),
        (torch.Tensor, "multinomial"),
    ):
        replace_callable(undo, owner, name, tapped(getattr(owner, name)))
