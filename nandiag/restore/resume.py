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
from nandiag.diagnosis import first_loss
from nandiag.errors import UsageError
from nandiag.history.starting_point import StartingPoint
from nandiag.job.job import Job
from nandiag.protocol import ScriptRequest
from nandiag.restore.batches import RecordedBatches
from nandiag.restore.edits import Edits, Schedules
from nandiag.restore.feeding import WitnessFeeder
from nandiag.restore.own_checkpoint import LoadSaved
from nandiag.restore.recorded_step import RecordedStep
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

_STEPS_IN_DOUBT = 200  # Run after a batch in which nothing of the recorded one can be recognised.


class Resume(Restorer):
    """Restores one of nandiag's checkpoints. Hyperparameters stay the script's."""

    def __init__(
        self, stored: Checkpoint, skip_ahead: bool, refuse: Refuse, steps: int | None = None
    ) -> None:
        """`steps` counts from the restored step, and can only make the run longer."""
        assert stored.diagnosis.fault
        self._stored = stored
        self._skip = skip_ahead
        self._at = stored.snapshot.position
        self._limit = max(self._at["last_step"] + 1, self._at["step"] + (steps or 0))
        self._start = StartingPoint()
        self._batch: BatchMet | None = None
        self._extra_steps = 0
        self._is_setup_repaired = False
        self._schedules = Schedules(stored.tape if skip_ahead else None)
        self._is_restored = False
        self._rng_pending = True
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
        frameworks = self._history.framework_steps
        self._step = RecordedStep(self._stored, job.counter, frameworks, self._steps)
        if self.witness and not self._skip:  # Otherwise the recorded batch is the edited one.
            self._feeder = WitnessFeeder(self.witness, job)
            self._feeder.install(undo)

    def step_ended(self) -> None:
        if self._skip and self._tracer:
            entries = self._tracer.op_buffer.current.entries
            self._schedules.note_step(entry for entry in entries if isinstance(entry, Op))
        if self._job.counter.completed > self._at["last_step"] and self._tracer:
            self._tracer.recorder.guards = None
        due = not self._is_restored and self._step.is_due()
        if due and (rng := load_rng(self._stored.snapshot.rng_before_data)):
            self._edits.note_seed()
            with unobserved():
                rng.restore()

    def before_work(self, model: bool) -> None:
        if self._feeder:
            self._feeder.before_work(model)
        if not self._is_restored:
            if not (self._skip or self._step.is_due()):
                self._edits.note_buffers(self._job.registry)
                return
            self._restore()
        self._batches.note_context(self._job.position.context)
        # An evaluation may come first in the step; the random numbers are the failing call's.
        if self._skip:
            reached = torch.is_grad_enabled() or not self._at["trains"]
        else:
            reached = self._steps.calls_in_step >= self._at["call"]
        is_failing_call = model and reached
        if self._rng_pending and is_failing_call:
            self._rng_pending = False
            with unobserved():
                if rng := load_rng(self._stored.snapshot.rng):
                    rng.restore()

    def _restore(self) -> None:
        self._step.arrive(self._skip)
        self._start = self._history.starting_point or self._start
        self._edits.note_seed()
        began_in_setup = bool(self._at.get("made_in_setup"))
        self._is_setup_repaired = began_in_setup and _is_setup_finite(self._tracer)
        self._is_restored = True
        self._steps.stop_after(self._limit)
        self._job.search()
        self._step.restore_counts(self._skip)
        if self._skip:
            self._job.notes.note("The script's own counters and schedules were not restored.")
        replaced = self._loader.load_models(self._job, self._tracer)
        self._checks.replaced(replaced)  # What is known of the others' origins still holds.
        if self._tracer:
            self._tracer.recorder.guards = self._guards

    def before_update(self, optimizer: Optimizer) -> None:
        if self._is_restored and self._loader.load_optimizer(self._job, optimizer):
            self._checks.replaced(self._job.registry.optimizer_state())

    def next_batch(self, fetch: Fetch) -> Any:
        live = self._feeder.next_batch(fetch) if self._feeder else fetch.run()
        awaits_training = self._at["trains"] and not self._batches.has_trained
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
        return self._batches.met()

    def evidence(self) -> ScriptReplay:
        recorded = self._stored.diagnosis
        assert recorded.fault
        start, at = self._start._asdict(), self._at
        is_alike = {key: at.get(key, value) == value for key, value in start.items()}
        if self._is_restored and not self._extra_steps:
            self._batch = self._batch_met()
        return ScriptReplay(
            recorded.fault.origin,
            self._at["last_step"],
            restored=self._is_restored,
            skipped_ahead=self._skip,
            has_recorded_weights=self._stored.snapshot.complete,
            batch=self._batch,
            is_setup_repaired=self._is_setup_repaired,
            seeded_alike=self._edits.seeded_alike and is_alike["seeds"],
            started_alike=self._step.was_found_by_framework or is_alike["first_weights"],
            is_unchanged=at.get("source") == self._start.source,
            has_other_draws=not is_alike["model_seeds"]
            or (self._skip and bool(at.get("model_seeds"))),
            first_loss=first_loss(recorded.history) if self._is_same_start else None,
            schedule=self._schedules.line,
            resumed_at=self._step.resumed_at,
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
