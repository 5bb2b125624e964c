"""Follows the training loop, and decides when to look for harm and when to stop."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from nandiag.compat.accelerators import capturing
from nandiag.compat.hooks.loaders import Fetch
from nandiag.compat.tensors import unobserved
from nandiag.diagnosis import Diagnosis, Phase
from nandiag.harm import Ignore, Role
from nandiag.loop.backend import Backend
from nandiag.loop.context import StepContext
from nandiag.loop.harm_checker import Harm, HarmChecker
from nandiag.loop.history import HistoryRecorder
from nandiag.loop.position import Position, Site
from nandiag.loop.registry import ModelRegistry, StateTensor
from nandiag.loop.scaling import Skips
from nandiag.loop.state_index import StateIndex
from nandiag.loop.steps import StepCounter
from nandiag.tensors.rng import RngState
from nandiag.tensors.scalars import ScalarQueue

_EVALUATION_CALLS = 4  # Model calls or batches on one page, before the record lets go of them.
_TRAINING_CALLS = 256
_CAPTURED = (
    "The script captured work in a CUDA graph. Its ops, losses and outputs were not checked; the "
    "weights and buffers were, after each replay that updated them."
)


class Policy(Protocol):
    """What the command does at the turning points."""

    stop: Callable[[], None]  # Harm has been found, or the last step is done. Does not return.
    progress: Callable[[int], None]

    def alarm(self, harms: list[Harm], look_again: Callable[[], None], update: Any) -> None:
        """A source that does not trace has seen harm; `update` is the optimizer that did it."""


class StateRestorer:
    """Sets up the state that a step runs on. This one leaves the script as it is."""

    def before_work(self, monitor: LoopMonitor, model: bool) -> None:
        """A model call, a backward pass or an update is about to begin."""

    def before_update(self, monitor: LoopMonitor, optimizer: Optimizer) -> None:
        """Called after `before_work`."""

    def step_ended(self, monitor: LoopMonitor) -> None:
        """Called before the next step's data is drawn."""

    def next_batch(self, fetch: Fetch) -> Any:
        return fetch.run()

    def finish(self, diagnosis: Diagnosis) -> Diagnosis:
        return diagnosis


class LoopMonitor:
    backend: Backend

    def __init__(
        self,
        policy: Policy,
        restorer: StateRestorer,
        limit: int | None,
        ignore: Ignore,
        defer_on_cpu: bool,
    ) -> None:
        self.policy, self.restorer, self.limit, self.ignore = policy, restorer, limit, ignore
        self.counter, self.registry, self.queue = (
            StepCounter(),
            ModelRegistry(),
            ScalarQueue(defer_on_cpu),
        )
        self.position = Position(self.counter, self.work_begins)
        self.harm_checker = HarmChecker(self.queue, self.registry, ignore)
        self.history = HistoryRecorder(self.counter)
        self.state_index = StateIndex(self.registry)
        self.skips = Skips()
        self.context = StepContext(self.counter.now, None)
        self.harms: list[Harm] = []
        self.notes: dict[str, None] = {}
        self.device: torch.device | None = None  # Of the latest loss or model.
        self.devices: dict[torch.device, None] = {}
        self.active = True
        self.rerunning = False
        self.excused = False  # The tracer has found values to be intended.
        self.calls_in_step = 0
        self._step_over = False  # The next work belongs on a new page.
        self._rng_before_data: RngState | None = None
        self._surveyed = -1

    @property
    def observing(self) -> bool:
        """False after the run's end, and while a CUDA graph is captured, when nothing computes."""
        if self.active and capturing():
            self.note(_CAPTURED)
            return False
        return self.active

    def note(self, text: str) -> None:
        if len(self.notes) < 50:
            self.notes[text] = None

    def here(self, phase: Phase, optimizer: str | None = None) -> Site:
        pinned = self.position.thread.pinned
        moment = pinned.moment if pinned else self.counter.now
        return Site(moment, phase, None, self.position.stack(sys._getframe(2)), optimizer=optimizer)

    # Pages.

    def work_begins(self) -> None:
        """Something that no earlier step accounts for is about to run."""
        if not (self.position.preparing or self._step_over) or capturing():
            return
        if self.position.preparing:
            self.position.preparing = False
            self._turn_page(same_step=False)
        elif not self.rerunning:
            self._step_over = False
            if self.backend.traces or not self.counter.has_optimizer:
                self.check_state()
            if self.harms:
                self.policy.stop()
            self.position.trailing = None
            self._turn_page(self.counter.unsettled)

    def _turn_page(self, same_step: bool) -> None:
        self.context = self.context.following(self.counter.now, self._rng_before_data)
        self.backend.begin(self.context, same_step)

    def relieve(self) -> None:
        """A long evaluation or rollout has no update to end its page."""
        context = self.context
        most = _TRAINING_CALLS if context.trains or not context.calls else _EVALUATION_CALLS
        heavy = context.is_heavy
        if (heavy or max(context.calls, context.fetches) >= most) and not self._step_over:
            self.check_state()
            context.ahead = 0
            self._turn_page(context.trains and not heavy)

    def start(self, *, model: bool) -> None:
        """A model call, a backward pass or an update is about to begin."""
        # Where model calls are counted, what follows one is still its step.
        if self.limit is not None and (model or self.counter.rule != "model calls"):
            if not self.counter.has_optimizer and self.counter.reached(self.limit):
                self.search()
            if self.counter.reached(self.limit):
                self.check_state(everything=True)
                self.policy.stop()
        if self._step_over or self.position.preparing:
            self.work_begins()
        self.restorer.before_work(self, model)
        if self.context.rng is None:
            self.context.first_call, self.context.calls_before = (
                self.counter.calls,
                self.calls_in_step,
            )
            self.context.rng = RngState.now(self.device)
        if self._surveyed != self.registry.generation:
            self._survey()

    def search(self) -> None:
        self.registry.search()
        self.counter.has_optimizer |= bool(self.registry.optimizers)

    def step_ended(self) -> None:
        self._step_over = True
        self.policy.progress(self.counter.completed)
        self.restorer.step_ended(self)
        self.calls_in_step = 0
        self._rng_before_data = RngState.now(self.device)

    def saw_device(self, device: torch.device) -> None:
        if device != self.device and device.type != "meta":
            self.device = device
            self.devices[device] = None

    # Looking for harm.

    def inspect(self, measure: Callable[[], object], now: bool = True, update: Any = None) -> None:
        with unobserved():
            measure()
            harms = self.harm_checker.rule() if now else []
        if harms:
            self.found(harms, lambda: self.inspect(measure), update)

    def found(self, harms: list[Harm], look_again: Callable[[], None], update: Any = None) -> None:
        if not self.backend.traces:
            self.policy.alarm(harms, look_again, update)
            return
        for harm in harms:
            suspects = list(harm.bad_tensors)
            with unobserved():
                confirmed = self.backend.confirm(harm)
            for bad in suspects:
                if bad.tracked:
                    self.harm_checker.tolerate(bad.tracked, bad.kind)
            self.excused |= not confirmed
            if confirmed:
                self.harms.append(harm)
        # After an Inf the step goes on, to show whether it turns to NaN.
        if any(harm.has_nan for harm in self.harms) and (
            not self.counter.unsettled or self.harms[-1].reached == "output"
        ):
            self.policy.stop()

    def measure_state(self, state: Sequence[tuple[StateTensor, Tensor]], everything: bool) -> None:
        backend = self.backend
        if backend.traces and not everything:
            state = [entry for entry in state if backend.may_be_bad(entry[1])]
        if state:
            trail = self.position.update or self.position.trailing
            self.harm_checker.state(state, trail or self.here("forward"), backend.traces)

    def check_state(self, everything: bool = False) -> None:
        """Look at the parameters, buffers and optimizer state, if they may have been harmed."""
        if self.position.preparing:
            return
        if self.backend.changed() or everything:
            self.inspect(lambda: self.measure_state(self.state_index.everything(), everything))
        elif self.harm_checker.has_open:
            self.inspect(nothing)

    def saving(self) -> None:
        """The script must not get to save ruined weights."""
        position = self.position
        if self.observing and not (self.rerunning or position.thread.layers or position.update):
            self.check_state()
            if self.harms:
                self.policy.stop()

    def state_replaced(self, state: list[StateTensor]) -> None:
        """A stage has written this state unseen, so nothing known about it holds."""
        self.harm_checker.forget(state)
        with unobserved():
            self.backend.forget([tracked.tensor for tracked in state])
        self._survey()

    def settle_down(self) -> None:
        """The script has ended, perhaps in the middle of something."""
        position = self.position
        position.update = position.backward = self.limit = None
        position.thread.layers.clear()

    def abandon_device(self) -> None:
        """The device has failed or is stuck. Drop whatever would have to be read from it."""
        self.queue.abandon()
        self.harm_checker.abandon()
        self.backend.abandon_device()

    def check_unapplied_gradients(self) -> None:
        """A script that only calls `backward` has nothing else to show for it."""
        site = self.position.trailing
        if site is None or self.counter.has_optimizer or self.backend.wrote_parameters():
            return

        def measure() -> None:
            parameters = [tracked.tensor for tracked in self.registry.parameters()]
            self.harm_checker.values("gradient", self.state_index.gradients(parameters)[0], site)

        self.inspect(measure)

    def _survey(self) -> None:
        self._surveyed = self.registry.generation
        self.counter.has_optimizer |= bool(self.registry.optimizers)
        site = self.here("state")
        with unobserved():
            bad_tensors = self.harm_checker.survey()
            for bad in bad_tensors:
                assert bad.tracked
                self.backend.found_in_state(bad.tracked, bad.tensor, bad.kind, site)
        self.check_state_in_use("buffer", site)

    def check_state_in_use(self, role: Role, site: Site) -> None:
        with unobserved():
            harms = self.harm_checker.in_use(role, site)
        if harms:
            self.found(harms, lambda: self.found(harms, nothing))


def nothing() -> None:
    """No new measurement: only rule on those that are open."""
