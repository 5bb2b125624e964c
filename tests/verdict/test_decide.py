"""From plain evidence to the verdict, with no script and no tensor."""

from dataclasses import replace

import pytest

from nandiag.diagnosis import Event, Fault
from nandiag.verdict.evidence import (
    Evidence,
    Harmed,
    Progress,
    Saving,
    ScriptError,
    SecondRun,
    Skipped,
    TapeTrial,
    Traced,
)
from nandiag.verdict.run import decide

LOG = Event(step=7, phase="forward", kind="nan", op="aten.log.default")
SQRT = replace(LOG, op="aten.sqrt.default")
LIVE, TAPED = Fault(7, "loss", LOG, LOG), Fault(7, "loss", SQRT, SQRT)
LOSS = Harmed(7, "loss", ("the loss",))
RAN = Evidence(progress=Progress(steps_completed=7, steps_before_fault=7, devices=("cpu",)))
FAULTY = replace(RAN, traced=Traced(LIVE, harmed=LOSS))
ERROR = ScriptError("KeyError: 2", "KeyError: 2 (train.py:9)")


def with_trial(trial, **more):
    return replace(RAN, traced=Traced(LIVE, harmed=LOSS, trial=trial, **more))


@pytest.mark.parametrize(
    ("evidence", "verdict"),
    [
        (RAN, "clean"),
        (Evidence(), "inconclusive"),
        (replace(RAN, by_scaler=Skipped(count=7)), "inconclusive"),
        (replace(RAN, by_scaler=Skipped(count=6, applied=1)), "clean"),
        (replace(RAN, wanted_device="cuda"), "inconclusive"),
        (replace(RAN, wanted_device="cpu"), "clean"),
        (replace(RAN, error=ERROR), "script_error"),
        (replace(RAN, error=replace(ERROR, is_interrupt=True)), "interrupted"),
        (replace(RAN, error=replace(ERROR, obstacle="It needs Triton.")), "inconclusive"),
        (FAULTY, "nonfinite"),
        (replace(FAULTY, error=ERROR), "nonfinite"),
        (replace(RAN, traced=Traced(LIVE, only_sent=True), error=ERROR), "script_error"),
        (replace(RAN, second_run=SecondRun(alarm=LOSS)), "nonfinite"),
    ],
)
def test_the_verdict(evidence, verdict):
    assert decide(evidence).verdict == verdict


@pytest.mark.parametrize(
    ("trial", "origin", "confirmed"),
    [
        (None, LOG, False),
        (TapeTrial("same_harm", TAPED), SQRT, True),
        (TapeTrial("same_harm", TAPED, doubted=True), SQRT, False),
        *(
            (TapeTrial(outcome), LOG, False)
            for outcome in ("other_op", "finite", "too_large", "failed", "no_device")
        ),
    ],
)
def test_confirmed_means_that_the_tape_did_the_harm_again_and_proved_its_origin(
    trial, origin, confirmed
):
    found = decide(with_trial(trial))
    assert (found.fault.origin, found.fault.confirmed) == (origin, confirmed)
    assert bool(found.notes) == (trial is not None and trial.fault is None)


def test_rivals_are_mentioned_only_if_the_tape_did_not_settle_it():
    unsettled = decide(with_trial(TapeTrial("too_large"), has_rivals=True))
    assert "Several origins" in unsettled.notes[-1]
    assert not decide(with_trial(TapeTrial("same_harm", TAPED), has_rivals=True)).notes


def test_a_collapse_is_dated_at_its_first_skip():
    fault = decide(replace(FAULTY, by_scaler=Skipped(count=5, harm_since=3))).fault
    assert (fault.step, fault.origin.step, fault.first_nan.step) == (3, 3, 3)


def test_a_crash_is_named_by_its_error():
    crash = replace(RAN, traced=Traced(replace(LIVE, reached="crash")), error=ERROR)
    assert decide(crash).fault.harmed == ("KeyError: 2",)


@pytest.mark.parametrize(
    ("origin", "second_run", "named"),
    [
        (LOG, SecondRun(LOSS), True),
        (LOG, SecondRun(LOSS, obstacle="went wrong in another way"), False),
        (LOG, SecondRun(LOSS, doubtful_mask=SQRT), False),
        (replace(LOG, op=None, phase="input"), SecondRun(LOSS, is_data=True), True),
        (replace(LOG, op=None, phase="input"), SecondRun(LOSS), False),
    ],
)
def test_watch_names_no_culprit_that_an_earlier_step_could_explain(origin, second_run, named):
    traced = Traced(Fault(7, "loss", origin, origin), harmed=LOSS)
    found = decide(replace(RAN, command="watch", traced=traced, second_run=second_run))
    assert (found.verdict, found.fault.origin) == ("nonfinite", origin if named else None)
    assert any("could not pin" in note for note in found.notes) != named


def test_a_checkpoint_that_was_not_written_is_the_first_note():
    found = decide(replace(with_trial(TapeTrial("finite")), saving=Saving(write_error="Disk full")))
    assert found.notes[0] == "The checkpoint could not be written: Disk full."
    assert found.fault.origin == LOG
