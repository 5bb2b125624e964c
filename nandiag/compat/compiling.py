"""Keep nandiag out of torch.compile's way, and torch.compile out of the tracer's."""

from __future__ import annotations

import functools
import importlib
import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, TypeVar, cast

import torch
from torch import nn

from nandiag.compat.patching import replace, wrap

F = TypeVar("F", bound=Callable[..., Any])


def _skip_frames(function: Any, callees_too: bool) -> None:
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        callees = skip if callees_too else frames._FrameAction.DEFAULT
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, callees))
    else:  # torch 2.6
        frames.skip_code(function.__code__)


def uncompiled(function: F) -> F:
    """Like `torch.compiler.disable`, but it neither imports the compiler nor adds a call."""
    _skip_frames(function, True)
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def transparent(function: F) -> F:
    """Have the compiler start at what this function calls, as it does for `Module.__call__`."""
    _skip_frames(function, False)
    return function


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def _for_torch_itself() -> bool:
    """Whether torch is the caller, as when `cond` or `flex_attention` builds its operator."""
    caller = sys._getframe(3).f_globals.get("__name__", "")
    return bool(caller.startswith("torch.") and caller != "torch.nn.modules.module")


def run_eagerly(undo: ExitStack, on_use: Callable[[], None]) -> None:
    """Make the script's torch.compile do nothing, since a mode cannot see inside fused kernels.

    A module keeps its wrapper, so that `_orig_mod` and the keys of its state dict stay the same.
    """

    def eager(model: Any) -> Any:
        on_use()
        if not isinstance(model, nn.Module):
            return model
        from torch._dynamo.eval_frame import OptimizedModule

        return OptimizedModule(model, cast(Any, _unchanged))

    def optimize(*_: Any, **__: Any) -> Any:
        return eager

    def compile_(original: Callable[..., Any], model: Any = None, **options: Any) -> Any:
        if options.get("disable") or _for_torch_itself():
            return original(model, **options)
        if not isinstance(model, nn.Module):
            return eager if model is None else eager(model)
        with ExitStack() as scope:  # Lightning wraps torch.compile, to put notes on the module.
            replace(scope, importlib.import_module("torch._dynamo"), "optimize", optimize)
            return original(model, **options)

    wrap(undo, torch, "compile", compile_)
    warnings.filterwarnings("ignore", _HOOK_WARNING)
    undo.callback(_remove_filter, warnings.filters[0])


_HOOK_WARNING = r"Using `torch.compile\(module\)` when there are global hooks"


def _remove_filter(entry: Any) -> None:
    if entry in warnings.filters:
        cast(list[Any], warnings.filters).remove(entry)


def _unchanged(function: F) -> F:
    return function


def on_compiled_functions(undo: ExitStack, around: Callable[[Any], Any]) -> None:
    """Pass each function that the script compiles through `around`."""

    def finish(compiled: Any) -> Any:
        return compiled if isinstance(compiled, nn.Module | type) else around(compiled)

    def compile_(original: Callable[..., Any], model: Any = None, **options: Any) -> Any:
        if _for_torch_itself():
            return original(model, **options)
        if model is None:
            return lambda later: finish(original(later, **options))
        return finish(original(model, **options))

    wrap(undo, torch, "compile", compile_)


def force_eager(undo: ExitStack) -> bool:
    """Run what is already compiled eagerly. Returns whether there can be any such thing."""
    is_loaded = "torch._dynamo" in sys.modules
    if is_loaded:
        undo.enter_context(torch.compiler.set_stance("force_eager"))
    return is_loaded


def as_compiled(forced_eager: bool) -> AbstractContextManager[Any]:
    """Undo `force_eager` for a block. Under it, an export of torch 2.6 would capture no graph."""
    return torch.compiler.set_stance("default") if forced_eager else nullcontext()


def around_export(undo: ExitStack, around: Callable[[Callable[[], Any]], Any]) -> None:
    """Send each export through `around`: it would trace our hooks and modes, or refuse them."""

    def export(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return around(functools.partial(original, *args, **kwargs))

    wrap(undo, torch.export, "export", export)
