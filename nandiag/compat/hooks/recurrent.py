"""cuDNN's recurrent layers draw their dropout from a state of their own, which no API exposes."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from nandiag.compat import schemas
from nandiag.compat.compiling import transparent, uncompiled
from nandiag.compat.modes import DispatchMode, building_graph
from nandiag.compat.stand_ins import replace_callable

_OPS = (torch.ops.aten._cudnn_rnn.default, torch.ops.aten.miopen_rnn.default)


class _StateSpotter(DispatchMode):
    def __init__(self, before: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._before = before

    @uncompiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in _OPS:
            state = schemas.by_name(op, args, kwargs or {})["dropout_state"]
            if state is not None:
                self._before(state)
        return op(*args, **(kwargs or {}))


def before_dropout(
    undo: ExitStack, before: Callable[[Tensor], None], is_remote: Callable[[Tensor], bool]
) -> None:
    """Call `before` with that state whenever such a layer is about to draw from it."""
    spotter = _StateSpotter(before)

    @uncompiled
    def spotted(original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        has_dropout = any(type(value) is float and value > 0 for value in args)
        draws_in_cudnn = not building_graph() and has_dropout and is_remote(args[0])
        if not draws_in_cudnn:
            return original(*args, **kwargs)
        with spotter.again():
            return original(*args, **kwargs)

    def tapped(original: Any) -> Any:
        @transparent
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(*args, **kwargs)
            return spotted(original, args, kwargs)

        return call

    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        replace_callable(undo, torch._VF, name, tapped(getattr(torch._VF, name)))
