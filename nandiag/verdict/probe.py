"""The verdict of `probe`: its findings, or else whether enough was tried to call it clean."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from nandiag import words
from nandiag.diagnosis import Diagnosis, with_notes
from nandiag.verdict.evidence import Evidence

_OUT_OF_TIME = "Each kind of edit was tried, but not every edit. Raise --budget to try more."
_BYPASSED = "The edit comes after the script's loading of data, so it bypasses a fix there."


def of_search(diagnosis: Diagnosis, evidence: Evidence) -> Diagnosis:
    """The pass for the run that searches. Clean means that each kind of edit was tried."""
    searched = evidence.searched
    if searched is None:
        return diagnosis
    probe, warnings = searched.probe, (*searched.doubts, *diagnosis.warnings)
    diagnosis = replace(diagnosis, probe=probe, warnings=warnings)
    if diagnosis.verdict != "clean":
        return diagnosis
    if searched.failure:
        message = searched.failure
    elif probe.untried:
        message = (
            f"There was no time for these kinds of edit: {words.listing(probe.untried, None)}. "
            f"They need about --budget {probe.budget_needed}."
        )
    elif probe.trials:
        return with_notes(diagnosis, *[_OUT_OF_TIME] * probe.out_of_time)
    elif probe.steps:
        message = "The batch was found, but no edit of it was plausible and ran without an error."
    else:
        message = searched.obstacle or "No step had a backward pass, so none could be tried again."
    return replace(diagnosis, verdict="inconclusive", message=message)


def name_the_edit(diagnosis: Diagnosis, evidence: Evidence) -> Diagnosis:
    """The pass for a run that was fed an edit. A fault of a later step is not the edit's."""
    fed, fault = evidence.fed_edit, diagnosis.fault
    if fed is None or fault is None:
        return diagnosis
    is_from_the_edit = fed.was_fed and fault.origin and fault.origin.step == fed.step
    if not is_from_the_edit:
        return diagnosis
    diagnosis = replace(diagnosis, fault=replace(fault, edit=fed.edit, trend=None))
    return with_notes(diagnosis, _BYPASSED) if evidence.replay else diagnosis


def with_findings(searched: Diagnosis, found: Sequence[Diagnosis]) -> Diagnosis:
    """Lead the report with the first finding, and list each further origin as a later fault."""
    later = [replace(own.fault, checkpoint=own.checkpoint) for own in found[1:] if own.fault]
    notes = (note for note in (*found[0].notes, *searched.notes) if note != _OUT_OF_TIME)
    return replace(
        found[0],
        steps_run=searched.steps_run,
        later_faults=tuple(later),
        probe=searched.probe,
        notes=tuple(dict.fromkeys(notes)),
        unobserved=searched.unobserved,
        script_exit_code=searched.script_exit_code,
    )
