"""Begin and end the steps, and stop the run after the last one."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable

from nandiag.checks.state import StateChecks
from nandiag.compat.accelerators import capturing
from nandiag.history.run_history import RunHistory
from nandiag.job.counter import Moment
from nandiag.job.job import Job
from nandiag.loop.alarms import Alarms
from nandiag.loop.backend import Backend
from nandiag.loop.policy import Policy, StateRestorer
from nandiag.source import loops
from nandiag.tensors.rng import RngState

log = logging.getLogger(__name__)

_EVALUATION_CALLS = 4  # Model calls or batches in one context, before the record lets go of them.
_TRAINING_CALLS = 256
MOST_CALLS_BEFORE_TRAINING = 5000


class Steps:
    """Is told as each piece of work begins, and gives it the context of its step."""

    def __init__(
        self,
        job: Job,
        checks: StateChecks,
        alarms: Alarms,
        history: RunHistory,
        backend: Backend,
        policy: Policy,
        restorer: StateRestorer,
    ) -> None:
        self.wanted: int | None = None  # How many steps to run.
        self.limit: int | None = None  # The same, until the run is ended sooner or has ended.
        self.calls_in_step = 0
        # Runs before each model call and backward pass, and may still end the step before.
        self.before_work: Callable[[], None] = lambda: None
        self._job, self._checks, self._alarms, self._history = job, checks, alarms, history
        self._backend, self._policy, self._restorer = backend, policy, restorer
        self._is_over = False  # The next work belongs in a new context.
        self._rng_before_data: RngState | None = None
        job.position.on_new_step = self.work_begins

    def stop_after(self, steps: int | None) -> None:
        self.limit = self.wanted = steps

    def stop_now(self) -> None:
        self._policy.on_limit()

    def jump(self, moment: Moment, framework_lead: int | None) -> None:
        """Go on counting from a recorded moment."""
        self._history.framework_steps.jump(moment.round.step, framework_lead)
        self._job.counter.jump(moment)
        self._job.position.context.moment = self._job.counter.now

    def work_begins(self) -> None:
        """Something that no earlier step accounts for is about to run."""
        position = self._job.position
        needs_a_context = position.preparing or self._is_over
        if not needs_a_context or capturing():
            return
        if position.preparing:
            position.preparing = False
            self._next_context(same_step=False)
            return
        self._is_over = False
        if self._backend.checks_at_once or not self._job.counter.has_optimizer:
            self.check_state()  # Otherwise the next update looks.
        self._alarms.report_harm()
        position.trailing = None
        self._next_context(self._job.counter.unsettled)

    def check_state(self, everything: bool = False) -> None:
        """Look at the parameters, buffers and optimizer state, if they may have been harmed."""
        self._alarms.handle(self._checks.state(everything))

    def _next_context(self, same_step: bool) -> None:
        position = self._job.position
        position.context = position.context.following(self._job.counter.now, self._rng_before_data)
        self._backend.begin(position.context, same_step)

    def rotate_if_large(self) -> None:
        """Begin a new context in a long evaluation or rollout, which has no update to end one."""
        context = self._job.position.context
        most = _TRAINING_CALLS if context.trains or not context.calls else _EVALUATION_CALLS
        is_heavy = context.is_heavy or self._backend.holds_too_much(context)
        is_large = is_heavy or max(context.calls, context.fetches) >= most
        if is_large and not self._is_over:
            self.check_state()
            context.ahead = 0
            self._next_context(context.trains and not is_heavy)

    def model_begins(self) -> None:
        """An outermost model call is about to begin."""
        if not self._job.counter.calls:
            self._look_for_training()
        self.before_work()
        self.rotate_if_large()
        self.start(model=True)
        self.calls_in_step += 1
        self._job.position.trailing = None
        self._job.counter.model_begins()

    def _look_for_training(self) -> None:
        """Tell a frozen encoder that prepares the data from a script that only evaluates."""
        job = self._job
        if not job.registry.optimizers and loops.trains_later(job.here("forward").stack):
            job.counter.calls_before_training = MOST_CALLS_BEFORE_TRAINING

    def start(self, *, model: bool) -> None:
        """A model call, a backward pass or an update is about to begin."""
        job = self._job
        if self.limit is not None:
            self._check_limit(self.limit, model)
        if self._is_over or job.position.preparing:
            self.work_begins()
        job.threads.working.add(threading.get_ident())
        context = job.position.context
        if context.rng is None:
            self._history.step_begins()
        self._restorer.before_work(model)
        if context.rng is None:
            self._policy.on_step_begin()
            rng = self._job.rng_reader.read(job.device)
            context.note_first_work(rng, job.counter.calls, self.calls_in_step)
        if self._checks.surveyed != job.registry.generation:
            self._alarms.handle(self._checks.new_state())

    def _check_limit(self, limit: int, model: bool) -> None:
        counter = self._job.counter
        if counter.rule == "model calls" and not model:  # What follows a call is still its step.
            return
        if not counter.has_optimizer and counter.reached(limit):
            self._job.search()
        if counter.reached(limit) and not self._restorer.needs_another_step():
            log.debug("the limit of %d steps is reached", limit)
            self.check_state(everything=True)
            self._alarms.report_harm()
            self._policy.on_limit()

    def end(self) -> None:
        """The step, or its part for one optimizer, has ended."""
        self._is_over = True
        self._policy.on_progress(self._job.counter.completed)
        self._restorer.step_ended()
        self.calls_in_step = 0
        self._rng_before_data = self._job.rng_reader.read(self._job.device)
