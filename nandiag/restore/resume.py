"""`replay --script`: put a stored state under the script, at the step where it failed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from nandiag import saved, words
from nandiag.compat import names
from nandiag.compat.hooks.loaders import Fetch
from nandiag.compat.tensors import dense_parts, unobserved
from nandiag.diagnosis import first_loss, framework_lead
from nandiag.errors import UsageError
from nandiag.history.starting_point import StartingPoint
from nandiag.job.context import StepContext
from nandiag.job.counter import Moment, Round
from nandiag.job.job import Job
from nandiag.models.registry import StateTensor, parameters_of
from nandiag.restore.batches import OtherShape, restore_batch
from nandiag.restore.edits import Edits
from nandiag.restore.feeding import WitnessFeeder
from nandiag.restore.meeting import batch_met
from nandiag.restore.restorer import Restorer
from nandiag.restore.schedules import Schedules
from nandiag.tape.checkpoint import Checkpoint
from nandiag.tape.ops import Op
from nandiag.tape.snapshot import load_rng
from nandiag.tensors import stats
from nandiag.trace.guards import GuardCounter
from nandiag.trace.taint import was_made_in_setup
from nandiag.trace.tracer import Tracer
from nandiag.verdict.evidence import BatchMet, ScriptReplay

_MOST_CONTEXTS = 64  # In which the recorded batch is looked for.
_STEPS_IN_DOUBT = 200  # Run after a batch in which nothing of the recorded one can be recognised.
_OWN_WEIGHTS = (
    "The failing update had overwritten the weights and the optimizer's state, so the script ran "
    "on its own."
)

Refuse = Callable[[UsageError], None]  # Ends the run; an exception might be caught by the script.


class LoadSaved(Restorer):
    """Loads the user's own checkpoint into the script's model, just before its first call."""

    def __init__(self, file: saved.Saved, refuse: Refuse) -> None:
        self._file, self._refuse = file, refuse
        self._loaded = False

    def before_work(self, model: bool) -> None:
        if self._loaded:
            return
        self._loaded = True
        self._job.search()
        models = self._job.registry.roots()
        try:
            with unobserved(autograd=True):
                notes = saved.load_into(self._file, models, self._job.registry.optimizers)
        except UsageError as error:
            self._refuse(error)
        for note in (*self._file.notes, *notes):
            self._job.notes.note(note)
        self._checks.replaced(self._job.registry.everything())


class Resume(Restorer):
    """Restores one of nandiag's checkpoints. Hyperparameters stay the script's."""

    def __init__(
        self, stored: Checkpoint, skip_ahead: bool, refuse: Refuse, steps: int | None = None
    ) -> None:
        """`steps` counts from the restored step, and can only make the run longer."""
        assert stored.diagnosis.fault
        self._stored, self._state = stored, stored.snapshot
        self._skip, self._refuse = skip_ahead, refuse
        self._at = stored.snapshot.position
        self._limit = max(self.last_step + 1, self._at["step"] + (steps or 0))
        self._lead = framework_lead(stored.diagnosis.fault.origin)
        self._resumed_at: int | None = None  # The framework's step, if that is past the recorded.
        self._found_by_framework = False
        self._start = StartingPoint()
        self._batch: BatchMet | None = None
        self._extra_steps = 0
        self._is_setup_repaired = False
        self._schedules = Schedules(stored.tape if skip_ahead else None)
        self._is_restored = False
        self._owners: dict[int, tuple[str, str]] = {}  # A parameter's id: its recorded names.
        self._optimizers: set[int] = set()
        self._rng_pending = True
        self._contexts: dict[StepContext, None] = {}
        self._fed = 0
        self._datasets: set[int] = set()
        self._edits = Edits(stored)
        origin = stored.diagnosis.fault.origin
        self._guards = GuardCounter(stored.tape, origin) if stored.tape and origin else None
        self._replaced: list[str] = []  # The tensors in which the script had other values.
        self.witness = stored.witness
        self._feeder: WitnessFeeder | None = None

    @property
    def has_fed_witness(self) -> bool:
        return self._feeder.has_fed_witness if self._feeder else self._batch == "same"

    def install(self, undo: ExitStack, job: Job, *parts: Any) -> None:
        super().install(undo, job, *parts)
        if self.witness and not self._skip:  # Otherwise the recorded batch is the edited one.
            self._feeder = WitnessFeeder(self.witness, job)
            self._feeder.install(undo)

    @property
    def last_step(self) -> int:
        return self._at["last_step"]

    def _steps_to_go(self) -> int | None:
        """By the framework's own count, if both runs have one. It holds wherever they resumed."""
        lead, counter = self._history.framework_steps.lead, self._job.counter
        if lead is None or self._lead is None:
            return None
        return self._at["step"] + self._lead - (counter.step(counter.now) + lead)

    def _is_due(self) -> bool:
        counter, at = self._job.counter, self._at
        if (to_go := self._steps_to_go()) is not None:
            return to_go <= 0
        rule = self._stored.diagnosis.step_rule
        if rule == "optimizer updates":
            return counter.now.updates >= at["updates"]
        return counter.completed >= at["step"]

    def step_ended(self) -> None:
        if self._skip and self._tracer:
            entries = self._tracer.op_buffer.current.entries
            self._schedules.note_step(entry for entry in entries if isinstance(entry, Op))
        if self._job.counter.completed > self.last_step and self._tracer:
            self._tracer.recorder.count_guards(None)
        due = not self._is_restored and self._is_due()
        if due and (rng := load_rng(self._state.rng_before_data)):
            self._edits.note_seed()
            with unobserved():
                rng.restore()

    def before_work(self, model: bool) -> None:
        if self._feeder:
            self._feeder.before_work(model)
        if not self._is_restored:
            if not (self._skip or self._is_due()):
                self._edits.note_buffers(self._job.registry)
                return
            to_go = self._steps_to_go()
            if not self._skip and to_go is not None and to_go < 0:
                self._resumed_at = self._at["step"] + (self._lead or 0) - to_go
                self._steps.stop_now()
            self._found_by_framework = to_go is not None
            self._start = self._history.starting_point or self._start
            self._edits.note_seed()
            self._is_setup_repaired = bool(self._at.get("made_in_setup")) and _is_setup_finite(
                self._tracer
            )
            self._is_restored = True
            self._steps.stop_after(self._limit)
            self._job.search()
            self._restore()
            if self._tracer:
                self._tracer.recorder.count_guards(self._guards)
        if len(self._contexts) < _MOST_CONTEXTS:
            self._contexts[self._job.position.context] = None
        # An evaluation may come first in the step; the random numbers are the failing call's.
        if self._skip:
            reached = torch.is_grad_enabled() or not self._at["trains"]
        else:
            reached = self._steps.calls_in_step >= self._at["call"]
        if self._rng_pending and model and reached:
            self._rng_pending = False
            with unobserved():
                if rng := load_rng(self._state.rng):
                    rng.restore()

    def _restore(self) -> None:
        registry, at = self._job.registry, self._at
        has_resumed = self._steps_to_go() == 0 and self._job.counter.completed != at["step"]
        if self._skip or has_resumed:
            counts = (at["updates"], at["backwards"], at["grads"], at["calls"])
            self._steps.jump(Moment(Round(at["step"]), *counts), self._lead)
        if self._skip:
            self._job.notes.note("The script's own counters and schedules were not restored.")
        with unobserved(), torch.no_grad():
            # An update had overwritten part of an incomplete state, so the script's own is truer.
            differing, missed = self._match() if self._state.complete else ([], [])
            kept = self._edits.edited_constants([tracked for tracked, _ in differing])
            replaced = []
            for tracked, value in differing:
                if not any(tracked is constant for constant in kept):
                    replaced.append(tracked)
                    dense_parts(tracked.tensor)[0].data.copy_(value)
                    self._replaced.append(tracked.name)
            for scaler, state in zip(registry.scalers, self._state.scalers):
                if state:
                    names.restore_scaler(scaler, state)
        shown = words.listing(missed, 5)
        if missed and not self._owners:
            self._refuse(
                UsageError(f"The script's model has none of the recorded tensors: {shown}.")
            )
        if missed:
            self._job.notes.note(f"Not restored, since the script has no such tensor: {shown}.")
        if kept:
            shown = words.listing([tracked.name for tracked in kept], 5)
            self._job.notes.note(
                f"Not restored, since the script now sets other constants: {shown}."
            )
        if not self._state.complete:
            self._job.notes.note(_OWN_WEIGHTS)
        self._checks.replaced(replaced)  # What is known of the others' origins still holds.

    def _match(self) -> tuple[list[tuple[StateTensor, Tensor]], list[str]]:
        """The script's tensors that differ, with their recorded values, and the names it lacks."""
        live: dict[str, dict[str, StateTensor]] = {}
        for tracked in self._job.registry.parameters() + self._job.registry.buffers():
            live.setdefault(tracked.model_name, {})[tracked.name] = tracked
        differing, missed = [], []
        for name, tensors in self._state.models.items():
            own = _take_best(live, name, tensors)
            own = {words.without_module(key): tracked for key, tracked in own.items()} | own
            for key, value in tensors.items():
                parts = dense_parts(own[key].tensor) if key in own else []
                if len(parts) != 1 or parts[0].shape != value.shape:
                    missed.append(key)
                    continue
                self._owners[id(own[key].tensor)] = (name, key)
                # If the script got there by itself, what it has written since stands.
                found = self._tracer.value_before_step(parts[0]) if self._tracer else None
                if found is None or not stats.same_values(found, value):
                    differing.append((own[key], value))
        return differing, missed

    def before_update(self, optimizer: Optimizer) -> None:
        if not (self._is_restored and self._state.complete) or id(optimizer) in self._optimizers:
            return
        self._optimizers.add(id(optimizer))
        kind = type(optimizer).__name__
        recorded = {
            (entry["model"], entry["parameter"]): entry["state"]
            for stored in self._state.optimizers
            for entry in stored["parameters"]
            if stored["class"] == kind
        }
        if not recorded:
            self._job.notes.note(
                f"The state of {kind} was not restored: the recorded run had no {kind}."
            )
        with unobserved():
            for parameter in parameters_of(optimizer):
                state = recorded.get(self._owners.get(id(parameter), ("", "")))
                if state is not None:
                    optimizer.state[parameter] = _fitted(state, parameter, optimizer)
        self._checks.replaced(self._job.registry.optimizer_state())

    def next_batch(self, fetch: Fetch) -> Any:
        live = self._feeder.next_batch(fetch) if self._feeder else fetch.run()
        untrained = not self._is_restored or not any(context.trains for context in self._contexts)
        if self._at["trains"] and untrained and fetch.is_first:
            # A look at the first batch, or a sanity check, has used up what was meant for training.
            if self._is_restored or fetch.dataset_id in self._datasets:
                self._fed = 0
            self._datasets.add(fetch.dataset_id)
        if not self._skip or self._fed >= len(self._state.batches):
            return live
        try:
            with unobserved():
                batch = restore_batch(self._state.batches[self._fed]["content"], live)
        except OtherShape:
            return live
        self._fed += 1
        fetch.override_indices(self._state.batches[self._fed - 1]["indices"])
        return batch

    def needs_another_step(self) -> bool:
        """Where it is in doubt whether the recorded step was tested, more steps may settle it."""
        if not self._is_restored or not self._steps.limit:
            return False
        if not self._extra_steps:
            self._batch = self._batch_met()
        is_another = self._batch == "other" and self._is_setup_repaired
        most = _STEPS_IN_DOUBT if self._batch == "in_its_place" or is_another else 0
        if self._extra_steps >= max(most, self._schedules.has_other_numbers):
            return False
        self._extra_steps += 1
        self._steps.stop_after(self._steps.limit + 1)
        return True

    def _batch_met(self) -> BatchMet | None:
        if self._feeder:  # A fix may well leave out the batch that it was given.
            return "same" if self._feeder.has_fed_witness else "other"
        return batch_met(self._state, list(self._contexts))

    def evidence(self) -> ScriptReplay:
        recorded = self._stored.diagnosis
        assert recorded.fault
        start, at = self._start._asdict(), self._at
        is_alike = {key: at.get(key, value) == value for key, value in start.items()}
        if self._is_restored and not self._extra_steps:
            self._batch = self._batch_met()
        return ScriptReplay(
            recorded.fault.origin,
            self.last_step,
            restored=self._is_restored,
            skipped_ahead=self._skip,
            has_recorded_weights=self._state.complete,
            batch=self._batch,
            is_setup_repaired=self._is_setup_repaired,
            seeded_alike=self._edits.seeded_alike and is_alike["seeds"],
            started_alike=self._found_by_framework or is_alike["first_weights"],
            is_unchanged=at.get("source") == self._start.source,
            has_other_draws=not is_alike["model_seeds"]
            or (self._skip and bool(at.get("model_seeds"))),
            first_loss=first_loss(recorded.history) if self._is_same_start else None,
            schedule=self._schedules.line,
            resumed_at=self._resumed_at,
            replaced=tuple(self._replaced),
            first_step=at["step"],
            recorded_history=recorded.history,
            guards=tuple(self._guards.found.values()) if self._guards else (),
        )

    @property
    def _is_same_start(self) -> bool:
        """Whether the first step of both runs is the same step, on the same kind of device."""
        recorded = self._stored.diagnosis
        if not self._is_restored or recorded.command == "replay" or not recorded.history:
            return False
        is_same_device = recorded.device == str(self._job.device)
        return is_same_device and self._at.get("first_weights") == self._start.first_weights


def _is_setup_finite(tracer: Tracer | None) -> bool:
    """Whether the script holds no non-finite value that it computed before training began."""
    assert tracer
    tracer.checker.flush()
    held = (provenance for taint in tracer.tracker.taints() for provenance in taint.provenances)
    return not any(map(was_made_in_setup, held))


def _take_best(
    live: dict[str, dict[str, StateTensor]], name: str, tensors: Mapping[str, Any]
) -> dict[str, StateTensor]:
    """The script's model of that name, or else the one that shares the most tensor names."""
    wanted = set(map(words.without_module, tensors))
    shared = {own: len(wanted.intersection(map(words.without_module, live[own]))) for own in live}
    best = max(shared, key=lambda own: (shared[own], own == name), default=None)
    return live.pop(best) if best is not None and shared[best] else {}


def _fitted(state: dict[str, Any], parameter: Tensor, optimizer: Optimizer) -> dict[str, Any]:
    """Moments follow the parameter's device and type, which the fix may have changed."""
    on_device = any(optimizer.defaults.get(option) for option in ("fused", "capturable"))

    def fit(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [fit(key, item) for item in value]
        if not isinstance(value, Tensor):
            return value
        if value.shape == parameter.shape and value.is_floating_point() and key != "step":
            dtype = torch.promote_types(value.dtype, parameter.dtype)
            return value.to(
                parameter.device, dtype if value.dim() == 0 else parameter.dtype, copy=True
            )
        return value.to(parameter.device if on_device or value.dim() else "cpu", copy=True)

    return {key: fit(key, value) for key, value in state.items()}
