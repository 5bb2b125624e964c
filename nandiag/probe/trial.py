"""Run a logged step again and again, each time on another edit of its batch."""

from __future__ import annotations

import contextlib
import logging
import math
import pickle
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nandiag import frames
from nandiag.compat import names
from nandiag.compat.tensors import is_dense, unobserved
from nandiag.job.job import Job
from nandiag.job.position import Position
from nandiag.probe.edit import Edit
from nandiag.probe.feeding import EditFeeder
from nandiag.probe.margins import RiskyOp
from nandiag.probe.trial_mode import TrialMode
from nandiag.rerun.call_log import CallLog
from nandiag.rerun.functions import function_traits
from nandiag.rerun.logged_call import LoggedCall, Output
from nandiag.rerun.python_state import Kept
from nandiag.rerun.repeat import run_again
from nandiag.rerun.rewind import Rewind
from nandiag.rerun.saved_state import SavedState
from nandiag.rerun.stand_ins import CannotBeCopied
from nandiag.tensors import stats
from nandiag.tensors.containers import named_floats, tensors_in

log = logging.getLogger(__name__)


@dataclass
class Outcome:
    """What came of one trial."""

    # What is not finite: "loss", "gradient", or a value that would outlast the step.
    nonfinite: set[object] = field(default_factory=set)
    error: str | None = None
    distances: dict[RiskyOp, float] = field(default_factory=dict)
    random_ops: set[str] = field(default_factory=set)
    reads: dict[int, bytes] = field(default_factory=dict)  # What Python was handed, by the call.
    harmed_at: int | None = None  # The call that differentiated a non-finite loss, or that raised.
    # Only of a thorough trial:
    origins: set[str] = field(default_factory=set)
    predictions: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    results: dict[Output, Tensor] = field(default_factory=dict)  # Of the unedited step's calls.


class Trials:
    """Runs trials of one step, inside its `Rewind`'s `running`. Each leaves it as it found it."""

    def __init__(self, job: Job, call_log: CallLog, rewind: Rewind) -> None:
        self.job, self.call_log = job, call_log
        with unobserved(autograd=True):
            leaves = (t for t in call_log.leaves if t.requires_grad and names.is_base(t))
            weights = [tracked.tensor for tracked in job.registry.parameters()]
            trained = (*weights, *(t for t in leaves if t.grad_fn is None))
            self.trained = list({id(tensor): tensor for tensor in trained}.values())
            self._has_grad = {id(t) for t in self.trained if _has_dense_gradient(t)}
            self.living = dict(call_log.living_outputs())
        self.has_scaler = any(scaler.is_enabled() for scaler in job.registry.scalers)
        rewind.to_start_of(call_log)
        self.start = SavedState(strict=False)
        self.start.add(rewind.roots(call_log))

    def run(self, edit: Edit, thorough: bool = False) -> Outcome:
        """Run one trial. If `thorough`, also find the places that make non-finite values."""
        trial = _Trial(self, edit, thorough)
        with ExitStack() as scope:
            scope.callback(self.start.put_back)
            scope.callback(register_optimizer_step_pre_hook(_refuse_update).remove)
            self._give_new_gradients()
            torch.clear_autocast_cache()
            return trial.run()

    def _give_new_gradients(self) -> None:
        """Give the trial its own gradients, since the script may read or clear them in place."""
        with unobserved():
            for tensor in self.trained:
                tensor.grad = torch.zeros_like(tensor) if id(tensor) in self._has_grad else None
                if tensor.grad is not None:
                    self.start.writes.leave_alone(tensor.grad.untyped_storage())


class _Trial:
    """Makes the calls of one trial, and looks at what each leaves."""

    def __init__(self, trials: Trials, edit: Edit, thorough: bool) -> None:
        self.outcome = Outcome()
        self._trials, self._edit = trials, edit
        self._position = Position(trials.job.counter)
        self._mode = TrialMode(
            self._position,
            trials.start.writes,
            thorough=thorough,
            has_other_indices=edit.changes_indices,
        )
        self._feeder = EditFeeder(edit, trials.job.device, self._beneath)
        self._keeps_results = thorough and edit.is_none

    def _beneath(self, call: LoggedCall, make: Callable[[], Any]) -> Any:
        return self._position.beneath(call.site.stack, make)

    def run(self) -> Outcome:
        mode, outcome, call_log = self._mode, self.outcome, self._trials.call_log
        self._feeder.replace_given_tensors()
        try:
            with mode:
                run_again(call_log, self._run_call, eagerly=True)
        except Exception as error:
            if frames.came_from_signal_handler(error):
                raise
            log.debug("the trial %r raised", self._edit.words, exc_info=self._edit.is_none)
            is_ours = isinstance(error, CannotBeCopied)
            outcome.error = str(error) if is_ours else frames.summary_of(error)
            outcome.harmed_at = outcome.harmed_at or self._feeder.index
        if not any(call.is_backward for call in call_log.calls):  # The script sets them itself.
            self._look_at_gradients()
        for key, region in call_log.undo_log.written.items():
            with contextlib.suppress(IndexError):  # It is a field of a batch that was cut.
                self._note(key, [region.read()])
        outcome.distances, outcome.origins = mode.distances(), mode.origins
        outcome.predictions, outcome.random_ops = mode.predictions, mode.random_ops
        return outcome

    def _run_call(self, call: LoggedCall, make: partial[Any]) -> Any:
        outcome = self.outcome
        if call.is_backward and self._note("loss", _scalars(make.args[:1])):
            outcome.harmed_at = outcome.harmed_at or self._feeder.index + 1
        try:
            value = self._feeder.make_call(call, make)
        finally:
            self._look_at_model(call)
        if call.is_backward:
            self._look_at_gradients()
        if function_traits(call.name).reads or type(value) is torch.Size:
            outcome.reads[self._feeder.index] = pickle.dumps(value)
        for position, tensor in enumerate(tensors_in(value, any_object=True)):
            output = Output(self._feeder.index, position)
            is_kept_by_the_script = output in self._trials.living and not call.tables
            if is_kept_by_the_script and not tensor.requires_grad:
                self._note(output, [tensor])
            if self._keeps_results and is_dense(tensor):
                is_data = not (call.tables or call.compiled) and tensor.grad_fn is None
                self._keep_result(output, tensor, is_data)
        return value

    def _keep_result(self, output: Output, tensor: Tensor, is_data: bool) -> None:
        """Keep a call's result. A view of older memory stays one, as writes to that are undone."""
        with unobserved():
            kept = tensor.detach() if is_data else _shape_of(tensor)
            is_new = is_data and self._trials.start.writes.is_left_alone(tensor)
            self.outcome.results[output] = kept.clone() if is_new else kept

    def _look_at_gradients(self) -> None:
        gradients = [tensor.grad for tensor in self._trials.trained]
        if not self._trials.has_scaler and self._with_nonfinite_norms(gradients):
            self.outcome.nonfinite.add("squared gradient")  # As in Adam's second moment.
            self._note("gradient", gradients)

    def _look_at_model(self, call: LoggedCall) -> None:
        """Note non-finite buffers and attributes of a model, before the trial puts them back."""
        if not call.tables:
            return
        held = [value for table in call.tables for value in table.values() if _may_hold(value)]
        held += [tensor for own in call.kept for tensor in Kept.of(own.holder).tensors()]
        with unobserved():
            tensors = [t for _, t in named_floats(held, depth=3) if not isinstance(t, nn.Parameter)]
        kinds = self._kinds(tensors)
        self.outcome.nonfinite |= {
            (self._feeder.index, *entry) for entry in enumerate(sorted(kinds))
        }

    def _with_nonfinite_norms(self, values: Iterable[Any]) -> list[Tensor]:
        queue = self._trials.job.queue
        with unobserved():
            tensors = [tensor for _, tensor in named_floats(list(values))]
            reading = queue.norms(tensors)
            queue.read()
        return [tensor for tensor, norm in zip(tensors, reading.values) if not math.isfinite(norm)]

    def _kinds(self, values: Iterable[Any]) -> list[str]:
        """The kinds of those values that are not finite."""
        suspicious = self._with_nonfinite_norms(values)
        with unobserved():
            return [kind for tensor in suspicious if (kind := stats.kind_of(tensor))]

    def _note(self, what: object, values: Iterable[Any]) -> bool:
        """Note `what` if any of these is not finite. Returns whether it was."""
        if is_bad := bool(self._kinds(values)):
            self.outcome.nonfinite.add(what)
        return is_bad


def _has_dense_gradient(tensor: Tensor) -> bool:
    return tensor.grad is not None and is_dense(tensor.grad) and tensor.grad.dtype == tensor.dtype


def _may_hold(value: Any) -> bool:
    return isinstance(value, Tensor) or (type(value) in (list, tuple, dict) and len(value) > 0)


def _scalars(value: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(value) if tensor.numel() == 1]


def _shape_of(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, device="meta")


def _refuse_update(*_: object) -> NoReturn:
    raise RuntimeError("an optimizer steps inside the forward or backward pass")
