"""The verdict on a checkpoint that the user's own script saved."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from nandiag.diagnosis import (
    Diagnosis,
    Event,
    Fault,
    History,
    Reached,
    SavedCheckpoint,
    Scan,
    TensorSummary,
    Verdict,
)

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


class Scanned(NamedTuple):
    """One checkpoint of a job's folder."""

    path: str
    name: str  # Within the folder.
    step: int | None
    diagnosis: Diagnosis | None  # None if it could not be opened.
    has_weights: bool

    @property
    def finite(self) -> bool | None:
        verdict = self.diagnosis and self.diagnosis.verdict
        return {"clean": True, "nonfinite": False}.get(verdict or "")


class Logged(NamedTuple):
    path: str
    first_bad_step: int | None
    history: History


def of_timeline(
    path: str, scanned: Sequence[Scanned], logged: Logged | None, notes: Sequence[str]
) -> Diagnosis:
    """Make the diagnosis of a job's folder. Checkpoints without a step come last, as given."""
    ordered = sorted(scanned, key=lambda own: (own.step is None, own.step or 0))
    first_bad = next((own for own in ordered if own.finite is False), None)
    bad_step = logged.first_bad_step if logged else None
    last_clean = _last_clean(ordered, first_bad, bad_step)
    found = [(own.name, own.diagnosis) for own in ordered if own.diagnosis]
    scans = [(name, own.scan) for name, own in found if own.scan]
    scan = Scan(
        "folder of checkpoints",
        sum(own.tensors for _, own in scans),
        tuple(_within(name, tensor) for name, own in scans for tensor in own.nonfinite),
        tuple(_within(name, tensor) for name, own in scans for tensor in own.near_overflow),
        tuple(SavedCheckpoint(own.path, own.step, own.finite) for own in ordered),
        last_clean.path if last_clean else None,
        first_bad.path if first_bad else None,
        bad_step,
        logged.path if logged else None,
    )
    own_notes = dict.fromkeys(note for _, own in found for note in own.notes)
    diagnosis = of_scan(
        path, scan, None, 0, [*notes, *(n for n in own_notes if n != _NEEDS_SCRIPT)]
    )
    diagnosis = replace(diagnosis, history=logged.history if logged else None)
    if first_bad:
        return replace(diagnosis, verdict="nonfinite", fault=_fault_in(first_bad, last_clean))
    if damaged := next((own for own in ordered if own.diagnosis is None), None):
        message = f"{damaged.path} could not be read."
        return replace(diagnosis, verdict="inconclusive", message=message)
    if bad_step is not None:
        warning = f"The logs are not finite at step {bad_step}, although every checkpoint is."
        return replace(diagnosis, warnings=(warning,))
    return diagnosis


def _last_clean(
    ordered: list[Scanned], first_bad: Scanned | None, logged_step: int | None
) -> Scanned | None:
    """The latest with weights from before the trouble. One step may have several files."""
    earlier = ordered[: ordered.index(first_bad)] if first_bad else ordered
    clean = [own for own in earlier if own.finite and own.has_weights]
    bad_step = first_bad.step if first_bad else logged_step
    dated = [own for own in clean if own.step is not None]
    if dated and bad_step is not None:
        return next((own for own in reversed(dated) if (own.step or 0) < bad_step), None)
    return next(reversed(dated or clean), None)


def _within(name: str, tensor: TensorSummary) -> TensorSummary:
    return tensor if name == "." else replace(tensor, name=f"{name}.{tensor.name}")


def _fault_in(bad: Scanned, last_clean: Scanned | None) -> Fault:
    assert bad.diagnosis and bad.diagnosis.fault and bad.diagnosis.fault.origin
    fault, step = bad.diagnosis.fault, bad.step or 0
    remedy = (
        "No checkpoint is from before that. Run the script from its start under `nandiag watch`."
    )
    if last_clean:
        remedy = (
            f"Replay the folder with --script and your script, to go on from {last_clean.path}."
        )
    assert fault.origin
    origin = replace(fault.origin, step=step, remedy=remedy)
    return replace(fault, step=step, origin=origin, first_nan=fault.first_nan and origin)
