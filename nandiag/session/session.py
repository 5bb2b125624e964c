"""Wires the supervisor to a source, for one run."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nandiag import frames
from nandiag.internals import accelerators, compiling, loaders, loop
from nandiag.internals.tensors import unobserved
from nandiag.job import Answer, Job
from nandiag.observe import loading
from nandiag.observe.backward import BackwardPasses
from nandiag.observe.cuda_graphs import CudaGraphs
from nandiag.observe.harm import Harm
from nandiag.observe.ignoring import Ignore
from nandiag.observe.supervisor import Stage, Supervisor
from nandiag.observe.updates import Updates
from nandiag.session import device_failure, faults, verdict
from nandiag.trace.events import Events
from nandiag.trace.tracer import Tracer
from nandiag.watch.rewind import Rewind
from nandiag.watch.watcher import Watcher

DEFER_VARIABLE = "NANDIAG_DEFER_CHECKS"
_LONGEST_WAIT = 3.0  # Seconds, for a device that may be stuck in a collective.


class Session:
    """`on_stop` is how to stop: the child process exits, the context manager raises."""

    def __init__(
        self,
        job: Job,
        on_stop: Callable[[], None],
        on_progress: Callable[[int], None] = lambda steps: None,
        stage: Stage | None = None,
    ) -> None:
        self.job, self.rank, self._ranks = job, 0, 1
        self.stop, self.progress = on_stop, on_progress
        defer = bool(os.environ.get(DEFER_VARIABLE))
        self.stage = stage or Stage()
        self.supervisor = Supervisor(self, self.stage, job.steps, Ignore(job.ignore), defer)
        self.watcher = Watcher(self.supervisor) if job.command == "watch" else None
        self._tracer = None if self.watcher else Tracer(self.supervisor)

    @property
    def tracer(self) -> Tracer | None:
        return self._rewind.tracer if self._rewind else self._tracer

    @property
    def _rewind(self) -> Rewind | None:
        return self.watcher.rewind if self.watcher else None

    @property
    def has_harm(self) -> bool:
        return bool(
            (self.tracer and self.tracer.harms.checks) or (self._rewind and self._rewind.seen)
        )

    @property
    def activity(self) -> int:
        """Changes for as long as a rewind makes progress."""
        return self._rewind.tracer.reel.serial if self._rewind else 0

    def join_ranks(self, rank: int, size: int) -> None:
        self.rank, self._ranks = rank, size

    def install(self, undo: ExitStack) -> None:
        source = self.watcher or self._tracer
        assert source
        self.supervisor.source = source
        updates = Updates(self.supervisor)
        loop.tap(undo, BackwardPasses(self.supervisor), updates)
        accelerators.tap_graphs(undo, CudaGraphs(self.supervisor, updates))
        loop.before_saving(undo, self.supervisor.saving)
        loaders.tap(undo, functools.partial(loading.next_batch, self.supervisor))
        if not self.watcher:
            compiling.run_eagerly(undo, lambda: self.supervisor.note(_EAGER))
        source.install(undo)
        undo.callback(self.retire)

    def retire(self) -> None:
        """Let everything pass from now on."""
        self.supervisor.active = False
        if self.watcher:
            self.watcher.retire()
        if self.tracer:
            self.tracer.retire()

    def alarm(self, harms: list[Harm], look_again: Callable[[], None], update: Any) -> None:
        assert self.watcher
        self.watcher.alarm(harms, look_again, update)

    def _accelerators(self) -> list[torch.device]:
        supervisor = self.supervisor
        return [d for d in supervisor.devices if d.type != "cpu" or supervisor.gauge.defer_on_cpu]

    def device_error(self) -> Exception | None:
        """What a wait for the device raises, if a kernel has failed there."""
        return device_failure.error_of(self._accelerators())

    def look_once_more(self, error: BaseException | None, exit_frames: frames.Stack) -> None:
        """The script has ended. Harm may lie in what it did last, or be what it died of."""
        supervisor = self.supervisor
        supervisor.settle_down()
        if self.device_error():
            return
        if not supervisor.harms:
            supervisor.sweep(everything=True)
        if not supervisor.harms:
            supervisor.check_unapplied_gradients()
        if supervisor.harms or isinstance(error, KeyboardInterrupt):
            return
        if self.watcher:
            self.watcher.rewind_after_end(bool(error or exit_frames))
            rewind = self._rewind  # If it failed the same way, its tracer saw how.
            if rewind and rewind.tracer.recorder.failure and str(rewind.error) == str(error):
                error = rewind.error
        if self.tracer and not supervisor.harms:
            with unobserved():
                if check := self.tracer.coroner.examine(error, exit_frames):
                    self.tracer.harms.checks.append(check)

    def conclude(
        self, error: BaseException | None = None, bystander: bool = False, final: bool = False
    ) -> Answer:
        """`bystander`: another rank has ended the run. `final`: none of the script runs again."""
        self.retire()
        job, supervisor = self.job, self.supervisor
        supervisor.search()
        readable = True
        if bystander:
            readable = device_failure.answer_within(self._accelerators(), _LONGEST_WAIT)
        elif failure := self.device_error():
            readable, error = False, error or failure
            self._note_failure()
        if not readable:
            supervisor.abandon_device()
        finding = verdict.Finding()
        if tracer := self.tracer:
            events = faults.events_of(supervisor, tracer, Path(job.folder), self.rank)
            ending = verdict.Ending(bystander or error is not None, error, readable, final)
            finding = verdict.find(job, supervisor, tracer, self.watcher, events, ending)
        diagnosis = verdict.diagnose(job, supervisor, finding, error, self._ranks)
        answer = Answer(
            self.stage.finish(diagnosis),
            self.rank,
            explains_exit=error is not None,
            only_sent=finding.only_sent,
            time=time.time(),
        )
        return verdict.store(job, answer, finding.case)

    def _note_failure(self) -> None:
        supervisor = self.supervisor
        events = Events(supervisor.clock, Path(self.job.folder), self.rank, {})
        suspects = supervisor.source.ops_that_can_assert()
        for note in device_failure.notes([replace(events.at(s), op=op) for op, s in suspects]):
            supervisor.note(note)


_EAGER = "torch.compile was switched off to check every op. `nandiag watch` keeps it on."
