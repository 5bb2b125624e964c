"""Follows the training loop, and decides when to look for harm and when to stop."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from nandiag.diagnosis import Diagnosis, Phase
from nandiag.internals.accelerators import capturing
from nandiag.internals.loaders import Fetch
from nandiag.internals.tensors import unobserved
from nandiag.observe.census import Census, Held, Role
from nandiag.observe.clock import Clock
from nandiag.observe.harm import Harm, Judge
from nandiag.observe.history import History
from nandiag.observe.ignoring import Ignore
from nandiag.observe.inventory import Inventory
from nandiag.observe.journal import Page, Randomness
from nandiag.observe.position import Position, Site
from nandiag.observe.probe import Gauge
from nandiag.observe.scaling import Skips
from nandiag.observe.source import Source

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


class Stage:
    """Sets up the state that a step runs on. This one leaves the script as it is."""

    def before_work(self, supervisor: Supervisor, model: bool) -> None:
        """A model call, a backward pass or an update is about to begin."""

    def before_update(self, supervisor: Supervisor, optimizer: Optimizer) -> None:
        """Called after `before_work`."""

    def step_ended(self, supervisor: Supervisor) -> None:
        """Called before the next step's data is drawn."""

    def next_batch(self, fetch: Fetch) -> Any:
        return fetch.run()

    def finish(self, diagnosis: Diagnosis) -> Diagnosis:
        return diagnosis


class Supervisor:
    source: Source

    def __init__(
        self, policy: Policy, stage: Stage, limit: int | None, ignore: Ignore, defer_on_cpu: bool
    ) -> None:
        self.policy, self.stage, self.limit, self.ignore = policy, stage, limit, ignore
        self.clock, self.census, self.gauge = Clock(), Census(), Gauge(defer_on_cpu)
        self.position = Position(self.clock, self.work_begins)
        self.judge = Judge(self.gauge, self.census, ignore)
        self.history = History(self.clock)
        self.inventory = Inventory(self.census)
        self.skips = Skips()
        self.page = Page(self.clock.now, None)
        self.harms: list[Harm] = []
        self.notes: dict[str, None] = {}
        self.device: torch.device | None = None  # Of the latest loss or model.
        self.devices: dict[torch.device, None] = {}
        self.active = True
        self.rewinding = False
        self.excused = False  # The tracer has found values to be intended.
        self.calls_in_step = 0
        self._step_over = False  # The next work belongs on a new page.
        self._rng_before_data: Randomness | None = None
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
        moment = pinned.moment if pinned else self.clock.now
        return Site(moment, phase, None, self.position.stack(sys._getframe(2)), optimizer=optimizer)

    # Pages.

    def work_begins(self) -> None:
        """Something that no earlier step accounts for is about to run."""
        if not (self.position.preparing or self._step_over) or capturing():
            return
        if self.position.preparing:
            self.position.preparing = False
            self._turn_page(same_step=False)
        elif not self.rewinding:
            self._step_over = False
            if self.source.traces or not self.clock.has_optimizer:
                self.sweep()
            if self.harms:
                self.policy.stop()
            self.position.trailing = None
            self._turn_page(self.clock.unsettled)

    def _turn_page(self, same_step: bool) -> None:
        self.page = self.page.following(self.clock.now, self._rng_before_data)
        self.source.begin(self.page, same_step)

    def relieve(self) -> None:
        """A long evaluation or rollout has no update to end its page."""
        page = self.page
        most = _TRAINING_CALLS if page.trains or not page.calls else _EVALUATION_CALLS
        heavy = page.is_heavy
        if (heavy or max(page.calls, page.fetches) >= most) and not self._step_over:
            self.sweep()
            page.ahead = 0
            self._turn_page(page.trains and not heavy)

    def start(self, *, model: bool) -> None:
        """A model call, a backward pass or an update is about to begin."""
        # Where model calls are counted, what follows one is still its step.
        if self.limit is not None and (model or self.clock.rule != "model calls"):
            if not self.clock.has_optimizer and self.clock.reached(self.limit):
                self.search()
            if self.clock.reached(self.limit):
                self.sweep(everything=True)
                self.policy.stop()
        if self._step_over or self.position.preparing:
            self.work_begins()
        self.stage.before_work(self, model)
        if self.page.rng is None:
            self.page.first_call, self.page.calls_before = self.clock.calls, self.calls_in_step
            self.page.rng = Randomness.now(self.device)
        if self._surveyed != self.census.generation:
            self._survey()

    def search(self) -> None:
        self.census.search()
        self.clock.has_optimizer |= bool(self.census.optimizers)

    def step_ended(self) -> None:
        self._step_over = True
        self.policy.progress(self.clock.completed)
        self.stage.step_ended(self)
        self.calls_in_step = 0
        self._rng_before_data = Randomness.now(self.device)

    def saw_device(self, device: torch.device) -> None:
        if device != self.device and device.type != "meta":
            self.device = device
            self.devices[device] = None

    # Looking for harm.

    def inspect(self, measure: Callable[[], object], now: bool = True, update: Any = None) -> None:
        with unobserved():
            measure()
            harms = self.judge.rule() if now else []
        if harms:
            self.found(harms, lambda: self.inspect(measure), update)

    def found(self, harms: list[Harm], look_again: Callable[[], None], update: Any = None) -> None:
        if not self.source.traces:
            self.policy.alarm(harms, look_again, update)
            return
        for harm in harms:
            suspects = list(harm.victims)
            with unobserved():
                confirmed = self.source.confirm(harm)
            for victim in suspects:
                if victim.held:
                    self.judge.tolerate(victim.held, victim.kind)
            self.excused |= not confirmed
            if confirmed:
                self.harms.append(harm)
        # After an Inf the step goes on, to show whether it turns to NaN.
        if any(harm.has_nan for harm in self.harms) and (
            not self.clock.unsettled or self.harms[-1].reached == "output"
        ):
            self.policy.stop()

    def measure_state(self, state: Sequence[tuple[Held, Tensor]], everything: bool) -> None:
        source = self.source
        if source.traces and not everything:
            state = [entry for entry in state if source.may_be_bad(entry[1])]
        if state:
            trail = self.position.update or self.position.trailing
            self.judge.state(state, trail or self.here("forward"), not source.traces)

    def sweep(self, everything: bool = False) -> None:
        """Look at the parameters, buffers and optimizer state, if they may have been harmed."""
        if self.position.preparing:
            return
        if self.source.changed() or everything:
            self.inspect(lambda: self.measure_state(self.inventory.everything(), everything))
        elif self.judge.has_open:
            self.inspect(nothing)

    def saving(self) -> None:
        """The script must not get to save ruined weights."""
        position = self.position
        if self.observing and not (self.rewinding or position.thread.layers or position.update):
            self.sweep()
            if self.harms:
                self.policy.stop()

    def state_replaced(self, state: list[Held]) -> None:
        """A stage has written this state unseen, so nothing known about it holds."""
        self.judge.forget(state)
        with unobserved():
            self.source.forget([held.tensor for held in state])
        self._survey()

    def settle_down(self) -> None:
        """The script has ended, perhaps in the middle of something."""
        position = self.position
        position.update = position.backward = self.limit = None
        position.thread.layers.clear()

    def abandon_device(self) -> None:
        """The device has failed or is stuck. Drop whatever would have to be read from it."""
        self.gauge.abandon()
        self.judge.abandon()
        self.source.abandon_device()

    def check_unapplied_gradients(self) -> None:
        """A script that only calls `backward` has nothing else to show for it."""
        site = self.position.trailing
        if site is None or self.clock.has_optimizer or self.source.wrote_parameters():
            return

        def measure() -> None:
            parameters = [held.tensor for held in self.census.parameters()]
            self.judge.values("gradient", self.inventory.gradients(parameters)[0], site)

        self.inspect(measure)

    def _survey(self) -> None:
        self._surveyed = self.census.generation
        self.clock.has_optimizer |= bool(self.census.optimizers)
        site = self.here("state")
        with unobserved():
            victims = self.judge.survey()
            for victim in victims:
                assert victim.held
                self.source.found_in_state(victim.held, victim.tensor, victim.kind, site)
        self.check_state_in_use("buffer", site)

    def check_state_in_use(self, role: Role, site: Site) -> None:
        with unobserved():
            harms = self.judge.in_use(role, site)
        if harms:
            self.found(harms, lambda: self.found(harms, nothing))


def nothing() -> None:
    """No new measurement: only rule on those that are open."""
