"""Notice, without a tracer, when a script reads a non-finite value or tests one."""

from __future__ import annotations

import math
from collections import deque
from typing import Any

from torch import Tensor

from nandiag import frames
from nandiag.compat.tensors import dense_parts, unobserved
from nandiag.job.job import Job
from nandiag.job.position import Site
from nandiag.rerun.call_log import CallLog
from nandiag.source import guards
from nandiag.tensors import stats


class Reads:
    """Is told of the logged calls that compare a tensor, or that hand a number to Python."""

    def __init__(self, job: Job, are_logged: bool) -> None:
        self.are_logged = are_logged  # Even those of sizes, which change nothing.
        self.early: deque[frames.Stack] = deque(maxlen=64)  # Such reads before the first step.
        self._job = job
        self._tested: Tensor | None = None  # By the latest test whose result is still unread.

    def note_test(self, name: str, args: Any) -> None:
        tested = args[0] if args else None
        if isinstance(tested, Tensor) and tested.is_floating_point():
            is_for_nan = name.startswith("is") or any(other is tested for other in args[1:])
            may_be_of_the_loss = is_for_nan or tested.numel() == 1
            if may_be_of_the_loss and self._job.is_computing_a_loss:
                with unobserved():
                    self._tested = tested.detach()

    def note_number(self, value: object, site: Site, call_log: CallLog) -> None:
        """Tell the job if this number is not finite, or comes from a test that has found so."""
        job, tested, self._tested = self._job, self._tested, None
        if isinstance(value, float) and math.isfinite(value):
            return
        if guard := guards.of_reading(site.stack):
            is_bad = guard.may_fire_on(value)
        elif tested is None or isinstance(value, float):
            is_bad = isinstance(value, float) and job.is_computing_a_loss
        else:
            with unobserved():
                is_bad = any(map(stats.kind_of, dense_parts(tested)))
        if is_bad:
            job.note_bad_read(site, call_log)
