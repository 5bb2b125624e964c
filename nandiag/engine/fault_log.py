"""The faults of a run that goes on after them."""

from __future__ import annotations

from dataclasses import replace

from nandiag.diagnosis import Fault
from nandiag.protocol import Answer
from nandiag.verdict import grouping

_MOST_TRIALS = 100


class FaultLog:
    """Keeps the whole answer for the first fault, and one fault for each further origin."""

    def __init__(self) -> None:
        self.answer: Answer | None = None
        self._is_stopping = False
        self._trials = 0

    def note_stop(self) -> None:
        """Treat the next fault like a first one, since it stops the job."""
        self._is_stopping = True

    def is_worth_a_trial(self, fault: Fault) -> bool:
        """Whether to run its tape, which takes as long as a few steps."""
        known = grouping.faults_of(self.answer.diagnosis) if self.answer else ()
        is_new = grouping.origin_key(fault) not in map(grouping.origin_key, known)
        self._trials += is_new
        return self._is_stopping or (
            is_new and len(known) < grouping.MOST_ORIGINS and self._trials <= _MOST_TRIALS
        )

    def needs_a_checkpoint(self, ranks: int) -> bool:
        fault = self.answer.diagnosis.fault if self.answer else None
        return fault is None or self._is_stopping or (ranks > 1 and not grouping.is_pinned(fault))

    def add(self, new: Answer) -> None:
        first = self.answer
        if new.only_sent or new.diagnosis.fault is None:
            return
        if first is None or grouping.takes_the_lead(new.diagnosis, first.diagnosis):
            first, later = new, grouping.faults_of(first.diagnosis) if first else ()
        else:
            later = (new.diagnosis.fault,)
        diagnosis = replace(
            grouping.with_later(first.diagnosis, later),
            steps_run=new.diagnosis.steps_run,
            skipped_updates=new.diagnosis.skipped_updates,
        )
        self.answer = replace(first, diagnosis=diagnosis, went_on=True)

    def close(self, last: Answer, why_stopped: str | None) -> Answer:
        """The answer for the whole run. `last` has only what happened since the latest fault."""
        if self.answer is None:
            return last
        self.add(last)
        diagnosis = grouping.at_the_end(self.answer.diagnosis, last.diagnosis, why_stopped)
        answer = replace(self.answer, diagnosis=diagnosis, explains_exit=last.explains_exit)
        if self._is_stopping and last.diagnosis.fault:
            return replace(answer, stopped_by=last.diagnosis, stopped_by_staged=last.staged)
        return answer
