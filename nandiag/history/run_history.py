"""All that is recorded of a healthy run, to explain its fault with."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable

from torch import Tensor
from torch.optim import Optimizer

from nandiag.compat.tensors import unobserved
from nandiag.debugging import swallowing
from nandiag.history.batch_ranges import BatchRanges
from nandiag.history.changes import ChangeLog
from nandiag.history.curves import HistoryRecorder
from nandiag.history.framework_steps import FrameworkSteps
from nandiag.history.starting_point import StartingPoint
from nandiag.job.job import Job
from nandiag.job.position import Site

log = logging.getLogger(__name__)


class RunHistory:
    """Keeps the curves, the changes of settings and the usual batch. No check depends on it."""

    def __init__(self, job: Job) -> None:
        self.curves = HistoryRecorder(job.counter)
        self.changes = ChangeLog(job.counter, job.registry)
        self.framework_steps = FrameworkSteps()
        self.starting_point: StartingPoint | None = None
        self._job, self._ranges = job, BatchRanges(job.queue, job.registry, job.carried)

    def step_begins(self) -> None:
        """Note where the job stands: one that resumes does not start where it did before."""
        counter, registry = self._job.counter, self._job.registry
        if registry.trainers:
            self.framework_steps.note_step(counter.step(counter.now), registry.trainers)
        if self.starting_point is None:
            self.starting_point = StartingPoint()
            with swallowing(log, "looking at what the run starts from"):
                self.starting_point = StartingPoint.now(registry)

    def update_begins(self, optimizer: Optimizer) -> None:
        """Note the optimizer's settings."""
        try:
            groups, rates = self.changes.before_update(optimizer)
            self.curves.row.note_learning_rates(groups, rates, self._job.queue)
        except Exception as error:
            self._job.notes.lose_detail("an optimizer's settings", error)

    def step_ended(self, data_read: Callable[[], Iterable[tuple[Site, Tensor]]]) -> None:
        """If the step's loss or gradients jumped, see whether its data is to blame."""
        curves, ranges, context = self.curves, self._ranges, self._job.position.context
        try:
            moment, is_due = curves.step_ended(), ranges.is_due()
            has_jumped = curves.loss.has_jumped or curves.gradient_norm.has_jumped
            if not (is_due or has_jumped):
                return
            with unobserved():
                if has_jumped and (odd := ranges.odd_one(context, data_read())):
                    self.changes.note(moment, odd)
                elif is_due:
                    ranges.measure(context, data_read())
        except Exception as error:
            self._job.notes.lose_detail("the batch", error)
