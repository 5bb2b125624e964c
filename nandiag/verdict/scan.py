"""The verdict on a checkpoint that the user's own script saved."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nandiag.diagnosis import Diagnosis, Event, Fault, Reached, Scan, Verdict

_NEEDS_SCRIPT = "Only the stored tensors were checked. Running them needs --script."
_REMEDY = (
    "Go back to a checkpoint that scans clean, and replay it with --script "
    "to find the op that makes the first non-finite value."
)


class Owner(NamedTuple):
    """What a saved tensor belongs to."""

    role: Reached
    layer: str | None
    model: str | None


def of_scan(
    path: str, scan: Scan, first: Owner | None, step: int, notes: Sequence[str]
) -> Diagnosis:
    """Make the diagnosis of a scan. `first` owns the first non-finite tensor, if there is one."""
    verdict: Verdict = "nonfinite" if first else "clean" if scan.tensors else "inconclusive"
    return Diagnosis(
        verdict,
        command="replay",
        target=path,
        message=None if scan.tensors else f"{path} holds no tensors that can be checked.",
        notes=(*notes, _NEEDS_SCRIPT) if scan.tensors else tuple(notes),
        fault=_fault(scan, first, step) if first else None,
        scan=scan,
    )


def _fault(scan: Scan, owner: Owner, step: int) -> Fault:
    summary = scan.nonfinite[0]
    origin = Event(
        step,
        "state",
        "nan" if summary.nan else "inf",
        layer=owner.layer,
        model=owner.model,
        tensor=summary.name,
        cause="nonfinite_state",
        why=f"{summary.name} already held {'NaN' if summary.nan else 'Inf'} when it was saved.",
        remedy=_REMEDY,
        output=summary,
    )
    harmed = tuple(other.name for other in scan.nonfinite)
    return Fault(step, owner.role, origin, origin if summary.nan else None, harmed)
