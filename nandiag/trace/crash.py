"""Decide whether a script died or gave up over a non-finite value, or merely near one."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import dropwhile, takewhile
from typing import Any, cast

import torch
from torch import Tensor

from nandiag import frames
from nandiag.compat.modes import has_dispatch_modes
from nandiag.compat.tensors import unobserved
from nandiag.job.job import Job
from nandiag.source import guards
from nandiag.tape.operators import substitute
from nandiag.tape.ops import Check, Op
from nandiag.tape.provenance import earliest
from nandiag.tensors.stats import BENIGN, INEXACT, is_few_and_bad
from nandiag.trace.op_buffer import OpBuffer
from nandiag.trace.op_checker import OpChecker
from nandiag.trace.record import LiveCheck, LiveOp, LiveOrigin, LiveProvenance, LiveRef
from nandiag.trace.recorder import LOOK_BACK, Recorder
from nandiag.trace.taint import TaintTracker

_TEST_OPS = 16  # A test for NaN is among so many ops before the reading of its result.
_ABOUT_VALUES = (ValueError, ArithmeticError)  # What `int(nan)`, NumPy and SciPy raise.


class CrashAttributor:
    """Finds the non-finite value that ended a script. No error's message plays a part."""

    def __init__(
        self,
        job: Job,
        recorder: Recorder,
        checker: OpChecker,
        tracker: TaintTracker,
        op_buffer: OpBuffer,
    ) -> None:
        self._job, self._recorder, self._checker = job, recorder, checker
        self._tracker, self._op_buffer = tracker, op_buffer

    def number_was_read(self, number: object) -> None:
        """Note it if the number that the latest op handed to Python tests a non-finite value."""
        job, entries = self._job, self._op_buffer.current.entries
        if isinstance(number, float) and math.isfinite(number):
            return
        if not entries or entries[-1].site.phase == "optimizer":
            return
        site = entries[-1].site
        guard = guards.of_reading(site.stack)
        may_test_a_loss = guard or (job.is_computing_a_loss and not job.position.thread.layers)
        if not may_test_a_loss:
            return
        ops = [entry for entry in entries[-_TEST_OPS:] if isinstance(entry, Op)]
        tests = [op for op in _sources_of_last(ops) if guard or _may_test_for_nan(op)]
        if tests:
            self._checker.flush()
        for op in tests:
            with unobserved():
                check = self._check(op, op.reads)
            kinds = {"nan" if own.first_nan else "inf" for own in _past_loading(check)}
            if check and (kinds & guard.kinds if guard else kinds):
                self._op_buffer.add_check(check)
                job.note_bad_read(site, (check, list(self._op_buffer.segments)))
                return

    def values_are_read(self, tensor: Tensor) -> None:
        """`tolist` or `numpy` reads a few values with no op. Make one, if they are bad."""
        may_read_a_loss = self._job.is_computing_a_loss and has_dispatch_modes()
        if may_read_a_loss and is_few_and_bad(tensor):
            tensor.detach().sum().item()

    def examine(
        self,
        error: BaseException | None,
        exit_frames: frames.Stack,
        by_anomaly_mode: bool = False,
        gave_up_at: str | None = None,
    ) -> LiveCheck | None:
        """The harm that ended the script, put on the record.

        `exit_frames` called `sys.exit`. It `gave_up_at` a place where it read a bad value.
        """
        self._checker.flush()
        if check := self._cause_of_death(error, exit_frames, by_anomaly_mode):
            self._op_buffer.add_check(check)
        elif gave_up_at and (read := self._job.bad_reads.by_place.get(gave_up_at)):
            check, self._op_buffer.segments = cast(Any, read.record)  # It goes back to that read.
        return check

    def _cause_of_death(
        self, error: BaseException | None, exit_frames: frames.Stack, by_anomaly_mode: bool
    ) -> LiveCheck | None:
        failure = self._recorder.failure
        if failure and any(failure[1] is link for link in _causes(error)):
            return self._failed_op(failure[0], *failure[2:])
        stack = frames.of_traceback(error.__traceback__) if error else exit_frames
        ops = self._recent()
        refused_a_value = any(isinstance(link, _ABOUT_VALUES) for link in _causes(error))
        # A test in NumPy shows as no op. Its guard is all that there is to go by.
        left_in_numpy = bool(
            ops
            and not stack
            and ops[-1].traits.base != "_local_scalar_dense"
            and guards.of_reading(ops[-1].site.stack)
        )
        tested_for_nan = by_anomaly_mode or left_in_numpy or guards.ended_under_nan_test(stack)

        def was_refused(op: LiveOp) -> bool:
            return refused_a_value and guards.failed_statement_used(stack, op.site.stack)

        for op in filter(_is_test, reversed(ops)):
            was_tested = tested_for_nan or guards.ended_under_test_of(stack, op.site.stack)
            is_suspect = was_tested or was_refused(op)
            if is_suspect and (check := self._check(op, op.reads)):
                return check
        if check := self._last_reading(stack, ops) or self._replaced(stack, ops):
            return check
        # No op shows a value that left through NumPy. Other libraries mostly refuse values, but
        # torch and the script's own `raise` mostly refuse shapes.
        by_a_library = not (_is_torchs(stack) or guards.ended_at_raise(stack))
        for op in reversed(ops):
            is_suspect = tested_for_nan or (by_a_library and was_refused(op))
            if is_suspect:
                alive = [ref for ref in op.outputs if ref.storage.untyped() is not None]
                if check := self._check(op, alive):
                    return check
        return None

    def _recent(self) -> list[LiveOp]:
        taped = [e for e in self._op_buffer.current.entries[-LOOK_BACK:] if isinstance(e, Op)]
        return sorted([*self._recorder.preparation, *taped], key=lambda op: op.serial)

    def _last_reading(self, ending: frames.Stack, ops: list[LiveOp]) -> LiveCheck | None:
        """The non-finite data from which the script read a number just before it raised."""
        # What the failing statement itself reads goes into the error's message.
        place = frames.place(ending)
        before = list(dropwhile(lambda op: frames.place(op.site.stack) == place, reversed(ops)))
        ops = before or ops[::-1]
        is_a_reading = ops and not ops[0].outputs
        if not is_a_reading or not guards.raised_over_reading(ending, ops[0].site.stack):
            return None
        checks = (self._check(op, op.reads) for op in _sources_of_last(ops[::-1]))
        return next(filter(None, checks), None)

    def _replaced(self, ending: frames.Stack, ops: list[LiveOp]) -> LiveCheck | None:
        """The non-finite value that the script replaced, if it ended over the replacement."""
        guard = guards.of_replacement(ending)
        if guard is None:
            return None
        since = dropwhile(lambda op: not guard.covers(op.site.stack), reversed(ops))
        latest_test = takewhile(lambda op: guard.covers(op.site.stack), since)
        return next(filter(None, (self._check(op, op.reads) for op in latest_test)), None)

    def possible_cause(self, alive: bool) -> LiveOrigin | None:
        """The origin of a NaN that the last step made or met, and that is `alive` if so wanted."""
        if alive:
            found = (p for taint in self._tracker.taints() for p in taint.provenances)
            origins = [p.first_nan for p in found if p.first_nan and p.origin.nature != "blank"]
        else:
            origins = [place.first for place in self._tracker.places.values()]
        began = self._op_buffer.current.first_serial
        return max((o for o in origins if o.serial >= began), key=lambda o: o.serial, default=None)

    def _check(self, op: LiveOp, refs: list[LiveRef], meant: bool = False) -> LiveCheck | None:
        found: dict[LiveRef, list[LiveProvenance]] = {}
        for ref in refs:
            sight = self._checker.look(ref, ref.storage.untyped() is not None and not op.written)
            provenances = [] if sight == "finite" else self._tracker.provenances(ref)
            if not provenances and sight in ("nan", "inf"):
                provenances = [self._tracker.arrive(ref, sight, op.site, op.serial - 1)]
            if provenances := [p for p in provenances if meant or not p.intended]:
                found[ref] = provenances
        if not found:
            return None
        provenances = earliest(p for own in found.values() for p in own)
        return Check("crash", [("the value", ref) for ref in found], op.site, None, provenances)

    def _failed_op(self, op: LiveOp, args: Any, kwargs: Any) -> LiveCheck | None:
        """The op's non-finite operands, if the same call goes through with finite ones."""
        check = self._check(op, op.reads, meant=True)
        if check is None:
            return None

        def finite(tensor: Tensor) -> Tensor:
            inexact = tensor.dtype in INEXACT
            return tensor.nan_to_num(BENIGN, BENIGN, BENIGN) if inexact else tensor.clone()

        try:
            op.traits.run(
                *substitute(list(args), Tensor, finite), **substitute(kwargs, Tensor, finite)
            )
        except torch.linalg.LinAlgError:  # A factorisation may well refuse the patched matrix too.
            return check
        except Exception:
            return None
        return check


def _sources_of_last(ops: list[LiveOp]) -> Iterator[LiveOp]:
    """The last op, and going back, those that made the flags and counts that it read."""
    wanted: set[object] = set()
    for op in reversed(ops):
        if op is ops[-1] or not wanted.isdisjoint(ref.storage for ref in op.outputs):
            yield op
            wanted |= {ref.storage for ref in op.reads if ref.dtype not in INEXACT}


def _may_test_for_nan(op: LiveOp) -> bool:
    """Whether it reads one floating-point number, or is what `isnan` or `isfinite` come down to."""
    floats = [ref for ref in op.reads if ref.dtype in INEXACT]
    is_with_itself = len(floats) == 2 and floats[0] == floats[1]
    is_test = op.traits.base in ("isnan", "isinf") or is_with_itself
    return bool(floats) and (is_test or all(math.prod(ref.size) == 1 for ref in floats))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(8):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def _is_torchs(stack: frames.Stack) -> bool:
    return any(frames.is_torch_file(frame.file) for frame in frames.readable(stack)[-1:])


def _past_loading(check: LiveCheck | None) -> list[LiveProvenance]:
    """Its provenances, but for data that is only loaded: a loop may end at its NaN padding."""
    return [p for p in check.provenances if p.entered or not p.origin.is_data] if check else []


def _is_test(op: LiveOp) -> bool:
    return not any(ref.dtype in INEXACT for ref in op.outputs)
