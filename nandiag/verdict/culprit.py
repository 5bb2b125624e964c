"""The passes that settle which fault to report, and whether it is confirmed."""

from __future__ import annotations

from dataclasses import replace

from nandiag.diagnosis import Diagnosis, Event, Fault, redated, with_notes
from nandiag.verdict.evidence import Evidence, SecondRun

_ON_THE_CPU = "The device had no memory left, so the recorded step was run again on the CPU."
_UNSEEN = (
    "something that torch does not see, such as a write through NumPy, or a kernel that varies, "
    "took part."
)
_RECONSTRUCTED = (
    "The update was run again on reconstructed state: the entries that it had ruined were made "
    "finite, and the rest had already taken the step. So the checkpoint holds no weights."
)
_ACROSS_UPDATE = (
    "Work from before an update was run again on the updated weights, so the values shown may "
    "differ a little from the first run's."
)
_TRIAL_NOTES = {
    "other_op": f"Run again, the recorded step went wrong in another op: {_UNSEEN}",
    "finite": f"Run again, the recorded step stayed finite: {_UNSEEN}",
    "finite_with_other_numbers": "There it drew other random numbers, and stayed finite.",
    "too_large": "The step overwrote too much to be recorded, so it can't be replayed.",
    "no_device": "The device could not be read any more, so no checkpoint was written.",
}


def confirmed(fault: Fault, doubted: bool) -> Fault:
    """Mark a fault that a tape did again as confirmed, unless its origin was not proved."""
    return replace(fault, confirmed=not doubted)


def has_only_an_alarm(evidence: Evidence) -> bool:
    """Whether `watch` saw harm that the second run of the step can't account for."""
    second = evidence.second_run
    if second is None or second.alarm is None:
        return False
    went_astray = second.obstacle is not None and not second.raised
    return evidence.traced is None or went_astray


def from_the_alarm(diagnosis: Diagnosis, evidence: Evidence) -> Diagnosis:
    second = evidence.second_run
    assert second and second.alarm
    alarm, since = second.alarm, evidence.skipping_since
    fault = Fault(alarm.step if since is None else since, alarm.reached, None, None, alarm.names)
    if not second.was_made:
        return replace(diagnosis, fault=fault)
    if second.only_compiled is None:
        outcome = second.obstacle or "stayed finite"
        note = f"Run again, the step {outcome}, so `watch` could not pin the origin."
        return with_notes(replace(diagnosis, fault=fault), note)
    origin = replace(
        second.only_compiled,
        kind="nan" if alarm.has_nan else "inf",
        cause="only_when_compiled",
        why="Run again, this step fails under torch.compile and stays finite without it.",
        remedy="Try backend='aot_eager' to tell tracing from code generation, or leave the "
        "sensitive part out with torch.compiler.disable.",
    )
    first_nan = origin if alarm.has_nan else None
    return replace(diagnosis, fault=replace(fault, origin=origin, first_nan=first_nan))


def from_the_tracer(diagnosis: Diagnosis, evidence: Evidence) -> Diagnosis:
    assert evidence.traced
    return replace(diagnosis, fault=evidence.traced.fault)


def date_endless_skips(diagnosis: Diagnosis, evidence: Evidence) -> Diagnosis:
    """Date a run of skips at its first. The values are from its last, which no scale explains."""
    fault, first = diagnosis.fault, evidence.skipping_since
    assert fault and fault.origin
    if first is None:
        return diagnosis
    last = fault.step
    first_nan = fault.first_nan and redated(fault.first_nan, last, first)
    fault = replace(
        fault, step=first, origin=redated(fault.origin, last, first), first_nan=first_nan
    )
    if evidence.by_scaler.harm_since is None:
        note = (
            f"The script skipped every update from step {first} on, since its gradients were not "
            f"finite. The values shown are from step {last}."
        )
    else:
        note = (
            f"GradScaler skipped every update from step {first} until its scale fell below 1 at "
            f"step {last}. The values shown and the checkpoint are from step {last}."
        )
    return with_notes(replace(diagnosis, fault=fault), note)


def prefer_the_tape(diagnosis: Diagnosis, evidence: Evidence) -> Diagnosis:
    """Take the tape's fault over the tracer's, if it has one: it follows single elements."""
    assert evidence.traced and diagnosis.fault
    trial = evidence.traced.trial
    if trial is None:
        return diagnosis
    if trial.outcome == "no_device":
        return with_notes(diagnosis, _TRIAL_NOTES["no_device"])
    notes = [_ON_THE_CPU] if trial.on_cpu else []
    fault = confirmed(trial.fault, trial.doubted) if trial.fault else diagnosis.fault
    if trial.outcome == "failed":
        notes.append(f"The recorded step could not be run again: {trial.error}")
    elif trial.outcome != "same_harm":
        notes.append(_TRIAL_NOTES[trial.outcome])
    if evidence.traced.has_rivals and not fault.confirmed:
        notes.append("Several origins could explain the harm; the earliest is named.")
    if evidence.saving.gather_error is not None:
        notes.append(f"No checkpoint was written: {evidence.saving.gather_error}")
    return with_notes(replace(diagnosis, fault=fault), *notes)


def name_the_harm(diagnosis: Diagnosis, evidence: Evidence) -> Diagnosis:
    """Name what was harmed as the loop's check saw it, since a tape follows only a part."""
    assert evidence.traced and diagnosis.fault
    fault, harmed, error = diagnosis.fault, evidence.traced.harmed, evidence.error
    if harmed:
        fault = replace(fault, harmed=harmed.names, reached=harmed.reached)
    elif fault.reached == "crash":
        text = error.summary if error else "the script's own check, which ended it"
        fault = replace(fault, harmed=(text,))
    return replace(diagnosis, fault=fault)


def validate_second_run(diagnosis: Diagnosis, evidence: Evidence) -> Diagnosis:
    """Drop the culprit of `watch` if a step before the one that it ran again may be to blame."""
    fault, second = diagnosis.fault, evidence.second_run
    assert fault and fault.origin
    if second is None:
        return diagnosis
    older = _from_an_earlier_step(fault.origin, second)
    if second.crosses_update and older is None:
        fault = replace(fault, confirmed=False)  # It is not the very step that failed.
        diagnosis = with_notes(replace(diagnosis, fault=fault), _ACROSS_UPDATE)
    if second.reconstructed:
        fault = replace(fault, confirmed=False)  # It is not the very update that failed.
        diagnosis = with_notes(replace(diagnosis, fault=fault), _RECONSTRUCTED)
    if older is None:
        return diagnosis
    where = f" when {older.file}:{older.line} read it" if older.file else ""
    return with_notes(
        replace(diagnosis, fault=_without_origin(fault)),
        f"The value was already in {older.tensor or 'a tensor'}{where}. It was made before the "
        "recorded step, so `watch` could not pin its origin.",
    )


def doubt_a_late_start(diagnosis: Diagnosis, evidence: Evidence) -> Diagnosis:
    """Drop an origin that seems to arrive in the first step, if we began to look too late."""
    fault = diagnosis.fault
    assert fault
    arrived_in_first_step = not fault.step and fault.origin is not None and not fault.origin.op
    if not (evidence.started_late and arrived_in_first_step):
        return diagnosis
    note = "This process was followed only after its first backward pass, which made the value."
    return with_notes(replace(diagnosis, fault=_without_origin(fault)), note)


def _without_origin(fault: Fault) -> Fault:
    return replace(fault, origin=None, first_nan=None, confirmed=False, path=(), sample=None)


def _from_an_earlier_step(origin: Event, second: SecondRun) -> Event | None:
    """Where the step met a value that an earlier one may have computed."""
    if origin.op is not None:
        return second.doubtful_mask
    if second.is_between_ranks:
        return None
    copied_in = second.is_data and not second.is_state  # By this step, from a file or from NumPy.
    came_from_outside = copied_in or origin.tensor in second.came_nonfinite
    if origin.phase == "state" and came_from_outside:
        return None
    return None if origin.phase == "input" and second.is_data else origin
