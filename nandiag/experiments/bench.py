"""The bench on which all kinds of experiment run: their subject, their budget and their record."""

from __future__ import annotations

import logging
import math
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from nandiag.diagnosis import Blame, Cure, Event, Experiment, ExperimentKind
from nandiag.experiments.running import (
    Call,
    Change,
    Results,
    Run,
    ends_at_a_training_loss,
    run_tape,
)
from nandiag.suspects.values import Values
from nandiag.tape.interpreter import OutOfMemory, Unrunnable, is_out_of_memory
from nandiag.tape.ops import Check, Op, Tape
from nandiag.tensors import stats
from nandiag.tensors.stats import HALF, REAL

log = logging.getLogger(__name__)

LEAST_SECONDS = 10.0
_STEPS_OF_TIME = 8  # The budget, in steps.
_WHOLE_STEP = 3  # Times its forward pass.
_QUIET_SECONDS = 3.0  # Between two lines of progress, and before the first.
_FLOAT64 = dict.fromkeys(REAL, torch.float64) | {torch.complex64: torch.complex128}
# How far results may be from float64's, as a share of their norm.
_NEAR_IN_HALF, _NEAR = 0.1, 0.01
_RESULTS = {
    "loss": "the loss",
    "gradient": "the gradients",
    "parameter": "the updated weights",
    "buffer": "the buffers",
    "optimizer_state": "the optimizer's state",
    "output": "the output",
    "saved": "the saved weights",
    "crash": "the values that the script stopped at",
}


class OutOfTime(Exception):
    """The experiments' time budget is spent."""


@dataclass(frozen=True)
class Subject:
    """The fault to experiment on."""

    tape: Tape
    entry: int  # The origin's op.
    origin: Event
    first_nan: Event | None = None
    recurred: bool = True  # The tape has done the harm again.
    device: torch.device | None = None  # In place of the recorded one.


@dataclass(frozen=True)
class Terms:
    """What the experiments may take, and whom they tell of their progress."""

    has_budget: bool = True
    # No other thread of the job runs, so torch's global switches may be set for a moment.
    is_alone: bool = True
    say: Callable[[str], None] = lambda text: None


class Bench:
    """Runs the subject's tape with one change after another, and keeps what came of them."""

    def __init__(self, subject: Subject, terms: Terms) -> None:
        self.subject, self.terms = subject, terms
        self.values = Values(subject.tape, subject.device)
        self.culprit = self.values.op(subject.entry)
        self.experiments: list[Experiment] = []
        self.cure: Cure | None = None
        self.blame: Blame | None = None
        self.exact_peak = math.nan  # Of the culprit's result, once the tape has run in float64.
        self._began = self._said = time.monotonic()
        self._seconds = LEAST_SECONDS if terms.has_budget else math.inf
        self._has_timed_a_step = False
        self._room = _free_memory() / 2 if self.device.type == "cpu" else math.inf

    @cached_property
    def device(self) -> torch.device:
        recorded = self.subject.tape.devices[self.culprit.outputs[0].storage]
        return self.subject.device or torch.device(recorded)

    @cached_property
    def half(self) -> torch.dtype | None:
        """The 16-bit dtype that the step computes in, if any."""
        return next((view.dtype for view in self.subject.tape.views() if view.dtype in HALF), None)

    @cached_property
    def forward(self) -> int:
        """The entry of the culprit, or in a backward pass that of its forward op."""
        return self.subject.entry if self.culprit.forward is None else self.culprit.forward

    @property
    def is_cured(self) -> bool:
        return self.cure is not None and not self.cure.hides

    def run(self, change: Change, with_gradients: bool = True) -> Run | None:
        """Run the tape with a change, off the record. None if it can't run that way."""
        began = time.monotonic()
        try:
            tape, device = self.subject.tape, self.subject.device
            run = run_tape(tape, device, change, self._before_op, with_gradients)
        except OutOfMemory:
            raise
        except (Unrunnable, RuntimeError, TypeError) as error:  # Some devices have no float64.
            if is_out_of_memory(error):
                raise OutOfMemory from None
            log.debug("an experiment could not run", exc_info=True)
            return None
        log.debug("a run of the tape took %.2f s", time.monotonic() - began)
        if not self._has_timed_a_step:
            self._has_timed_a_step = True
            step = (time.monotonic() - began) * (
                _WHOLE_STEP if ends_at_a_training_loss(tape) else 1
            )
            self._seconds = max(self._seconds, _STEPS_OF_TIME * step)
        return run

    def _before_op(self, bytes_in_use: int) -> None:
        now = time.monotonic()
        if self._has_timed_a_step and now - self._began > self._seconds:
            raise OutOfTime
        if bytes_in_use > self._room:
            raise OutOfMemory
        if now - self._said > _QUIET_SECONDS:
            self._said = now
            left = f", at most {self._seconds - (now - self._began):.0f} s more"
            has_end = self.terms.has_budget and self._has_timed_a_step
            self.terms.say(f"Looking for a cure: {len(self.experiments)} tried{left * has_end}.")

    def record(self, kind: ExperimentKind, change: str, is_finite: bool) -> None:
        log.debug("experiment, %s: %s: %s", kind, change, "finite" if is_finite else "not finite")
        self.experiments.append(Experiment(kind, change, is_finite))

    def attempt(self, kind: ExperimentKind, words: str, change: Change) -> Run | None:
        """Make an experiment and record it. Returns its run if the step stayed finite."""
        run = self.run(change)
        if run:
            self.record(kind, words, run.is_finite)
        return run if run and run.is_finite else None

    @cached_property
    def exact(self) -> Run | None:
        """The step in float64. None if that can't run, or does not fit."""

        def in_float64(call: Call) -> Results:
            results = call.converted(_FLOAT64).run()
            if call.entry == self.subject.entry:
                floats = [own for own in results if own is not None and own.dtype in stats.INEXACT]
                self.exact_peak = stats.peak_of(stats.real(floats[0].detach())) if floats else 0
            return results

        with suppress(OutOfMemory):
            if run := self.run(in_float64):
                self.record("dtype", "the whole step in float64", run.is_finite)
                return run
        return None

    def agrees(self, run: Run, strictness: float = 1.0) -> bool:
        """Whether the results agree with float64's, if that run is finite.

        If it is not, even its finite values may be wrong, as after a clipping by an infinite norm.
        """
        tolerance = (_NEAR_IN_HALF if self.half else _NEAR) / strictness
        return not (self.exact and self.exact.is_finite) or run.agrees_with(self.exact, tolerance)

    @property
    def is_finite_in_float64(self) -> bool:
        return self.exact is not None and self.exact.is_finite

    def offer(self, cure: Cure, run: Run) -> bool:
        """Take the change that kept `run` finite as the cure, unless its results are wrong."""
        if not self.agrees(run):
            log.debug("%s: its results are not those of float64", cure.change)
            return False
        if self.cure is None or not cure.hides:
            self.cure = self.tested(cure, run)
        return True

    def tested(self, cure: Cure, run: Run) -> Cure:
        """The cure, with what its run has shown."""
        checks = [entry for entry in self.subject.tape.entries if isinstance(entry, Check)]
        names = [_RESULTS[check.reached] for check in checks]
        names += [_RESULTS["gradient"]] * run.has_gradients
        was_compared = cure.kind != "memory" and self.is_finite_in_float64
        agreed = ", and agreed with float64" if was_compared else ""
        return replace(cure, tested=f"{' and '.join(dict.fromkeys(names))} stayed finite{agreed}")

    def ops_like(self, op: Op) -> set[int]:
        """The entries that an edit of this op's line changes: the same op, called from there."""
        return {
            entry
            for entry, other in self.values.ops()
            if other.name == op.name
            and other.site.grad_fn == op.site.grad_fn
            and _lines(other.site) == _lines(op.site)
        }


def _lines(site: Event) -> list[tuple[str, int]]:
    """The user's innermost line, and the calls of libraries below it."""
    last = max((number for number, frame in enumerate(site.stack) if frame.user), default=0)
    return [(frame.file, frame.line) for frame in site.stack[last:]]


def _free_memory() -> float:
    """The bytes that the host can still give, where Linux tells."""
    with suppress(OSError):
        if found := re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text()):
            return int(found[1]) << 10
    return math.inf
