"""The verdict of one process that ran a script: pure passes over the evidence, in a fixed order."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace

from nandiag import trend, words
from nandiag.diagnosis import Diagnosis, with_framework_steps, with_notes
from nandiag.verdict import advice, culprit, cures, probe, replay, suspects
from nandiag.verdict.evidence import Evidence, Skipped

log = logging.getLogger(__name__)

Pass = Callable[[Diagnosis, Evidence], Diagnosis]

_OVERWRITTEN = (
    "Some weights or optimizer state were already overwritten or replaced, so the checkpoint "
    "does not have them as the step began."
)
_NO_CULPRIT = "No checkpoint was written: no single op shows this fault. Use --capture full."


def decide(evidence: Evidence) -> Diagnosis:
    """Make the diagnosis. The same evidence always gives the same one."""
    progress = evidence.progress
    diagnosis = Diagnosis(
        "clean",
        command=evidence.command,
        step_rule=progress.step_rule,
        device=progress.device,
        substitutions=evidence.substitutions,
        checked=progress.checked,
        models=progress.models,
        history=progress.history,
        skipped_updates=progress.skipped_updates,
    )
    for apply in _passes(evidence):
        before, diagnosis = diagnosis, apply(diagnosis, evidence)
        if diagnosis != before:
            log.debug("%s: %s", apply.__name__, _brief(diagnosis))
    return diagnosis


def _passes(evidence: Evidence) -> list[Pass]:
    if culprit.has_only_an_alarm(evidence):
        found: list[Pass] = [culprit.from_the_alarm, _with_fault, cures.add_experiments]
    elif evidence.traced:
        found = [
            culprit.from_the_tracer,
            culprit.date_endless_skips,
            culprit.prefer_the_tape,
            culprit.name_the_harm,
            culprit.validate_second_run,
            culprit.doubt_a_late_start,
            _with_fault,
            cures.add_experiments,
        ]
    else:
        found = [_without_fault, _doubt_clean]
    return [
        *found,
        _note_ignored,
        _blame_the_script,
        probe.of_search,
        probe.name_the_edit,
        replay.of_script,
        _excuse_the_script,
        _note_saving,
        _name_the_unobserved,
    ]


def _brief(diagnosis: Diagnosis) -> str:
    fault = diagnosis.fault
    if fault is None:
        return diagnosis.verdict
    origin = fault.origin
    where = f"{origin.op or origin.phase} at step {origin.step}" if origin else "unknown"
    return f"origin {where}, {'confirmed' if fault.confirmed else 'not confirmed'}"


def _with_fault(diagnosis: Diagnosis, evidence: Evidence) -> Diagnosis:
    fault, progress = diagnosis.fault, evidence.progress.of_last_stage()
    assert fault
    fault = advice.for_uninitialised(advice.for_libraries(fault), progress.never_initialised)
    fault = advice.for_older_models(fault, progress.older_models)
    if progress.history:
        step = (fault.origin or fault).step
        fault = replace(fault, trend=trend.judge(progress.history, step, progress.rates))
    upstream = evidence.traced.upstream if evidence.traced and fault.origin else None
    lies_outside_the_weights = upstream and not upstream.is_from_weights
    if fault.trend and lies_outside_the_weights:
        fault = replace(fault, trend=replace(fault.trend, remedy=None))
    fault = replace(fault, suspects=suspects.rank(fault, progress, upstream))
    fault = advice.for_leaked_gradients(fault, evidence.traced.harmed if evidence.traced else None)
    fault = with_framework_steps(fault, progress.framework_leads)
    steps = progress.steps_before_fault
    return with_notes(
        replace(diagnosis, verdict="nonfinite", fault=fault, steps_run=steps), *progress.notes
    )


def _without_fault(diagnosis: Diagnosis, evidence: Evidence) -> Diagnosis:
    progress, by_scaler, by_script = evidence.progress, evidence.by_scaler, evidence.by_script
    notes, warnings = list(progress.notes), list(progress.warnings)
    # A replay's curves are in part the script's own, and in part those of the restored state.
    text = None if evidence.replay else progress.divergence or suspects.divergence_warning(progress)
    if text:
        warnings.insert(0, text)
    if by_scaler.count:
        notes.append(f"GradScaler skipped {_share(by_scaler)}.{_ending(by_scaler)}")
    if by_script.count:
        warnings.append(
            f"The script skipped {_share(by_script)}, since their gradients were not finite "
            f"(first at step {by_script.first_step}).{_ending(by_script)}"
        )
    if progress.tolerated:
        names = words.listing(progress.tolerated, 3)
        notes.append(f"Non-finite values lay in {names}, and reached nothing.")
    diagnosis = replace(
        diagnosis,
        steps_run=progress.steps_completed,
        warnings=(*warnings, *progress.near_overflow),
        absorbed=progress.absorbed,
    )
    return with_notes(diagnosis, *notes)


def _share(skipped: Skipped) -> str:
    return f"{skipped.count} of {skipped.count + skipped.applied} updates"


def _ending(skipped: Skipped) -> str:
    return " The run ended during such skips." if skipped.is_skipping else ""


def _doubt_clean(diagnosis: Diagnosis, evidence: Evidence) -> Diagnosis:
    """Turn clean into inconclusive unless we looked at what the user asked about."""
    devices, wanted = evidence.progress.devices, evidence.wanted_device
    ran_elsewhere = wanted and devices and not any(_is_same_device(own, wanted) for own in devices)
    if what := next(iter(evidence.progress.unobserved), None):
        message = f"{what} could not be observed, so harm may have gone unseen."
    elif not evidence.progress.steps_completed:
        message = "No step was observed: no model call, backward pass or update."
    elif evidence.by_scaler.count and not evidence.by_scaler.applied:
        message = "GradScaler skipped every update, so none was checked. Run more steps."
    elif evidence.by_script.count and not evidence.by_script.applied:
        message = "The script skipped every update, so none was checked. Run more steps."
    elif ran_elsewhere:
        message = f"The script ran on {', '.join(devices)}, not on {wanted}."
    else:
        return diagnosis
    return replace(diagnosis, verdict="inconclusive", message=message)


def _is_same_device(one: str, other: str) -> bool:
    """Whether two names can mean one device. One without an index stands for any of its type."""
    (kind, _, index), (other_kind, _, other_index) = one.partition(":"), other.partition(":")
    return kind == other_kind and (index == other_index or "" in (index, other_index))


def _note_ignored(diagnosis: Diagnosis, evidence: Evidence) -> Diagnosis:
    if ignored := ", ".join(evidence.progress.ignored):
        return with_notes(diagnosis, f"Non-finite values were ignored as configured: {ignored}.")
    return diagnosis


def _blame_the_script(diagnosis: Diagnosis, evidence: Evidence) -> Diagnosis:
    """Blame the script for an error that no fault explains. What it only sent explains nothing."""
    error = evidence.error
    only_sent = evidence.traced is not None and evidence.traced.only_sent
    is_explained = diagnosis.fault and not only_sent
    if error is None or is_explained:
        return diagnosis
    if error.is_interrupt:
        return replace(diagnosis, verdict="interrupted", message="Ctrl-C.")
    diagnosis = replace(diagnosis, verdict="script_error", message=error.description)
    nan = error.live_nan
    if nan is None:
        return diagnosis
    source = nan.grad_fn or nan.op or "the data"
    place = f" at {nan.file}:{nan.line}" if nan.file else ""
    warning = f"The step held a NaN from {source}{place}, which may have caused the error."
    return replace(diagnosis, warnings=(warning, *diagnosis.warnings), absorbed=())


def _excuse_the_script(diagnosis: Diagnosis, evidence: Evidence) -> Diagnosis:
    """Make it inconclusive if the script failed only because `--device` could not move it."""
    obstacle = evidence.error and evidence.error.obstacle
    if obstacle and diagnosis.verdict == "script_error":
        return replace(diagnosis, verdict="inconclusive", message=obstacle)
    return diagnosis


def _note_saving(diagnosis: Diagnosis, evidence: Evidence) -> Diagnosis:
    saving = evidence.saving
    if saving.overwritten:
        diagnosis = with_notes(diagnosis, _OVERWRITTEN)
    if saving.has_no_culprit:
        diagnosis = with_notes(diagnosis, _NO_CULPRIT)
    if saving.write_error:
        note = f"The checkpoint could not be written: {saving.write_error}."
        return replace(diagnosis, notes=(note, *diagnosis.notes))
    return diagnosis


def _name_the_unobserved(diagnosis: Diagnosis, evidence: Evidence) -> Diagnosis:
    """Put what was not checked before every other note."""
    unobserved = tuple(evidence.progress.unobserved.values())
    return replace(diagnosis, unobserved=unobserved, notes=(*unobserved, *diagnosis.notes))


def died_before_torch(description: str) -> Diagnosis:
    return Diagnosis("script_error", message=description)
