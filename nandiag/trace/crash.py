"""Decide whether a script died or gave up over a non-finite value, or merely near one."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from nandiag import frames
from nandiag.compat.tensors import unobserved
from nandiag.tape.operators import substitute
from nandiag.tape.ops import Check, Op
from nandiag.tape.provenance import earliest
from nandiag.tensors.stats import BENIGN, INEXACT
from nandiag.trace import guards
from nandiag.trace.op_buffer import OpBuffer, Segment
from nandiag.trace.op_checker import OpChecker
from nandiag.trace.record import LiveCheck, LiveOp, LiveProvenance, LiveRef
from nandiag.trace.recorder import Recorder
from nandiag.trace.taint import TaintTracker

_IN_MESSAGE = re.compile(r"\b(nans?|infs?|infinity|(non-?|not )finite)\b|invalid values", re.I)
_LOOK_BACK = 200  # Ops. Printing a tensor in an error message takes dozens.


class CrashAttributor:
    def __init__(
        self, recorder: Recorder, checker: OpChecker, tracker: TaintTracker, op_buffer: OpBuffer
    ) -> None:
        self._recorder, self._checker, self._tracker, self._op_buffer = (
            recorder,
            checker,
            tracker,
            op_buffer,
        )
        # A value that made the script leave a loop. It is harm if no training follows.
        self._gave_up: tuple[LiveCheck, list[Segment]] | None = None

    def number_was_read(self) -> None:
        """The latest op has handed a number to Python."""
        entries = self._op_buffer.current.entries
        if self._gave_up or not entries or entries[-1].site.phase == "optimizer":
            return
        guard = guards.of_reading(entries[-1].site.stack)
        if guard is None:
            return
        self._checker.flush()
        for op in reversed(self._recent()):
            if not guard.covers(op.site.stack):
                return
            with unobserved():
                check = _is_test(op) and self._check(op, op.reads)
            kinds = {"nan" if c.first_nan else "inf" for c in _past_loading(check or None)}
            if check and kinds & guard.kinds:
                self._op_buffer.add_check(check)
                self._gave_up = check, list(self._op_buffer.segments)
                return

    def training_goes_on(self) -> None:
        self._gave_up = None

    def examine(self, error: BaseException | None, exit_frames: frames.Stack) -> LiveCheck | None:
        """The harm that ended the script, put on the record. `exit_frames` called `sys.exit`."""
        self._checker.flush()
        if check := self._cause_of_death(error, exit_frames):
            self._op_buffer.add_check(check)
        elif self._gave_up:
            check, segments = self._gave_up
            self._op_buffer.return_to(segments)
        return check

    def _cause_of_death(
        self, error: BaseException | None, exit_frames: frames.Stack
    ) -> LiveCheck | None:
        failure = self._recorder.failure
        if failure and any(failure[1] is link for link in _causes(error)):
            return self._failed_op(*failure)
        stack = frames.of_traceback(error.__traceback__) if error else exit_frames
        told = any(_IN_MESSAGE.search(str(link)) for link in _causes(error))
        ops = self._recent()
        guard = guards.of_reading(ops[-1].site.stack) if ops and not stack else None
        if guard and ops[-1].traits.base != "_local_scalar_dense":  # The test was NumPy's.
            told = True
        for op in filter(_is_test, reversed(ops)):
            guarded = told or guards.ended_under_one(stack, op.site.stack)
            if guarded and (check := self._check(op, op.reads)):
                return check
        for op in reversed(ops if told else []):  # It left through NumPy, where no op shows it.
            alive = [ref for ref in op.outputs if ref.storage.untyped() is not None]
            if check := self._check(op, alive):
                return check
        return None

    def _recent(self) -> list[LiveOp]:
        return [e for e in self._op_buffer.current.entries[-_LOOK_BACK:] if isinstance(e, Op)]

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

    def _failed_op(self, op: LiveOp, error: Exception, args: Any, kwargs: Any) -> LiveCheck | None:
        """The values are to blame if the same call goes through with finite ones."""
        check = self._check(op, op.reads, meant=True)
        if check is None or _IN_MESSAGE.search(str(error)):
            return check

        def finite(tensor: Tensor) -> Tensor:
            inexact = tensor.dtype in INEXACT
            return tensor.nan_to_num(BENIGN, BENIGN, BENIGN) if inexact else tensor.clone()

        try:
            op.traits.run(
                *substitute(list(args), Tensor, finite), **substitute(kwargs, Tensor, finite)
            )
        except Exception as again:
            # A factorisation may well refuse the patched matrix too, and says so in the same words.
            return check if type(again).__name__ in ("_LinAlgError", "LinAlgError") else None
        return check


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(8):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def _past_loading(check: LiveCheck | None) -> list[LiveProvenance]:
    """A loop may end at the NaN that pads its data. That is no giving up."""
    return [p for p in check.provenances if p.entered or not p.origin.is_data] if check else []


def _is_test(op: LiveOp) -> bool:
    return not any(ref.dtype in INEXACT for ref in op.outputs)
