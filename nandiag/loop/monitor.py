"""Put together the parts that follow a training loop, and connect them to torch's hooks."""

from __future__ import annotations

from contextlib import ExitStack

from nandiag.checks.state import StateChecks
from nandiag.compat import accelerators, modes
from nandiag.compat.hooks import loaders, training
from nandiag.history.run_history import RunHistory
from nandiag.job.job import Job
from nandiag.loop.alarms import Alarms
from nandiag.loop.backend import Backend
from nandiag.loop.backward import BackwardPasses
from nandiag.loop.cuda_graphs import CudaGraphs
from nandiag.loop.forward import ModelCalls
from nandiag.loop.loading import Loading
from nandiag.loop.policy import Policy, StateRestorer
from nandiag.loop.saving import Saving
from nandiag.loop.script_skips import ScriptSkips
from nandiag.loop.steps import Steps
from nandiag.loop.updates import Updates


class LoopMonitor:
    """The listeners to one training loop. It is handed to none of them."""

    def __init__(
        self,
        job: Job,
        checks: StateChecks,
        history: RunHistory,
        backend: Backend,
        policy: Policy,
        restorer: StateRestorer,
    ) -> None:
        self.job, self.checks, self.history = job, checks, history
        self.alarms = alarms = Alarms(job, checks.harm_checker, backend, policy)
        self.steps = steps = Steps(job, checks, alarms, history, backend, policy, restorer)
        self._skips = skips = ScriptSkips(job, checks, alarms, history.curves, policy)
        self.model_calls = ModelCalls(job, checks, alarms, steps, backend, policy)
        self.passes = BackwardPasses(job, checks, alarms, steps, history, backend, skips, policy)
        self.updates = Updates(
            job, checks, alarms, steps, history, backend, skips, policy, restorer
        )
        self._graphs = CudaGraphs(job, backend, self.updates)
        self._loading = Loading(job, steps, backend, restorer)
        self._saving = Saving(job, checks, alarms)

    def install(self, undo: ExitStack) -> None:
        """Follow the script. The back end is installed after this, and tells of model calls."""
        training.tap(undo, self.passes, self.updates)
        accelerators.tap_graphs(undo, self._graphs)
        training.before_saving(undo, self._saving.before_saving)
        training.before_freezing(undo, self.job.registry.before_freezing)
        loaders.tap(undo, self._loading.next_batch)
        modes.keep_keys_with_the_stack(undo)

    def install_after_backend(self, undo: ExitStack) -> None:
        """Notice the updates that the script skips. `watch` must not log this tap with its call."""
        self.steps.before_work = self._skips.work_begins
        training.on_clearing(undo, self._skips.clearing)

    def install_for_second_run(self, undo: ExitStack) -> None:
        """Follow logged calls, in place of the script's own monitor."""
        training.take_over(undo, self.passes, self.updates)

    def script_ended(self) -> None:
        """Look for harm in what the script did last."""
        alarms = self.alarms
        if not alarms.incident.harms:
            self.steps.check_state(everything=True)
        if alarms.incident.harms:
            return
        if self.job.counter.has_optimizer:
            self._skips.script_ended()
        else:
            alarms.handle(self.passes.unapplied_gradients())
