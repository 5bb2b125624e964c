"""Outermost model calls: their inputs are kept, and in evaluation their outputs are checked."""

from __future__ import annotations

import inspect
import itertools
from typing import Any

import torch
from torch import nn

from nandiag.internals.tensors import inside_transform, unobserved
from nandiag.observe import probe
from nandiag.observe.census import Model
from nandiag.observe.position import Site
from nandiag.observe.supervisor import Supervisor

_MOST_INPUTS = 64


class ModelCalls:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    def begin(self, module: nn.Module, model: Model, inputs: Any) -> None:
        supervisor = self._supervisor
        if not (supervisor.observing and (model.parameters or model.buffers)):
            return
        if not supervisor.rewinding:
            self._count(module, model)
        if supervisor.source.traces:
            supervisor.sweep()
        page = supervisor.page
        page.calls, page.ahead = page.calls + 1, 0
        page.trains |= torch.is_grad_enabled() and (module.training or not model.trained)
        page.models[id(module)] = model.root()
        model.trained |= module.training
        for name, tensor in () if inside_transform() else probe.tensors_in(inputs, "input"):
            if not tensor.requires_grad:
                page.bytes += probe.size_of(tensor)
                if len(page.inputs) < _MOST_INPUTS:
                    page.inputs.append((name, tensor))

    def _count(self, module: nn.Module, model: Model) -> None:
        supervisor = self._supervisor
        supervisor.position.update = None  # In case a `step` raised.
        if not model.called:
            supervisor.census.note_called(model)
            with unobserved():
                for weight in itertools.islice(module.parameters(), 1):
                    supervisor.saw_device(weight.device)
        supervisor.relieve()
        supervisor.start(model=True)
        supervisor.calls_in_step += 1
        supervisor.position.trailing = None
        supervisor.clock.model_begins()

    def end(self, module: nn.Module, model: Model, output: Any) -> None:
        supervisor = self._supervisor
        if not (supervisor.observing and (model.parameters or model.buffers)):
            return
        clock = supervisor.clock
        if not supervisor.rewinding:
            clock.model_ended()
            if not clock.has_optimizer and clock.rule == "model calls":
                supervisor.policy.progress(clock.completed)
        # A model that has never been in training mode may be trained as it is.
        forgot_no_grad = not module.training and (model.trained or not clock.has_optimizer)
        if torch.is_grad_enabled() and not forgot_no_grad:
            return
        with unobserved():
            weight = next(module.parameters(), None)
            if weight is None:  # A metric or a loss.
                return
            supervisor.saw_device(weight.device)
            outputs = list(probe.floats_in(output, "output"))
        if len(outputs) > 1:  # A model may hand the batch back, missing labels and all.
            given = {id(tensor) for _, tensor in supervisor.page.inputs}
            outputs = [output for output in outputs if id(output[1]) not in given]
        site = supervisor.here("forward")
        if (root := model.root()) is not module and _is_in_forward(root, site):
            supervisor.note(
                f"The script calls {model.name}.forward(...) directly, so in evaluation only its "
                f"inner modules' outputs were checked. Call {model.name}(...) to check its own."
            )
        wait = supervisor.source.traces or not supervisor.gauge.is_remote(weight)
        judge = supervisor.judge
        supervisor.inspect(
            lambda: judge.values("output", outputs, site, "nan", later=not wait), wait
        )


def _is_in_forward(root: nn.Module | None, site: Site) -> bool:
    if root is None:
        return False
    code = getattr(inspect.unwrap(type(root).forward), "__code__", None)
    return any(running is code for running in site.stack[::2])
