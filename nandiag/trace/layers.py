"""Global hooks on every module, which keep track of the innermost running layer."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_forward_hook,
    register_module_forward_pre_hook,
)

from nandiag.compat import names
from nandiag.compat.hooks.calls import Keywords
from nandiag.compat.modes import building_graph
from nandiag.job.job import Job
from nandiag.loop.forward import ModelCalls
from nandiag.trace.dispatch import Dispatcher


class _Thread(threading.local):
    calls_beside = 0  # How deep it is in a model call that runs beside the training.


class LayerHooks:
    """Keeps the stack of running layers, and reports the outermost calls as model calls."""

    _calls: ModelCalls  # Once it is installed.

    def __init__(self, job: Job, dispatcher: Dispatcher, resume: Callable[[], None]) -> None:
        self._position, self._registry = job.position, job.registry
        self._dispatcher, self._resume = dispatcher, resume
        self._thread = _Thread()
        self._hooks = ExitStack()
        self._keywords = Keywords()

    def install(self, undo: ExitStack, calls: ModelCalls) -> None:
        self._calls = calls
        undo.enter_context(self._hooks)
        self._hook()
        self._keywords.install(undo)
        undo.callback(register_module_buffer_registration_hook(self._buffer_replaced).remove)

    def _hook(self) -> None:
        self._hooks.close()  # One export may run another.
        self._hooks.callback(register_module_forward_pre_hook(self._enter).remove)
        self._hooks.callback(register_module_forward_hook(self._leave, always_call=True).remove)

    @contextmanager
    def removed(self) -> Iterator[None]:
        """Take the hooks off for a block, since a strict export fails under any global hook."""
        self._hooks.close()
        try:
            yield
        finally:
            self._hook()

    def _is_the_scripts_call(self) -> bool:
        position = self._position
        return not (position.thread.loading or position.in_node() or building_graph())

    def _enter(self, module: nn.Module, args: Any) -> None:
        if is_dynamo_compiling():
            return
        layers = self._position.thread.layers
        if names.is_replica(module):  # In its own thread, but inside the model's call.
            self._dispatcher.join_thread()
            layers.append(self._registry.layer_of_replica(module))
            return
        is_beside = not layers and (self._thread.calls_beside or self._begins_beside_training())
        if is_beside:
            self._thread.calls_beside += 1
            return
        found = self._registry.find(module, not layers)
        is_a_model_call = not layers and self._is_the_scripts_call()
        if found and is_a_model_call:
            self._dispatcher.join_thread()
            self._resume()  # In case a `step` raised.
            self._calls.begin(module, found[1], args or self._keywords.latest)
        layers.append(found[0] if found else layers[-1])

    def _begins_beside_training(self) -> bool:
        is_beside = self._is_the_scripts_call() and self._calls.runs_beside_training()
        if is_beside:
            self._dispatcher.leave_thread()
        return is_beside

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if is_dynamo_compiling():
            return
        layers = self._position.thread.layers
        if not layers:
            if self._thread.calls_beside == 1:
                self._calls.ended_beside_training(module, output)
            self._thread.calls_beside = max(0, self._thread.calls_beside - 1)
            return
        layers.pop()
        ends_a_model_call = not (layers or output is None or names.is_replica(module))
        if not ends_a_model_call:
            return
        if self._is_the_scripts_call() and (found := self._registry.find(module, True)):
            self._calls.end(module, found[1], output)

    def _buffer_replaced(self, module: nn.Module, name: str, new: Tensor | None) -> None:
        old = getattr(module, name, None)
        if not isinstance(old, Tensor) or new is old:
            return
        if not self._position.preparing:
            replaced = self._position.context.replaced
            replaced[id(new)] = replaced.pop(id(old), old)
