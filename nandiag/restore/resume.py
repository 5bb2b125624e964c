"""`replay --script`: put a stored state under the script, at the step where it failed."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from nandiag import saved
from nandiag.compat.hooks.loaders import Fetch
from nandiag.compat.tensors import unobserved
from nandiag.diagnosis import first_loss, framework_lead
from nandiag.errors import UsageError
from nandiag.history.starting_point import StartingPoint
from nandiag.job.context import StepContext
from nandiag.job.counter import Moment, Round
from nandiag.job.job import Job
from nandiag.protocol import ScriptRequest
from nandiag.restore.batches import RecordedBatches, batch_met
from nandiag.restore.edits import Edits, Schedules
from nandiag.restore.feeding import WitnessFeeder
from nandiag.restore.own_checkpoint import LoadSaved
from nandiag.restore.restorer import Restorer
from nandiag.restore.state import Refuse, StateLoader
from nandiag.tape import checkpoint
from nandiag.tape.checkpoint import Checkpoint
from nandiag.tape.ops import Op
from nandiag.tape.snapshot import load_rng
from nandiag.trace.guards import GuardCounter
from nandiag.trace.taint import was_made_in_setup
from nandiag.trace.tracer import Tracer
from nandiag.verdict.evidence import BatchMet, ScriptReplay

_MOST_CONTEXTS = 64  # In which the recorded batch is looked for.
_STEPS_IN_DOUBT = 200  # Run after a batch in which nothing of the recorded one can be recognised.


class Resume(Restorer):
    """Restores one of nandiag's checkpoints. Hyperparameters stay the script's."""

    def __init__(
        self, stored: Checkpoint, skip_ahead: bool, refuse: Refuse, steps: int | None = None
    ) -> None:
        """`steps` counts from the restored step, and can only make the run longer."""
        assert stored.diagnosis.fault
        self._stored, self._state = stored, stored.snapshot
        self._skip = skip_ahead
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
        self._rng_pending = True
        self._contexts: dict[StepContext, None] = {}
        self._batches = RecordedBatches(stored.snapshot)
        self._edits = Edits(stored)
        self._loader = StateLoader(stored.snapshot, self._edits, refuse)
        origin = stored.diagnosis.fault.origin
        self._guards = GuardCounter(stored.tape, origin) if stored.tape and origin else None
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
        """The steps until the recorded one, if both runs have a framework's own count.

        That count holds wherever they resumed.
        """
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
            self._tracer.recorder.guards = None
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
            if not self._skip and to_go is not None and to_go < 0:  # It has resumed past the step.
                self._resumed_at = self._at["step"] + (self._lead or 0) - to_go
                self._steps.stop_now()
            self._found_by_framework = to_go is not None
            self._start = self._history.starting_point or self._start
            self._edits.note_seed()
            began_in_setup = bool(self._at.get("made_in_setup"))
            self._is_setup_repaired = began_in_setup and _is_setup_finite(self._tracer)
            self._is_restored = True
            self._steps.stop_after(self._limit)
            self._job.search()
            self._restore()
            if self._tracer:
                self._tracer.recorder.guards = self._guards
        if len(self._contexts) < _MOST_CONTEXTS:
            self._contexts[self._job.position.context] = None
        # An evaluation may come first in the step; the random numbers are the failing call's.
        if self._skip:
            reached = torch.is_grad_enabled() or not self._at["trains"]
        else:
            reached = self._steps.calls_in_step >= self._at["call"]
        is_failing_call = model and reached
        if self._rng_pending and is_failing_call:
            self._rng_pending = False
            with unobserved():
                if rng := load_rng(self._state.rng):
                    rng.restore()

    def _restore(self) -> None:
        at = self._at
        has_resumed = self._steps_to_go() == 0 and self._job.counter.completed != at["step"]
        if self._skip or has_resumed:
            counts = (at["updates"], at["backwards"], at["grads"], at["calls"])
            self._steps.jump(Moment(Round(at["step"]), *counts), self._lead)
        if self._skip:
            self._job.notes.note("The script's own counters and schedules were not restored.")
        replaced = self._loader.load_models(self._job, self._tracer)
        self._checks.replaced(replaced)  # What is known of the others' origins still holds.

    def before_update(self, optimizer: Optimizer) -> None:
        if self._is_restored and self._loader.load_optimizer(self._job, optimizer):
            self._checks.replaced(self._job.registry.optimizer_state())

    def next_batch(self, fetch: Fetch) -> Any:
        live = self._feeder.next_batch(fetch) if self._feeder else fetch.run()
        untrained = not self._is_restored or not any(context.trains for context in self._contexts)
        awaits_training = self._at["trains"] and untrained
        if awaits_training and fetch.is_first:
            self._batches.note_first_fetch(fetch, self._is_restored)
        return self._batches.in_place_of(live, fetch) if self._skip else live

    def needs_another_step(self) -> bool:
        """Ask for more steps while it is in doubt whether the recorded step was tested."""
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
            replaced=tuple(self._loader.replaced),
            first_step=at["step"],
            recorded_history=recorded.history,
            guards=tuple(self._guards.found.values()) if self._guards else (),
        )

    @property
    def _is_same_start(self) -> bool:
        """Whether the first step of both runs is the same step, on the same kind of device."""
        recorded = self._stored.diagnosis
        has_first_step = recorded.command != "replay" and recorded.history
        if not (self._is_restored and has_first_step):
            return False
        is_same_device = recorded.device == str(self._job.device)
        return is_same_device and self._at.get("first_weights") == self._start.first_weights


def _is_setup_finite(tracer: Tracer | None) -> bool:
    """Whether the script holds no non-finite value that it computed before training began."""
    assert tracer
    tracer.checker.flush()
    held = (provenance for taint in tracer.tracker.taints() for provenance in taint.provenances)
    return not any(map(was_made_in_setup, held))


def restorer_for(
    request: ScriptRequest, refuse: Callable[[UsageError], NoReturn]
) -> tuple[ScriptRequest, Restorer | None]:
    """Open the request's checkpoint, and choose how its state gets under the script.

    The request comes back without a limit if the restorer sets one at the recorded step.
    """
    restore = request.restore
    if restore is None:
        return request, None
    path = Path(restore.checkpoint)
    file = saved.open_saved(path, trust=restore.trust_pickle)
    if not checkpoint.is_ours(file.content):
        loader = LoadSaved(file, restore, request.steps, refuse)
        return replace(request, command="watch" if restore.is_far else "replay", steps=None), loader
    resume = Resume(checkpoint.read(file.content, path), restore.skip_ahead, refuse, request.steps)
    return replace(request, steps=None), resume
