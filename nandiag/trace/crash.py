"""Decide whether a script died or gave up over a non-finite value, or merely near one."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from nandiag import frames
from nandiag.internals.tensors import unobserved
from nandiag.observe.probe import BENIGN, INEXACT
from nandiag.trace import guards
from nandiag.trace.chains import Chain, earliest
from nandiag.trace.checker import Checker
from nandiag.trace.ledger import Ledger
from nandiag.trace.ops import substitute
from nandiag.trace.record import Call, Check, Ref, Segment
from nandiag.trace.recording import Recorder
from nandiag.trace.reel import Reel

_IN_MESSAGE = re.compile(r"\b(nans?|infs?|infinity|(non-?|not )finite)\b|invalid values", re.I)
_LOOK_BACK = 200  # Ops. Printing a tensor in an error message takes dozens.


class Coroner:
    def __init__(self, recorder: Recorder, checker: Checker, ledger: Ledger, reel: Reel) -> None:
        self._recorder, self._checker, self._ledger, self._reel = recorder, checker, ledger, reel
        # A value that made the script leave a loop. It is harm if no training follows.
        self._gave_up: tuple[Check, list[Segment]] | None = None

    def number_was_read(self) -> None:
        """The latest op has handed a number to Python."""
        entries = self._reel.current.entries
        if self._gave_up or not entries or entries[-1].site.phase == "optimizer":
            return
        guard = guards.of_reading(entries[-1].site.stack)
        if guard is None:
            return
        self._checker.flush()
        for call in reversed(self._recent()):
            if not guard.covers(call.site.stack):
                return
            with unobserved():
                check = _is_test(call) and self._check(call, call.reads)
            kinds = {"nan" if c.first_nan else "inf" for c in _past_loading(check or None)}
            if check and kinds & guard.kinds:
                self._reel.add_check(check)
                self._gave_up = check, list(self._reel.segments)
                return

    def training_goes_on(self) -> None:
        self._gave_up = None

    def examine(self, error: BaseException | None, exit_frames: frames.Stack) -> Check | None:
        """The harm that ended the script, put on the record. `exit_frames` called `sys.exit`."""
        self._checker.flush()
        if check := self._cause_of_death(error, exit_frames):
            self._reel.add_check(check)
        elif self._gave_up:
            check, self._reel.segments = self._gave_up
        return check

    def _cause_of_death(
        self, error: BaseException | None, exit_frames: frames.Stack
    ) -> Check | None:
        failure = self._recorder.failure
        if failure and any(failure[1] is link for link in _causes(error)):
            return self._failed_op(*failure)
        stack = frames.of_traceback(error.__traceback__) if error else exit_frames
        told = any(_IN_MESSAGE.search(str(link)) for link in _causes(error))
        calls = self._recent()
        guard = guards.of_reading(calls[-1].site.stack) if calls and not stack else None
        if guard and calls[-1].facts.base != "_local_scalar_dense":  # The test was NumPy's.
            told = True
        for call in filter(_is_test, reversed(calls)):
            guarded = told or guards.ended_under_one(stack, call.site.stack)
            if guarded and (check := self._check(call, call.reads)):
                return check
        for call in reversed(calls if told else []):  # It left through NumPy, where no op shows it.
            alive = [ref for ref in _outputs(call) if ref.slot.storage() is not None]
            if check := self._check(call, alive):
                return check
        return None

    def _recent(self) -> list[Call]:
        return [e for e in self._reel.current.entries[-_LOOK_BACK:] if isinstance(e, Call)]

    def _check(self, call: Call, refs: list[Ref], meant: bool = False) -> Check | None:
        found: dict[Ref, list[Chain]] = {}
        for ref in refs:
            sight = self._checker.look(ref, ref.slot.storage() is not None and not call.written)
            chains = [] if sight == "finite" else self._ledger.chains(ref)
            if not chains and sight in ("nan", "inf"):
                chains = [self._ledger.arrive(ref, sight, call.site, call.serial - 1)]
            if chains := [chain for chain in chains if meant or not chain.intended]:
                found[ref] = chains
        if not found:
            return None
        chains = earliest(chain for own in found.values() for chain in own)
        return Check("crash", [("the value", ref) for ref in found], call.site, None, tuple(chains))

    def _failed_op(self, call: Call, error: Exception, args: Any, kwargs: Any) -> Check | None:
        """The values are to blame if the same call goes through with finite ones."""
        check = self._check(call, call.reads, meant=True)
        if check is None or _IN_MESSAGE.search(str(error)):
            return check

        def finite(tensor: Tensor) -> Tensor:
            inexact = tensor.dtype in INEXACT
            return tensor.nan_to_num(BENIGN, BENIGN, BENIGN) if inexact else tensor.clone()

        try:
            call.facts.run(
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


def _outputs(call: Call) -> list[Ref]:
    return call.written + [ref for ref in call.results if ref]


def _past_loading(check: Check | None) -> list[Chain]:
    """A loop may end at the NaN that pads its data. That is no giving up."""
    return [c for c in check.chains if c.entered or not c.origin.is_data] if check else []


def _is_test(call: Call) -> bool:
    return not any(ref.dtype in INEXACT for ref in _outputs(call))
