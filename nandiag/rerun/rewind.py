"""Go back to the start of a logged step, and afterwards return to the present."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from nandiag.compat import compiling, names
from nandiag.compat.tensors import before_resizing, dense_parts, unobserved
from nandiag.job.job import Job
from nandiag.rerun import isolation
from nandiag.rerun.call_log import CallLog
from nandiag.rerun.call_recorder import CallRecorder
from nandiag.rerun.saved_state import SavedState
from nandiag.tensors.rng import RngState


class Rewind:
    """The one way in which `watch` and `probe` run a step again.

    When its `with` block ends, the job is as it was when the block began.
    """

    def __init__(self, job: Job, recorder: CallRecorder, goes_on: bool) -> None:
        """Unless the job `goes_on`, its large tensors are not worth a copy."""
        self.present, self.goes_on = SavedState(strict=goes_on), goes_on
        self._job, self._recorder, self._signals = job, recorder, ExitStack()
        with unobserved():
            self._rng = RngState.now(job.device)

    def __enter__(self) -> Rewind:
        if self.goes_on:
            isolation.hold_signals(self._signals)
        return self

    def __exit__(self, *_: object) -> None:
        with self._signals:
            self.present.put_back()
            with unobserved():
                self._rng.restore()
            torch.clear_autocast_cache()

    def roots(self, call_log: CallLog) -> list[Any]:
        """What the step's code starts from."""
        registry = self._job.registry
        weights = (tracked.tensor for tracked in registry.parameters())
        reached_by_torch = [*names.global_module_hooks(), *names.custom_op_functions()]
        return [*registry.roots(), *weights, *call_log.calls, *reached_by_torch]

    def save(self, roots: Iterable[Any]) -> None:
        """Have all that these lead to put back too."""
        self.present.add(roots)

    def to_start_of(self, call_log: CallLog) -> None:
        """Undo the step's writes. Its calls put their attributes back as they run again."""
        self.save(self.roots(call_log))
        with unobserved():
            call_log.undo_log.undo(self.present.writes)
        torch.clear_autocast_cache()

    def zero_gradients(self) -> None:
        """Clear them in place, since DDP and FSDP keep them in memory of their own."""
        weights = [tracked.tensor for tracked in self._job.registry.parameters()]
        with unobserved(), torch.inference_mode():
            parts = [part for w in weights if w.grad is not None for part in dense_parts(w.grad)]
            if self.goes_on:
                self.present.writes.keep(parts)
            for part in parts:
                part.zero_()

    @contextmanager
    def running(self, eagerly: bool = True) -> Iterator[None]:
        """For the block in which calls run again: the job's monitor sees none, and none shows."""
        recorder = self._recorder
        with ExitStack() as scope:
            scope.enter_context(self._job.suspended())
            scope.callback(recorder.come_back, recorder.leave())
            scope.enter_context(recorder.noting_inner_calls([]))
            writes = self.present.writes
            before_resizing(scope, writes.before_resizing if self.goes_on else writes.leave_alone)
            isolation.isolate(scope)
            if eagerly:
                compiling.force_eager(scope)
            yield
