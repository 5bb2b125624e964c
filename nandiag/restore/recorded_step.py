"""Tell when a running script has come to the step that a checkpoint recorded."""

from __future__ import annotations

from nandiag.diagnosis import framework_lead
from nandiag.history.framework_steps import FrameworkSteps
from nandiag.job.counter import Moment, Round, StepCounter
from nandiag.loop.steps import Steps
from nandiag.tape.checkpoint import Checkpoint


class RecordedStep:
    """Compares the script's counts with the recorded ones, and can set them to those."""

    def __init__(
        self, stored: Checkpoint, counter: StepCounter, frameworks: FrameworkSteps, steps: Steps
    ) -> None:
        assert stored.diagnosis.fault
        self.was_found_by_framework = False
        self.resumed_at: int | None = None  # The framework's step, if that is past the recorded.
        self._at, self._rule = stored.snapshot.position, stored.diagnosis.step_rule
        self._lead = framework_lead(stored.diagnosis.fault.origin)
        self._counter, self._frameworks, self._steps = counter, frameworks, steps

    def _steps_to_go(self) -> int | None:
        """The steps until the recorded one, if both runs have a framework's own count.

        That count holds wherever they resumed.
        """
        lead, counter = self._frameworks.lead, self._counter
        if lead is None or self._lead is None:
            return None
        return self._at["step"] + self._lead - (counter.step(counter.now) + lead)

    def is_due(self) -> bool:
        if (to_go := self._steps_to_go()) is not None:
            return to_go <= 0
        if self._rule == "optimizer updates":
            return self._counter.now.updates >= self._at["updates"]
        return self._counter.completed >= self._at["step"]

    def arrive(self, skip_ahead: bool) -> None:
        """Note how the step was found. Stop the run if its framework has resumed past the step."""
        to_go = self._steps_to_go()
        if not skip_ahead and to_go is not None and to_go < 0:
            self.resumed_at = self._at["step"] + (self._lead or 0) - to_go
            self._steps.stop_now()
        self.was_found_by_framework = to_go is not None

    def restore_counts(self, skip_ahead: bool) -> None:
        """Count on from the recorded step, unless the script has made all the steps before it."""
        at = self._at
        has_resumed = self._steps_to_go() == 0 and self._counter.completed != at["step"]
        if skip_ahead or has_resumed:
            counts = (at["updates"], at["backwards"], at["grads"], at["calls"])
            self._steps.jump(Moment(Round(at["step"]), *counts), self._lead)
