"""The training loss that a job's logs hold: Trainer's state, CSV files and TensorBoard's events."""

from __future__ import annotations

import csv
import importlib.util
import json
import logging
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nandiag.debugging import swallowing

log = logging.getLogger(__name__)

_STEP = re.compile(r"(trainer/)?(global_)?steps?|iter(ation|_num)?", re.I)
_LOSS = re.compile(r"(train(ing)?[/_ ]?)?loss([/_ ]train(ing)?)?(_step)?", re.I)
_NORM = re.compile(r"(train[/_ ])?grad(ient)?[_ ]norm", re.I)
_NEEDS_TENSORBOARD = "TensorBoard's files were not read. For that, pip install tensorboard."

Points = dict[int, float]  # By step. After a resume, the later value counts.


@dataclass(frozen=True)
class Log:
    path: Path
    loss: Points
    gradient_norm: Points

    @property
    def first_bad_step(self) -> int | None:
        """From where it stays non-finite, or else its first non-finite loss.

        Trainer logs a NaN loss as 0, and a norm that overflows only once is a loss scale's doing.
        """
        lasting = [_start_of_bad_end(points) for points in (self.loss, self.gradient_norm)]
        passing = [step for step, value in self.loss.items() if not math.isfinite(value)]
        return min([step for step in lasting if step is not None] or passing, default=None)


def _start_of_bad_end(points: Points) -> int | None:
    start = None
    for step, value in sorted(points.items()):
        start = None if math.isfinite(value) else step if start is None else start
    return start


def most_telling_log(folder: Path, notes: list[str]) -> Log | None:
    """Of the logs below the folder, the one that goes wrong first, or else the longest."""
    logs = []
    for path, read in _log_files(folder, notes):
        with swallowing(log, f"reading {path}"):  # The job may have died in the middle of it.
            logs.append(_log_of(path, read(path)))

    def order(own: Log) -> tuple[float, int]:
        bad = own.first_bad_step
        return math.inf if bad is None else bad, -len(own.loss)

    return min((own for own in logs if own.loss), key=order, default=None)


def _log_files(folder: Path, notes: list[str]) -> Iterator[tuple[Path, Any]]:
    # Each checkpoint has Trainer's log so far, so the largest has it all.
    states = sorted(folder.rglob("trainer_state.json"), key=lambda path: path.stat().st_size)
    for path in sorted(folder.rglob("*")):
        if any(part.startswith(".") for part in path.relative_to(folder).parts):
            continue
        if path in states[-1:]:
            yield path, lambda file: json.loads(file.read_bytes())["log_history"]
        elif path.suffix.lower() == ".csv":
            yield path, _rows_of_csv
        elif "tfevents" in path.name and importlib.util.find_spec("tensorboard"):
            yield path, _rows_of_events
        elif "tfevents" in path.name and _NEEDS_TENSORBOARD not in notes:
            notes.append(_NEEDS_TENSORBOARD)


def _rows_of_csv(path: Path) -> Iterator[dict[str, Any]]:
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        header = file.readline()
        delimiter = max(",;\t", key=header.count)
        names = [name.strip() for name in next(csv.reader([header], delimiter=delimiter), [])]
        if any(map(_STEP.fullmatch, names)):  # Otherwise it may be a dataset, of any size.
            yield from csv.DictReader(file, names, delimiter=delimiter)


def _rows_of_events(path: Path) -> Iterator[dict[str, Any]]:
    loading = importlib.import_module("tensorboard.backend.event_processing.event_file_loader")
    for event in loading.LegacyEventFileLoader(str(path)).Load():
        for value in event.summary.value:
            if value.HasField("simple_value"):
                yield {"step": event.step, value.tag: value.simple_value}
            elif len(value.tensor.float_val) == 1:
                yield {"step": event.step, value.tag: value.tensor.float_val[0]}


def _log_of(path: Path, rows: Iterable[dict[str, Any]]) -> Log:
    losses: dict[str, Points] = {}
    norms: Points = {}
    for row in rows:
        numbers = {str(name): n for name, value in row.items() if (n := _number(value)) is not None}
        step = next((n for name, n in numbers.items() if _STEP.fullmatch(name)), math.nan)
        for name, number in numbers.items() if math.isfinite(step) else ():
            if _LOSS.fullmatch(name):
                losses.setdefault(name, {})[int(step)] = number
            elif _NORM.fullmatch(name):
                norms[int(step)] = number
    return Log(path, max(losses.values(), key=len, default={}), norms)


def _number(value: Any) -> float | None:
    try:
        return float(value.replace(",", ".") if isinstance(value, str) else value)
    except (TypeError, ValueError):
        return None
