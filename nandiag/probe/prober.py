"""The back end of `probe`: it watches the script, and before each update searches that step."""

from __future__ import annotations

import logging
import math
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from nandiag import frames, libraries
from nandiag.checks.harm_checker import HarmChecker
from nandiag.checks.incident import Alarm, Incident
from nandiag.checks.update import Update
from nandiag.compat import names, ranks
from nandiag.compat.hooks import calls
from nandiag.compat.modes import current_node
from nandiag.compat.tensors import unobserved
from nandiag.diagnosis import Margin, Probe
from nandiag.history.curves import HistoryRecorder
from nandiag.job.job import Job
from nandiag.loop.forward import ModelCalls
from nandiag.probe.batch_finder import BatchFinder
from nandiag.probe.edit import Edit, StepBatch
from nandiag.probe.feeding import EditFeeder
from nandiag.probe.search import Candidate, Results, StepSearch
from nandiag.probe.trial import Outcome, Trials
from nandiag.protocol import Search
from nandiag.rerun import dependencies
from nandiag.rerun.rewind import Rewind
from nandiag.rerun.second_run import Rerun
from nandiag.rerun.stand_ins import CannotBeCopied
from nandiag.source.flow import flow_from
from nandiag.source.loops import are_in_one_loop
from nandiag.tape.witness import Witness
from nandiag.tensors.containers import tensors_in
from nandiag.trace.tracer import Tracer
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
_TESTED_EARLY = "The script tests its first batch before any model is called. Run more steps."


class Prober(Watcher):
    """Tries edits of each step's batch, once the step itself has proved healthy."""

    logs_reads = True
    # Is given a traced run of an edited step, and says whether that did harm.
    confirm: Callable[[Watcher, Rerun, Witness], bool]

    def __init__(
        self,
        job: Job,
        harm_checker: HarmChecker,
        curves: HistoryRecorder,
        settings: Search,
        steps: int,
        progress: Callable[[float], None],
    ) -> None:
        """`progress` is told the share of the search that is done."""
        super().__init__(job, harm_checker, curves)
        self._settings, self._steps_wanted, self._progress = settings, steps, progress
        self._results = Results()
        self._steps: dict[int, None] = {}  # Those that were searched.
        self._obstacle: str | None = None
        # By optimizer: why its part of a step could not run again, or None once it could.
        self._failures: dict[int, str | None] = {}
        self._spent = 0.0
        self._searched_at = -1  # The count of updates, since L-BFGS calls its closure many times.
        self._fetches = 0
        self._fetched: dict[int, tuple[int, list[int]]] = {}  # By id: its number, and its versions.
        self._read: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def install(self, undo: ExitStack, model_calls: ModelCalls) -> None:
        super().install(undo, model_calls)
        calls.tap_transforms(undo, self.recorder)

    def evidence(self, folder: Path) -> Searched:
        """What has been tried. Paths are given from `folder` on."""
        results = self._results
        closest = [
            Margin(op.op, op.edge, distance, _within(op.file, folder), op.line)
            for op, distance in sorted(results.distances.items(), key=lambda item: item[1])
            if distance < _FAR
        ]
        unconfirmed = [origin for origin in results.origins if not origin.is_confirmed]
        # Twice the time that one trial of each kind would take, for the runs around those.
        needed = 2 * self._spent * (1 + len(results.untried) / max(len(results.tried), 1))
        probe = Probe(
            tuple(self._steps),
            tuple(results.fields),
            dict(results.trials),
            tuple(closest[:_MOST_MARGINS]),
            results.is_out_of_time,
            sum(len(origin.kinds) for origin in unconfirmed),
            tuple(dict.fromkeys(results.untried.values())),
            math.ceil(needed) if results.untried else None,
        )
        doubts = tuple(origin.doubt for origin in unconfirmed if origin.doubt)
        return Searched(
            probe, doubts, self._obstacle, next(filter(None, self._failures.values()), None)
        )

    def fetched(self, batch: Any) -> None:
        super().fetched(batch)
        self._fetched[id(batch)] = self._fetches, _versions(batch)
        self._fetches += 1

    def check_gradients(self, update: Update) -> Alarm | None:
        alarm = super().check_gradients(update)
        if alarm is None and self._searched_at != update.site.moment.updates:
            self._searched_at = update.site.moment.updates
            self._search_step(update)
        return alarm

    def backward(self, run: Callable[[], Any], roots: Sequence[Any]) -> Any:
        result = super().backward(run, roots)
        if not self._job.counter.has_optimizer and current_node() is None:
            logged = self.recorder.call_log.calls
            if logged and logged[-1].is_backward:
                self._search_step(None)
        return result

    def _search_step(self, update: Update | None) -> None:
        """Try edits of the step's batch, and have a tracer look at those that seem to do harm."""
        recorder = self.recorder
        if self._results.tried and self._spent >= self._settings.budget:
            self._results.is_out_of_time = True
            return
        if not recorder.call_log.has_backward:
            return
        began, part = time.monotonic(), id(update and update.optimizer.param_groups)
        try:
            with unobserved(autograd=True):
                recorder.call_log = dependencies.whole(recorder.call_log, needs_backward=False)
            with Rewind(self._job, recorder, goes_on=True) as rewind, rewind.running():
                candidates = self._candidates(rewind, began, part)
            self._spent += time.monotonic() - began
            for candidate in sorted(candidates, key=lambda own: not own.in_training):
                candidate.origin.is_confirmed |= self._does_harm(candidate, update)
        except CannotBeCopied as error:
            self._failures.setdefault(part, f"Step {self._step} could not be run again ({error}).")
        except Exception as error:
            self._job.notes.step_aside("A trial", error)
        log.debug("the search's latest obstacle: %s", self._obstacle)
        self._read.update((id(leaf), leaf) for leaf in recorder.call_log.leaves)

    def _why_no_search(self) -> str | None:
        if ranks.are_several():
            return "Several ranks can't try a step each on its own. Probe one, as with --nproc 1."
        if current_node() is not None or libraries.takes_gradients(self._job.registry.roots):
            return "The gradients are taken away during the backward pass, so it can't run again."
        first = self.recorder.call_log.calls[0].site.stack
        for read in self.recorder.reads.early if self._step == 0 else ():
            if are_in_one_loop(read, first) and flow_from(read).is_tested:
                return _TESTED_EARLY
        return None

    @property
    def _step(self) -> int:
        return self._job.counter.step(self._job.counter.now)

    def _candidates(self, rewind: Rewind, began: float, part: int) -> list[Candidate]:
        """Run the step's trials. If that can't be done, note why."""
        step, call_log = self._step, self.recorder.call_log
        if not call_log.calls or (obstacle := self._why_no_search()):
            self._obstacle = obstacle if call_log.calls else self._obstacle
            return []
        trials = Trials(self._job, call_log, rewind)
        unedited = trials.run(Edit(), thorough=True)
        if flaw := unedited.error or call_log.flaw:
            self._failures.setdefault(part, f"Step {step} could not be run again ({flaw}).")
            return []
        self._failures[part] = None
        if not unedited.nonfinite.isdisjoint(("loss", "gradient")):
            self._obstacle = f"Step {step} was not finite as it was."
            return []
        with unobserved(autograd=True):
            batches = self._batches(unedited)
        if not batches:
            missing = f"No batch was found in step {step}."
            self._obstacle = _FIRST_STEP if self._is_first_of_several else missing
            return []
        self._steps[step] = None
        search = StepSearch(trials, unedited, step, self._settings.bold, self._results)
        done, left = step - self._job.scaler_skips.total, self._settings.budget - self._spent
        share = left / min(max(self._steps_wanted - done, 1), _MOST_SHARES)

        def tick() -> None:
            used = (time.monotonic() - began) / max(share, math.ulp(1))
            self._progress((done + min(used, 1)) / self._steps_wanted)

        search.run(batches, began + share, began + left, tick)
        return search.candidates

    @property
    def _is_first_of_several(self) -> bool:
        return self._step == 0 and self._steps_wanted != 1

    def _batches(self, unedited: Outcome) -> list[StepBatch]:
        registry, recorder = self._job.registry, self.recorder
        state = {id(t.tensor) for t in registry.parameters() + registry.buffers()}
        finder = BatchFinder(recorder.call_log, unedited.results, state, recorder.data.holds)
        fetched = [(self._fetched[id(b.content)], b) for b in self._job.position.context.batches]
        batches = finder.from_loaders([(number, batch) for (number, _), batch in fetched])
        if self._is_first_of_several:
            # What the script did to its first batch before the first model call is not in the log.
            is_as_fetched = all(_versions(b.content) == versions for (_, versions), b in fetched)
            return batches if is_as_fetched and finder.reads_only(batches) else []
        if batches:
            return batches
        batch = finder.from_tensors(lambda tensor: self._read.get(id(tensor)) is tensor)
        return [batch] if batch else []

    def _does_harm(self, candidate: Candidate, update: Update | None) -> bool:
        """Run the edited step and its update under a tracer, as `run` would, and take it back."""
        if candidate.origin.is_confirmed:
            return True
        job, context = self._job, self._job.position.context
        # The rows of an edited batch are no longer those of the dataset.
        batches = deque(replace(batch, indices=None) for batch in context.batches)
        has_scaler = any(scaler.is_enabled() for scaler in job.registry.scalers)
        alarm, incident = Alarm([], before=None if has_scaler else update), Incident()
        with incident.cleanup:
            rerun = self.examiner.new_rerun(
                alarm, incident, True, replace(context, batches=batches)
            )
            feeder = EditFeeder(candidate.edit, job.device, rerun.calls.beneath)

            def ready(tracer: Tracer) -> None:
                feeder.replace_given_tensors()
                self.examiner.tell_known_origins(tracer)

            rerun.run_edited(feeder.make_call, ready)
            return self.confirm(self, rerun, self._witness(candidate))

    def _witness(self, candidate: Candidate) -> Witness:
        """The edit, in the form in which `replay --script` can give it to the script."""
        batch, edit = candidate.batch, candidate.edit
        work = (
            c for c in self.recorder.call_log.calls if c.has_state or c.is_backward or c.compiled
        )
        moment = next(work, self.recorder.call_log.calls[0]).site.moment
        when = edit.words, self._step, moment.updates, moment.backwards
        if batch.fetch is None:
            replaced = [[own.values, new] for own, new in edit.values.items()]
            return Witness(*when, edit.skipped_draws, replaced=replaced)
        values = {id(own.source): edit.values.get(own, own.values) for own in batch.fields}
        content = [values.get(id(tensor)) for tensor in batch.content]
        return Witness(*when, edit.skipped_draws, batch.fetch, content)


def _versions(batch: Any) -> list[int]:
    return [names.version(tensor) for tensor in tensors_in(batch, any_object=True)]


def _within(file: str | None, folder: Path) -> str | None:
    is_inside = file and frames.is_user_file(file) and Path(file).is_relative_to(folder)
    return str(Path(file).relative_to(folder)) if file and is_inside else file
