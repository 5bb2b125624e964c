"""Try the edits of one step's batch, and keep those that seem to do harm."""

from __future__ import annotations

import logging
import math
import pickle
import random
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nandiag import frames
from nandiag.compat.tensors import unobserved
from nandiag.probe import edits
from nandiag.probe.edit import Distances, Edit, Kind, StepBatch
from nandiag.probe.margins import RiskyOp
from nandiag.probe.observed import Observed
from nandiag.probe.steering import Steering
from nandiag.probe.trial import Outcome, Trials
from nandiag.rerun.call_log import CallLog
from nandiag.rerun.functions import function_traits
from nandiag.rerun.logged_call import LoggedCall
from nandiag.source import guards
from nandiag.source.flow import flow_from

log = logging.getLogger(__name__)

_KINDS_PER_ORIGIN = 3  # One kind of edit may do harm where another's NaN is absorbed.

Turns = deque[tuple[StepBatch, Kind, Distances | None]]  # Each with what came of its latest edit.


@dataclass
class Origin:
    """The places that made non-finite values in some trials."""

    places: set[str]
    kinds: set[str] = field(default_factory=set)  # Of the edits that are to be run under a tracer.
    doubt: str | None = None  # Why another of its edits says nothing about the script.
    is_confirmed: bool = False


class Candidate(NamedTuple):
    """An edit that made a NaN or an Inf in a trial."""

    batch: StepBatch
    edit: Edit
    origin: Origin
    in_training: bool  # The value reached the loss or the gradients, and did not just linger.


@dataclass
class Results:
    """What the trials of all steps so far have shown."""

    trials: Counter[str] = field(default_factory=Counter)
    distances: dict[RiskyOp, float] = field(default_factory=dict)
    fields: dict[str, list[Tensor]] = field(default_factory=dict)  # The values of each, by step.
    origins: list[Origin] = field(default_factory=list)
    tried: set[str] = field(default_factory=set)  # The functions that have made an edit,
    untried: dict[str, str] = field(default_factory=dict)  # and those that had no time, with kinds.
    is_out_of_time: bool = False


class StepSearch:
    """Runs the trials of one step."""

    def __init__(
        self, trials: Trials, unedited: Outcome, step: int, bold: bool, results: Results
    ) -> None:
        self.candidates: list[Candidate] = []
        self._trials, self._unedited, self._step = trials, unedited, step
        self._bold, self._results = bold, results
        self._chance = random.Random(step)

    def run(
        self, batches: Sequence[StepBatch], share: float, end: float, tick: Callable[[], None]
    ) -> None:
        """Try edits until the time `share`. A kind that was never tried has until the `end`."""
        results = self._results
        self._note_distances(self._unedited)
        with unobserved():
            stages = self._stages(batches)
        # Each kind has one turn, and then those of each stage take turns until they are done.
        queues: list[Turns] = [
            deque((batch, kind, None) for batch, kind in stage) for stage in stages
        ]
        first_turns = [turns for turns in queues for _ in turns]
        for turns in _then_until_empty(first_turns, queues):
            batch, kind, latest = turns.popleft()
            name = getattr(kind, "__name__", "")
            try:
                with unobserved():
                    edit = kind.send(latest)
            except StopIteration:
                continue
            if results.tried and time.monotonic() > (share if name in results.tried else end):
                results.is_out_of_time = True
                if name not in results.tried:
                    results.untried[name] = edit.kind
                continue
            results.tried.add(name)
            results.untried.pop(name, None)
            turns.append((batch, kind, self._try(batch, edit)))
            tick()

    def _stages(self, batches: Sequence[StepBatch]) -> list[list[tuple[StepBatch, Kind]]]:
        """The kinds of edit in stages, the simplest first: they make the clearest findings."""
        plausible, bold = [], []
        searching = [(batches[0], edits.other_draws(self._unedited.random_ops))]
        for batch in batches:
            observed = list(self._observe(batch))
            own = edits.Edits(batch, observed, self._unedited.predictions, self._chance)
            plausible += [(batch, kind) for kind in own.plausible()]
            bold += [(batch, kind) for kind in own.bold() if self._bold]
            steering = Steering(observed, self._unedited.distances, self._chance)
            searching.append((batch, steering.edits()))
        return [plausible, bold, searching]

    def _observe(self, batch: StepBatch) -> Iterator[Observed]:
        for own in batch.fields:
            earlier = self._results.fields.setdefault(own.name, [])
            yield Observed(own, batch, [t for t in earlier if t.dtype == own.values.dtype])
            earlier[:] = [*earlier[-3:], own.values]

    def _try(self, batch: StepBatch, edit: Edit) -> Distances | None:
        """Run one trial. Returns the risky ops' distances, or None if it seems to do harm."""
        unedited, outcome = self._unedited, self._trials.run(edit)
        harmed = outcome.nonfinite - unedited.nonfinite
        if harmed or outcome.error:
            origins = self._trials.run(edit, thorough=True).origins - unedited.origins
            if harmed or origins:  # An error alone is one of shapes, which our edit has caused.
                self._results.trials[edit.kind] += 1
                self._keep(batch, edit, origins, outcome)
                return None
            return {}
        self._results.trials[edit.kind] += 1
        self._note_distances(outcome)
        return outcome.distances

    def _note_distances(self, outcome: Outcome) -> None:
        known = self._results.distances
        known |= {op: min(new, known.get(op, new)) for op, new in outcome.distances.items()}

    def _keep(self, batch: StepBatch, edit: Edit, places: set[str], outcome: Outcome) -> None:
        log.debug("step %d, %s: non-finite values from %s", self._step, edit.words, sorted(places))
        origin = self._origin_of(places)
        has_enough_edits = edit.kind in origin.kinds or len(origin.kinds) >= _KINDS_PER_ORIGIN
        if origin.is_confirmed or has_enough_edits:
            return
        if place := _first_doubt(self._trials.call_log, self._unedited, outcome):
            origin.doubt = origin.doubt or (
                f"One edit made a NaN or Inf in a trial ({edit.words}). It is no finding, since "
                f"the script reads other values at {place}, and may deal with such a batch."
            )
            return
        origin.kinds.add(edit.kind)
        in_training = not outcome.nonfinite.isdisjoint(("loss", "gradient"))
        self.candidates.append(Candidate(batch, edit, origin, in_training))

    def _origin_of(self, places: set[str]) -> Origin:
        """The known origin among these places, or a new one. What follows a known one is unsure."""
        for origin in self._results.origins:
            is_among_them = origin.places and origin.places < places
            if origin.places == places or is_among_them:
                return origin
        self._results.origins.append(Origin(places))
        return self._results.origins[-1]


def _then_until_empty(first: list[Turns], queues: list[Turns]) -> Iterator[Turns]:
    yield from first
    for turns in queues:
        while turns:
            yield turns


def _first_doubt(call_log: CallLog, unedited: Outcome, edited: Outcome) -> str | None:
    """The place at which the script may turn another way before the harm, if there is one.

    A trial repeats the calls, but not the Python between them. That Python can only act otherwise
    if it reads another value out of a tensor, and every such read is in the log.
    """
    calls = call_log.calls[: edited.harmed_at]
    passes = [index for index, call in enumerate(call_log.calls) if call.is_backward]
    last_pass = max(passes, default=len(calls))
    for index, call in enumerate(calls):
        if edited.reads.get(index) == unedited.reads.get(index) or index not in edited.reads:
            continue
        value = pickle.loads(edited.reads[index])
        is_only_logged = index > last_pass and type(value) is float and math.isfinite(value)
        if is_only_logged or guards.gives_up_at(call.site.stack):
            continue
        if _matters(call, value, call_log.calls[index + 1 : len(calls) + 1]):
            return frames.place(call.site.stack) or "a line that is not the script's own"
    return None


def _matters(read: LoggedCall, value: Any, later: list[LoggedCall]) -> bool:
    """Whether the script tests the value, or computes with it in a call that holds the old one."""
    flow = flow_from(read.site.stack)
    if read.name == "__bool__" or flow.is_tested:
        return True
    if type(value) is torch.Size or read.name in ("size", "__len__"):  # Trials replace those.
        return False
    return any(flow.reaches(c.site.stack) for c in later if not function_traits(c.name).reads)
