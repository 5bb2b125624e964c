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
from nandiag.compat import accelerators, compiling
from nandiag.compat.hooks import loaders, training
from nandiag.compat.tensors import unobserved
from nandiag.engine import device_failure, faults, verdict
from nandiag.harm import Ignore
from nandiag.loop import loading
from nandiag.loop.backward import BackwardPasses
from nandiag.loop.cuda_graphs import CudaGraphs
from nandiag.loop.harm_checker import Harm
from nandiag.loop.monitor import LoopMonitor, StateRestorer
from nandiag.loop.updates import Updates
from nandiag.protocol import Answer, Job
from nandiag.trace.events import EventBuilder
from nandiag.trace.tracer import Tracer
from nandiag.watch.rerun import Rerun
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
        restorer: StateRestorer | None = None,
    ) -> None:
        self.job, self.rank, self._ranks = job, 0, 1
        self.stop, self.progress = on_stop, on_progress
        defer = bool(os.environ.get(DEFER_VARIABLE))
        self.restorer = restorer or StateRestorer()
        self.monitor = LoopMonitor(self, self.restorer, job.steps, Ignore(job.ignore), defer)
        self.watcher = Watcher(self.monitor) if job.command == "watch" else None
        self._tracer = None if self.watcher else Tracer(self.monitor)

    @property
    def tracer(self) -> Tracer | None:
        return self._rerun.tracer if self._rerun else self._tracer

    @property
    def _rerun(self) -> Rerun | None:
        return self.watcher.rerun if self.watcher else None

    @property
    def has_harm(self) -> bool:
        return bool(
            (self.tracer and self.tracer.harms.checks) or (self._rerun and self._rerun.seen)
        )

    @property
    def activity(self) -> int:
        """Changes for as long as a rewind makes progress."""
        return self._rerun.tracer.op_buffer.serial if self._rerun else 0

    def join_ranks(self, rank: int, size: int) -> None:
        self.rank, self._ranks = rank, size

    def install(self, undo: ExitStack) -> None:
        backend = self.watcher or self._tracer
        assert backend
        self.monitor.backend = backend
        updates = Updates(self.monitor)
        training.tap(undo, BackwardPasses(self.monitor), updates)
        accelerators.tap_graphs(undo, CudaGraphs(self.monitor, updates))
        training.before_saving(undo, self.monitor.saving)
        loaders.tap(undo, functools.partial(loading.next_batch, self.monitor))
        if not self.watcher:
            compiling.run_eagerly(undo, lambda: self.monitor.note(_EAGER))
        backend.install(undo)
        undo.callback(self.retire)

    def retire(self) -> None:
        """Let everything pass from now on."""
        self.monitor.active = False
        if self.watcher:
            self.watcher.retire()
        if self.tracer:
            self.tracer.retire()

    def alarm(self, harms: list[Harm], look_again: Callable[[], None], update: Any) -> None:
        assert self.watcher
        self.watcher.alarm(harms, look_again, update)

    def _accelerators(self) -> list[torch.device]:
        monitor = self.monitor
        return [d for d in monitor.devices if d.type != "cpu" or monitor.queue.defer_on_cpu]

    def device_error(self) -> Exception | None:
        """What a wait for the device raises, if a kernel has failed there."""
        return device_failure.error_of(self._accelerators())

    def look_once_more(self, error: BaseException | None, exit_frames: frames.Stack) -> None:
        """The script has ended. Harm may lie in what it did last, or be what it died of."""
        monitor = self.monitor
        monitor.settle_down()
        if self.device_error():
            return
        if not monitor.harms:
            monitor.check_state(everything=True)
        if not monitor.harms:
            monitor.check_unapplied_gradients()
        if monitor.harms or isinstance(error, KeyboardInterrupt):
            return
        if self.watcher:
            self.watcher.rerun_after_end(bool(error or exit_frames))
            rerun = self._rerun  # If it failed the same way, its tracer saw how.
            if rerun and rerun.tracer.recorder.failure and str(rerun.error) == str(error):
                error = rerun.error
        if self.tracer and not monitor.harms:
            with unobserved():
                if check := self.tracer.crashes.examine(error, exit_frames):
                    self.tracer.harms.checks.append(check)

    def conclude(
        self, error: BaseException | None = None, bystander: bool = False, final: bool = False
    ) -> Answer:
        """`bystander`: another rank has ended the run. `final`: none of the script runs again."""
        self.retire()
        job, monitor = self.job, self.monitor
        monitor.search()
        readable = True
        if bystander:
            readable = device_failure.answer_within(self._accelerators(), _LONGEST_WAIT)
        elif failure := self.device_error():
            readable, error = False, error or failure
            self._note_failure()
        if not readable:
            monitor.abandon_device()
        finding = verdict.Finding()
        if tracer := self.tracer:
            events = faults.events_of(monitor, tracer, Path(job.folder), self.rank)
            ending = verdict.Ending(bystander or error is not None, error, readable, final)
            finding = verdict.find(job, monitor, tracer, self.watcher, events, ending)
        diagnosis = verdict.diagnose(job, monitor, finding, error, self._ranks)
        answer = Answer(
            self.restorer.finish(diagnosis),
            self.rank,
            explains_exit=error is not None,
            only_sent=finding.only_sent,
            time=time.time(),
        )
        return verdict.store(job, answer, finding.case)

    def _note_failure(self) -> None:
        monitor = self.monitor
        events = EventBuilder(monitor.counter, Path(self.job.folder), self.rank, {})
        suspects = monitor.backend.ops_that_can_assert()
        for note in device_failure.notes([replace(events.at(s), op=op) for op, s in suspects]):
            monitor.note(note)


_EAGER = "torch.compile was switched off to check every op. `nandiag watch` keeps it on."
