"""Global hooks on every module, which keep track of the innermost running layer."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_forward_hook,
    register_module_forward_pre_hook,
)

from nandiag.compat import names
from nandiag.compat.modes import building_graph
from nandiag.compat.patching import wrap
from nandiag.loop.forward import ModelCalls
from nandiag.loop.monitor import LoopMonitor


def follow(
    undo: ExitStack,
    monitor: LoopMonitor,
    before_model: Callable[[], None],
    join_thread: Callable[[], None],
) -> None:
    position, registry, calls = monitor.position, monitor.registry, ModelCalls(monitor)
    thread = position.thread

    def is_the_scripts_call() -> bool:
        return not (thread.loading or position.in_node() or building_graph())

    def enter(module: nn.Module, args: Any) -> None:
        if is_dynamo_compiling():
            return
        layers = thread.layers
        if names.is_replica(module):  # In its own thread, but inside the model's call.
            join_thread()
            layers.append(registry.layer_of_replica(module))
            return
        found = registry.find(module, not layers)
        if not layers and found and is_the_scripts_call():
            before_model()
            calls.begin(module, found[1], args or names.hooked_kwargs(sys._getframe(1)))
        layers.append(found[0] if found else layers[-1])

    def leave(module: nn.Module, args: Any, output: Any) -> None:
        if is_dynamo_compiling() or not thread.layers:
            return
        thread.layers.pop()
        if thread.layers or output is None or names.is_replica(module):
            return
        if not is_the_scripts_call():
            return
        if found := registry.find(module, True):
            calls.end(module, found[1], output)

    def buffer_replaced(module: nn.Module, name: str, new: Tensor | None) -> None:
        old = getattr(module, name, None)
        if isinstance(old, Tensor) and new is not old and not position.preparing:
            replaced = monitor.context.replaced
            replaced[id(new)] = replaced.pop(id(old), old)

    def hook() -> None:
        hooks.close()  # One export may run another.
        hooks.callback(register_module_forward_pre_hook(enter).remove)
        hooks.callback(register_module_forward_hook(leave, always_call=True).remove)

    def unhooked(export: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A strict export fails if there is any global hook."""
        hooks.close()
        try:
            return export(*args, **kwargs)
        finally:
            hook()

    hooks = undo.enter_context(ExitStack())
    hook()
    wrap(undo, torch.export, "export", unhooked)
    undo.callback(register_module_buffer_registration_hook(buffer_replaced).remove)
