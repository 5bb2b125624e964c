"""`replay --script` on the user's own checkpoint: have the script go on from where it was saved."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from nandiag import libraries, saved
from nandiag.compat.hooks.loaders import Fetch
from nandiag.compat.tensors import unobserved
from nandiag.errors import UsageError
from nandiag.job.job import Job
from nandiag.protocol import Restore
from nandiag.restore.restorer import Restorer
from nandiag.restore.state import Refuse
from nandiag.tensors import stats

_RESUMED_LATER = (
    "The script starts from weights that hold NaN, as if it resumes from a later checkpoint. "
    "Have it resume from that of step {step}, or start from the beginning."
)


class LoadSaved(Restorer):
    """Leaves the file to a trainer's own resume, or loads it once the script is at its step."""

    def __init__(
        self, file: saved.Saved, restore: Restore, steps: int | None, refuse: Refuse
    ) -> None:
        """`steps` counts from the file's step."""
        self._file, self._restore, self._wanted, self._refuse = file, restore, steps, refuse
        self._is_handed_over = self._has_begun = self._is_there = False

    def install(self, undo: ExitStack, job: Job, *parts: Any) -> None:
        super().install(undo, job, *parts)
        if not self._restore.skip_ahead:
            libraries.resume_from(undo, self._file.path, self._file.resumed_by, self._handed_over)

    def _handed_over(self) -> None:
        self._is_handed_over = True

    def next_batch(self, fetch: Fetch) -> Any:
        """Leave out the batches that came before a checkpoint, where its trainer does not."""
        is_first_fetch = fetch.is_first and not self._has_begun
        if self._is_handed_over and is_first_fetch:
            self._job.search()
            trainers = [known() for known in self._job.registry.trainers]
            for _ in range(max(map(libraries.batches_done, trainers), default=0)):
                fetch.run()
        return fetch.run()

    def before_work(self, model: bool) -> None:
        if self._is_there:
            return
        job, step, is_first = self._job, self._restore.step, not self._has_begun
        self._has_begun = True
        if is_first:
            job.search()
            self._history.step_begins()
        done = job.counter.step(job.counter.now) + (self._history.framework_steps.lead or 0)
        if self._is_handed_over:
            self._arrive(f"The script's trainer resumed from step {step}.")
            job.notes.note(libraries.caveat_of_resume(self._file.resumed_by))
        elif is_first and step and self._has_these_weights():
            self._arrive(f"The script had loaded the weights of step {step} itself.")
        elif not step or self._restore.skip_ahead:
            self._arrive("The batches and schedules were those of the script's own start, step 0.")
            self._load()
        elif is_first and self._holds_bad_weights():
            self._refuse(UsageError(_RESUMED_LATER.format(step=step)))
        elif done >= step and self._has_these_weights():
            self._arrive(
                f"The script ran up to step {done}, and came to the file's very weights.", done
            )
        elif done >= step + self._may_count_from_zero:
            self._arrive(f"The script ran up to step {done}, and the file was loaded there.", done)
            self._load()

    @property
    def _may_count_from_zero(self) -> bool:
        """Whether the file's step may be the index of the last one made, and not their number."""
        slots = (slot for own in self._file.inventory.optimizers for slot in own.slots[:1])
        counts = [slot.state["step"] for slot in slots if "step" in slot.state]
        return not any(count == self._restore.step for count in counts)

    def _holds_bad_weights(self) -> bool:
        with unobserved():
            weights = (tracked.tensor for tracked in self._job.registry.parameters())
            return any("nan" in stats.kinds_in(weight) for weight in weights)

    def _has_these_weights(self) -> bool:
        registry = self._job.registry
        try:
            with unobserved(autograd=True), self._job.suspended():
                return saved.is_loaded(self._file, registry.roots(), registry.optimizers)
        except UsageError as error:
            self._refuse(error)
            raise

    def _arrive(self, how: str, done: int = 0) -> None:
        """`done`: the job's steps so far, if the script has made them itself."""
        job, frameworks = self._job, self._history.framework_steps
        self._is_there, now = True, job.counter.step(job.counter.now)
        job.notes.note(how)
        if self._restore.step and not self._is_handed_over:
            frameworks.count_from(now, done or self._restore.step)
        beyond = max(0, done - self._restore.step)
        self._steps.stop_after(self._wanted and now - beyond + self._wanted)

    def _load(self) -> None:
        job = self._job
        job.search()
        try:
            with unobserved(autograd=True):
                notes = saved.load_into(self._file, job.registry.roots(), job.registry.optimizers)
        except UsageError as error:
            self._refuse(error)
        for note in (*self._file.notes, *notes):
            job.notes.note(note)
        self._checks.replaced(job.registry.everything())

    def script_ended(self) -> None:
        if self._has_begun and not self._is_there:
            reason = "the script ended first; --skip-ahead loads the file at once"
            self._job.notes.not_observed(f"What follows step {self._restore.step}", reason)
