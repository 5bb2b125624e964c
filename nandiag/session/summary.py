"""What a session has to say besides the fault: what it checked, absorbed and could not tell."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from nandiag import trend, words
from nandiag.diagnosis import Absorbed, Checked, Diagnosis, Fault, Verdict
from nandiag.job import Job
from nandiag.observe.census import Layer
from nandiag.observe.supervisor import Supervisor
from nandiag.trace.events import Events
from nandiag.trace.tracer import Tracer


def summarise(job: Job, supervisor: Supervisor, fault: Fault | None, ops: int) -> Diagnosis:
    clock, census, skips = supervisor.clock, supervisor.census, supervisor.skips
    if not fault and not clock.now.updates:  # An optimizer that never stepped counts nothing.
        clock.has_optimizer = False
    models = [model for model in census.stateful if model.called] or census.stateful
    name = _namer(len(models) > 1)
    curves = supervisor.history.curves(name)
    if fault and curves.steps:
        fault = replace(fault, trend=trend.judge(curves, (fault.origin or fault).step))
    device = supervisor.device
    verdict, message = ("nonfinite", None) if fault else _without_fault(job, supervisor)
    notes = list(supervisor.notes)
    if not fault and skips.total:
        ending = " The run ended during such skips." if skips.since else ""
        total = skips.total + skips.applied
        notes.append(f"GradScaler skipped {skips.total} of {total} updates.{ending}")
    if not fault:
        notes += _tolerated(supervisor)
    return Diagnosis(
        verdict=verdict,
        command=job.command,
        steps_run=clock.step(clock.now) if fault and clock.has_optimizer else clock.completed,
        step_rule=clock.rule,
        device=str(device) if device else None,
        message=message,
        notes=tuple(notes),
        warnings=() if fault else supervisor.history.warnings(name),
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


def _without_fault(job: Job, supervisor: Supervisor) -> tuple[Verdict, str | None]:
    skips = supervisor.skips
    if not supervisor.clock.completed:
        return "inconclusive", "No step was observed: no model call, backward pass or update."
    if skips.total and not skips.applied:
        return (
            "inconclusive",
            "GradScaler skipped every update, so none was checked. Run more steps.",
        )
    wanted, _, index = (job.device or "").partition(":")
    for device in supervisor.devices if wanted else ():
        if device.type == wanted and (not index or device.index in (None, int(index))):
            break
    else:
        if wanted and supervisor.devices:
            ran = ", ".join(map(str, supervisor.devices))
            return "inconclusive", f"The script ran on {ran}, not on {job.device}."
    return "clean", None


def _tolerated(supervisor: Supervisor) -> list[str]:
    found = supervisor.judge.tolerated.values()
    names = [held.name for held, kind in found if kind == "nan" or held.role == "optimizer_state"]
    if not names:
        return []
    return [f"Non-finite values lay in {words.listing(names, 3)}, and reached nothing."]


def absorbed(tracer: Tracer, events: Events) -> tuple[Absorbed, ...]:
    counts: dict[tuple[object, ...], Absorbed] = {}
    for place in tracer.ledger.places.values():
        birth = place.first
        if birth.site.phase == "input" and birth.nature == "written":
            continue  # It is counted again, as data, if it comes in with a batch.
        event = events.at(birth.site)
        op = birth.op and (event.grad_fn or birth.op)
        where = (event.layer, event.file, event.line) if op else (None, None, None)
        before = counts.get((op, *where), Absorbed(op, 0, event.step, *where))
        counts[(op, *where)] = replace(before, count=before.count + place.count)
    return tuple(counts.values())
