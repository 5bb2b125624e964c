"""Gather the evidence that every run has: how far it came, and what was looked at."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from nandiag.checks.incident import Incident
from nandiag.compat.tensors import unobserved
from nandiag.diagnosis import Absorbed, Checked
from nandiag.job.job import Job
from nandiag.loop.monitor import LoopMonitor
from nandiag.models.registry import Layer
from nandiag.trace.events import EventBuilder
from nandiag.trace.tracer import Tracer
from nandiag.verdict import suspects
from nandiag.verdict.evidence import Progress, Skipped

_STEPS_HIGH = 8


def progress_of(
    monitor: LoopMonitor, ops: int, ranks: int, absorbed: tuple[Absorbed, ...], skipped: int
) -> Progress:
    job, history = monitor.job, monitor.history
    counter, stateful = job.counter, job.registry.stateful
    with unobserved():
        job.queue.read()
    used = {own.name for model in stateful if model.called for own in (model, *model.lenders)}
    models = [model for model in stateful if model.name in used] or stateful
    name = _namer(len(models) > 1)
    curves = history.curves.draw(name)
    layers = sum(len(model.members) for model in models)
    parameters = sum(len(model.parameters) for model in models)
    return Progress(
        steps_completed=counter.completed,
        steps_before_fault=counter.step(counter.now)
        if counter.has_optimizer
        else counter.completed,
        step_rule=counter.rule,
        device=str(job.device) if job.device else None,
        devices=tuple(map(str, job.devices)),
        models=tuple(model.name for model in models),
        checked=Checked(ops, layers, parameters, ranks=ranks),
        history=curves if curves.steps else None,
        notes=tuple(job.notes.notes),
        warnings=tuple(job.notes.warnings.values()),
        near_overflow=(*history.curves.hidden_overflows(name), *history.curves.warnings(name)),
        absorbed=absorbed,
        tolerated=tuple(
            tracked.name
            for tracked, kind in monitor.checks.harm_checker.tolerated.values()
            if kind == "nan" or tracked.role == "optimizer_state"
        ),
        ignored=tuple(sorted(job.ignore.used)),
        unobserved=dict(job.notes.unobserved),
        skipped_updates=skipped,
        framework_leads=tuple(history.framework_steps.leads),
        never_initialised=dict(monitor.checks.came_unwritten),
        older_models=frozenset(job.registry.older_models()),
        changes=history.changes.changes(),
        stage_began=history.changes.stage_began(),
        configured_rates=history.changes.configured_rates,
        rates=history.curves.rates(curves.steps),
    )


def divergence_of(monitor: LoopMonitor) -> str | None:
    """The warning to give while the script runs, if it has diverged.

    The curves are drawn after 8, 16, 32 and so on steps in a row far above the run's best level.
    """
    curves = monitor.history.curves
    steps = max(curves.loss.steps_high, curves.gradient_norm.steps_high)
    if steps < _STEPS_HIGH or steps.bit_count() != 1:
        return None
    return suspects.divergence_warning(progress_of(monitor, 0, 1, (), 0))


def skipped_by(job: Job, incident: Incident, *, scaler: bool) -> Skipped:
    """What GradScaler skipped, or else the script."""
    skips = job.scaler_skips if scaler else job.script_skips
    skipping, step = incident.skipping, job.counter.step
    return Skipped(
        skips.total,
        skips.applied,
        skips.is_skipping,
        first_step=step(skips.first) if skips.first else None,
        harm_since=step(skipping.since) if skipping and skipping.by_scaler == scaler else None,
    )


def absorbed_by(tracer: Tracer, events: EventBuilder) -> tuple[Absorbed, ...]:
    """The NaNs that were made and reached nothing, counted by the line that made them."""
    counts: dict[tuple[object, ...], Absorbed] = {}
    for place in tracer.tracker.places.values():
        origin = place.first
        if origin.site.phase == "input" and origin.nature == "written":
            continue  # It is counted again, as data, if it comes in with a batch.
        event = events.at(origin.site)
        op = origin.op and (event.grad_fn or origin.op)
        where = (event.layer, event.file, event.line) if op else (None, None, None)
        before = counts.get((op, *where), Absorbed(op, 0, event.step, *where))
        counts[(op, *where)] = replace(before, count=before.count + place.count)
    return tuple(counts.values())


def _namer(several: bool) -> Callable[[Layer], str]:
    def name(layer: Layer) -> str:
        return ".".join(filter(None, (layer.model if several else "", layer.path))) or layer.model

    return name
