"""The state of one fault, from the first sign of harm until training stops or goes on."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from nandiag.loop.harm_checker import Harm
from nandiag.loop.position import Site
from nandiag.loop.steps import Moment
from nandiag.tape.ops import Check


@dataclass(frozen=True)
class Alarm:
    """Non-finite values that a check has seen, and that may yet turn out to be intended."""

    harms: list[Harm]  # Empty if it was another rank that saw them.
    look_again: Callable[[], None]  # Repeats the check, after the step has been run again.
    update: Optimizer | None = None  # The optimizer whose update wrote them.
    shared_on: torch.device | None = None  # If all ranks raise it together: where they can talk.


class Skipping(NamedTuple):
    """An unbroken run of updates that were skipped for their gradients."""

    since: Moment
    by_scaler: bool  # By GradScaler, and not by the script or its framework.


class Incident:
    """Holds all that is known about one fault. Dropping it leaves nothing of the fault behind."""

    def __init__(self) -> None:
        self.harms: list[Harm] = []  # Those that a tracer has confirmed, in order.
        self.checks: list[Check[Any, Site]] = []  # The same on the tracer's record, and a crash.
        self.has_excused = False  # A tracer has found some values to be intended.
        self.skipping: Skipping | None = None  # If the harm is that no update is made any more.
        self.reported = False
        self.cleanup = ExitStack()  # Undoes what the back ends did to keep the evidence.

    @property
    def has_nan(self) -> bool:
        return any(harm.has_nan for harm in self.harms)

    def confirm(self, harm: Harm | None, check: Check[Any, Site]) -> None:
        """`harm` is None for a crash, which no check of the loop has seen."""
        self.harms += [harm] if harm else []
        self.checks.append(check)

    def excuse(self) -> None:
        self.has_excused = True

    def note_skipping(self, skipping: Skipping | None) -> None:
        self.skipping = skipping

    def note_reported(self) -> None:
        self.reported = True
