"""The verdict of `probe`: an edit counts only if the script itself, run again, is harmed by it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from nandiag import words
from nandiag.diagnosis import Diagnosis, with_notes
from nandiag.protocol import Candidate, EditResult
from nandiag.verdict import grouping
from nandiag.verdict.evidence import Evidence

_OUT_OF_TIME = "The time ran out before all edits were tried. Raise --budget to try more."
_BYPASSED = "The edit comes after the script's loading of data, so it bypasses a fix there."


@dataclass(frozen=True)
class Confirmation:
    """What came of running the script on a candidate's edit."""

    candidate: Candidate
    result: EditResult
    diagnosis: Diagnosis


def of_search(diagnosis: Diagnosis, evidence: Evidence) -> Diagnosis:
    """The pass for the run that searches. Clean means that edits were tried."""
    searched = evidence.searched
    if searched is None:
        return diagnosis
    diagnosis = replace(diagnosis, probe=searched.probe)
    if diagnosis.verdict != "clean":
        return diagnosis
    if searched.probe.trials:
        return with_notes(diagnosis, *[_OUT_OF_TIME] * searched.probe.out_of_time)
    message = searched.obstacle or "No step had a backward pass, so there was none to try again."
    if searched.probe.steps:
        message = "The batch was found, but no edit of it was plausible and ran without an error."
    return replace(diagnosis, verdict="inconclusive", message=message)


def name_the_edit(diagnosis: Diagnosis, evidence: Evidence) -> Diagnosis:
    """The pass for a run that was fed an edit. A fault of a later step is not the edit's."""
    fed, fault = evidence.fed_edit, diagnosis.fault
    if not (fed and fed.was_fed and fault and fault.origin and fault.origin.step == fed.step):
        return diagnosis
    diagnosis = replace(diagnosis, fault=replace(fault, edit=fed.edit, trend=None))
    return with_notes(diagnosis, _BYPASSED) if evidence.replay else diagnosis


def of_confirmations(
    searched: Diagnosis, confirmations: Sequence[Confirmation], untried: Sequence[Candidate]
) -> Diagnosis:
    """The first finding leads the report. Each further origin is one of its later faults."""
    assert searched.probe
    by_result: dict[EditResult, list[Confirmation]] = {}
    for confirmation in confirmations:
        by_result.setdefault(confirmation.result, []).append(confirmation)
    probe = replace(searched.probe, withstood=len(by_result.get("harmless", ())))
    notes = [*searched.notes]
    notes += dict.fromkeys(
        f"A finding was ignored as configured: {own.candidate.edit}."
        for own in by_result.get("ignored", ())
    )
    doubts = [
        f"One edit may do harm ({own.candidate.edit}), but a second run of the script did not come "
        "to that batch. Have the script draw the same data, and start at the same step, each time."
        for own in by_result.get("not_fed", ())[:1]
    ]
    if untried:
        doubts.append(
            f"{words.count(len(untried), 'more edit')} may do harm, and got no second run."
        )
    found = [own.diagnosis for own in by_result.get("harmful", ())]
    if not found:
        diagnosis = replace(searched, probe=probe, notes=tuple(notes))
        if doubts and diagnosis.verdict == "clean":
            return replace(diagnosis, verdict="inconclusive", message=doubts[0])
        return with_notes(diagnosis, *doubts)
    later = [replace(own.fault, checkpoint=own.checkpoint) for own in found[1:] if own.fault]
    return replace(
        found[0],
        steps_run=searched.steps_run,
        later_faults=tuple(later),
        probe=probe,
        notes=tuple(dict.fromkeys((*found[0].notes, *notes, *doubts))),
    )


def is_new(diagnosis: Diagnosis, earlier: Sequence[Confirmation]) -> bool:
    """Whether no earlier finding has this one's origin."""
    faults = (own.diagnosis.fault for own in earlier if own.result == "harmful")
    known = {grouping.origin_key(fault) for fault in faults if fault}
    return diagnosis.fault is not None and grouping.origin_key(diagnosis.fault) not in known
