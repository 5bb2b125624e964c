"""What happens at a fault: training stops, goes on as it is, or goes on without the update."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import nn
from torch.optim import Optimizer

from nandiag import words
from nandiag.checks.harm_checker import Harm
from nandiag.checks.incident import Alarm, Incident
from nandiag.checks.state import StateChecks
from nandiag.checks.update import Update
from nandiag.compat.hooks import training
from nandiag.compat.tensors import unobserved
from nandiag.engine.bad_passes import BadPasses
from nandiag.engine.buffer_copies import BufferCopies
from nandiag.harm import Role
from nandiag.job.job import Job
from nandiag.loop.policy import BAD_GRADIENT, BAD_LOSS, Policy
from nandiag.models.registry import StateTensor, floats_of
from nandiag.protocol import Answer
from nandiag.tensors import stats

log = logging.getLogger(__name__)

MOST_SKIPS_IN_A_ROW = 20

# Diagnoses the open incident, and returns the answer so far.
Record = Callable[[], Answer | None]


@dataclass(frozen=True)
class Owner:
    """Whoever started a session: a child process of the command, or a `with` block."""

    stop: Callable[[], NoReturn]  # The child process exits; the context manager raises.
    progress: Callable[[int], None] = lambda steps: None
    interim: Callable[[Answer], None] = lambda answer: None  # After a fault, if training goes on.
    warn: Callable[[str], None] = lambda text: None  # Of something that can't wait for the end.
    searched: Callable[[float], None] = lambda share: None  # Of what `probe` is going to try.


class StopPolicy(Policy):
    """`--on-fault stop`: ends the run at the first harm or after the last step."""

    why_stopped: str | None = None  # If the user had asked it to go on.

    def __init__(self, job: Job, owner: Owner) -> None:
        self._job, self._owner = job, owner

    def install(self, undo: ExitStack) -> None:
        """Add the policy's own patches, after the back end has been installed."""

    @property
    def skipped_updates(self) -> int:
        return self._job.scaler_skips.total + self._job.script_skips.total

    @property
    def has_let_weights_be_ruined(self) -> bool:
        return False

    def on_harm(self, incident: Incident) -> None:
        self._owner.stop()

    def on_limit(self) -> None:
        self._owner.stop()

    def on_progress(self, steps: int) -> None:
        self._owner.progress(steps)


class WatchStopPolicy(StopPolicy):
    """`--on-fault stop` under `watch`: a NaN loss in evaluation hurts no state, so it goes on."""

    def __init__(self, job: Job, owner: Owner, record: Record) -> None:
        super().__init__(job, owner)
        self._record = record
        self._is_harmless = False  # The latest alarm.
        self._reported_in: int | None = None

    @property
    def goes_on(self) -> bool:
        return self._is_harmless

    def is_new(self, alarm: Alarm) -> bool:
        self._is_harmless = bool(alarm.harms) and all(h.is_evaluation_loss for h in alarm.harms)
        if not self._is_harmless:
            return True
        step = self._job.counter.step(alarm.harms[0].site.moment)
        is_new, self._reported_in = step != self._reported_in, step
        return is_new

    def on_harm(self, incident: Incident) -> None:
        if self._is_harmless:
            if answer := self._record():
                self._owner.interim(answer)
            return
        if self._reported_in is not None:
            self.why_stopped = "Training went on after this fault, and a later one stopped it."
        self._owner.stop()


class ContinuePolicy(StopPolicy):
    """`--on-fault continue`: has each fault recorded, and leaves the script to itself."""

    def __init__(self, job: Job, checks: StateChecks, owner: Owner, record: Record) -> None:
        super().__init__(job, owner)
        self._checks, self._record = checks, record
        self._passes = BadPasses(job)
        self._harms: list[Harm] = []  # Of the latest alarm.
        self._untold: Answer | None = None
        self._reported_in: tuple[int, int] | None = None
        self._ruined: set[tuple[str, str]] = set()  # Weights and buffers, by model and name.

    @property
    def goes_on(self) -> bool:
        return True

    def on_clearing(self, owner: Optimizer | nn.Module) -> None:
        self._passes.note_cleared(owner)

    @property
    def _attempt(self) -> tuple[int, int]:
        """The step and the try at it. Each has one fault, and a script may begin a step anew."""
        counter = self._job.counter
        return counter.step(counter.now), self._passes.clearings

    def is_new(self, alarm: Alarm) -> bool:
        self._harms = alarm.harms
        self._note_bad_losses(alarm.harms)
        is_old = self._attempt == self._reported_in or self._follows_from_ruined_state(alarm.harms)
        if is_old:
            self.after_harm()
        return not is_old

    def _note_bad_losses(self, harms: list[Harm]) -> None:
        for harm in harms:
            if harm.reached == "loss" and harm.in_training:
                self._passes.note_bad(harm.site.moment)

    @property
    def has_let_weights_be_ruined(self) -> bool:
        return self._ruined_role() == "parameter"

    def _follows_from_ruined_state(self, harms: list[Harm]) -> bool:
        """Whether ruined state explains it: weights spoil everything, and buffers evaluation."""
        role = self._ruined_role()
        in_training = any(
            h.in_training or h.reached in ("parameter", "optimizer_state") for h in harms
        )
        return role == "parameter" or (role == "buffer" and bool(harms) and not in_training)

    def _ruined_role(self) -> Role | None:
        """What an earlier fault has ruined, unless the script has loaded good values since."""
        if not self._ruined:
            return None
        registry = self._job.registry
        state = [t for t in registry.parameters() + registry.buffers() if _key(t) in self._ruined]
        with unobserved():
            bad = next((t for t, tensor in floats_of(state) if stats.kind_of(tensor)), None)
        if bad is None:
            self._ruined.clear()
            self._checks.replaced(self._job.registry.everything())
        return bad and bad.role

    def on_harm(self, incident: Incident) -> None:
        self._harms = [*incident.harms, *self._harms]
        self._reported_in = self._attempt
        self._untold = self._record()

    def after_harm(self) -> None:
        harms, self._harms = self._harms, []
        self._get_past(harms)
        answer, self._untold = self._untold, None
        if answer:  # Only now is it certain that training goes on.
            self._owner.interim(answer)

    def _get_past(self, harms: list[Harm]) -> None:
        for bad in (bad for harm in harms for bad in harm.bad_tensors):
            if bad.tracked:
                self._checks.harm_checker.tolerate(bad.tracked, bad.kind)
                if bad.tracked.role != "optimizer_state":
                    self._ruined.add(_key(bad.tracked))

    def on_update(self, optimizer: Optimizer, applied: bool) -> None:
        self._passes.note_update(optimizer)


class SkipPolicy(ContinuePolicy):
    """`--on-fault skip`: also drops each bad update, and puts back the buffers that it ruined."""

    may_drop_updates = True

    def __init__(self, job: Job, checks: StateChecks, owner: Owner, record: Record) -> None:
        super().__init__(job, checks, owner, record)
        self._buffers = BufferCopies(job.registry)
        self._has_bad_gradients = self._is_dropping = False  # Of the running update.
        self._dropped = 0
        self._in_a_row: dict[int, int] = {}  # By optimizer.

    def install(self, undo: ExitStack) -> None:
        training.allow_dropping(undo)

    @property
    def skipped_updates(self) -> int:
        return super().skipped_updates + self._dropped

    def on_backward(self, roots: Sequence[Any], inputs: Sequence[Any]) -> None:
        self._passes.note_backward(roots, inputs)

    def on_step_begin(self) -> None:
        if self._job.state_index.has_buffers:
            self._buffers.refresh()

    def is_new(self, alarm: Alarm) -> bool:
        self._has_bad_gradients |= any(harm.reached == "gradient" for harm in alarm.harms)
        return super().is_new(alarm)

    def _get_past(self, harms: list[Harm]) -> None:
        job = self._job
        harmed = [bad.tracked for harm in harms for bad in harm.bad_tensors if bad.tracked]
        put_back = self._buffers.put_back_ruined()
        live = {_key(tracked): tracked for tracked in job.registry.buffers()}
        now = floats_of(live.get(_key(tracked), tracked) for tracked in harmed)
        with unobserved():
            lost = [tracked for tracked, tensor in now if stats.kind_of(tensor)]
        if lost:
            names = words.listing(list(dict.fromkeys(tracked.name for tracked in lost)), 2)
            self._give_up(f"nandiag has no earlier values of {names} to put back")
        trains = any(harm.in_training for harm in harms)
        if trains and not job.counter.has_optimizer:
            self._give_up("the script has no optimizer whose update could be dropped")
        if put_back:
            self._checks.replaced(put_back)

    def reasons_to_drop(self, update: Update, alarm: Alarm | None) -> frozenset[str]:
        harms = alarm.harms if alarm else []
        self._note_bad_losses(harms)
        self._has_bad_gradients |= any(harm.reached == "gradient" for harm in harms)
        reasons = [BAD_GRADIENT] if self._has_bad_gradients else []
        return frozenset(
            [*reasons, BAD_LOSS] if self._passes.is_used_by(update.optimizer) else reasons
        )

    def drops(self, update: Update, reasons: frozenset[str], has_begun: bool) -> bool:
        if not reasons:
            return False
        if has_begun:
            kind = type(update.optimizer).__name__
            self._give_up(f"{kind} had moved the weights before its closure went wrong")
        self._is_dropping = True
        return True

    def on_update(self, optimizer: Optimizer, applied: bool) -> None:
        was_bad = self._is_dropping or self._has_bad_gradients or self._passes.is_used_by(optimizer)
        self._dropped += self._is_dropping
        self._has_bad_gradients = self._is_dropping = False
        super().on_update(optimizer, applied)
        key = id(optimizer.param_groups)
        if applied:
            self._in_a_row.pop(key, None)
        elif was_bad:
            self._in_a_row[key] = self._in_a_row.get(key, 0) + 1
            if self._in_a_row[key] >= MOST_SKIPS_IN_A_ROW:
                self._give_up(f"{MOST_SKIPS_IN_A_ROW} updates in a row were skipped")

    def _give_up(self, reason: str) -> NoReturn:
        counter = self._job.counter
        self.why_stopped = f"Training was stopped at step {counter.step(counter.now)}: {reason}."
        log.debug("%s", self.why_stopped)
        self._owner.stop()


def _key(tracked: StateTensor) -> tuple[str, str]:
    return tracked.model_name, tracked.name
