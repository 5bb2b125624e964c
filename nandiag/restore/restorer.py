"""The base of all that put stored state under a running script."""

from __future__ import annotations

from contextlib import ExitStack

from nandiag.checks.state import StateChecks
from nandiag.history.run_history import RunHistory
from nandiag.job.job import Job
from nandiag.loop.policy import StateRestorer
from nandiag.loop.steps import Steps
from nandiag.tape.witness import Witness
from nandiag.trace.tracer import Tracer
from nandiag.verdict.evidence import ScriptReplay


class Restorer(StateRestorer):
    """A restorer that leaves the script as it is, and holds the parts that subclasses need."""

    witness: Witness | None = None  # The edited batch that it gives the script.

    @property
    def has_fed_witness(self) -> bool:
        return False

    def install(
        self,
        undo: ExitStack,
        job: Job,
        steps: Steps,
        checks: StateChecks,
        history: RunHistory,
        tracer: Tracer | None,
    ) -> None:
        """Take the parts of the run, before the script's first op."""
        self._job, self._steps, self._checks = job, steps, checks
        self._history, self._tracer = history, tracer

    def script_ended(self) -> None:
        """The script has ended by itself."""

    def evidence(self) -> ScriptReplay | None:
        """What the verdict has to know about the restoring."""
        return None
