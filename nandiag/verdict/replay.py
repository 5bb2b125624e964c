"""The verdict of a replay: whether the recorded fault came back."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal

from nandiag import words
from nandiag.diagnosis import (
    Checked,
    Diagnosis,
    Event,
    Fault,
    Replay,
    code_of,
    first_loss,
    framework_lead,
    with_framework_steps,
)
from nandiag.verdict import advice, cover_ups, cures
from nandiag.verdict.culprit import confirmed
from nandiag.verdict.evidence import Evidence, ScriptReplay, Tried

Match = Literal["reproduced", "different_fault", "not_reproduced"]

_SMALL = (
    "This is a small capture: only the origin was run again, on its stored operands. "
    "The rest of this report is as it was recorded."
)
_STAND_INS = (
    "It stayed finite here, but on reconstructed state, since the update had ruined the real one. "
    "Test the change with --script."
)


def compare(recorded: Event | None, found: Event | None, same_source: bool) -> Match:
    """Whether `found` is the recorded event. In an edited script, lines are compared by text."""

    def identity(event: Event) -> tuple[object, ...]:
        place = (event.file, event.line) if same_source else code_of(event)
        return event.step, event.phase, event.layer, event.grad_fn or event.op, event.op and place

    if found is None:
        return "not_reproduced"
    same = recorded is None or identity(recorded) == identity(found)
    return "reproduced" if same else "different_fault"


@dataclass(frozen=True)
class TapeReplay:
    """What came of running a stored tape."""

    recorded: Diagnosis
    dtype: str | None = None
    device: str | None = None
    notes: tuple[str, ...] = ()
    obstacle: str | None = None  # Why it could not run.
    ops: int = 0
    fault: Fault | None = None
    doubted: bool = False
    redrawn: bool = False  # It drew other random numbers than the recorded step.
    worked_when_recorded: bool = True
    is_small: bool = False  # It holds the culprit op alone.
    has_stand_ins: bool = False  # It is an update that `watch` made again on reconstructed state.
    tried: Tried | None = None


def of_tape(tape: TapeReplay) -> Diagnosis:
    recorded = tape.recorded
    assert recorded.fault
    replay = Replay("inconclusive", "tape", tape.dtype, None, recorded.fault.origin)
    diagnosis = Diagnosis(
        "inconclusive",
        command="replay",
        device=tape.device,
        notes=(_SMALL, *tape.notes) if tape.is_small else tape.notes,
        models=recorded.models,
        replay=replay,
    )
    if tape.obstacle:
        return replace(diagnosis, message=tape.obstacle)
    checked = Checked(tape.ops, ranks=recorded.checked.ranks)
    diagnosis = replace(diagnosis, steps_run=1, step_rule=recorded.step_rule, checked=checked)
    if tape.fault is None:
        if tape.redrawn:
            message = "It stayed finite here, but with other random numbers."
            return replace(diagnosis, message=message)
        if tape.has_stand_ins:
            return replace(diagnosis, message=_STAND_INS)
        if not tape.worked_when_recorded:
            message = "The tape did not reproduce it when it was recorded either."
            return replace(diagnosis, message=message)
        return replace(diagnosis, verdict="clean", replay=replace(replay, outcome="not_reproduced"))
    if tape.is_small:
        fault = replace(recorded.fault, confirmed=False)
        replay = replace(replay, outcome="reproduced")
        return replace(
            diagnosis, verdict="nonfinite", fault=fault, history=recorded.history, replay=replay
        )
    lead = framework_lead(recorded.fault.origin)
    doubted = tape.doubted or tape.has_stand_ins or not recorded.fault.confirmed
    fault = with_framework_steps(advice.for_libraries(confirmed(tape.fault, doubted)), [(0, lead)])
    outcome = compare(recorded.fault.origin, fault.origin, same_source=True)
    if recorded.fault.origin is None:  # `watch` could not find it, and the tape knows no more.
        fault = replace(fault, origin=None, first_nan=None, confirmed=False, path=())
    fault = replace(fault, edit=recorded.fault.edit)
    if outcome == "reproduced":
        fault = replace(fault, trend=recorded.fault.trend, suspects=recorded.fault.suspects)
        if (origin := recorded.fault.origin) and origin.cause == advice.UNINITIALISED:
            fault = replace(fault, origin=origin, first_nan=recorded.fault.first_nan)
        if fault.reached == "crash":
            fault = replace(fault, harmed=recorded.fault.harmed)
    replay = replace(replay, outcome=outcome)
    diagnosis = replace(
        diagnosis, verdict="nonfinite", fault=fault, history=recorded.history, replay=replay
    )
    return cures.with_tried(diagnosis, tape.tried)


def of_script(diagnosis: Diagnosis, evidence: Evidence) -> Diagnosis:
    """The pass for `replay --script`: clean counts only if the recorded step was really tried."""
    script = evidence.replay
    if script is None:
        return diagnosis
    matched = None if script.batch is None else script.batch == "same"
    replay = Replay("inconclusive", "script", None, matched, script.recorded)
    if diagnosis.fault:
        outcome, notes = _compare_script(script, diagnosis.fault.origin)
        replay = replace(replay, outcome=outcome)
        return replace(diagnosis, replay=replay, notes=(*notes, *diagnosis.notes))
    if diagnosis.verdict != "clean" and script.resumed_at is None:  # Then we stopped it at once.
        return replace(diagnosis, replay=replay)
    if message := _why_unedited(evidence) or _why_untried(script, diagnosis):
        return replace(diagnosis, verdict="inconclusive", message=message, replay=replay)
    warnings = (*cover_ups.warnings(script, diagnosis.history), *diagnosis.warnings)
    return replace(diagnosis, replay=replace(replay, outcome="not_reproduced"), warnings=warnings)


def _why_untried(script: ScriptReplay, diagnosis: Diagnosis) -> str | None:
    steps_run = diagnosis.steps_run
    if script.resumed_at is not None and script.recorded:
        return (
            f"The script resumed at its step {script.resumed_at}, past the recorded step "
            f"{script.recorded.framework_step}. Have it resume earlier, or use --skip-ahead."
        )
    if not script.restored or steps_run < script.last_step:
        return f"The script ended after {steps_run} steps, before step {script.last_step}."
    if script.skipped_ahead and script.batch != "same":
        return "The recorded batch could not be fed to a DataLoader. Drop --skip-ahead."
    is_same_state = script.seeded_alike and not (script.skipped_ahead and script.first_step)
    if not (script.has_recorded_weights or is_same_state):
        instead = "Drop --skip-ahead." if script.skipped_ahead else "Test it with `nandiag run`."
        return (
            "The checkpoint lacks the weights from before the update, and the script's own are "
            f"others, so the fix was not tested. {instead}"
        )
    return _why_another_batch(script) or _why_by_chance(script, first_loss(diagnosis.history))


def _why_unedited(evidence: Evidence) -> str | None:
    skipped_ahead = evidence.replay is not None and evidence.replay.skipped_ahead
    missed_the_edit = evidence.fed_edit is not None and not evidence.fed_edit.was_fed
    if skipped_ahead or not missed_the_edit:
        return None
    return (
        "The script did not come to the batch that was edited, so the fix was not tested. "
        "If the fix changes the data, run `nandiag probe` again."
    )


def _why_another_batch(script: ScriptReplay) -> str | None:
    if script.batch in (None, "same"):
        return None
    resuming = "" if script.started_alike else " If it resumes, have it start where that run did."
    if not script.seeded_alike:
        return (
            "The script is not seeded as the recorded run was, and drew another batch, so the "
            "fault may have stayed away by luck. Feed it the recorded one with --skip-ahead."
            + resuming
        )
    if script.is_setup_repaired and not script.is_unchanged:
        return None
    if not script.started_alike:
        return (
            "The script started from other weights than the recorded run and drew another batch, "
            "so the recorded step was not found. If it resumes, have it start where that run did, "
            "or feed it the recorded batch with --skip-ahead."
        )
    differs_without_a_fix = script.batch == "in_its_place" and script.is_unchanged
    if script.batch == "other" or differs_without_a_fix:
        return (
            "The script did not meet the recorded batch at that step, so the fix was not tested. "
            "Feed it that batch with --skip-ahead. If the fix leaves it out, use `nandiag run`."
        )
    return None


def _why_by_chance(script: ScriptReplay, loss: float | None) -> str | None:
    """Why the step may have stayed finite without a fix, or None."""
    instead = "Drop --skip-ahead." if script.skipped_ahead else "Test the fix with `nandiag run`."
    if script.has_other_draws:
        return (
            "The model draws from a random generator of its own, which was not where it was in "
            f"the recorded run, so the fault may have stayed away by luck. {instead}"
        )
    if script.schedule:
        return (
            f"The numbers in `{script.schedule}` change from step to step, and --skip-ahead does "
            f"not restore them, so this was not the recorded step. {instead}"
        )
    if not script.is_unchanged:
        return None
    unchanged = "The script and its arguments are as they were"
    if script.skipped_ahead:
        return f"{unchanged}, so the fault may depend on a counter that was not restored. {instead}"
    has_other_loss = (
        loss and script.first_loss and not math.isclose(loss, script.first_loss, rel_tol=1e-3)
    )
    if has_other_loss:
        return f"{unchanged}, but its first loss is not, so its randomness may differ. {instead}"
    return None


def _compare_script(script: ScriptReplay, found: Event | None) -> tuple[Match, list[str]]:
    """Compare with the recorded fault, and note the fixes that the restoring may have undone."""
    recorded = script.recorded
    both_in_data = recorded and found and recorded.phase == found.phase == "input"
    if script.skipped_ahead and both_in_data:
        note = "The recorded batch was fed as is. Test a fix in loading without --skip-ahead."
        return "reproduced", [note]
    outcome = compare(recorded, found, same_source=False)
    may_hide_an_edit = script.replaced and script.seeded_alike and not script.skipped_ahead
    if outcome != "reproduced" or not may_hide_an_edit:
        return outcome, []
    return outcome, [
        f"The recorded values replaced the script's own in {words.listing(script.replaced, 3)}. "
        "A fix in how they start or grow can only be tested with `run`."
    ]
