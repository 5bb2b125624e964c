"""Answer from the call log who wrote a tensor, and whether that may have harmed it."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from nandiag.checks.harm_checker import HarmChecker
from nandiag.checks.state import WriteRecord
from nandiag.diagnosis import Kind
from nandiag.job.counter import StepCounter
from nandiag.job.position import Site
from nandiag.models.registry import StateTensor
from nandiag.rerun.call_recorder import CallRecorder
from nandiag.tensors import stats


class WatchedWrites(WriteRecord):
    """Knows only that some logged call wrote. What data preparation wrote, a tracer has seen."""

    def __init__(
        self,
        recorder: CallRecorder,
        preparation: WriteRecord,
        harm_checker: HarmChecker,
        counter: StepCounter,
    ) -> None:
        # The state that was non-finite when it was first seen.
        self.came_nonfinite: list[tuple[StateTensor, Tensor, Kind, Site]] = []
        self._recorder, self._preparation = recorder, preparation
        self._harm_checker, self._counter = harm_checker, counter

    def changed(self) -> bool:
        changed, self._recorder.changed = self._recorder.changed, False
        return changed

    def measure_state(
        self, state: Sequence[tuple[StateTensor, Tensor]], site: Site, everything: bool
    ) -> None:
        if state:
            self._harm_checker.state(state, site, origin_known=False)

    def is_unwritten(self, tensor: Tensor) -> bool:
        return self._recorder.unwritten.holds(tensor)

    def was_never_initialised(self, weight: Tensor) -> bool:
        return not self._counter.now.passes and self._preparation.is_unwritten(weight)

    def maker_of(self, tensor: Tensor) -> tuple[str, Site] | None:
        return self._preparation.maker_of(tensor)

    def has_overflowed(self, output: Tensor) -> bool:
        """Nobody has seen what made them, but a mask has no +inf, and leaves some value finite."""
        return not stats.real(output).amax().isfinite()

    def wrote_parameters(self) -> bool:
        return self._recorder.wrote

    def found_in_state(self, tracked: StateTensor, tensor: Tensor, kind: Kind, site: Site) -> None:
        self.came_nonfinite.append((tracked, tensor, kind, site))

    def forget(self, tensors: list[Tensor]) -> None:
        self.came_nonfinite.clear()
