"""A trainer's own count of steps, beside ours."""

from __future__ import annotations

import logging
import weakref
from collections import deque
from collections.abc import Iterable
from typing import Any

from nandiag.debugging import swallowing
from nandiag.libraries import global_step

log = logging.getLogger(__name__)

_REMEMBERED = 1000  # Lightning counts each optimizer's update, so its lead can grow every step.


class FrameworkSteps:
    """Remembers by how much the framework's count was ahead of ours at each step."""

    def __init__(self) -> None:
        # Our step at which each lead began. A lead of None means that no framework was training.
        self.leads: deque[tuple[int, int | None]] = deque(maxlen=_REMEMBERED)
        self._is_a_files = False

    @property
    def lead(self) -> int | None:
        return self.leads[-1][1] if self.leads else None

    def note_step(self, step: int, trainers: Iterable[weakref.ref[Any]]) -> None:
        counts = set()
        for trainer in filter(None, (known() for known in trainers)):
            with swallowing(log, "asking a trainer for its step"):  # It may be half built.
                counts.add(global_step(trainer))
        known = [count for count in counts if count is not None]
        lead = known[0] - step if len(known) == 1 else None
        if lead != self.lead and not self._is_a_files:
            self.leads.append((step, lead))

    def jump(self, step: int, lead: int | None) -> None:
        """Our count goes on from a recorded step, which had this lead."""
        self.leads.clear()
        self.leads.append((step, lead))

    def count_from(self, step: int, files_step: int) -> None:
        """From this step of ours on, a checkpoint's count stands for the framework's."""
        self.leads.append((step, files_step - step))
        self._is_a_files = True
