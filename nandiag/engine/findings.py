"""The findings of `probe`: edited steps in which a tracer has confirmed the harm."""

from __future__ import annotations

from nandiag.compat.tensors import unobserved
from nandiag.engine.answers import Answers, Ending, Examined
from nandiag.job.job import Job
from nandiag.protocol import Finding
from nandiag.rerun.second_run import Rerun
from nandiag.restore.restorer import Restorer
from nandiag.tape.witness import Witness
from nandiag.verdict import grouping
from nandiag.watch.watcher import Watcher

PROBED_STEPS = 3  # Unless the user asks for another number.


class PastSkippedUpdates(Restorer):
    """Lets `probe` go on while GradScaler skips its first updates, which can't be searched."""

    def needs_another_step(self) -> bool:
        skips, steps = self._job.scaler_skips, self._steps
        has_too_few_updates = skips.total and skips.applied < PROBED_STEPS
        if not (steps.limit and has_too_few_updates):
            return False
        steps.stop_after(steps.limit + 1)
        return True


class Findings:
    """Diagnoses each edited step that did harm, and keeps one finding for each origin."""

    def __init__(self, job: Job, answers: Answers) -> None:
        self.found: list[Finding] = []
        self._job, self._answers = job, answers
        self._origins: set[object] = set()

    def confirm(self, watcher: Watcher, rerun: Rerun, witness: Witness) -> bool:
        """Diagnose the edited step, which must still be rewound. Returns whether it did harm."""
        incident, ignore = rerun.incident, self._job.ignore
        with self._job.suspended(), unobserved(autograd=True):
            if rerun.error and not incident.harms:
                crash = rerun.tracer.crashes.examine(rerun.error, ())
                incident.checks += filter(None, [crash])
            if not incident.checks:
                return False
            examined = Examined(incident, rerun.tracer, watcher, witness=witness, was_fed=True)
            answer = self._answers.of(examined, Ending(rerun.error))
        fault = answer.diagnosis.fault
        if not (fault and fault.edit and fault.origin):
            return False
        origin = fault.origin
        if ignore.matches(origin.layer) or ignore.covers_line(origin.file, origin.line):
            self._job.notes.note(f"A finding was ignored as configured: {witness.edit}.")
        elif (key := grouping.origin_key(fault)) not in self._origins:
            self._origins.add(key)
            self.found.append(Finding(answer.diagnosis, answer.staged))
        return True
