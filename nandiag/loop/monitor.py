"""Follows the training loop, and decides when to look for harm and when to stop."""

from __future__ import annotations

import logging
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from nandiag import frames
from nandiag.compat.accelerators import capturing, error_of
from nandiag.compat.hooks.loaders import Fetch
from nandiag.compat.tensors import inside_transform, is_dense, unobserved
from nandiag.debugging import BUG, swallowing
from nandiag.diagnosis import Phase
from nandiag.errors import UsageError
from nandiag.harm import Ignore, Role
from nandiag.loop.backend import Backend
from nandiag.loop.batch_ranges import BatchRanges
from nandiag.loop.changes import ChangeLog
from nandiag.loop.context import StepContext
from nandiag.loop.forward_pass import ForwardPass
from nandiag.loop.frameworks import FrameworkSteps
from nandiag.loop.harm_checker import HarmChecker
from nandiag.loop.history import HistoryRecorder
from nandiag.loop.incident import Alarm, Incident
from nandiag.loop.policy import Policy
from nandiag.loop.position import Position, Site
from nandiag.loop.registry import ModelRegistry, StateTensor
from nandiag.loop.scaling import Skips
from nandiag.loop.starting_point import StartingPoint
from nandiag.loop.state_index import StateIndex
from nandiag.loop.steps import Moment, StepCounter
from nandiag.loop.threads import Threads
from nandiag.loop.update import Update
from nandiag.tape.witness import Witness
from nandiag.tensors.rng import RngReader, RngState
from nandiag.tensors.scalars import ScalarQueue
from nandiag.verdict.evidence import ScriptReplay

log = logging.getLogger(__name__)

_MOST_NOTES = 50
_EVALUATION_CALLS = 4  # Model calls or batches in one context, before the record lets go of them.
_TRAINING_CALLS = 256
_MOST_CALLS_BEFORE_TRAINING = 5000
_CAPTURED = (
    "The script captured work in a CUDA graph. Its ops, losses and outputs were not checked; the "
    "weights and buffers were, after each replay that updated them."
)


class StateRestorer:
    """Sets up the state that a step runs on. This one leaves the script as it is."""

    @property
    def witness(self) -> Witness | None:
        """The edited batch that it gives the script."""
        return None

    @property
    def has_fed_witness(self) -> bool:
        return False

    def install(self, monitor: LoopMonitor, undo: ExitStack) -> None:
        """Called before the script's first op."""

    def before_work(self, monitor: LoopMonitor, model: bool) -> None:
        """A model call, a backward pass or an update is about to begin."""

    def before_update(self, monitor: LoopMonitor, optimizer: Optimizer) -> None:
        """Called after `before_work`."""

    def step_ended(self, monitor: LoopMonitor) -> None:
        """Called before the next step's data is drawn."""

    def needs_another_step(self, monitor: LoopMonitor) -> bool:
        """Asked when the limit is reached. If it says yes, it has raised the limit."""
        return False

    def next_batch(self, fetch: Fetch) -> Any:
        return fetch.run()

    def evidence(self) -> ScriptReplay | None:
        """What the verdict has to know about the restoring."""
        return None


class LoopMonitor:
    """Follows the script's training loop, and has its back end check each step for harm.

    Anyone may read its fields. Only its own methods change them.
    """

    backend: Backend
    policy: Policy

    def __init__(
        self,
        restorer: StateRestorer,
        limit: int | None,
        ignore: Ignore,
        defer_on_cpu: bool,
    ) -> None:
        self.restorer, self.limit, self.ignore = restorer, limit, ignore
        self.steps_wanted = limit  # Unlike `limit`, it stays as it is when the run ends.
        self.counter, self.registry = StepCounter(), ModelRegistry()
        self.queue = ScalarQueue(defer_on_cpu)
        self.position = Position(self.counter, self.work_begins)
        self.harm_checker = HarmChecker(self.queue, self.registry, ignore, self._output_is_infinite)
        self.history = HistoryRecorder(self.counter)
        self.changes = ChangeLog(self.counter, self.registry)
        self.batch_ranges = BatchRanges(self.queue, self.registry)
        self.state_index = StateIndex(self.registry)
        self.scaler_skips, self.script_skips = Skips(), Skips()
        self.framework_steps, self.threads = FrameworkSteps(), Threads()
        self.forward_pass, self.rng_reader = ForwardPass(), RngReader()
        self.before_work: Callable[[], None] = nothing
        self.came_with_nan: set[str] = set()  # The names of such state, before any training.
        self.came_unwritten: set[str] = set()  # The names of weights that nothing initialised.
        self.starting_point: StartingPoint | None = None
        self.context = StepContext(self.counter.now, None)
        self.incident = Incident()
        self.notes: dict[str, None] = {}
        self.warnings: dict[object, str] = {}
        self.unobserved_work: str | None = None  # The first thing that we failed to follow.
        self.device: torch.device | None = None  # Of the latest loss or model.
        self.devices: dict[torch.device, None] = {}
        self.active = True
        self.rerunning = False
        self.calls_in_step = 0
        self._step_over = False  # The next work belongs in a new context.
        self._rng_before_data: RngState | None = None
        self._surveyed = -1
        self._calls_before_training = 0
        self._training_threads: set[int] = set()
        self._examining = 0  # Alarms that a back end is busy with.

    @property
    def observing(self) -> bool:
        """False after the run's end, and while a CUDA graph is captured, when nothing computes."""
        if self.active and capturing():
            self.note(_CAPTURED)
            return False
        return self.active

    @property
    def accelerators(self) -> list[torch.device]:
        return [d for d in self.devices if d.type != "cpu" or self.queue.defer_on_cpu]

    @property
    def is_training_thread(self) -> bool:
        """Whether the calling thread has worked on a model, unlike one that saves beside it."""
        return threading.get_ident() in self._training_threads

    @property
    def is_examining(self) -> bool:
        return self._examining > 0

    def note(self, text: str) -> None:
        """Tell the user, in the report, of something that was changed or could not be checked."""
        if len(self.notes) < _MOST_NOTES and text not in self.notes:
            log.debug("note: %s", text)
            self.notes[text] = None

    def warn(self, site: Site, text: str) -> None:
        """Tell the user of a risk that did no harm, once for each place."""
        place = frames.place(site.stack)
        if len(self.warnings) < _MOST_NOTES:
            when = f"first at step {self.counter.step(site.moment)}"
            where = ", ".join(filter(None, (place, when)))
            self.warnings.setdefault((text, place), f"{text} ({where}).")

    def _output_is_infinite(self, name: str, output: Tensor, site: Site) -> None:
        if self.backend.has_overflowed(output):
            self.warn(site, f"In evaluation, a model's {name} held Inf")

    def loss_was_returned(self, loss: object) -> None:
        """By one of torch's loss functions, in evaluation."""
        if not (isinstance(loss, Tensor) and self.observing) or inside_transform():
            return
        site = self.here("forward")
        with unobserved():
            if is_dense(loss) and loss.dim() == 0 and loss.is_floating_point():
                self.harm_checker.evaluation_loss(loss, site)

    def number_was_read(self, number: object) -> None:
        """The script has read it out of a tensor in evaluation."""
        if isinstance(number, float) and number != number and not self.rerunning:
            site = self.here("forward")
            if not self.harm_checker.is_tested(site.stack):
                self.warn(site, "Evaluation read out a NaN")

    def note_unobserved(self, what: str) -> None:
        """The run can't be called clean."""
        self.unobserved_work = self.unobserved_work or what

    def step_aside(self, what: str, error: Exception) -> None:
        """Our own observing of `what` has failed. The script goes on, and is not called clean.

        An error that is the script's own is raised again.
        """
        if isinstance(error, UsageError) or frames.came_from_signal_handler(error):
            raise error
        if error_of(self.accelerators):  # It only came to light in our wait.
            raise error
        log.debug("%s could not be observed", what, exc_info=error)
        self.note_unobserved(what)
        self.note(f"{what} could not be observed ({frames.summary_of(error)}).")

    def lose_detail(self, what: str, error: Exception) -> None:
        """Like `step_aside`, for something that serves only to explain a fault."""
        if frames.came_from_signal_handler(error) or error_of(self.accelerators):
            raise error
        log.log(BUG, "%s could not be looked at", what, exc_info=error)

    def here(self, phase: Phase, optimizer: str | None = None) -> Site:
        pinned = self.position.thread.pinned
        moment = pinned.moment if pinned else self.counter.now
        return Site(moment, phase, None, self.position.stack(sys._getframe(2)), optimizer=optimizer)

    # Control.

    def obey(self, policy: Policy) -> None:
        self.policy = policy

    def call_before_work(self, action: Callable[[], None]) -> None:
        """It runs before each model call and backward pass, and may still end the step before."""
        self.before_work = action

    def use(self, backend: Backend) -> None:
        log.debug("the back end is now the %s", type(backend).__name__)
        self.backend = backend

    @contextmanager
    def rerun(self) -> Iterator[None]:
        """What runs in the block has run before, so it is checked, but not counted."""
        forward_pass, self.forward_pass, self.rerunning = self.forward_pass, ForwardPass(), True
        try:
            with self.position.from_the_top():
                yield
        finally:
            self.forward_pass, self.rerunning = forward_pass, False

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """What runs in the block is neither checked nor counted."""
        was_active, self.active = self.active, False
        try:
            yield
        finally:
            self.active = was_active

    def retire(self) -> None:
        """Let everything pass from now on."""
        self.active = False

    def request_stop(self) -> None:
        """Reach the limit at the script's next move. Any thread may call this."""
        self.limit = 0

    def stop_after(self, steps: int) -> None:
        self.limit = self.steps_wanted = steps

    def wait_for_training(self) -> None:
        """Model calls before the first backward pass, as in a warm-up, don't end the run."""
        self._calls_before_training = _MOST_CALLS_BEFORE_TRAINING

    def script_ended(self) -> None:
        self.limit = None
        self.position.script_ended()

    def return_to(self, context: StepContext) -> None:
        """The step of an earlier context is about to be run again."""
        self.context = context

    def jump(self, moment: Moment, framework_lead: int | None) -> None:
        """Go on counting from a recorded moment."""
        self.framework_steps.jump(moment.round.step, framework_lead)
        self.counter.jump(moment)
        self.context.move_to(moment)

    # Steps.

    def work_begins(self) -> None:
        """Something that no earlier step accounts for is about to run."""
        if not (self.position.preparing or self._step_over) or capturing():
            return
        if self.position.preparing:
            self.position.end_preparation()
            self._next_context(same_step=False)
        elif not self.rerunning:
            self._step_over = False
            self.backend.before_new_step()
            self.report_harm()
            self.position.set_trailing(None)
            self._next_context(self.counter.unsettled)

    def _next_context(self, same_step: bool) -> None:
        self.context = self.context.following(self.counter.now, self._rng_before_data)
        self.backend.begin(self.context, same_step)

    def rotate_if_large(self) -> None:
        """Begin a new context in a long evaluation or rollout, which has no update to end one."""
        context = self.context
        most = _TRAINING_CALLS if context.trains or not context.calls else _EVALUATION_CALLS
        heavy = context.is_heavy or self.backend.holds_too_much(context)
        is_large = heavy or max(context.calls, context.fetches) >= most
        if is_large and not self._step_over:
            self.check_state()
            context.forget_fetches_ahead()
            self._next_context(context.trains and not heavy)

    def forward_pass_ended(self) -> None:
        self.forward_pass = ForwardPass()

    def model_begins(self) -> None:
        self.before_work()
        self.rotate_if_large()
        self.start(model=True)
        self.calls_in_step += 1
        self.position.set_trailing(None)
        self.counter.model_begins()

    def start(self, *, model: bool) -> None:
        """A model call, a backward pass or an update is about to begin."""
        # Where model calls are counted, what follows one is still its step.
        if self.limit is not None and (model or self.counter.rule != "model calls"):
            self._check_limit(self.limit)
        if self._step_over or self.position.preparing:
            self.work_begins()
        self._training_threads.add(threading.get_ident())
        if self.context.rng is None:
            self._note_start()
        self.restorer.before_work(self, model)
        if self.context.rng is None:
            self.policy.on_step_begin()
            rng = self.rng_reader.read(self.device)
            self.context.note_first_work(rng, self.counter.calls, self.calls_in_step)
        if self._surveyed != self.registry.generation:
            self._survey()

    def _note_start(self) -> None:
        """Note where the job stands: one that resumes does not start where it did before."""
        if self.registry.trainers:
            step = self.counter.step(self.counter.now)
            self.framework_steps.note_step(step, self.registry.trainers)
        if self.starting_point is None:
            self.starting_point = StartingPoint()
            with swallowing(log, "looking at what the run starts from"):
                self.starting_point = StartingPoint.now(self.registry)

    def _check_limit(self, limit: int) -> None:
        if self.counter.rule == "model calls" and self.counter.calls < self._calls_before_training:
            return
        if not self.counter.has_optimizer and self.counter.reached(limit):
            self.search()
        if self.counter.reached(limit) and not self.restorer.needs_another_step(self):
            log.debug("the limit of %d steps is reached", limit)
            self.check_state(everything=True)
            self.report_harm()
            self.policy.on_limit()
            self.limit = None

    def search(self) -> None:
        """Look for the script's models and optimizers."""
        self.registry.search()
        if self.registry.optimizers:
            self.counter.found_optimizer()

    def look_at_the_batch(self) -> None:
        """A step is ending. If its loss or gradients jumped, see whether its data is to blame."""
        history, ranges = self.history, self.batch_ranges
        moment, is_due = history.step_ended(), ranges.is_due()
        has_jumped = history.loss.has_jumped or history.gradient_norm.has_jumped
        if not (is_due or has_jumped):
            return
        try:
            with unobserved():
                if has_jumped and (odd := ranges.odd_one(self.context, self.backend.data_read())):
                    self.changes.note(moment, odd)
                elif is_due:
                    ranges.measure(self.context, self.backend.data_read())
        except Exception as error:
            self.lose_detail("the batch", error)

    def step_ended(self) -> None:
        self._step_over = True
        self.policy.on_progress(self.counter.completed)
        self.restorer.step_ended(self)
        self.calls_in_step = 0
        self._rng_before_data = self.rng_reader.read(self.device)

    def saw_device(self, device: torch.device) -> None:
        if device != self.device and device.type != "meta":
            self.device = device
            self.devices[device] = None

    # Incidents.

    def raise_alarm(self, alarm: Alarm) -> None:
        """Have the back end examine non-finite values that a check has seen."""
        for harm in alarm.harms:
            names = [bad.name for bad in harm.bad_tensors[:5]]
            log.debug(
                "step %d: non-finite %s: %s",
                self.counter.step(harm.site.moment),
                harm.reached,
                names,
            )
        self._training_threads.add(threading.get_ident())
        if not (self._examining or self.policy.is_new(alarm)):
            return
        self._examining += 1
        try:
            self.backend.examine(alarm)
        finally:
            self._examining -= 1
        if self.incident.reported and not self._examining:
            self.drop_incident()

    def report_harm(self) -> None:
        """Hand the incident to the policy, if harm has been confirmed."""
        if self.incident.harms:
            self.report()

    def report(self) -> None:
        """Hand the incident to the policy, once."""
        incident = self.incident
        if not incident.reported:
            incident.note_reported()
            self.policy.on_harm(incident)
        if not self._examining:
            self.drop_incident()

    def drop_incident(self) -> None:
        log.debug("training goes on")
        incident, self.incident = self.incident, Incident()
        incident.cleanup.close()
        if incident.reported:
            self.policy.after_harm()

    # Looking for harm.

    def inspect(self, measure: Callable[[], object], now: bool = True) -> None:
        """Take measurements. If `now`, also wait for all open ones, and rule on them."""
        with unobserved():
            measure()
            harms = self.harm_checker.rule() if now else []
        if harms:
            self.raise_alarm(Alarm(harms, lambda: self.inspect(measure)))

    def measure_gradients(self, update: Update) -> None:
        update.measure_gradients(even_if_guarded=self.incident.skipping is not None)

    def measure_state(
        self, state: Sequence[tuple[StateTensor, Tensor]], everything: bool = False
    ) -> None:
        position = self.position
        site = position.update or position.trailing
        self.backend.measure_state(state, site or self.here("forward"), everything)

    def check_state(self, everything: bool = False) -> None:
        """Look at the parameters, buffers and optimizer state, if they may have been harmed."""
        if self.position.preparing:
            return
        if self.backend.changed() or everything:
            self.inspect(lambda: self.measure_state(self.state_index.everything(), everything))
        elif self.harm_checker.has_open:
            self.inspect(nothing)

    def state_replaced(self, state: list[StateTensor]) -> None:
        """A restorer has written this state unseen, so nothing known about it holds."""
        self.harm_checker.forget(state)
        with unobserved():
            self.backend.forget([tracked.tensor for tracked in state])
        self._survey()

    def abandon_device(self) -> None:
        """The device has failed or is stuck. Drop whatever would have to be read from it."""
        self.queue.abandon()
        self.harm_checker.abandon()
        self.backend.abandon_device()

    def _survey(self) -> None:
        self._surveyed = self.registry.generation
        if self.registry.optimizers:
            self.counter.found_optimizer()
        site = self.here("state")
        with unobserved():
            self.came_unwritten.update(
                tracked.name
                for tracked in self.harm_checker.unseen(self.registry.parameters())
                if self.backend.was_never_initialised(tracked.tensor)
            )
            bad_tensors = self.harm_checker.survey()
            for bad in bad_tensors:
                assert bad.tracked
                if bad.kind == "nan" and not self.counter.now.passes:
                    self.came_with_nan.add(bad.tracked.name)
                self.backend.found_in_state(bad.tracked, bad.tensor, bad.kind, site)
        self.check_state_in_use("buffer", site)

    def check_state_in_use(self, role: Role, site: Site) -> None:
        with unobserved():
            harms = self.harm_checker.in_use(role, site)
            earlier = self.harm_checker.rule() if harms else []  # Such as the loss, if unread.
        if harms:
            alarm = Alarm(harms, nothing)
            self.raise_alarm(Alarm([*earlier, *harms], lambda: self.raise_alarm(alarm)))


def nothing() -> None:
    """No new measurement: only rule on those that are open."""
