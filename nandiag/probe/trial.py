"""Run a logged step again on an edited batch, and leave no trace of that."""

from __future__ import annotations

import contextlib
import io
import logging
import math
import threading
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nandiag import frames
from nandiag.compat import compiling, names
from nandiag.compat.hooks import training
from nandiag.compat.tensors import is_dense, unobserved
from nandiag.debugging import without_warnings
from nandiag.loop.monitor import LoopMonitor
from nandiag.probe.edit import Edit
from nandiag.probe.margins import RiskyOp
from nandiag.probe.trial_mode import TrialMode
from nandiag.tensors import rng, stats
from nandiag.tensors.containers import named_floats, tensors_in
from nandiag.tensors.rng import RngState
from nandiag.watch.attributes import refill
from nandiag.watch.call_log import LoggedCall, Output
from nandiag.watch.call_recorder import CallRecorder
from nandiag.watch.python_state import Kept

log = logging.getLogger(__name__)


@dataclass
class Outcome:
    """What came of one trial."""

    # What is not finite: "loss", "gradient", or a value that would outlast the step.
    nonfinite: set[object] = field(default_factory=set)
    error: str | None = None
    distances: dict[RiskyOp, float] = field(default_factory=dict)
    random_ops: set[str] = field(default_factory=set)
    # Only of a thorough trial:
    origins: set[str] = field(default_factory=set)
    predictions: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    results: dict[Output, Tensor] = field(
        default_factory=dict
    )  # Of the calls, if they are asked for.


class Trials:
    """Inside a `with` block, the script stands at the start of the logged step."""

    def __init__(self, monitor: LoopMonitor, call_recorder: CallRecorder) -> None:
        self._monitor, self._recorder = monitor, call_recorder
        self.call_log = call_log = call_recorder.call_log
        with unobserved(autograd=True):
            leaves = (t for t in call_log.leaves if t.requires_grad and names.is_base(t))
            weights = [tracked.tensor for tracked in monitor.registry.parameters()]
            trained = (*weights, *(t for t in leaves if t.grad_fn is None))
            self.trained = list({id(tensor): tensor for tensor in trained}.values())
            self._has_grad = {id(t) for t in self.trained if _has_dense_gradient(t)}
            self.living = dict(call_log.living_outputs())
        self._running_in: int | None = None  # The thread.
        self.has_scaler = any(scaler.is_enabled() for scaler in monitor.registry.scalers)

    def __enter__(self) -> Trials:
        monitor, recorder = self._monitor, self._recorder
        with ExitStack() as scope:
            scope.callback(recorder.come_back, recorder.leave())
            scope.callback(recorder.switch, recorder.on)
            recorder.switch(on=False)
            scope.enter_context(monitor.suspended())
            scope.enter_context(monitor.rerun())
            scope.enter_context(contextlib.redirect_stdout(io.StringIO()))
            scope.enter_context(contextlib.redirect_stderr(io.StringIO()))
            scope.enter_context(without_warnings())
            scope.enter_context(recorder.noting_inner_calls([]))
            compiling.force_eager(scope)
            scope.callback(register_optimizer_step_pre_hook(_refuse_update).remove)
            training.before_saving(scope, self._refuse_save)
            scope.callback(torch.clear_autocast_cache)
            scope.callback(RngState.now(monitor.device).restore)
            for tensor in self.trained:
                scope.callback(setattr, tensor, "grad", tensor.grad)
            self.call_log.undo_log.redo_on_exit(scope)
            self.call_log.undo_log.undo()
            self._scope = scope.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._scope.close()

    def _refuse_save(self, content: Any, to_a_file: bool) -> None:
        if to_a_file and self._running_in == threading.get_ident():
            raise RuntimeError("a file is saved inside the forward or backward pass")

    def run(self, edit: Edit, thorough: bool = False) -> Outcome:
        monitor = self._monitor
        mode = TrialMode(
            monitor.position, thorough=thorough, has_other_indices=edit.changes_indices
        )
        with ExitStack() as undo:
            self._running_in = threading.get_ident()
            undo.callback(setattr, self, "_running_in", None)
            self._keep_state(undo)
            undo.callback(mode.take_back_writes)
            trial = _Trial(self, monitor, edit, mode, undo, keeps_results=thorough and edit.is_none)
            try:
                with mode:
                    self.call_log.run_again(trial.run_call, eagerly=True)
            except Exception as error:
                if frames.came_from_signal_handler(error):
                    raise
                log.debug("the trial %r raised", edit.words, exc_info=edit.is_none)
                trial.outcome.error = frames.summary_of(error)
            return trial.finish()

    def _keep_state(self, undo: ExitStack) -> None:
        """A forward pass may put other tensors in their places, which no op shows."""
        registry = self._monitor.registry
        for module in (module for root in registry.roots() for module in root.modules()):
            if type(buffers := names.own_buffers(module)) is dict and buffers:
                undo.callback(refill, buffers, dict(buffers))
        for tensor in (*self.trained, *(tracked.tensor for tracked in registry.buffers())):
            if not nn.parameter.is_lazy(tensor) and is_dense(tensor):
                undo.callback(_rebind, tensor, tensor.data)
        for tensor in self.trained:
            own = {key: list(v) if type(v) is list else v for key, v in vars(tensor).items()}
            undo.callback(refill, vars(tensor), dict(vars(tensor)))
            vars(tensor).update(own)  # Opacus collects its gradients in such lists.
            with unobserved():  # The script may clear its gradients in place, or read them.
                tensor.grad = torch.zeros_like(tensor) if id(tensor) in self._has_grad else None
        torch.clear_autocast_cache()


class _Trial:
    """Makes the calls of one trial, and looks at what each leaves."""

    def __init__(
        self,
        trials: Trials,
        monitor: LoopMonitor,
        edit: Edit,
        mode: TrialMode,
        undo: ExitStack,
        keeps_results: bool,
    ) -> None:
        self.outcome = Outcome()
        self._trials, self._monitor, self._edit, self._mode = trials, monitor, edit, mode
        self._undo, self._keeps_results = undo, keeps_results
        self._index = -1
        self._rng: RngState | None = None  # If the trial has left the recorded random numbers.
        self._outputs: dict[Output, Tensor] = {}
        for own, values in edit.values.items():
            if isinstance(own.source, Tensor):
                self._replace(own.source, values)
            else:
                self._outputs[own.source] = values

    def _replace(self, tensor: Tensor, values: Tensor) -> None:
        with unobserved():
            self._undo.callback(_rebind, tensor, tensor.data)
            tensor.data = values.to(tensor.device, copy=True)

    def run_call(self, call: LoggedCall, make: partial[Any]) -> Any:
        self._index += 1
        draws_anew = bool(call.rng and self._edit.skipped_draws)
        with unobserved():
            if draws_anew and self._rng:
                self._rng.restore()
            elif draws_anew:
                rng.skip_draws(self._edit.skipped_draws, self._monitor.device)
        if self._edit.sizes and not call.tables:
            make = _with_sizes(make, *self._edit.sizes)
        if is_backward := call.is_backward:
            self._note("loss", _scalars(make.args[:1]))
        if is_backward or getattr(call.function, "__name__", "") == "grad":
            make = _retaining(make, 2 if is_backward else 3)
        try:
            value = self._monitor.position.beneath(call.site.stack, make)
        finally:
            self._look_at_model(call)
        if draws_anew:
            with unobserved():
                self._rng = RngState.of_torch(self._monitor.device)
        if is_backward and not self._trials.has_scaler:
            self._look_at_gradients()
        self._take_results(call, value)
        return value

    def _take_results(self, call: LoggedCall, value: Any) -> None:
        for position, tensor in enumerate(tensors_in(value, any_object=True)):
            output = Output(self._index, position)
            if output in self._outputs:
                self._replace(tensor, self._outputs[output])
            if output in self._trials.living and not call.tables and not tensor.requires_grad:
                self._note(output, [tensor])
            if self._keeps_results and is_dense(tensor):
                is_data = not call.tables and tensor.grad_fn is None
                self._keep_result(output, tensor, is_data)

    def _keep_result(self, output: Output, tensor: Tensor, is_data: bool) -> None:
        """A view of older memory stays one: the writes to that are taken back."""
        with unobserved():
            kept = tensor.detach() if is_data else _shape_of(tensor)
            is_new = is_data and self._mode.has_made(tensor)
            self.outcome.results[output] = kept.clone() if is_new else kept

    def _look_at_gradients(self) -> None:
        gradients = [tensor.grad for tensor in self._trials.trained]
        if self._with_nonfinite_norms(gradients):
            self.outcome.nonfinite.add("squared gradient")  # As in Adam's second moment.
            self._note("gradient", gradients)

    def _look_at_model(self, call: LoggedCall) -> None:
        """Its buffers and attributes are put back as the trial ends."""
        if not call.tables:
            return
        held = [value for table in call.tables for value in table.values() if _may_hold(value)]
        held += [tensor for own in call.kept for tensor in Kept.of(own.holder).tensors()]
        with unobserved():
            tensors = [t for _, t in named_floats(held, depth=3) if not isinstance(t, nn.Parameter)]
        kinds = self._kinds(tensors)
        self.outcome.nonfinite |= {(self._index, *entry) for entry in enumerate(sorted(kinds))}

    def _with_nonfinite_norms(self, values: Iterable[Any]) -> list[Tensor]:
        queue = self._monitor.queue
        with unobserved():
            tensors = [tensor for _, tensor in named_floats(list(values))]
            reading = queue.norms(tensors)
            queue.read()
        return [tensor for tensor, norm in zip(tensors, reading.values) if not math.isfinite(norm)]

    def _kinds(self, values: Iterable[Any]) -> list[str]:
        """Of those that are not finite."""
        suspicious = self._with_nonfinite_norms(values)
        with unobserved():
            return [kind for tensor in suspicious if (kind := stats.kind_of(tensor))]

    def _note(self, what: object, values: Iterable[Any]) -> None:
        if self._kinds(values):
            self.outcome.nonfinite.add(what)

    def finish(self) -> Outcome:
        for key, region in self._trials.call_log.written.items():
            with contextlib.suppress(IndexError):  # It is a field of a batch that was cut.
                self._note(key, [region.read()])
        mode, outcome = self._mode, self.outcome
        outcome.distances, outcome.origins = mode.distances(), mode.origins
        outcome.predictions, outcome.random_ops = mode.predictions, mode.random_ops
        return outcome


def _has_dense_gradient(tensor: Tensor) -> bool:
    return tensor.grad is not None and is_dense(tensor.grad) and tensor.grad.dtype == tensor.dtype


def _may_hold(value: Any) -> bool:
    return isinstance(value, Tensor) or (type(value) in (list, tuple, dict) and len(value) > 0)


def _scalars(value: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(value) if tensor.numel() == 1]


def _shape_of(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, device="meta")


def _rebind(tensor: Tensor, data: Tensor) -> None:
    if (tensor.data_ptr(), tensor.shape) != (data.data_ptr(), data.shape):
        tensor.data = data


def _retaining(make: partial[Any], position: int) -> partial[Any]:
    """The pass may run on into a graph that the script has yet to differentiate."""
    if len(make.args) > position:
        return partial(
            make.func, *make.args[:position], True, *make.args[position + 1 :], **make.keywords
        )
    return partial(make, retain_graph=True)


def _with_sizes(make: partial[Any], old: int, new: int) -> partial[Any]:
    """The logged calls hold the batch size as a plain number, as in `x.view(len(x), -1)`."""

    def resized(value: Any) -> Any:
        if type(value) in (tuple, list, torch.Size):
            return type(value)(resized(item) for item in value)
        return new if type(value) is int and value == old else value

    return partial(make.func, *map(resized, make.args), **make.keywords)


def _refuse_update(*_: object) -> NoReturn:
    raise RuntimeError("an optimizer steps inside the forward or backward pass")
