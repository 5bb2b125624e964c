"""Give cuDNN's recurrent layers the same dropout masks when a step is run again.

They draw from a state of their own. Torch makes that anew, from the device's generator, whenever
the generator has been set, as it is in a rerun. So both are put back just before each draw.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from nandiag.compat.tensors import unobserved
from nandiag.tensors.rng import RngState


class Draw(NamedTuple):
    state: Tensor | None  # A copy. None if it is as the draw before left it.
    generators: RngState


class DrawRecorder:
    """Records the draws of one call log."""

    def __init__(self) -> None:
        self._latest: Tensor | None = None

    def record(self, state: Tensor) -> Draw:
        with unobserved():
            known = self._latest is not None and self._latest.is_set_to(state)
            self._latest = state
            return Draw(None if known else state.clone(), RngState.of_torch(state.device))


class DrawRepeater:
    """Repeats them, in the same order."""

    def __init__(self) -> None:
        self._draws: Iterator[Draw] = iter(())
        self._latest: Tensor | None = None

    def expect(self, draws: Sequence[Draw]) -> None:
        self._draws = iter(draws)

    def repeat(self, state: Tensor) -> None:
        if draw := next(self._draws, None):
            wanted = self._latest if draw.state is None else draw.state
            if wanted is not None and not wanted.is_set_to(state):
                state.copy_(wanted)  # The tracer sees this, so that the tape has it too.
            with unobserved():
                draw.generators.restore()
        self._latest = state
