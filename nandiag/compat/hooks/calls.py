"""Taps on calls of modules, custom Functions and torch's helpers, to treat each as one call."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch._functorch import apis, eager_transforms
from torch.compiler import is_dynamo_compiling

from nandiag.compat.compiling import on_compiled_functions, transparent
from nandiag.compat.importing import after_import
from nandiag.compat.names import is_replica
from nandiag.compat.patching import replace, wrap


class Listener(Protocol):
    thread: Any  # Its `busy` is true inside a recorded call. Inner modules join its `called`.

    def is_idle(self) -> bool: ...
    def aside(self, function: Any, /, *args: Any, **kwargs: Any) -> Any: ...
    def load(self, run: Callable[[], Any]) -> Any: ...
    def swapping(self, tensors: tuple[Tensor, Tensor]) -> None: ...
    def opaque(self, function: Any, args: Any, kwargs: Any, compiled: bool = False) -> Any: ...


class ModelListener(Protocol):
    def begin_model(self, module: nn.Module, args: Any, kwargs: Any, frame: FrameType) -> Any: ...
    def end_model(self, module: nn.Module, output: Any, begun: Any, failed: bool) -> None: ...


def tap(undo: ExitStack, listener: Listener, models: ModelListener) -> None:
    _tap_modules(undo, listener, models)

    as_one_call = functools.partial(_as_one_call, listener)
    on_compiled_functions(undo, functools.partial(as_one_call, compiled=True))
    wrap(undo, torch, "load", lambda load, *a, **k: listener.load(functools.partial(load, *a, **k)))
    replace(undo, torch.serialization, "load", torch.load)  # Pickle finds it by this name.

    def swap_tensors(original: Any, t1: Tensor, t2: Tensor) -> None:
        listener.swapping((t1, t2))
        original(t1, t2)

    wrap(undo, torch.utils, "swap_tensors", swap_tensors)
    # A function mode sees a custom Function's inner ops, but not the node that it makes.
    method = vars(torch.autograd.Function)["apply"]

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        return method.__get__(None, cls)(*args, **kwargs)

    replace(undo, torch.autograd.Function, "apply", classmethod(as_one_call(apply)))
    # These loop over every parameter; recorded call by call they would cost milliseconds.
    for owner, name in (
        (Tensor, "backward"),  # It only takes a shorter way than through the mode.
        (torch.optim.Optimizer, "zero_grad"),
        (nn.Module, "zero_grad"),
        (torch.amp.GradScaler, "_unscale_grads_"),
    ):
        replace(undo, owner, name, as_one_call(getattr(owner, name)))
    for name in ("clip_grad_norm_", "clip_grad_value_"):
        clip = _with_a_list(as_one_call(getattr(nn.utils, name)))
        replace(undo, nn.utils, name, clip)
        replace(undo, nn.utils.clip_grad, name, clip)

    def tap_fsdp() -> None:
        """These fill and free memory, which the ops that they call do not show."""
        for name in ("unshard", "reshard"):
            owner = sys.modules["torch.distributed.fsdp"].FSDPModule
            replace(undo, owner, name, as_one_call(getattr(owner, name)))

    undo.callback(after_import("torch.distributed.fsdp", tap_fsdp))


def tap_transforms(undo: ExitStack, listener: Listener) -> None:
    """Treat each call of `vmap` or `torch.func.grad` like one of a compiled function."""
    for owner, name in ((apis, "vmap_impl"), (eager_transforms, "grad_and_value_impl")):
        replace(undo, owner, name, _as_one_call(listener, getattr(owner, name), compiled=True))


def _as_one_call(listener: Listener, function: Any, compiled: bool = False) -> Any:
    @transparent
    @functools.wraps(function)
    def one_call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return function(*args, **kwargs)
        return listener.opaque(function, args, kwargs, compiled)

    return one_call


def _with_a_list(clip: Any) -> Any:
    """Have `clip` get a list, since a generator of parameters could not be given to it twice."""

    @functools.wraps(clip)
    def listed(parameters: Any, *args: Any, **kwargs: Any) -> Any:
        is_many = isinstance(parameters, Iterable) and not isinstance(parameters, Tensor)
        return clip(list(parameters) if is_many else parameters, *args, **kwargs)

    return listed


def _tap_modules(undo: ExitStack, listener: Listener, models: ModelListener) -> None:
    """Tap module calls. A global hook would slow each inner module, and break `fullgraph=True`."""
    original, thread = nn.Module.__call__, listener.thread

    @transparent
    @functools.wraps(original)
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(module, *args, **kwargs)
        if thread.busy or not listener.is_idle():
            thread.called.append(module)
            return original(module, *args, **kwargs)
        if is_replica(module):  # In its own thread, but inside DataParallel's call.
            return listener.aside(original, module, *args, **kwargs)
        begun = models.begin_model(module, args, kwargs, sys._getframe(1))
        output, failed = None, True
        try:
            output = original(module, *args, **kwargs)
            failed = False
        finally:
            models.end_model(module, output, begun, failed)
        return output

    replace(undo, nn.Module, "__call__", call)


class Keywords(threading.local):
    """Keeps the keyword arguments of a module call, which torch does not give to global hooks."""

    latest: Any = ()  # Those of the running call, if it has no others.

    def install(self, undo: ExitStack) -> None:
        original = nn.Module.__call__

        @transparent
        @functools.wraps(original)
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if args or is_dynamo_compiling():
                return original(module, *args, **kwargs)
            self.latest = kwargs
            try:
                return original(module, **kwargs)
            finally:
                self.latest = ()

        replace(undo, nn.Module, "__call__", call)
