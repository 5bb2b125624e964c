"""A check's alarm, and the state of one fault from then until training stops or goes on."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from nandiag.checks.harm_checker import Harm
from nandiag.checks.update import Update
from nandiag.job.position import Site
from nandiag.job.skips import Skipping
from nandiag.tape.ops import Check


@dataclass(frozen=True)
class Alarm:
    """Non-finite values that a check has seen, and that may yet turn out to be intended."""

    harms: list[Harm]  # Empty if it was another rank that saw them.
    before: Update | None = None  # The update that was about to be made,
    after: Update | None = None  # or the one that has written them.
    skipping: Skipping | None = None  # If the harm is that no update is made any more.

    @staticmethod
    def of(harms: list[Harm]) -> Alarm | None:
        return Alarm(harms) if harms else None


@dataclass
class Incident:
    """Holds all that is known about one fault. Dropping it leaves nothing of the fault behind."""

    seen: Harm | None = None  # By the check that raised the alarm.
    harms: list[Harm] = field(default_factory=list)  # Those that a tracer has confirmed, in order.
    checks: list[Check[Any, Site]] = field(default_factory=list)  # The same on its record.
    skipping: Skipping | None = None
    reported: bool = False
    # Undoes what a back end did to keep the evidence.
    cleanup: ExitStack = field(default_factory=ExitStack)

    @property
    def has_nan(self) -> bool:
        return any(harm.has_nan for harm in self.harms)
