"""The back end of `probe`: it watches the script, and before each update searches that step."""

from __future__ import annotations

import logging
import math
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from nandiag import frames
from nandiag.compat import names, ranks
from nandiag.compat.modes import current_node
from nandiag.compat.tensors import unobserved
from nandiag.diagnosis import Margin, Probe
from nandiag.loop import frameworks
from nandiag.loop.monitor import LoopMonitor
from nandiag.loop.update import Update
from nandiag.probe.batch_finder import BatchFinder
from nandiag.probe.edit import Edit, StepBatch
from nandiag.probe.search import Results, StepSearch
from nandiag.probe.trial import Outcome, Trials
from nandiag.protocol import Candidate, Search
from nandiag.tensors.containers import tensors_in
from nandiag.verdict.evidence import Searched
from nandiag.watch.watcher import Watcher

log = logging.getLogger(__name__)

_MOST_MARGINS = 5
_MOST_SHARES = 3  # A step gets at least a third of the time that is left.
_FAR = 0.99  # An op that stays so far from its edge is not worth a line.
_FIRST_STEP = (
    "Only the first step ran, whose batch can't be told from the preparation before it. "
    "Run more steps, or use --steps 1."
)


class Prober(Watcher):
    """Tries edits of each step's batch, once the step itself has proved healthy."""

    def __init__(
        self, monitor: LoopMonitor, settings: Search, progress: Callable[[float], None]
    ) -> None:
        """`progress` is told the share of the search that is done."""
        super().__init__(monitor)
        self._settings, self._progress = settings, progress
        self._results = Results()
        self._steps: dict[int, None] = {}  # Those that were searched.
        self._obstacle: str | None = None
        self._spent, self._is_out_of_time = 0.0, False
        self._searched_at = -1  # The count of updates, since L-BFGS calls its closure many times.
        self._fetches = 0
        self._fetched: dict[int, tuple[int, list[int]]] = {}  # By id: its number, and its versions.
        self._read: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    @property
    def candidates(self) -> tuple[Candidate, ...]:
        return tuple(self._results.candidates)

    def evidence(self, folder: Path) -> Searched:
        """Paths are given from `folder` on."""
        results = self._results
        closest = [
            Margin(op.op, op.edge, distance, _within(op.file, folder), op.line)
            for op, distance in sorted(results.distances.items(), key=lambda item: item[1])
            if distance < _FAR
        ]
        probe = Probe(
            tuple(self._steps),
            tuple(results.fields),
            dict(results.trials),
            tuple(closest[:_MOST_MARGINS]),
            self._is_out_of_time,
        )
        return Searched(probe, self._obstacle)

    def fetched(self, batch: Any) -> None:
        super().fetched(batch)
        self._fetched[id(batch)] = self._fetches, _versions(batch)
        self._fetches += 1

    def check_gradients(self, update: Update) -> None:
        super().check_gradients(update)
        if self._searched_at != update.site.moment.updates:
            self._searched_at = update.site.moment.updates
            self._search_if_healthy()

    def backward(self, run: Callable[[], Any], roots: Sequence[Any]) -> Any:
        result = super().backward(run, roots)
        if not self._monitor.counter.has_optimizer and current_node() is None:
            calls = self.call_recorder.call_log.calls
            if calls and calls[-1].is_backward:
                self._search_if_healthy()
        return result

    def _search_if_healthy(self) -> None:
        monitor = self._monitor
        if self.rerun or monitor.rerunning or monitor.incident.harms:
            return
        if self._results.trials and self._spent >= self._settings.budget:
            self._is_out_of_time = True
            return
        began = time.monotonic()
        try:
            self._obstacle = self._why_no_search() or self._search(began) or self._obstacle
        except Exception as error:
            monitor.step_aside("A trial", error)
        log.debug("the search's latest obstacle: %s", self._obstacle)
        self._spent += time.monotonic() - began
        self._read.update((id(leaf), leaf) for leaf in self.call_recorder.call_log.leaves)

    def _why_no_search(self) -> str | None:
        if ranks.are_several():
            return "Several ranks can't try a step each on its own. Probe one, as with --nproc 1."
        if current_node() is not None or frameworks.takes_gradients(self._monitor.registry.roots):
            return "The gradients are taken away during the backward pass, so it can't run again."
        return None

    def _search(self, began: float) -> str | None:
        """Returns why the step could not be searched."""
        monitor, recorder = self._monitor, self.call_recorder
        with unobserved(autograd=True):
            recorder.return_to(call_log := recorder.call_log.whole(needs_backward=False))
        if not any(call.is_backward for call in call_log.calls):
            return None
        step = monitor.counter.step(monitor.counter.now)
        with Trials(monitor, recorder) as trials:
            unedited = trials.run(Edit(), thorough=True)
            if flaw := unedited.error or call_log.flaw:
                return f"Step {step} could not be run again ({flaw})."
            if not unedited.nonfinite.isdisjoint(("loss", "gradient")):
                return f"Step {step} was not finite as it was."
            with unobserved(autograd=True):
                batches = self._batches(trials, unedited)
            if not batches:
                return (
                    _FIRST_STEP
                    if self._is_first_of_several
                    else f"No batch was found in step {step}."
                )
            self._steps[step] = None
            moment = next(c for c in call_log.calls if c.has_state or c.is_backward).site.moment
            search = StepSearch(trials, unedited, step, moment, self._settings, self._results)
            total, budget = monitor.steps_wanted or 1, self._settings.budget
            share = (budget - self._spent) / min(max(total - step, 1), _MOST_SHARES)

            def tick() -> None:
                used = (time.monotonic() - began) / max(share, math.ulp(1))
                self._progress((step + min(used, 1)) / total)

            self._is_out_of_time |= not search.run(batches, began + share, tick)
        return None

    @property
    def _is_first_of_several(self) -> bool:
        counter = self._monitor.counter
        return counter.step(counter.now) == 0 and self._monitor.steps_wanted != 1

    def _batches(self, trials: Trials, unedited: Outcome) -> list[StepBatch]:
        monitor, recorder = self._monitor, self.call_recorder
        state = {id(t.tensor) for t in monitor.registry.parameters() + monitor.registry.buffers()}
        finder = BatchFinder(trials.call_log, unedited.results, state, recorder.lies_in_data)
        fetched = [(self._fetched[id(b.content)], b) for b in monitor.context.batches]
        batches = finder.from_loaders([(number, batch) for (number, _), batch in fetched])
        if self._is_first_of_several:
            # What the script did to its first batch before the first model call is not in the log.
            is_as_fetched = all(_versions(b.content) == versions for (_, versions), b in fetched)
            return batches if is_as_fetched and finder.reads_only(batches) else []
        if batches:
            return batches
        batch = finder.from_tensors(lambda tensor: self._read.get(id(tensor)) is tensor)
        return [batch] if batch else []


def _versions(batch: Any) -> list[int]:
    return [names.version(tensor) for tensor in tensors_in(batch, any_object=True)]


def _within(file: str | None, folder: Path) -> str | None:
    is_inside = file and frames.is_user_file(file) and Path(file).is_relative_to(folder)
    return str(Path(file).relative_to(folder)) if file and is_inside else file
