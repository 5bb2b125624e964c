"""Follows the training loop, and decides when to look for harm and when to stop."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from nandiag.diagnosis import Diagnosis, Kind, Phase
from nandiag.internals import loop, names
from nandiag.internals.loop import Fetch, Run
from nandiag.internals.tensors import inside_transform, unobserved
from nandiag.observe import graph, history, probe
from nandiag.observe.census import Census, Held, Model, Role, parameters_of
from nandiag.observe.clock import Clock
from nandiag.observe.harm import Harm, Judge
from nandiag.observe.history import History
from nandiag.observe.ignoring import Ignore
from nandiag.observe.inventory import Inventory
from nandiag.observe.journal import Batch, Page, Randomness
from nandiag.observe.position import Position, Site
from nandiag.observe.probe import Gauge
from nandiag.observe.scaling import Skips

_EVALUATION_CALLS = 4  # Model calls or batches on one page, before the record lets go of them.
_TRAINING_CALLS = 256
_PAGE_BYTES = 512 << 20
_FULL_SWEEP_EVERY = 64  # Updates, for the state that `watch` does not look at every time.
_SAFE_GRADIENT = 1e15  # Below this norm, no float32 moment of torch's optimizers can overflow.


class Source(Protocol):
    """Makes the record: the tracer, or the cheap recorder that can rewind under one."""

    traces: bool

    def begin(self, page: Page, same_step: bool) -> None: ...
    def backward(self, run: Run, roots: Sequence[Any]) -> Any: ...
    def fetched(self, batch: Any) -> None: ...
    def lets_update_pass(self, optimizer: Optimizer) -> bool: ...
    def step_back_in(self) -> None: ...
    def undo_update(self) -> None: ...
    def closure_ended(self) -> None: ...
    def updated(self) -> None: ...
    def look_away(self) -> None:
        """An optimizer or a DataLoader is about to run."""

    def look_back(self) -> None: ...
    def changed(self) -> bool:
        """Whether state may have been harmed since this was last asked."""

    def forget(self, tensors: list[Tensor]) -> None: ...
    def wrote_parameters(self) -> bool: ...
    def may_be_bad(self, tensor: Tensor) -> bool: ...
    def found_in_state(self, held: Held, tensor: Tensor, kind: Kind, site: Site) -> None: ...
    def confirm(self, harm: Harm) -> bool: ...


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
        self._scaled: list[Any] = []
        self._gradients: probe.Reading | None = None
        self._update: Site | None = None
        self._unseen = False  # The tracer has let the running update pass.

    def note(self, text: str) -> None:
        if len(self.notes) < 50:
            self.notes[text] = None

    def here(self, phase: Phase) -> Site:
        pinned = self.position.thread.pinned
        moment = pinned.moment if pinned else self.clock.now
        return Site(moment, phase, None, self.position.stack(sys._getframe(1)))

    # Pages.

    def work_begins(self) -> None:
        """Something that no earlier step accounts for is about to run."""
        if self.position.preparing:
            self.position.preparing = False
            self._turn_page(False)
        elif self._step_over and not self.rewinding:
            self._step_over = False
            if self.source.traces or not self.clock.has_optimizer:
                self.sweep()
            if self.harms:
                self.policy.stop()
            self.position.trail(None)
            self._turn_page(self.clock.unsettled)

    def _turn_page(self, same_step: bool) -> None:
        self.page = self.page.following(self.clock.now, self._rng_before_data)
        self.source.begin(self.page, same_step)

    def _relieve(self) -> None:
        """A long evaluation or rollout has no update to end its page."""
        page = self.page
        most = _TRAINING_CALLS if page.trains else _EVALUATION_CALLS
        heavy = page.bytes > _PAGE_BYTES
        if (heavy or max(page.calls, page.fetches) >= most) and not self._step_over:
            self.sweep()
            self._turn_page(page.trains and not heavy)

    def _start(self, model: bool) -> None:
        if self.limit is not None and self.clock.reached(self.limit):
            if not self.clock.has_optimizer:
                self.search()
            if self.clock.reached(self.limit):
                self.sweep(everything=True)
                self.policy.stop()
        self.work_begins()
        self.stage.before_work(self, model)
        if self.page.rng is None:
            self.page.first_call, self.page.calls_before = self.clock.calls, self.calls_in_step
            self.page.rng = Randomness.now(self.device)
        self._survey()

    def search(self) -> None:
        self.census.search()
        self.clock.has_optimizer |= bool(self.census.optimizers)

    def _step_ended(self) -> None:
        self._step_over = True
        self.policy.progress(self.clock.completed)
        self.stage.step_ended(self)
        self.calls_in_step = 0
        self._rng_before_data = Randomness.now(self.device)

    def _saw_device(self, device: torch.device) -> None:
        if device.type != "meta":
            self.device = device
            self.devices[device] = None

    # Looking for harm.

    def _inspect(self, measure: Callable[[], object], now: bool = True, update: Any = None) -> None:
        with unobserved():
            measure()
            harms = self.judge.rule() if now else []
        if harms:
            self.found(harms, lambda: self._inspect(measure), update)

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

    def _measure_state(self, state: Sequence[tuple[Held, Tensor]], everything: bool) -> None:
        source = self.source
        if source.traces and not everything:
            state = [entry for entry in state if source.may_be_bad(entry[1])]
        if state:
            trail = self._update or self.position.trailing
            self.judge.state(state, trail or self.here("forward"), not source.traces)

    def sweep(self, everything: bool = False) -> None:
        """Look at the parameters, buffers and optimizer state, if they may have been harmed."""
        if self.position.preparing:
            return

        def measure() -> None:
            self._measure_state(self.inventory.everything(), everything)

        self._inspect(measure if self.source.changed() or everything else _nothing)

    def state_replaced(self) -> None:
        """A stage has written the state unseen, so nothing known about it holds."""
        self.judge.forget()
        self._surveyed = -1
        with unobserved():
            self.source.forget([tensor for _, tensor in self.inventory.everything()])

    def settle_down(self) -> None:
        """The script has ended, perhaps in the middle of something."""
        position = self.position
        position.optimizer = position.backward = self._update = self.limit = None
        position.thread.layers.clear()

    def check_unapplied_gradients(self) -> None:
        """A script that only calls `backward` has nothing else to show for it."""
        site = self.position.trailing
        if site is None or self.clock.has_optimizer or self.source.wrote_parameters():
            return

        def measure() -> None:
            parameters = [held.tensor for held in self.census.parameters()]
            self.judge.values("gradient", self.inventory.gradients(parameters)[0], site)

        self._inspect(measure)

    def _survey(self) -> None:
        if self._surveyed == self.census.generation:
            return
        self._surveyed = self.census.generation
        self.clock.has_optimizer |= bool(self.census.optimizers)
        site = self.here("state")
        with unobserved():
            victims = self.judge.survey()
            for victim in victims:
                assert victim.held
                self.source.found_in_state(victim.held, victim.tensor, victim.kind, site)
        self._check_state_in_use("buffer", site)

    # Models.

    def model_begins(self, module: nn.Module, model: Model, inputs: Any) -> None:
        if not self.active or not (model.parameters or model.buffers):
            return
        if not self.rewinding:
            self.position.optimizer = self._update = None  # In case a `step` raised.
            if not model.called:
                self.census.note_called(model)
                with unobserved():
                    for weight in itertools.islice(module.parameters(), 1):
                        self._saw_device(weight.device)
            self._relieve()
            self._start(True)
            self.calls_in_step += 1
            self.position.trail(None)
            self.clock.model_begins()
        if self.source.traces:
            self.sweep()
        page = self.page
        page.calls += 1
        page.trains |= torch.is_grad_enabled() and (module.training or not model.trained)
        page.models[id(module)] = model.root()
        model.trained |= module.training
        with unobserved():
            for name, tensor in probe.tensors_in(inputs, "input"):
                if not tensor.requires_grad and not inside_transform():
                    page.bytes += tensor.numel() * tensor.element_size()
                    if len(page.inputs) < 64:
                        page.inputs.append((name, tensor))

    def model_ended(self, module: nn.Module, model: Model, output: Any) -> None:
        if not self.active or not (model.parameters or model.buffers):
            return
        if not self.rewinding:
            self.clock.model_ended()
            if self.clock.rule == "model calls":
                self.policy.progress(self.clock.completed)
        # A model that has never been in training mode may be trained as it is.
        forgot_no_grad = not module.training and (model.trained or not self.clock.has_optimizer)
        if torch.is_grad_enabled() and not forgot_no_grad:
            return
        with unobserved():
            weight = next(module.parameters(), None)
            if weight is None:  # A metric or a loss.
                return
            self._saw_device(weight.device)
            outputs = list(probe.floats_in(output, "output"))
        site = self.here("forward")
        wait = self.source.traces or (weight.is_cpu and not self.gauge.defer_on_cpu)
        self._inspect(lambda: self.judge.values("output", outputs, site, "nan"), wait)

    def fetch(self, fetch: Fetch) -> Any:
        thread = self.position.thread
        if not self.active or thread.loading:
            return fetch.run()
        if not thread.layers:
            self._relieve()
        thread.loading += 1
        self.source.look_away()
        try:
            content = self.stage.next_batch(fetch)
            with unobserved():
                self.source.fetched(content)
        finally:
            thread.loading -= 1
            self.source.look_back()
        self.page.fetches += 1
        self.page.batches.append(Batch(content, fetch.indices, fetch.again))
        return content

    def saving(self) -> None:
        """The script must not get to save ruined weights."""
        position = self.position
        if self.active and not (self.rewinding or position.thread.layers or position.optimizer):
            self.sweep()
            if self.harms:
                self.policy.stop()

    # Backward.

    def loss_scaled(self, loss: Any) -> None:
        self._scaled = [*self._scaled[-15:], loss]

    def backward(self, run: Run, roots: Sequence[Any], accumulates: bool, last: bool) -> Any:
        if not self.active:
            return run()
        position, clock = self.position, self.clock
        stack = position.stack(sys._getframe(2))
        if position.backward is not None:  # Reentrant checkpointing.
            return self.source.backward(lambda: position.beneath(stack, run), roots)
        if not self.rewinding:
            self._find_trained_tensors(roots)
            self._start(False)
            if not clock.has_optimizer:
                self.page.models[0] = self.census.loose()
        pinned = position.thread.pinned
        site = Site(pinned.moment if pinned else clock.now, "backward", None, stack)
        self._check_loss(roots, accumulates, site)
        position.backward = site
        try:
            result = self.source.backward(lambda: position.beneath(stack, run), roots)
        finally:
            position.backward = None
        if self.judge.tolerated:
            self._check_state_in_use("parameter", site)
        if self.rewinding or not (accumulates or last):
            return result
        clock.backward_ended(accumulates)
        if accumulates or not (clock.has_optimizer or clock.now.backwards):
            position.trail(site)
            if not clock.has_optimizer:
                self._step_ended()
        return result

    def _find_trained_tensors(self, roots: Sequence[Any]) -> None:
        count = self.clock.now.backwards + self.clock.now.grads + 1
        if not self.clock.has_optimizer and count.bit_count() == 1 and not inside_transform():
            if count <= 4:
                self.search()
            if not self.clock.has_optimizer:
                with unobserved():
                    self.census.add_loose(graph.leaves(roots))

    def _check_loss(self, roots: Sequence[Any], accumulates: bool, site: Site) -> None:
        """Under GradScaler the loss counts as it was before scaling."""
        losses, self._scaled = self._scaled or list(roots), []

        def measure() -> None:
            tensors = [tensor for _, tensor in probe.tensors_in(losses)]
            scalar = all(tensor.numel() == 1 for tensor in tensors)
            if tensors and (scalar or accumulates):
                self._saw_device(tensors[0].device)
                named = [("loss", tensor) for _, tensor in probe.floats_in(losses)]
                reading = self.judge.values("loss", named, site, None if scalar else "nan")
                row = self.history.row
                if scalar and not self.rewinding and (accumulates or row.loss is None):
                    row.loss = reading

        self._inspect(measure, self.source.traces)

    def _check_state_in_use(self, role: Role, site: Site) -> None:
        with unobserved():
            harms = self.judge.in_use(role, site)
        if harms:
            self.found(harms, lambda: self.found(harms, _nothing))

    # Updates.

    def _enter_update(self, optimizer: Optimizer) -> Site:
        self.census.wake(optimizer)
        if self.census.add_optimizer(optimizer):
            self.census.search_sparingly()
        self.clock.update_begins(id(optimizer.param_groups))
        if any(harm.has_nan for harm in self.harms):  # It was only waiting for its date.
            self.policy.stop()
        self._start(False)
        self.stage.before_update(self, optimizer)
        self._survey()
        if optimizer.param_groups:
            rate = optimizer.param_groups[0].get("lr")
            self.history.row.learning_rate = history.learning_rate(rate, self.gauge)
        return self.here("optimizer")

    def update_begins(self, optimizer: Optimizer, has_closure: bool) -> None:
        if not self.active or (self.rewinding and self._update):
            return
        if self.rewinding:  # The recorded call holds the whole step.
            self._check_gradients(optimizer, self.here("optimizer"), None)
            return
        self.source.look_away()
        site = self.skips.site or self._enter_update(optimizer)
        self.skips.hook_fired = True
        found_inf, _ = loop.fused_scaling(optimizer)
        if not has_closure:
            self._check_gradients(optimizer, site, found_inf)
        self._update = site
        self.position.optimizer = type(optimizer).__name__
        self._unseen = not has_closure and self.source.lets_update_pass(optimizer)

    def closure(self, run: Run, optimizer: Optimizer) -> Any:
        site = self._update
        if not self.active or site is None:
            return run()
        self.source.step_back_in()
        with self._outside_update(optimizer, site):
            loss = run()
            self._check_gradients(optimizer, site, None)
        self.source.closure_ended()
        self._unseen = self.source.lets_update_pass(optimizer)
        return loss

    @contextmanager
    def _outside_update(self, optimizer: Optimizer, site: Site) -> Iterator[None]:
        self.position.optimizer = self._update = None
        self.source.look_back()
        try:
            yield
        finally:
            self.source.look_away()
            self.position.optimizer, self._update = type(optimizer).__name__, site

    def _check_gradients(self, optimizer: Optimizer, site: Site, found_inf: Tensor | None) -> None:
        def measure() -> None:
            named, layers = self.inventory.gradients(parameters_of(optimizer))
            _, scale = loop.fused_scaling(optimizer)
            unscale = None if scale is None else self.gauge.scalars([scale.reshape(())])
            if found_inf is None:
                self._gradients = self.judge.values("gradient", named, site)
            else:  # The kernel will skip the update by itself, and then nothing is applied.
                skipped = self.gauge.scalars([found_inf.reshape(())])
                self._gradients = self.judge.values("gradient", named, site, unless=skipped)
                self.skips.flag = skipped
            self.history.row.gradients = (layers, self._gradients, unscale)
            if not self.source.traces:
                self._measure_state(self.inventory.busy_buffers(), False)
            elif self.source.changed():
                self._measure_state(self.inventory.everything(), False)

        if self.source.traces or not self.inventory.is_sharded(optimizer):
            self._inspect(measure)
        else:
            with unobserved():
                measure()
                harms, anywhere = self.judge.rule_with_ranks(parameters_of(optimizer)[0].device)
            if anywhere:  # A sharded model can only be rewound by all its ranks together.
                self.found(harms, lambda: self._inspect(measure))

    def update_ends(self, optimizer: Optimizer) -> None:
        site = self._update
        if not self.active or self.rewinding or site is None:
            return
        self.source.step_back_in()
        if not self.source.traces:
            self._inspect(lambda: self._measure_update(optimizer), update=optimizer)
        elif not self._unseen:
            self.sweep()
        elif self._went_wrong(optimizer):
            self.source.undo_update()
            self.position.beneath(site.stack, optimizer.step)
            self.sweep()
        self.position.optimizer = self._update = None
        if self.skips.site is None:
            self._leave_update(optimizer, site)
        self.source.look_back()

    def _went_wrong(self, optimizer: Optimizer) -> bool:
        with unobserved():
            reading = self.gauge.norms([tensor for _, tensor in self._updated_state(optimizer)])
            self.gauge.read()
        return not reading.finite

    def _measure_update(self, optimizer: Optimizer) -> None:
        thorough = self.source.traces or self.clock.now.updates % _FULL_SWEEP_EVERY == 0
        state = self.inventory.everything() if thorough else self._updated_state(optimizer)
        self._measure_state(state, False)

    def _updated_state(self, optimizer: Optimizer) -> list[tuple[Held, Tensor]]:
        """Bad state shows in the weights at once, except for a second moment that overflows."""
        norms = self._gradients.values if self._gradients else []
        calm = max(norms, default=0.0) < _SAFE_GRADIENT and self.inventory.is_stock(optimizer)
        return self.inventory.parameters(optimizer) + ([] if calm else self.inventory.optimizer_state())

    def _leave_update(self, optimizer: Optimizer, site: Site) -> None:
        if self.harms:
            self.policy.stop()
        self.clock.update_ended(id(optimizer.param_groups), self.inventory.optimizer_count)
        self.position.trail(site)
        self.source.updated()
        self._step_ended()

    def scaled_update(self, run: Run, scaler: GradScaler, optimizer: Optimizer) -> Any:
        if not self.active or self.rewinding or self.skips.site is not None:
            return run()
        self.census.wake(scaler)
        optimizer = loop.innermost(optimizer)
        site = self._enter_update(optimizer)
        with unobserved():
            tensors = names.scaler_tensors(scaler)
            scale = self.gauge.scalars([tensors["scale"].reshape(()).clone()] if tensors else [])
        self.history.row.scale = scale
        with self.skips.attempt(site):
            result = run()
        if self.skips.count(site, id(optimizer)):
            self._inspect(_nothing)  # The loss may still be unread.
            with unobserved():
                self.gauge.read()
            if sum(scale.values) * scaler.get_backoff_factor() < 1 and not self.harms:
                self.skips.collapsed = True
                self._check_gradients(optimizer, site, None)
                self.skips.collapsed = bool(self.harms)
            elif self.harms:
                self._check_gradients(optimizer, site, None)
        self._leave_update(optimizer, site)
        return result


def _nothing() -> None:
    """No new measurement: only rule on those that are open."""
