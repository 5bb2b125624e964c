"""Taps on the places where a script's own kernels run: custom Functions, and raw pointers."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction, _SingleLevelFunction

from nandiag.compat.compiling import uncompiled
from nandiag.compat.patching import replace, wrap
from nandiag.compat.stand_ins import replace_callable

# Triton, ctypes and CuPy ask for the first. NumPy and DLPack share the memory.
_WAYS_OUT = ("data_ptr", "numpy", "__dlpack__")

address_of = torch._C.TensorBase.data_ptr  # Unseen by the tap.


class Listener(Protocol):
    def function(self, name: str, run: Callable[[], Any], args: Any, frame: FrameType) -> Any: ...
    def memory_handed_out(self, tensor: Tensor, frame: FrameType) -> None: ...


def tap(undo: ExitStack, listener: Listener) -> None:
    @uncompiled
    def forward(cls: type, *args: Any, **kwargs: Any) -> Any:
        def run() -> Any:
            return super(_SingleLevelFunction, cls).apply(*args, **kwargs)  # type: ignore[misc]

        return listener.function(f"{cls.__name__}.forward", run, args, sys._getframe())

    @uncompiled
    def backward(original: Any, node: Any, *gradients: Any) -> Any:
        name, run = node._forward_cls.__name__, functools.partial(original, node, *gradients)
        return listener.function(f"{name}.backward", run, gradients, sys._getframe(1))

    def tapped(original: Any) -> Any:
        @uncompiled
        def hand_out(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            listener.memory_handed_out(tensor, sys._getframe(1))
            return original(tensor, *args, **kwargs)

        return hand_out

    # Beneath `Function.apply`, which a script may have bound to a name before we came.
    replace(undo, _SingleLevelFunction, "apply", classmethod(forward))
    wrap(undo, BackwardCFunction, "apply", backward)
    for name in _WAYS_OUT:
        replace_callable(undo, Tensor, name, tapped(getattr(Tensor, name)))
