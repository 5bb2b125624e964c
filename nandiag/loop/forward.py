"""Outermost model calls: their inputs are kept, and in evaluation their outputs are checked."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from nandiag import frames
from nandiag.compat.tensors import inside_transform, unobserved
from nandiag.loop.harm_checker import Named
from nandiag.loop.monitor import LoopMonitor, nothing
from nandiag.loop.position import Site
from nandiag.loop.registry import Model
from nandiag.tensors import stats
from nandiag.tensors.containers import named_floats, named_tensors

_UNWRITTEN = (
    "A model was called on unwritten memory, as by a FLOP counter. That output was not checked."
)


class ModelCalls:
    """Told by a back end when an outermost model call begins and ends."""

    def __init__(self, monitor: LoopMonitor) -> None:
        self._monitor = monitor

    def runs_beside_training(self) -> bool:
        """Whether an outermost call that begins now is kept out of the step, and its record."""
        if torch.is_grad_enabled():
            return False
        monitor = self._monitor
        return monitor.threads.runs_beside_training(bool(monitor.registry.optimizers))

    def ended_beside_training(self, module: nn.Module, output: Any) -> None:
        monitor = self._monitor
        with unobserved():
            is_model = monitor.observing and _has_weights(module)
            if is_model and any(stats.kind_of(t) == "nan" for _, t in _floats_in(output)):
                monitor.threads.follow_anyway()
                name = type(module).__name__
                monitor.note_unobserved(f"A call of {name} that returned NaN in another thread")

    def begin(self, module: nn.Module, model: Model, inputs: Any) -> None:
        monitor = self._monitor
        if not (monitor.observing and (model.parameters or model.buffers)):
            return
        trains = torch.is_grad_enabled() and (module.training or not model.trained)
        # A loss or a metric takes part in what the model before it did.
        is_model = (trains and not monitor.forward_pass.evaluating) or _has_weights(module)
        if is_model and monitor.harm_checker.has_evaluation_losses(also_remote=trains):
            monitor.inspect(nothing)
        if not monitor.rerunning:
            self._count(module, model)
        monitor.backend.before_model()
        context = monitor.context
        context.note_model_call(id(module), model.root(), trains)
        model.note_mode(module.training)
        tensors = []
        try:
            for name, tensor in () if inside_transform() else _tensors_given(inputs):
                tensors.append(tensor)
                if not tensor.requires_grad:
                    context.note_input(name, tensor)
        except Exception as error:
            monitor.step_aside("A model's input", error)
        if is_model and trains and (module.training or monitor.counter.has_optimizer):
            monitor.threads.note_training()
            monitor.forward_pass.training_call_begins(tensors)
        elif is_model:
            unwritten = any(map(monitor.backend.is_unwritten, tensors))
            monitor.forward_pass.evaluation_call_begins(unwritten)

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
            monitor.forward_pass.evaluation_call_ended()
            if monitor.forward_pass.on_unwritten_memory:
                monitor.note(_UNWRITTEN)
                return
            try:
                outputs = _floats_in(output)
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


def _tensors_given(inputs: Any) -> Iterator[Named]:
    return named_tensors(inputs, "input", opens=frames.is_user_class)


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _floats_in(output: Any) -> list[Named]:
    """A library's own objects, such as a cache, are searched only if there is nothing else."""
    found = list(named_floats(output, "output", opens=frames.is_user_class))
    return found or list(named_floats(output, "output", opens=lambda kind: True))


def _is_in_forward(root: nn.Module | None, site: Site) -> bool:
    if root is None:
        return False
    code = getattr(inspect.unwrap(type(root).forward), "__code__", None)
    return any(running is code for running in site.stack[::2])
