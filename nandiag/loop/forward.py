"""Outermost model calls: their inputs are kept, and in evaluation their outputs are checked."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from nandiag import frames
from nandiag.checks.state import StateChecks
from nandiag.compat import names
from nandiag.compat.tensors import has_no_values, inside_transform, is_dense, unobserved
from nandiag.job.job import Job
from nandiag.job.position import Site
from nandiag.loop import returns
from nandiag.loop.alarms import Alarms
from nandiag.loop.backend import Backend
from nandiag.loop.policy import Policy
from nandiag.loop.steps import Steps
from nandiag.models.registry import Model
from nandiag.tensors import stats
from nandiag.tensors.containers import Named, named_floats, named_tensors, tensors_in

_MODULE_CALL = nn.Module.__call__.__code__
_UNWRITTEN = (
    "A model was called on unwritten memory, as by a FLOP counter. That output was not checked."
)


class ModelCalls:
    """Listens to a back end, which tells it of model calls and of what is done with results."""

    def __init__(
        self,
        job: Job,
        checks: StateChecks,
        alarms: Alarms,
        steps: Steps,
        backend: Backend,
        policy: Policy,
    ) -> None:
        self._job, self._checks, self._alarms = job, checks, alarms
        self._steps, self._backend, self._policy = steps, backend, policy

    def record_is_full(self) -> None:
        """The back end is about to forget its record, so this is the last time to find harm."""
        self._steps.check_state()

    def runs_beside_training(self) -> bool:
        """Whether an outermost call that begins now is kept out of the step, and its record."""
        if torch.is_grad_enabled():
            return False
        job = self._job
        return job.threads.runs_beside_training(bool(job.registry.optimizers))

    def ended_beside_training(self, module: nn.Module, output: Any) -> None:
        job = self._job
        with unobserved():
            is_model = job.observing and _has_weights(module)
            if is_model and any(stats.kind_of(t) == "nan" for _, t in _floats_in(output)):
                job.threads.follow_anyway()
                name = type(module).__name__
                job.notes.not_observed(f"A call of {name}", "it returned NaN in another thread")

    def begin(self, module: nn.Module, model: Model, inputs: Any) -> None:
        job = self._job
        if not (job.observing and model.has_state):
            return
        trains = torch.is_grad_enabled() and (module.training or not model.trained)
        # A loss or a metric takes part in what the model before it did.
        is_model = (trains and not job.forward_pass.evaluating) or _has_weights(module)
        if is_model and self._checks.harm_checker.has_evaluation_losses(also_remote=trains):
            self._alarms.handle(self._checks.pending())
        self._count(module, model)
        if self._backend.checks_at_once:
            self._steps.check_state()
        context = job.position.context
        context.note_model_call(id(module), model.root(), trains)
        model.trained |= module.training
        tensors = []
        try:
            for name, tensor in () if inside_transform() else _tensors_given(inputs):
                tensors.append(tensor)
                if not tensor.requires_grad:
                    context.note_input(name, tensor)
        except Exception as error:
            job.notes.step_aside("A model's input", error)
        job.carried.call_begins(tensors)
        is_training = trains and (module.training or job.counter.has_optimizer)
        if is_model and is_training:
            job.threads.note_training()
            unwritten = bool(tensors) and all(map(self._backend.writes.is_unwritten, tensors))
            job.forward_pass.training_call_begins(tensors, unwritten)
        elif is_model:
            unwritten = any(map(self._backend.writes.is_unwritten, tensors))
            job.forward_pass.evaluation_call_begins(unwritten)

    def _count(self, module: nn.Module, model: Model) -> None:
        job = self._job
        job.position.update = None  # In case a `step` raised.
        if not model.called:
            job.registry.note_called(model)
            with unobserved():
                for weight in itertools.islice(names.weights_in(module), 1):
                    job.saw_device(weight.device)
        self._steps.model_begins()

    def end(self, module: nn.Module, model: Model, output: Any) -> None:
        job = self._job
        if not (job.observing and model.has_state):
            return
        counter = job.counter
        if not counter.now.passes and _is_only_a_shape(output):
            return
        # A model that has never been in training mode may be trained as it is.
        forgot_no_grad = not module.training and (model.trained or not counter.has_optimizer)
        is_training = torch.is_grad_enabled() and not forgot_no_grad
        is_a_part = not is_training and model.root() is not module
        is_inside_forward = is_a_part and self.follow_forward(counts=True)
        if not is_inside_forward:
            self._count_end()
        if is_training:
            job.carried.call_ended(output)
            return
        with unobserved():
            weight = next(names.weights_in(module), None)
            if weight is None:  # A metric or a loss.
                return
            job.saw_device(weight.device)
            job.forward_pass.evaluation_call_ended()
            if job.forward_pass.on_unwritten_memory:
                job.notes.note(_UNWRITTEN)
                return
        if not is_inside_forward:
            later = job.queue.is_remote(weight) and not self._backend.checks_at_once
            self._check_output(output, later)

    def _count_end(self) -> None:
        counter = self._job.counter
        counter.model_ended()
        if not counter.has_optimizer and counter.rule == "model calls":
            self._policy.on_progress(counter.completed)

    def follow_forward(self, counts: bool = False) -> bool:
        """If the script is inside a `model.forward(...)` of its own, check what that returns.

        Torch runs no hook for such a call. Returns whether there is one, and it can be followed.
        """
        frame = _running_forward()
        if frame is None or not self._job.observing:
            return False
        if frame.f_trace and not counts:
            return True

        def returned(output: Any) -> None:
            if self._job.observing and output is not None:
                if counts:
                    self._count_end()
                self._check_output(output, later=False)

        if not (is_followed := returns.on_return(frame, returned)):
            reason = "a debugger is in the way; call model(...) instead"
            self._job.notes.not_observed("What model.forward(...) returns", reason)
        return is_followed

    def _check_output(self, output: Any, later: bool) -> None:
        """Check what a model has returned in evaluation."""
        job, site = self._job, self._job.here("forward")
        with unobserved():
            try:
                outputs = _floats_in(output)
            except Exception as error:
                job.notes.step_aside("A model's output", error)
                return
            if len(outputs) > 1:  # A model may hand the batch back, missing labels and all.
                given = {id(tensor) for _, tensor in job.position.context.inputs}
                outputs = [output for output in outputs if id(output[1]) not in given]
            self._checks.harm_checker.values(
                "output", outputs, site, later=later, on_inf=self._output_is_infinite
            )
        if not later:
            self._alarms.handle(self._checks.pending())

    def _output_is_infinite(self, name: str, output: Tensor, site: Site) -> None:
        if self._backend.writes.has_overflowed(output):
            self._job.notes.warn(site, f"In evaluation, a model's {name} held Inf")

    def loss_was_returned(self, loss: object) -> None:
        """One of torch's loss functions has returned this, in evaluation."""
        if not (isinstance(loss, Tensor) and self._job.observing) or inside_transform():
            return
        site = self._job.here("forward")
        with unobserved():
            is_one_number = is_dense(loss) and loss.dim() == 0
            if is_one_number and loss.is_floating_point():
                self._checks.harm_checker.evaluation_loss(loss, site)

    def number_was_read(self, number: object) -> None:
        """The script has read this out of a tensor, in evaluation."""
        if isinstance(number, float) and number != number:
            site = self._job.here("forward")
            if not self._checks.harm_checker.is_tested(site.stack):
                self._job.notes.warn(site, "Evaluation read out a NaN")


def _tensors_given(inputs: Any) -> Iterator[Named]:
    return named_tensors(inputs, "input", opens=frames.is_user_class)


def _has_weights(module: nn.Module) -> bool:
    return next(names.weights_in(module), None) is not None


def _is_only_a_shape(output: Any) -> bool:
    with unobserved():
        return has_no_values(next(tensors_in(output), None))


def _floats_in(output: Any) -> list[Named]:
    """A library's own objects, such as a cache, are searched only if there is nothing else."""
    found = list(named_floats(output, "output", opens=frames.is_user_class))
    return found or list(named_floats(output, "output", opens=lambda kind: True))


def _running_forward() -> FrameType | None:
    """The outermost frame of a `forward` of a module with weights, unless torch has called it."""
    found = None
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount:
            owner = frame.f_locals.get(code.co_varnames[0])
            found = frame if isinstance(owner, nn.Module) and _has_weights(owner) else found
        elif code is _MODULE_CALL:
            found = None
        frame = frame.f_back
    return found
