"""Try the edits of one step's batch, and keep those that seem to do harm."""

from __future__ import annotations

import contextlib
import logging
import random
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from nandiag.compat.tensors import unobserved
from nandiag.loop.steps import Moment
from nandiag.probe import edits
from nandiag.probe.edit import Distances, Edit, Kind, StepBatch
from nandiag.probe.margins import RiskyOp
from nandiag.probe.observed import Observed
from nandiag.probe.steering import Steering
from nandiag.probe.trial import Outcome, Trials
from nandiag.protocol import Candidate, Search
from nandiag.tape.witness import Witness

log = logging.getLogger(__name__)

_KINDS_PER_ORIGIN = 3  # The script may guard against one kind of edit, and not against another.


@dataclass
class Results:
    """Of all steps so far."""

    trials: Counter[str] = field(default_factory=Counter)
    distances: dict[RiskyOp, float] = field(default_factory=dict)
    fields: dict[str, list[Tensor]] = field(default_factory=dict)  # The values of each, by step.
    candidates: list[Candidate] = field(default_factory=list)
    # For each origin of a candidate: the places that made non-finite values, and the edits' kinds.
    origins: list[tuple[set[str], set[str]]] = field(default_factory=list)


class StepSearch:
    """Runs the trials of one step."""

    def __init__(
        self,
        trials: Trials,
        unedited: Outcome,
        step: int,
        moment: Moment,
        settings: Search,
        results: Results,
    ) -> None:
        """`moment` is that of the step's first model call."""
        self._trials, self._unedited, self._step, self._moment = trials, unedited, step, moment
        self._settings, self._results = settings, results
        self._chance = random.Random(step)

    def run(self, batches: Sequence[StepBatch], deadline: float, tick: Callable[[], None]) -> bool:
        """Returns whether there was time for all. One edit is tried however late it is."""
        self._note_distances(self._unedited)
        with unobserved():
            stages = self._stages(batches)
        for stage in stages:
            turns: deque[tuple[StepBatch, Kind, Distances | None]] = deque(
                (batch, kind, None) for batch, kind in stage
            )
            while turns:  # One edit of each kind in turn, so that they share a short budget.
                batch, kind, latest = turns.popleft()
                with contextlib.suppress(StopIteration):
                    with unobserved():
                        edit = kind.send(latest)
                    if time.monotonic() > deadline and self._results.trials:
                        return False
                    turns.append((batch, kind, self._try(batch, edit)))
                    tick()
        return True

    def _stages(self, batches: Sequence[StepBatch]) -> list[list[tuple[StepBatch, Kind]]]:
        """The simplest edits come first, since they make the clearest findings."""
        plausible, bold = [], []
        searching = [(batches[0], edits.other_draws(self._unedited.random_ops))]
        for batch in batches:
            observed = list(self._observe(batch))
            own = edits.Edits(batch, observed, self._unedited.predictions, self._chance)
            plausible += [(batch, kind) for kind in own.plausible()]
            bold += [(batch, kind) for kind in own.bold() if self._settings.bold]
            steering = Steering(observed, self._unedited.distances, self._chance)
            searching.append((batch, steering.edits()))
        return [plausible, bold, searching]

    def _observe(self, batch: StepBatch) -> Iterator[Observed]:
        for own in batch.fields:
            earlier = self._results.fields.setdefault(own.name, [])
            yield Observed(own, batch, [t for t in earlier if t.dtype == own.values.dtype])
            earlier[:] = [*earlier[-3:], own.values]

    def _try(self, batch: StepBatch, edit: Edit) -> Distances | None:
        """None if it seems to do harm."""
        unedited, outcome = self._unedited, self._trials.run(edit)
        harmed = outcome.nonfinite - unedited.nonfinite
        if harmed or outcome.error:
            origins = self._trials.run(edit, thorough=True).origins - unedited.origins
            if harmed or origins:  # An error alone is one of shapes, which our edit has caused.
                self._results.trials[edit.kind] += 1
                self._keep(batch, edit, origins, not harmed.isdisjoint(("loss", "gradient")))
                return None
            return {}
        self._results.trials[edit.kind] += 1
        self._note_distances(outcome)
        return outcome.distances

    def _note_distances(self, outcome: Outcome) -> None:
        known = self._results.distances
        known |= {op: min(new, known.get(op, new)) for op, new in outcome.distances.items()}

    def _keep(self, batch: StepBatch, edit: Edit, origins: set[str], in_training: bool) -> None:
        results = self._results
        log.debug("step %d, %s: non-finite values from %s", self._step, edit.words, sorted(origins))
        # An edit that trips a known origin says nothing sure about what comes after that.
        known = (
            number
            for number, (own, _) in enumerate(results.origins)
            if own == origins or (own and own < origins)
        )
        number = next(known, len(results.origins))
        if number == len(results.origins):
            results.origins.append((origins, set()))
        kinds = results.origins[number][1]
        if edit.kind in kinds or len(kinds) >= _KINDS_PER_ORIGIN:
            return
        kinds.add(edit.kind)
        path = Path(self._settings.folder, f"{len(results.candidates)}.pt")
        with unobserved():
            self._witness(batch, edit).save(path)
        results.candidates.append(Candidate(str(path), edit.words, self._step, number, in_training))

    def _witness(self, batch: StepBatch, edit: Edit) -> Witness:
        when = edit.words, self._step, self._moment.updates, self._moment.backwards
        if batch.fetch is None:
            replaced = [[own.values, new] for own, new in edit.values.items()]
            return Witness(*when, edit.skipped_draws, replaced=replaced)
        values = {id(own.source): edit.values.get(own, own.values) for own in batch.fields}
        content = [values.get(id(tensor)) for tensor in batch.content]
        return Witness(*when, edit.skipped_draws, batch.fetch, content)
