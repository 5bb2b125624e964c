"""What the report has to say besides the verdict: notes, warnings, and what went unobserved."""

from __future__ import annotations

import logging
from collections.abc import Callable

import torch

from nandiag import frames
from nandiag.compat.accelerators import error_of
from nandiag.debugging import BUG
from nandiag.errors import UsageError
from nandiag.job.counter import StepCounter
from nandiag.job.position import Site

log = logging.getLogger(__name__)

_MOST = 50  # Of each kind.


class Notes:
    """Collects the notes and warnings of one run."""

    def __init__(
        self,
        counter: StepCounter,
        accelerators: Callable[[], list[torch.device]],
        say_at_once: Callable[[str], None],
    ) -> None:
        self.notes: dict[str, None] = {}
        self.warnings: dict[object, str] = {}
        self.unobserved: dict[str, str] = {}  # A sentence for each thing that was not checked.
        self._counter, self._accelerators, self._say_at_once = counter, accelerators, say_at_once

    def note(self, text: str) -> None:
        """Tell the user of something that was changed or left out."""
        if len(self.notes) < _MOST and text not in self.notes:
            log.debug("note: %s", text)
            self.notes[text] = None

    def warn(self, site: Site, text: str) -> None:
        """Tell the user of a risk that did no harm, once for each place."""
        place = frames.place(site.stack)
        if len(self.warnings) < _MOST:
            when = f"first at step {self._counter.step(site.moment)}"
            where = ", ".join(filter(None, (place, when)))
            self.warnings.setdefault((text, place), f"{text} ({where}).")

    def not_observed(self, what: str, reason: str) -> None:
        """Say at once that `what` was not checked. The run can't be called clean any more."""
        if len(self.unobserved) < _MOST and what not in self.unobserved:
            when = f"first at step {self._counter.step(self._counter.now)}"
            self.unobserved[what] = f"{what} could not be observed ({reason}), {when}."
            self._say_at_once(f"{self.unobserved[what]} The script goes on; harm may go unseen.")

    def step_aside(self, what: str, error: Exception) -> None:
        """Let the script go on, although our own check of `what` has raised this error."""
        if isinstance(error, UsageError) or self._is_the_scripts(error):
            raise error
        log.debug("%s could not be observed", what, exc_info=error)
        self.not_observed(what, frames.summary_of(error))

    def lose_detail(self, what: str, error: Exception) -> None:
        """Let the script go on without `what`, which serves only to explain a fault."""
        if self._is_the_scripts(error):
            raise error
        log.log(BUG, "%s could not be looked at", what, exc_info=error)

    def _is_the_scripts(self, error: Exception) -> bool:
        """Whether its signal handler raised it, or we only waited for its kernel, which failed."""
        return frames.came_from_signal_handler(error) or bool(error_of(self._accelerators()))
