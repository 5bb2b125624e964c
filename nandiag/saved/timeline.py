"""Scan a job's folder: each of its checkpoints in turn, and its logs."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from nandiag.diagnosis import Diagnosis, History
from nandiag.errors import UsageError
from nandiag.saved import logs
from nandiag.saved.formats import distributed, folder
from nandiag.saved.opening import NoCheckpoint, open_saved
from nandiag.saved.scanning import scan
from nandiag.verdict.scan import Logged, Scanned, of_timeline

Track = Callable[[list[Path]], Iterable[Path]]

_MOST_POINTS = 2000
_STEP_IN_NAME = re.compile(r"(?:step|iter(?:ation)?)s?[-_=]?(\d+)", re.I)
_NUMBERED_FOLDER = re.compile(r"checkpoint-(\d+)")


def checkpoints_of(job: Path) -> list[Path]:
    """The checkpoints in a job's folder. There are none if it is itself one checkpoint."""
    if not job.is_dir() or distributed.is_distributed(job):
        return []
    found = {_checkpoint_around(path, job) for path in folder.checkpoints_below(job)}
    is_one_model = folder.has_model(job) and not any(map(_step_in_name, found - {job}))
    return [] if is_one_model or found == {job} else sorted(found)


def _checkpoint_around(path: Path, job: Path) -> Path:
    """The outermost folder of a model that it lies in, or else the path itself."""
    between = [parent for parent in path.parents if job in parent.parents]
    if around := [parent for parent in between if folder.has_model(parent)]:
        return around[-1]
    return job if path.parent == job and folder.is_part_of_model(path) else path


def _step_in_name(path: Path) -> int | None:
    found = _STEP_IN_NAME.search(path.name) or _NUMBERED_FOLDER.fullmatch(path.name)
    return int(found[1]) if found else None


def step_of(path: Path, stored: int, job: Path | None = None) -> int | None:
    """The step that a checkpoint holds, or else the one that its name within the job gives."""
    names = [path, *(parent for parent in path.parents if job in parent.parents)]
    named = (_step_in_name(name) for name in names if name != job)
    return stored or next((step for step in named if step is not None), None)


def scan_job(job: Path, trust: bool, track: Track = iter) -> Diagnosis:
    """Only one checkpoint is open at a time. `track` may show the progress."""
    scanned, notes = [], list[str]()
    for path in track(sorted(checkpoints_of(job), key=_as_written)):
        name = path.relative_to(job).as_posix()
        try:
            file = open_saved(path, trust=trust, whole=path != job)
            step = step_of(path, file.inventory.step, job)
            has_weights = any(found.is_state_dict for found in file.inventory.weights)
            scanned.append(Scanned(str(path), name, step, scan(file), has_weights))
            del file
        except NoCheckpoint:
            notes.append(f"Not opened: {name}.")
        except UsageError as error:  # A job may die in the middle of a save.
            scanned.append(Scanned(str(path), name, step_of(path, 0, job), None, False))
            notes.append(str(error).partition("\n")[0])
    log = logs.most_telling_log(job, notes)
    logged = Logged(str(log.path), log.first_bad_step, _curve(log)) if log else None
    return of_timeline(str(job), scanned, logged, notes)


def _as_written(path: Path) -> tuple[bool, list[int], float]:
    """An order for those that have no step: by the numbers in their names, and then by time."""
    numbers = [int(digits) for digits in re.findall(r"\d+", path.name)]
    return not numbers, numbers, path.stat().st_mtime if path.exists() else 0


def _curve(log: logs.Log) -> History:
    steps = sorted(log.loss)
    kept = {*steps[:: len(steps) // _MOST_POINTS + 1], steps[-1]}
    steps = [step for step in steps if step in kept or step == log.first_bad_step]
    norms = tuple(map(log.gradient_norm.get, steps))
    return History(tuple(steps), tuple(map(log.loss.get, steps)), gradient_norm=norms)
