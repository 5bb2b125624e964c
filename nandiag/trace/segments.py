"""Decide how much of the record to keep, and keep it from setting off the garbage collector."""

from __future__ import annotations

import gc
from contextlib import ExitStack

from torch import UntypedStorage

from nandiag.compat.tensors import unobserved
from nandiag.job.context import StepContext
from nandiag.trace.op_buffer import OpBuffer
from nandiag.trace.op_checker import OpChecker
from nandiag.trace.storages import StorageTable
from nandiag.trace.taint import TaintTracker

_ALLOWANCE = 50_000  # Objects that a step may add before the collector runs.


class SegmentKeeper:
    """Cuts the record into segments, and keeps those that made a value which is still alive."""

    def __init__(
        self, storages: StorageTable, checker: OpChecker, tracker: TaintTracker, op_buffer: OpBuffer
    ) -> None:
        self._storages, self._checker = storages, checker
        self._tracker, self._op_buffer = tracker, op_buffer
        self._step_began = 0  # The serial of the present step's first op.

    def begin(self, context: StepContext, same_step: bool) -> None:
        if not same_step:
            self._step_began = self._op_buffer.serial
        self.cut(context, self._step_began if same_step else None)

    def cut(self, context: StepContext, keep_from: int | None, midway: bool = False) -> None:
        """Begin a segment. Those from the op `keep_from` on stay, unless it is `midway`."""
        self._checker.flush()
        oldest = self._op_buffer.segments[0].first_serial
        origins = (p.origin for taint in self._tracker.taints() for p in taint.provenances)
        living = [own.serial for own in origins if own.nature == "made" and own.serial > oldest]
        wanted = living if keep_from is None else [*living, keep_from]
        self._op_buffer.cut(context, None if midway else min(wanted, default=None), midway)

    def make_room(self) -> None:
        """Let go of the step's own tensors that the record holds."""
        self._checker.flush()
        provenances = [p for taint in self._tracker.taints() for p in taint.provenances]
        origins = [own for p in provenances for own in (p.origin, p.first_nan) if own]
        with unobserved():
            self._op_buffer.release(own.serial for own in origins if own.nature == "made")

    def before_resizing(self, storage: UntypedStorage) -> None:
        if info := self._storages.find(storage):
            with unobserved():
                self._checker.measure()
                if self._op_buffer.is_full:
                    self.make_room()
                self._op_buffer.disown(info)
            info.note_resized(self._op_buffer.next_serial())


class Collector:
    """Holds Python's garbage collector back during a step, and lets it catch up between steps.

    The record is some thirty small objects for each op, all freed as the next step begins. Python
    takes them for growth, and its searches of the whole heap can be a quarter of the time.
    """

    def __init__(self) -> None:
        self._raised: tuple[int, ...] | None = None  # The thresholds as we set them.

    def install(self, undo: ExitStack) -> None:
        self._raise()
        undo.callback(self._lower)

    def catch_up(self) -> None:
        """Let it run if it is due. Drop the record first, so only the script's objects count."""
        if self._raised is not None:
            self._lower()
            _ = {self}  # Python decides whether to collect when a container is made.
            self._raise()

    def _raise(self) -> None:
        first, *rest = gc.get_threshold()
        self._raised = (first and first + _ALLOWANCE, *rest)  # 0 switches the collector off.
        gc.set_threshold(*self._raised)

    def _lower(self) -> None:
        raised, self._raised = self._raised, None
        if raised is None or gc.get_threshold() != raised:  # The script has set its own.
            return
        if raised[0]:
            gc.set_threshold(raised[0] - _ALLOWANCE, *raised[1:])
