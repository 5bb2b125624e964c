"""Make the experiments on one fault. A new kind is a file beside this one, and a row in `KINDS`."""

from __future__ import annotations

import logging
from collections.abc import Callable

from nandiag.debugging import swallowing
from nandiag.experiments import backend, dtype, memory, repeat, value
from nandiag.experiments.bench import Bench, OutOfTime, Subject, Terms
from nandiag.tape.interpreter import OutOfMemory, Unrunnable
from nandiag.tape.investigate import undisturbed
from nandiag.verdict.cures import UNWRITTEN
from nandiag.verdict.evidence import Tried

log = logging.getLogger(__name__)

# The least change comes first. `compiler` needs the script's code, so `watch` makes that kind.
KINDS: tuple[Callable[[Bench], None], ...] = (
    repeat.experiment,
    memory.experiment,
    backend.experiment,
    dtype.in_float64,
    value.experiment,
    dtype.experiment,
)
_NOT_NUMERICAL = ("memory", "unrepeatable", "kernel")


def conduct(subject: Subject, terms: Terms) -> Tried | None:
    """Try one kind of change after another until one cures the step. An error costs only these."""
    if _holds_stale_values(subject):
        return None
    with swallowing(log, "the experiments", expected=False):
        bench, lacked = Bench(subject, terms), None
        try:
            with undisturbed(subject.tape, subject.device):
                _try_each_kind(bench)
        except OutOfTime:
            lacked = "time"
        except OutOfMemory:
            lacked = "memory"
        except Unrunnable:
            log.debug("the experiments could not go on", exc_info=True)
        return Tried(tuple(bench.experiments), bench.cure, bench.blame, lacked)
    return None


def _try_each_kind(bench: Bench) -> None:
    for experiment in KINDS:
        experiment(bench)
        is_explained = bench.blame is not None and bench.blame.kind in _NOT_NUMERICAL
        is_explained |= bench.subject.origin.cause == UNWRITTEN
        needs_no_cure = is_explained and experiment is not repeat.experiment
        if bench.is_cured or needs_no_cure:
            return


def _holds_stale_values(subject: Subject) -> bool:
    """Whether a leaf holds what the origin made, so that no change to the origin would show."""
    leaves = subject.tape.leaves.values()
    return any(carried.made_by is not None for leaf in leaves for carried in leaf.carried)
