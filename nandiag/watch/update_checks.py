"""The checks that `watch` makes around each update, with one wait for the device."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from nandiag.checks.harm_checker import Harm, HarmChecker
from nandiag.checks.incident import Alarm
from nandiag.checks.update import Update
from nandiag.compat.tensors import dense_parts, is_freed, unobserved
from nandiag.job.job import Job
from nandiag.models.registry import state_of
from nandiag.rerun.regions import Region
from nandiag.tensors.scalars import Reading


class UpdateChecks:
    """Looks at the gradients before an update, and at whatever it may have ruined after."""

    def __init__(self, job: Job, harm_checker: HarmChecker) -> None:
        self._job, self._harm_checker = job, harm_checker
        self._written: Reading | None = None
        self._states: dict[int, int] = {}  # The id of each optimizer's state. Loading replaces it.

    def before(self, update: Update, written: Iterable[Region]) -> Alarm | None:
        """Check the losses and the gradients, and beside them the buffers.

        `written` is what the script wrote since the last update, such as averaged weights.
        """
        with unobserved():
            update.measure_gradients()
            try:
                self._measure_state([*written, *map(Region, update.new_parameters)])
            except Exception as error:
                self._job.notes.step_aside("What the script wrote beside its update", error)
            harms = self._harm_checker.rule()
            wrote_nonfinite = self._written is not None and not self._written.finite
            if wrote_nonfinite and not harms:
                harms = self._harm_to(everything=True, update=update)
        return Alarm(harms, before=update) if harms else None

    def _measure_state(self, written: list[Region]) -> None:
        job, self._written = self._job, None
        if written and (tensors := _readable_parts(written)):
            self._written = job.queue.norms(tensors)
            self._harm_checker.await_reading(self._written)
        if buffers := job.state_index.busy_buffers():
            self._harm_checker.state(buffers, job.latest_writer(), origin_known=False)

    def needs_check_after(self, update: Update) -> bool:
        """Whether what the update wrote can be non-finite. Call it once for each update."""
        optimizer = update.optimizer
        is_fresh = self._states.get(id(optimizer)) != id(state_of(optimizer))
        self._states[id(optimizer)] = id(state_of(optimizer))
        may_start_at_inf = is_fresh and not update.traits.stock
        if may_start_at_inf and update.has_calm_gradients:
            with unobserved():
                self._harm_checker.tolerate_starting_values(self._job.state_index.optimizer_state())
        is_due = is_fresh or update.is_due_for_full_check
        return is_due or self._written is not None or not update.is_bounded()

    def after(self, update: Update) -> Alarm | None:
        """Check what the update has written."""
        with unobserved():
            harms = self._harm_to(update.is_due_for_full_check, update)
        return Alarm(harms, after=update) if harms else None

    def _harm_to(self, everything: bool, update: Update) -> list[Harm]:
        job = self._job
        if state := job.state_index.everything() if everything else update.written_state():
            self._harm_checker.state(state, job.latest_writer(), origin_known=False)
        return self._harm_checker.rule()


def _readable_parts(regions: list[Region]) -> list[Tensor]:
    alive = (region for region in regions if not any(map(is_freed, dense_parts(region.tensor))))
    return [part for region in alive for part in dense_parts(region.read())]
