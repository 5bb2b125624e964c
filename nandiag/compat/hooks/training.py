"""Taps on the training loop: backward, optimizers, GradScaler and saving."""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import FrameType
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.overrides import handle_torch_function, has_torch_function

from nandiag.compat.compiling import transparent, uncompiled
from nandiag.compat.importing import after_import
from nandiag.compat.patching import replace, wrap

Run = Callable[[], Any]
Drop = Callable[[Any], NoReturn]


# In these listeners, a method that takes `run` must call it and return its result.


class BackwardListener(Protocol):
    def backward(
        self, run: Run, roots: Sequence[Any], inputs: Sequence[Any], accumulates: bool, last: bool
    ) -> Any: ...
    def loss_scaled(self, loss: Any) -> None: ...


class UpdateListener(Protocol):
    """`drop` leaves the running `step`, which returns what it is given. See `allow_dropping`."""

    def gradients_clipped(self, norm: Tensor, most: float) -> None: ...
    def update_begins(self, optimizer: Optimizer, has_closure: bool, drop: Drop) -> None: ...
    def closure(self, run: Run, optimizer: Optimizer, drop: Drop) -> Any: ...
    def inner_update(self, optimizer: Optimizer) -> None: ...
    def update_ends(self, optimizer: Optimizer) -> None: ...
    def scaled_update(self, run: Run, scaler: GradScaler, optimizer: Optimizer) -> Any: ...


def tap(undo: ExitStack, passes: BackwardListener, updates: UpdateListener) -> None:
    _tap_backward(undo, passes, torch.autograd._engine_run_backward)
    _tap_engine(undo)
    _tap_optimizers(undo, updates)
    _tap_scaler(undo, passes, updates)
    _tap_clipping(undo, updates)


def take_over(undo: ExitStack, passes: BackwardListener, updates: UpdateListener) -> None:
    """Like `tap`, for a second run of a step. Backward passes go past the earlier tap."""
    tapped = torch.autograd._engine_run_backward
    _tap_backward(undo, passes, getattr(tapped, "engine", tapped))
    _tap_optimizers(undo, updates)


def _tap_backward(undo: ExitStack, listener: BackwardListener, engine: Any) -> None:
    """Tap the one function behind `backward` and `grad`, however the script imported them."""

    @uncompiled
    def run_backward(roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        create_graph = args[2] if len(args) > 2 else kwargs.get("create_graph", False)
        run = functools.partial(engine, roots, *args, **kwargs)
        accumulates = args[5] if len(args) > 5 else kwargs.get("accumulate_grad", False)
        if args and any(map(_was_freed, roots, args[0])):
            roots = [torch.autograd.graph.get_gradient_edge(root) for root in roots]
        inputs = args[3] if len(args) > 3 else kwargs.get("inputs", ())
        return listener.backward(run, roots, inputs or (), accumulates, not create_graph)

    vars(run_backward)["engine"] = engine
    replace(undo, torch.autograd, "_engine_run_backward", run_backward)


def _was_freed(root: Any, gradient: Any) -> bool:
    """Whether unwritten memory has taken the place of an output that a pipeline has sent on."""
    return type(root) is Tensor and type(gradient) is Tensor and root.shape != gradient.shape


def backward(tensors: Any, grad_tensors: Any, *options: Any, **named: Any) -> Any:
    """A pass that the script asks of autograd's engine itself. Modes see it as one call."""
    if has_torch_function(tensors):
        return handle_torch_function(backward, tensors, tensors, grad_tensors, *options, **named)
    return torch.autograd._engine_run_backward(tensors, grad_tensors, *options, **named)


def _tap_engine(undo: ExitStack) -> None:
    """Send a direct call of the engine, as Megatron makes, the way of all other passes."""
    torchs_own = torch.autograd.graph._engine_run_backward.__code__

    def run_directly(*args: Any, **kwargs: Any) -> Any:
        named = ("tensors", "grad_tensors", "keep_graph", "create_graph")[len(args) :]
        return backward(*args, *(kwargs.pop(name) for name in named), **kwargs)

    class Engine(torch._C._ImperativeEngine):
        @property
        def run_backward(self) -> Any:
            """Not a method, so that no frame of ours lies between torch and a pass's ops."""
            is_torchs = sys._getframe(1).f_code is torchs_own
            return super().run_backward if is_torchs else run_directly

    replace(undo, torch.autograd.Variable, "_execution_engine", Engine())


def _tap_clipping(undo: ExitStack, listener: UpdateListener) -> None:
    """Tap the function that `clip_grad_norm_` hands the norm to, however that was imported."""
    original = nn.utils.clip_grad._clip_grads_with_norm_

    @uncompiled
    def report(norm: Tensor, most: float) -> None:
        listener.gradients_clipped(norm, most)

    @transparent
    @functools.wraps(original)
    def clip(parameters: Any, max_norm: Any, total_norm: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(parameters, max_norm, total_norm, *args, **kwargs)
        is_plain = type(total_norm) is Tensor and isinstance(max_norm, int | float)
        if not torch.compiler.is_dynamo_compiling() and is_plain:
            report(total_norm, max_norm)
        return result

    replace(undo, nn.utils.clip_grad, "_clip_grads_with_norm_", clip)
    replace(undo, nn.utils, "clip_grads_with_norm_", clip)


def _tap_optimizers(undo: ExitStack, listener: UpdateListener) -> None:
    # The frame of the outermost `step`. Wrapped optimizers fire the hooks twice, and a depth
    # count would go wrong after an exception, which fires no second hook.
    outermost: list[FrameType | None] = [None]

    def drop(loss: Any) -> NoReturn:
        step, outermost[0] = outermost[0], None
        assert step
        raise _UpdateDropped(step, loss)

    @uncompiled
    def before(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        frame = sys._getframe(1)
        caller = frame.f_back if outermost[0] else None
        while caller is not None:
            if caller is outermost[0]:
                listener.inner_update(optimizer)
                return None
            caller = caller.f_back
        outermost[0] = frame
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        listener.update_begins(optimizer, callable(closure), drop)
        if not callable(closure):
            return None

        def watched(*given: Any) -> Any:
            return listener.closure(lambda: closure(*given), optimizer, drop)

        if len(args) > 1:
            return (args[0], watched, *args[2:]), kwargs
        return args, {**kwargs, "closure": watched}

    @uncompiled
    def after(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if sys._getframe(1) is outermost[0]:
            listener.update_ends(optimizer)
            outermost[0] = None

    undo.callback(register_optimizer_step_pre_hook(before).remove)
    undo.callback(register_optimizer_step_post_hook(after).remove)


class _UpdateDropped(BaseException):
    """Leaves `optimizer.step` before it has changed anything."""

    def __init__(self, step: FrameType, loss: Any) -> None:
        self.step, self.loss = step, loss


def allow_dropping(undo: ExitStack) -> None:
    """Let a listener drop the updates of the optimizers that are made from now on."""
    add_hooks = Optimizer.profile_hook_step

    def with_hooks(function: Any) -> Any:
        return _droppable(add_hooks(function))

    replace(undo, Optimizer, "profile_hook_step", staticmethod(with_hooks))
    for kind in _subclasses(Optimizer):  # Those of which one was made before we came.
        if getattr(step := vars(kind).get("step"), "hooked", False):
            undo.callback(setattr, kind, "step", step)
            kind.step = _droppable(step)


def _subclasses(kind: Any) -> set[Any]:
    return {found for own in kind.__subclasses__() for found in (own, *_subclasses(own))}


def _droppable(step: Any) -> Any:
    @transparent
    @functools.wraps(step)
    def droppable_step(*args: Any, **kwargs: Any) -> Any:
        try:
            return step(*args, **kwargs)
        except _UpdateDropped as dropped:
            below = dropped.__traceback__ and dropped.__traceback__.tb_next
            if below is None or below.tb_frame is not dropped.step:
                raise  # To the optimizer that wraps this one.
            return dropped.loss

    return droppable_step


def on_clearing(undo: ExitStack, cleared: Callable[[Any], None]) -> None:
    """Call `cleared` with each optimizer or model whose gradients the script clears."""

    @transparent
    def zero_grad(original: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            cleared(args[0])
        return original(*args, **kwargs)

    wrap(undo, Optimizer, "zero_grad", zero_grad)
    wrap(undo, nn.Module, "zero_grad", zero_grad)


def on_making(undo: ExitStack, made: Callable[[Any], None]) -> None:
    """Call `made` with each new model, optimizer and scaler, also one that is copied or loaded."""

    @transparent
    def init(original: Any, thing: Any, /, *args: Any, **kwargs: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            made(thing)
        original(thing, *args, **kwargs)

    for kind in (nn.Module, Optimizer, GradScaler):
        wrap(undo, kind, "__init__", init)
        wrap(undo, kind, "__setstate__", init)


def before_freezing(undo: ExitStack, action: Callable[[], None]) -> None:
    def freeze(original: Any) -> None:
        action()
        original()

    wrap(undo, gc, "freeze", freeze)


def _tap_scaler(undo: ExitStack, passes: BackwardListener, listener: UpdateListener) -> None:
    """Tap GradScaler, since no optimizer hook fires for an update that it skips."""

    @uncompiled
    def scale(original: Any, scaler: GradScaler, outputs: Any) -> Any:
        if scaler.is_enabled():
            passes.loss_scaled(outputs)
        return original(scaler, outputs)

    @uncompiled
    def step(original: Any, scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(original, scaler, optimizer, *args, **kwargs)
        return listener.scaled_update(run, scaler, optimizer) if scaler.is_enabled() else run()

    wrap(undo, GradScaler, "scale", scale)
    wrap(undo, GradScaler, "step", step)


def innermost(optimizer: Any) -> Any:
    """The optimizer inside Lightning's or Accelerate's wrapper."""
    own = vars(optimizer)
    inner = own.get("_optimizer", own.get("optimizer"))
    return innermost(inner) if isinstance(inner, Optimizer) else optimizer


def pre_hooks(optimizer: Optimizer) -> list[Any]:
    return list(getattr(optimizer, "_optimizer_step_pre_hooks", {}).values())


def has_own_hooks(optimizer: Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def fused_scaling(optimizer: Optimizer) -> tuple[Tensor | None, Tensor | None]:
    """The skip flag and the scale that the scaler hands to a fused optimizer, which uses both."""
    return getattr(optimizer, "found_inf", None), getattr(optimizer, "grad_scale", None)


def before_saving(undo: ExitStack, saving: Callable[[Any, bool], None]) -> None:
    """Call `saving` with what is saved, and whether it goes to a file or only to a state dict."""

    def save(original: Any, *args: Any, **kwargs: Any) -> Any:
        saving(args[0] if args else kwargs.get("obj"), True)
        return original(*args, **kwargs)

    def state_dict(original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not args and kwargs.get("destination") is None:
            saving(module, False)
        return original(module, *args, **kwargs)

    def save_file(original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        saving(tensors, True)
        return original(tensors, *args, **kwargs)

    def tap_safetensors() -> None:
        wrap(undo, sys.modules["safetensors.torch"], "save_file", save_file)

    undo.callback(after_import("safetensors.torch", tap_safetensors))
    wrap(undo, torch, "save", save)
    replace(undo, torch.serialization, "save", torch.save)  # Pickle finds it by this name.
    wrap(undo, nn.Module, "state_dict", state_dict)
