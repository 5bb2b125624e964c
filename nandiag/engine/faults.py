"""Gather the evidence of a fault: the tracer's answer, a trial of its tape, and the state."""

from __future__ import annotations

import functools
import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from nandiag.causes.summary import total
from nandiag.checks.harm_checker import Harm
from nandiag.checks.incident import Incident
from nandiag.compat.tensors import unobserved
from nandiag.debugging import swallowing
from nandiag.diagnosis import Fault
from nandiag.engine.snapshots import SnapshotBuilder
from nandiag.experiments.bench import Subject, Terms
from nandiag.experiments.conduct import conduct
from nandiag.job.counter import StepCounter
from nandiag.job.job import Job
from nandiag.loop.monitor import LoopMonitor
from nandiag.models.registry import StateTensor, floats_of
from nandiag.protocol import RECEIVED
from nandiag.suspects.leaves import StateFacts
from nandiag.suspects.search import search
from nandiag.suspects.values import Values
from nandiag.tape.investigate import Findings, investigate_anywhere
from nandiag.tape.ops import Check, Op, Tape
from nandiag.tape.provenance import culprit
from nandiag.tape.snapshot import Snapshot
from nandiag.trace import cutting
from nandiag.trace.events import EventBuilder
from nandiag.trace.record import LiveCheck, LiveOrigin, StorageInfo
from nandiag.trace.tracer import Tracer
from nandiag.verdict.evidence import Growth, Harmed, SecondRun, TapeTrial, Traced, Tried, Upstream
from nandiag.watch.watcher import Watcher

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Capture:
    """A traced fault, with what its checkpoint is made of."""

    traced: Traced
    tape: Tape | None = None
    snapshot: Snapshot | None = None
    snapshot_error: str | None = None


def events_of(job: Job, tracer: Tracer | None, folder: Path, rank: int) -> EventBuilder:
    """What turns the tracer's origins into events. It knows which storages are state."""
    state: dict[StorageInfo, StateTensor] = {}
    with unobserved():
        for tracked in job.registry.everything() if tracer else ():
            assert tracer
            state |= {ref.storage: tracked for ref, _ in tracer.storages.parts([tracked.tensor])}
    return EventBuilder(job.counter, folder, rank, state, job.carried)


def is_past_limit(counter: StepCounter, incident: Incident, limit: int | None) -> bool:
    """Whether the harm is to a loss past the last step.

    With several optimizers, only an update shows that its work was one step too many.
    """
    harm = next(iter(incident.harms), None)
    if harm is None or limit is None:
        return False
    is_training_loss = harm.reached == "loss" and harm.in_training
    return is_training_loss and counter.step(harm.site.moment) >= limit


def checks_to_explain(
    checks: list[LiveCheck], sent: list[LiveCheck], cut_short: bool
) -> tuple[list[LiveCheck], bool]:
    """The checks to cut a tape for. A value that went through a collective is followed to there.

    Also returns whether the value was only sent, and did no harm on this rank.
    """
    sent = [check for check in sent if check.site.phase == "backward"] or sent[-1:]
    if not checks:
        return (sent, True) if sent and cut_short else ([], False)
    origins = {provenance.origin for provenance in checks[0].provenances}
    received = all(origin.nature == "received" for origin in origins)
    came_back = checks[0].reached == "gradient" and any(
        provenance.origin in origins for check in sent for provenance in check.provenances
    )
    went_through_a_collective = sent and (received or came_back)
    return sent if went_through_a_collective else checks, False


def trace(
    counter: StepCounter,
    incident: Incident,
    checks: list[LiveCheck],
    only_sent: bool,
    events: EventBuilder,
) -> Traced:
    """The answer that was worked out while the script ran. It needs no tensor."""
    step = counter.step(checks[0].site.moment)
    provenance = culprit([check.provenances for check in checks])
    assert provenance is not None
    origin, first_nan = events.of_provenance(provenance, step)
    if provenance.origin.nature == "received":
        origin = replace(origin, cause=RECEIVED, why="It came from another rank.", remedy=None)
    names = tuple(dict.fromkeys(name for name, _ in checks[0].tensors))
    harms, writer = incident.harms, next((ref.storage.site for _, ref in checks[0].tensors), None)
    written_at = events.at(writer) if writer and not writer.optimizer else None
    return Traced(
        Fault(step, checks[0].reached, origin, first_nan, names),
        has_rivals=len({p.origin for p in checks[0].provenances if not p.intended}) > 1,
        harmed=replace(_harmed(counter, harms[0]), written_at=written_at) if harms else None,
        only_sent=only_sent,
    )


def _harmed(counter: StepCounter, harm: Harm) -> Harmed:
    return Harmed(counter.step(harm.site.moment), harm.reached, harm.names, harm.has_nan)


class Capturer:
    """Cuts a fault's tape, tries it, and gathers the state that the step started from."""

    def __init__(
        self,
        monitor: LoopMonitor,
        incident: Incident,
        tracer: Tracer,
        events: EventBuilder,
        may_free_memory: bool,
    ) -> None:
        """`may_free_memory`: none of the script runs again, so its activations can go."""
        self._monitor, self._incident, self._events = monitor, incident, events
        self._constants = tracer.recorder.constants
        self._segments, self._exports = tracer.op_buffer.segments, cutting.Exports()
        self._builder = SnapshotBuilder(monitor, incident, tracer, self._exports)
        self._free_memory = self._builder.free_activations if may_free_memory else None

    def capture(
        self, traced: Traced, checks: list[LiveCheck], with_state: bool, terms: Terms | None
    ) -> Capture:
        """Without `terms`, no experiment is made."""
        fault = traced.fault
        assert fault.origin
        if fault.origin.cause == RECEIVED:
            return Capture(traced)
        tape, trial, findings = self._try_tape(fault, checks)
        upstream = self._upstream(tape, findings) if tape and findings else None
        tried = None
        if tape and terms and not trial.on_cpu:
            if findings:
                tried = experiment_on(tape, findings, terms)
            elif trial.outcome == "finite":
                tried = self._repeat(tape, fault, checks, terms)
        traced = replace(traced, trial=trial, upstream=upstream, tried=tried)
        if not with_state:
            return Capture(traced, tape)
        origin = (trial.fault or fault).origin
        assert origin
        first_step = fault.step if self._incident.skipping else origin.step
        try:
            with unobserved():
                return Capture(traced, tape, self._builder.snapshot(first_step, fault.step))
        except Exception as error:
            log.debug("the state could not be gathered", exc_info=True)
            return Capture(traced, snapshot_error=_first_line(error))

    def _repeat(
        self, tape: Tape, fault: Fault, checks: list[LiveCheck], terms: Terms
    ) -> Tried | None:
        """Experiment on the op that made or held the value, which its tape did not make again."""
        provenance = culprit([check.provenances for check in checks])
        assert provenance and fault.origin
        origin = provenance.origin
        serial = origin.ref.storage.written_by if origin.ref else origin.serial
        entry = cutting.entry_of(self._segments, checks, serial)
        if entry is None:
            return None
        values = Values(tape, None)
        entry = entry if origin.op else _last_checked(values, entry)
        op = values.op(entry)
        # Outside a layer, a script may well fill a tensor of torch's with its data.
        if origin.op is None and op.site.layer is None:
            return None
        tried = conduct(Subject(tape, entry, fault.origin, recurred=False), terms)
        _mark_unwritten(tape, op, tried)
        writer = None if origin.op else replace(op.site, op=op.name)
        return tried and replace(tried, writer=writer)

    def _upstream(self, tape: Tape, findings: Findings) -> Upstream | None:
        if findings.entry is None:
            return None
        history = self._monitor.history.curves.draw(lambda layer: layer.path)
        setup = functools.partial(self._constants.tape_of, events=self._events)
        with swallowing(log, "the search for suspects"):  # The device may have no memory for it.
            facts, growth = _compare_with_the_start(self._monitor)
            found = search(tape, findings, facts, history, setup)
            return found and replace(found, growth=growth)
        return None

    def _try_tape(
        self, fault: Fault, checks: list[LiveCheck]
    ) -> tuple[Tape | None, TapeTrial, Findings | None]:
        """Cut the tape and run it. There are findings only if it did the harm again."""
        tape = None
        try:
            tape = self._cut(fault, checks)
            findings = investigate_anywhere(tape, self._free_memory)
        except cutting.LostLeaf:
            return None, TapeTrial("too_large"), None
        except Exception as error:  # Such as no memory left. The answer in hand must not be lost.
            log.debug("the tape could not be tried", exc_info=True)
            return tape, TapeTrial("failed", error=_first_line(error)), None
        on_cpu, entry = findings.moved_to_cpu, findings.entry
        if entry is not None and cutting.is_innocent(self._segments, checks, entry):
            # Its replay would name that op.
            return None, TapeTrial("other_op", on_cpu=on_cpu), None
        if findings.fault:
            trial = TapeTrial("same_harm", findings.fault, findings.doubted, on_cpu)
            return replace(tape, reproduced=True), trial, findings
        if findings.redrawn:
            return tape, TapeTrial("finite_with_other_numbers", on_cpu=on_cpu), None
        return tape, TapeTrial("finite", on_cpu=on_cpu), None

    def _cut(self, fault: Fault, checks: list[LiveCheck]) -> Tape:
        assert fault.origin
        builder, skipping = self._builder, self._incident.skipping
        with unobserved():
            tape = cutting.cut(
                self._segments, checks, self._events, self._exports, builder.sample_of
            )
            batch = builder.batch_facts(fault.origin.step)
        if skipping:
            tape.redate(fault.step, self._monitor.job.counter.step(skipping.since))
        return replace(tape, scale_collapsed=bool(skipping and skipping.by_scaler), **batch)


def experiment_on(
    tape: Tape, findings: Findings, terms: Terms, device: torch.device | None = None
) -> Tried | None:
    """Make the experiments on a fault that the tape has done again, if an op on it is to blame."""
    fault, entry = findings.fault, findings.entry
    if fault is None or fault.origin is None or entry is None:
        return None
    tried = conduct(Subject(tape, entry, fault.origin, fault.first_nan, device=device), terms)
    _mark_unwritten(tape, tape.entries[entry], tried)
    return tried


def _last_checked(values: Values, entry: int) -> int:
    """The op that computed what this one holds. One that only moves values is not checked."""
    return next((own for own in values.ancestors(entry) if not values.op(own).traits.moves), entry)


def _mark_unwritten(tape: Tape, culprit: Op | Check, tried: Tried | None) -> None:
    """Have a replay find NaN in the memory that the culprit leaves unwritten."""
    is_unwritten = tried and tried.blame and tried.blame.kind == "memory"
    if not (is_unwritten and isinstance(culprit, Op)):
        return
    culprit.garbage = tape.reproduced = True
    for op in () if culprit.traits.blank else tape.entries:  # Its kernel does so in every call.
        if isinstance(op, Op) and op.name == culprit.name:
            op.garbage = True


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def second_run_of(
    counter: StepCounter, incident: Incident, watcher: Watcher | None, events: EventBuilder
) -> SecondRun | None:
    """What `watch` knows of its second run. Without one, any alarm that nobody could examine."""
    alarm = _harmed(counter, incident.seen) if incident.seen else None
    rerun = watcher.examiner.rerun if watcher else None
    if watcher is None or rerun is None:
        return SecondRun(alarm, was_made=False) if alarm and not incident.checks else None
    second = SecondRun(
        alarm,
        obstacle=rerun.obstacle,
        raised=rerun.error is not None,
        only_compiled=events.at(rerun.only_compiled) if rerun.only_compiled else None,
        compiler=rerun.compiler,
        stayed_finite=not (
            rerun.has_ruling or rerun.obstacle or rerun.reconstructed or rerun.crosses_update
        ),
        crosses_update=rerun.crosses_update,
        reconstructed=rerun.reconstructed,
        came_nonfinite=frozenset(tracked.name for tracked, *_ in watcher.writes.came_nonfinite),
    )
    provenance = culprit([check.provenances for check in incident.checks])
    if provenance is None:  # A value that was only sent, if any.
        return replace(second, is_between_ranks=True)
    origin, mask = provenance.origin, provenance.mask and provenance.mask.origin
    return replace(
        second,
        is_between_ranks=origin.nature == "received",
        is_data=_is_data(origin, watcher),
        is_state=origin.ref is not None and events.is_state(origin.ref.storage),
        doubtful_mask=events.of(mask) if mask and _may_be_no_mask(mask, watcher, events) else None,
    )


def _is_data(origin: LiveOrigin, watcher: Watcher) -> bool:
    if origin.ref is None:
        return False
    storage = origin.found_in.storage.untyped()
    known = storage is not None and watcher.recorder.data.holds_storage(storage)
    return known or origin.found_in.storage.nature == "given"


def _may_be_no_mask(origin: LiveOrigin, watcher: Watcher, events: EventBuilder) -> bool:
    """Whether a tensor of nothing but Inf, taken for a constant, may be a kept result."""
    is_known = origin.op or _is_data(origin, watcher) or events.is_state(origin.found_in.storage)
    if is_known:
        return False
    storage = origin.found_in.storage.untyped()
    with unobserved():
        return storage is not None and bool(origin.found_in.on(storage).isinf().all())


def _compare_with_the_start(monitor: LoopMonitor) -> tuple[StateFacts, Growth | None]:
    """Compare the weights and buffers with what they were at the first step.

    There is no growth to tell if a weight is ruined.
    """
    registry = monitor.job.registry
    with unobserved():
        state = floats_of(registry.parameters() + registry.buffers())
        reading = monitor.job.queue.norms([tensor for _, tensor in state])
        monitor.job.queue.read()
    never_initialised, constant, grown = {}, set(), []
    for (tracked, tensor), now in zip(state, reading.values):
        first = monitor.checks.harm_checker.first_norm(tracked)
        if first is None:
            continue
        # One that has changed may have been loaded since. One that is ruined has no norm to go by.
        is_as_it_came = math.isclose(first, now, rel_tol=0.01) or not math.isfinite(now)
        if tracked.name in monitor.checks.came_unwritten and is_as_it_came:
            never_initialised[tracked.name] = tracked.role
        if tracked.role == "buffer" and first == now:
            constant.add(tracked.name)
        is_weight_matrix = tensor.requires_grad and tensor.dim() > 1
        if is_weight_matrix and 0 < first < math.inf:
            if now == math.inf:  # The squares of huge weights overflow.
                with unobserved():
                    now = math.sqrt(total(tensor, 2))
            grown.append(Growth(registry.label(tracked), first, now))
    facts = StateFacts(never_initialised, frozenset(constant))
    if not all(math.isfinite(growth.now) for growth in grown):
        return facts, None
    return facts, max(grown, key=lambda growth: growth.factor, default=None)
