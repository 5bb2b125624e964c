"""What a session has to say besides the fault: what it checked, absorbed and could not tell."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from nandiag import trend, words
from nandiag.diagnosis import Absorbed, Checked, Diagnosis, Fault, Verdict
from nandiag.loop.monitor import LoopMonitor
from nandiag.loop.registry import Layer
from nandiag.protocol import Job
from nandiag.trace.events import EventBuilder
from nandiag.trace.tracer import Tracer


def summarise(job: Job, monitor: LoopMonitor, fault: Fault | None, ops: int) -> Diagnosis:
    counter, registry, skips = monitor.counter, monitor.registry, monitor.skips
    if not fault and not counter.now.updates:  # An optimizer that never stepped counts nothing.
        counter.has_optimizer = False
    models = [model for model in registry.stateful if model.called] or registry.stateful
    name = _namer(len(models) > 1)
    curves = monitor.history.curves(name)
    if fault and curves.steps:
        fault = replace(fault, trend=trend.judge(curves, (fault.origin or fault).step))
    device = monitor.device
    verdict, message = ("nonfinite", None) if fault else _without_fault(job, monitor)
    notes = list(monitor.notes)
    if not fault and skips.total:
        ending = " The run ended during such skips." if skips.since else ""
        total = skips.total + skips.applied
        notes.append(f"GradScaler skipped {skips.total} of {total} updates.{ending}")
    if not fault:
        notes += _tolerated(monitor)
    return Diagnosis(
        verdict=verdict,
        command=job.command,
        steps_run=counter.step(counter.now)
        if fault and counter.has_optimizer
        else counter.completed,
        step_rule=counter.rule,
        device=str(device) if device else None,
        message=message,
        notes=tuple(notes),
        warnings=() if fault else monitor.history.warnings(name),
        fault=fault,
        checked=Checked(
            ops, sum(len(m.members) for m in models), sum(len(m.parameters) for m in models)
        ),
        models=tuple(model.name for model in models),
        history=curves if curves.steps else None,
    )


def _namer(several: bool) -> Callable[[Layer], str]:
    def name(layer: Layer) -> str:
        return ".".join(filter(None, (layer.model if several else "", layer.path))) or layer.model

    return name


def _without_fault(job: Job, monitor: LoopMonitor) -> tuple[Verdict, str | None]:
    skips = monitor.skips
    if not monitor.counter.completed:
        return "inconclusive", "No step was observed: no model call, backward pass or update."
    if skips.total and not skips.applied:
        return (
            "inconclusive",
            "GradScaler skipped every update, so none was checked. Run more steps.",
        )
    wanted, _, index = (job.device or "").partition(":")
    for device in monitor.devices if wanted else ():
        if device.type == wanted and (not index or device.index in (None, int(index))):
            break
    else:
        if wanted and monitor.devices:
            ran = ", ".join(map(str, monitor.devices))
            return "inconclusive", f"The script ran on {ran}, not on {job.device}."
    return "clean", None


def _tolerated(monitor: LoopMonitor) -> list[str]:
    found = monitor.harm_checker.tolerated.values()
    names = [
        tracked.name
        for tracked, kind in found
        if kind == "nan" or tracked.role == "optimizer_state"
    ]
    if not names:
        return []
    return [f"Non-finite values lay in {words.listing(names, 3)}, and reached nothing."]


def absorbed(tracer: Tracer, events: EventBuilder) -> tuple[Absorbed, ...]:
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
