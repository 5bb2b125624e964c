"""Outermost model calls: their inputs are kept, and in evaluation their outputs are checked."""

from __future__ import annotations

import inspect
import itertools
from typing import Any

import torch
from torch import nn

from nandiag.compat.tensors import inside_transform, unobserved
from nandiag.loop.monitor import LoopMonitor
from nandiag.loop.position import Site
from nandiag.loop.registry import Model
from nandiag.tensors.containers import named_floats, named_tensors


class ModelCalls:
    """Told by a back end when an outermost model call begins and ends."""

    def __init__(self, monitor: LoopMonitor) -> None:
        self._monitor = monitor

    def begin(self, module: nn.Module, model: Model, inputs: Any) -> None:
        monitor = self._monitor
        if not (monitor.observing and (model.parameters or model.buffers)):
            return
        if not monitor.rerunning:
            self._count(module, model)
        monitor.backend.before_model()
        context = monitor.context
        trains = torch.is_grad_enabled() and (module.training or not model.trained)
        context.note_model_call(id(module), model.root(), trains)
        model.note_mode(module.training)
        try:
            for name, tensor in () if inside_transform() else named_tensors(inputs, "input"):
                if not tensor.requires_grad:
                    context.note_input(name, tensor)
        except Exception as error:
            monitor.step_aside("A model's input", error)

    def _count(self, module: nn.Module, model: Model) -> None:
        monitor = self._monitor
        monitor.position.leave_update()  # In case a `step` raised.
        if not model.called:
            monitor.registry.note_called(model)
            with unobserved():
                for weight in itertools.islice(module.parameters(), 1):
                    monitor.saw_device(weight.device)
        monitor.model_begins()

    def end(self, module: nn.Module, model: Model, output: Any) -> None:
        monitor = self._monitor
        if not (monitor.observing and (model.parameters or model.buffers)):
            return
        counter = monitor.counter
        if not monitor.rerunning:
            counter.model_ended()
            if not counter.has_optimizer and counter.rule == "model calls":
                monitor.policy.on_progress(counter.completed)
        # A model that has never been in training mode may be trained as it is.
        forgot_no_grad = not module.training and (model.trained or not counter.has_optimizer)
        if torch.is_grad_enabled() and not forgot_no_grad:
            return
        with unobserved():
            weight = next(module.parameters(), None)
            if weight is None:  # A metric or a loss.
                return
            monitor.saw_device(weight.device)
            try:
                outputs = list(named_floats(output, "output"))
            except Exception as error:
                monitor.step_aside("A model's output", error)
                return
        if len(outputs) > 1:  # A model may hand the batch back, missing labels and all.
            given = {id(tensor) for _, tensor in monitor.context.inputs}
            outputs = [output for output in outputs if id(output[1]) not in given]
        site = monitor.here("forward")
        if (root := model.root()) is not module and _is_in_forward(root, site):
            monitor.note(
                f"The script calls {model.name}.forward(...) directly, so in evaluation only its "
                f"inner modules' outputs were checked. Call {model.name}(...) to check its own."
            )
        monitor.backend.check_values(
            lambda later: monitor.harm_checker.values("output", outputs, site, later=later),
            can_wait=monitor.queue.is_remote(weight),
        )


def _is_in_forward(root: nn.Module | None, site: Site) -> bool:
    if root is None:
        return False
    code = getattr(inspect.unwrap(type(root).forward), "__code__", None)
    return any(running is code for running in site.stack[::2])
