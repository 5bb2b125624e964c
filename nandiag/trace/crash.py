"""Decide whether a script died or gave up over a non-finite value, or merely near one."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import dropwhile, takewhile
from typing import Any

import torch
from torch import Tensor

from nandiag import frames
from nandiag.compat.tensors import unobserved
from nandiag.source import guards
from nandiag.tape.operators import substitute
from nandiag.tape.ops import Check, Op
from nandiag.tape.provenance import earliest
from nandiag.tensors.stats import BENIGN, INEXACT
from nandiag.trace.op_buffer import OpBuffer, Segment
from nandiag.trace.op_checker import OpChecker
from nandiag.trace.record import LiveCheck, LiveOp, LiveOrigin, LiveProvenance, LiveRef
from nandiag.trace.recorder import LOOK_BACK, Recorder
from nandiag.trace.taint import TaintTracker

_ABOUT_VALUES = (ValueError, ArithmeticError)  # What `int(nan)`, NumPy and SciPy raise.


class CrashAttributor:
    """Finds the non-finite value that ended a script. No error's message plays a part."""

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

    def examine(
        self, error: BaseException | None, exit_frames: frames.Stack, by_anomaly_mode: bool
    ) -> LiveCheck | None:
        """The harm that ended the script, put on the record. `exit_frames` called `sys.exit`."""
        self._checker.flush()
        if check := self._cause_of_death(error, exit_frames, by_anomaly_mode):
            self._op_buffer.add_check(check)
        elif self._gave_up:
            check, segments = self._gave_up
            self._op_buffer.return_to(segments)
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
            if (was_tested or was_refused(op)) and (check := self._check(op, op.reads)):
                return check
        if check := self._last_reading(stack, ops) or self._replaced(stack, ops):
            return check
        # No op shows a value that left through NumPy. Other libraries mostly refuse values, but
        # torch and the script's own `raise` mostly refuse shapes.
        by_a_library = not (_is_torchs(stack) or guards.ended_at_raise(stack))
        for op in reversed(ops):
            if tested_for_nan or (by_a_library and was_refused(op)):
                alive = [ref for ref in op.outputs if ref.storage.untyped() is not None]
                if check := self._check(op, alive):
                    return check
        return None

    def _recent(self) -> list[LiveOp]:
        taped = [e for e in self._op_buffer.current.entries[-LOOK_BACK:] if isinstance(e, Op)]
        return sorted([*self._recorder.preparation, *taped], key=lambda op: op.serial)

    def _last_reading(self, ending: frames.Stack, ops: list[LiveOp]) -> LiveCheck | None:
        """The script raised right after it read a number or a truth value from non-finite data."""
        # What the failing statement itself reads goes into the error's message.
        place = frames.place(ending)
        before = list(dropwhile(lambda op: frames.place(op.site.stack) == place, reversed(ops)))
        ops = before or ops[::-1]
        if not ops or ops[0].outputs or not guards.raised_over_reading(ending, ops[0].site.stack):
            return None
        wanted: set[object] = set()
        for op in ops:  # Back through the flags and counts that the number was made of.
            if op is ops[0] or not wanted.isdisjoint(ref.storage for ref in op.outputs):
                if check := self._check(op, op.reads):
                    return check
                wanted |= {ref.storage for ref in op.reads if ref.dtype not in INEXACT}
        return None

    def _replaced(self, ending: frames.Stack, ops: list[LiveOp]) -> LiveCheck | None:
        """The script ended over the value that it had put in the place of a non-finite one."""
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
        """The values are to blame if the same call goes through with finite ones."""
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


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(8):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def _is_torchs(stack: frames.Stack) -> bool:
    return any(frames.is_torch_file(frame.file) for frame in frames.readable(stack)[-1:])


def _past_loading(check: LiveCheck | None) -> list[LiveProvenance]:
    """A loop may end at the NaN that pads its data. That is no giving up."""
    return [p for p in check.provenances if p.entered or not p.origin.is_data] if check else []


def _is_test(op: LiveOp) -> bool:
    return not any(ref.dtype in INEXACT for ref in op.outputs)
