"""Make logged calls under a second run's tracer, as if in the places where they first ran."""

from __future__ import annotations

from collections.abc import Callable, Set
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from nandiag import libraries
from nandiag.compat.tensors import unobserved
from nandiag.job.job import Job
from nandiag.job.position import Site
from nandiag.loop.steps import Steps
from nandiag.rerun import dependencies
from nandiag.rerun.call_log import CallLog
from nandiag.rerun.logged_call import LoggedCall
from nandiag.rerun.recurrent import DrawRepeater
from nandiag.rerun.repeat import run_again
from nandiag.tensors import stats
from nandiag.tensors.containers import Named
from nandiag.trace.tracer import Tracer

# Is given a logged call and a function that makes it, and returns the call's result.
MakeCall = Callable[[LoggedCall, "partial[Any]"], Any]


class TracedCalls:
    """Makes a step's calls and updates again. Their ops get the first run's lines and steps."""

    def __init__(
        self, first: Job, job: Job, tracer: Tracer, steps: Steps, draws: DrawRepeater
    ) -> None:
        """`first` is the script's job. The other parts are the second run's own."""
        # The latest update's bad gradients, if they were computed without being accumulated.
        self.withheld: dict[int, list[Named]] = {}
        self._first, self._job = first, job
        self._tracer, self._steps, self._draws = tracer, steps, draws
        self._last_result: Any = None  # Kept alive: it may be what the script died of in NumPy.

    @property
    def passes_the_framework(self) -> bool:
        """Whether no gradient is accumulated, and what the framework did with them is left out."""
        return libraries.takes_gradients(self._job.registry.roots)

    def run(self, call_log: CallLog, make_call: MakeCall, left_out: Set[int] = frozenset()) -> None:
        """Make the log's calls through `make_call`, except those whose ids are `left_out`."""
        job = self._job
        if call_log.context_before:
            self._tracer.op_buffer.begin_after_update(call_log.context_before)
        if self.passes_the_framework:
            left_out = left_out | dependencies.after_backward(call_log)
        run_again(call_log, partial(self._run_call, make_call), eagerly=True, left_out=left_out)
        job.counter.jump(self._first.counter.now)
        job.position.thread.pinned, job.position.trailing = None, self._first.position.trailing

    def run_as_next_step(self, call_log: CallLog) -> None:
        """Make the log's calls once more, as the following step, if the log allows that."""
        if following := call_log.as_next_step(self._first.counter.next_step()):
            self.run(following, self.beneath)

    def beneath(self, call: LoggedCall, make: Callable[[], Any]) -> Any:
        """Make a call as if the script's frames of its first run were around it."""
        return self._job.position.beneath(call.site.stack, make)

    def update(self, optimizer: Optimizer, site: Site) -> None:
        """Make an optimizer's update as if at `site`."""
        position = self._job.position
        position.update = position.thread.pinned = site
        try:
            with self._job.suspended():  # Only the tracer has to see it.
                position.beneath(site.stack, optimizer.step)
        finally:
            position.update = None

    def _run_call(self, make_call: MakeCall, call: LoggedCall, make: partial[Any]) -> Any:
        """Make a call, with its ops counting as where and when it first ran."""
        position = self._job.position
        last = position.thread.pinned
        if last and last.moment.updates < call.site.moment.updates:
            position.trailing = last  # What followed that update is judged as part of its step.
            self._steps.check_state()
            self._tracer.begin(position.context, same_step=True)
        position.thread.pinned = call.site
        self._job.counter.jump(call.site.moment)
        self._draws.expect(call.draws)
        if call.is_backward and self.passes_the_framework:
            make = partial(
                self._backward_past_the_framework, *make.args, call=call, **make.keywords
            )
        self._last_result = make_call(call, make)
        return self._last_result

    def _backward_past_the_framework(
        self, loss: Any, gradient: Any = None, *_: Any, call: LoggedCall, **options: Any
    ) -> None:
        """Compute the gradients without accumulating them, since its hooks refuse a second pass."""
        job = self._job
        weights = [t.tensor for t in job.registry.parameters() if t.tensor.requires_grad]
        retain = options.get("retain_graph")
        found = torch.autograd.grad(loss, weights, gradient, retain, allow_unused=True)
        pairs = [(weight, own) for weight, own in zip(weights, found) if own is not None]
        with unobserved():
            bad = [(job.state_index.gradient_name(w), g) for w, g in pairs if stats.kind_of(g)]
        updates = call.site.moment.updates  # Earlier ones were skipped.
        self.withheld = {updates: self.withheld.get(updates) or bad}
