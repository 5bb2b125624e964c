"""Tell a script that gave up over a non-finite value from one whose data ran out."""

from __future__ import annotations

from nandiag import frames, harm
from nandiag.job.position import Site
from nandiag.source import guards, loops
from nandiag.source.flow import flow_from


class BadReads:
    """The non-finite values that the script has read or tested since it last trained."""

    def __init__(self) -> None:
        self.first: Site | None = None
        self._was_last_batch = False  # Of its DataLoader's epoch.
        self._passes: set[int] = set()  # The forward passes that had one.
        self._survived: set[frames.Stack] = set()  # The places of those that training followed.

    def note(self, site: Site, model_calls: int, is_last_batch: bool) -> None:
        self.first = self.first or site
        self._was_last_batch = is_last_batch
        self._passes.add(model_calls)

    def training_goes_on(self) -> None:
        if self.first:
            self._survived.add(self.first.stack)
            self.first, self._passes = None, set()

    def ended_training(self, error: BaseException | None, exit_frames: frames.Stack) -> bool:
        """Whether one of them is why the script has ended, with this error or call of `exit`."""
        if self.first is None:
            return False
        read = self.first.stack
        if guards.of_reading(read):
            return True
        ending = frames.of_traceback(error.__traceback__) if error else exit_frames
        has_crashed = error is not None and not isinstance(error, SystemExit)
        if has_crashed and not _was_raised_over(read, ending):
            return False
        if len(self._passes) >= harm.SKIPS_IN_A_ROW:
            return True
        if read in self._survived:  # Such as a metric that is only logged.
            return False
        if loops.are_in_one_loop(read, ending):
            return True
        return error is None and not self._was_last_batch and loops.may_leave_its_loop(read)


def _was_raised_over(read: frames.Stack, ending: frames.Stack) -> bool:
    """Whether the script chose to raise, after it did more with the value than print it."""
    return guards.ended_at_raise(ending) and flow_from(read).is_tested
