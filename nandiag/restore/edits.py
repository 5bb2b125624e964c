"""Tell what an edit of the script has changed from what chance or a schedule has."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from nandiag import frames
from nandiag.compat.tensors import is_dense, unobserved
from nandiag.diagnosis import Frame
from nandiag.models.registry import ModelRegistry, StateTensor
from nandiag.tape.checkpoint import Checkpoint
from nandiag.tape.ops import Op, Tape
from nandiag.tensors import stats
from nandiag.trace.record import LiveOp

Numbers = dict[tuple[str, str], set[float]]  # By the text of a line of the user's, and the op.


class Edits:
    """Compares the script's seed and first buffer values with those of the recorded run."""

    def __init__(self, stored: Checkpoint) -> None:
        self._stored = stored
        self._seed: int | None = None
        self._generation = -1
        self._first: dict[int, tuple[Tensor, Tensor]] = {}  # By id: a buffer, and its first values.

    def note_seed(self) -> None:
        """Note the script's seed, before the recorded random state brings its own."""
        if self._seed is None:
            self._seed = torch.initial_seed()

    @property
    def seeded_alike(self) -> bool:
        state = self._stored.snapshot.rng.get("torch", {}).get("cpu")
        return state is not None and torch.Generator().set_state(state).initial_seed() == self._seed

    def note_buffers(self, registry: ModelRegistry) -> None:
        if self._generation != registry.generation:
            self._generation = registry.generation
            with unobserved(autograd=True):
                for tracked in registry.buffers():
                    if id(tracked.tensor) not in self._first and is_dense(tracked.tensor):
                        self._first[id(tracked.tensor)] = tracked.tensor, tracked.tensor.clone()

    def edited_constants(self, differing: list[StateTensor]) -> list[StateTensor]:
        """Of the tensors that differ from the recorded ones, those that are settings, not state.

        A fix may lie in such a buffer, as in class weights or a noise schedule.
        """
        recorded = self._stored.diagnosis
        # A replay's own checkpoint holds state that no run of the script arrives at.
        if recorded.command == "replay" or not self.seeded_alike:
            return []
        device = (recorded.device or "cpu").partition(":")[0]  # Another draws other numbers.
        buffers = [h for h in differing if h.role == "buffer" and h.tensor.device.type == device]
        if self._stored.snapshot.position["calls"] == 0:
            # Nothing has run yet. If weights differ too, they may all come from another file.
            return buffers if len(buffers) == len(differing) else []
        return [tracked for tracked in buffers if self._is_unchanged(tracked.tensor)]

    def _is_unchanged(self, buffer: Tensor) -> bool:
        first = self._first.get(id(buffer))
        return first is not None and stats.same_values(*first)


class Schedules:
    """Notices a schedule of the script's own that `--skip-ahead` has left at its start.

    It compares the Python numbers that the same lines give to their ops. A number that differs
    from the recorded one is the fix if it stays, and a schedule if it moves.
    """

    def __init__(self, tape: Tape | None) -> None:
        ops = [entry for entry in (tape.entries if tape else ()) if isinstance(entry, Op)]
        self._recorded = _numbers((op, op.site.stack) for op in ops if op.site.phase == "forward")
        self._differing: Numbers | None = None  # In the first step.
        self.line: str | None = None  # One that follows a schedule.

    def note_step(self, ops: Iterable[LiveOp]) -> None:
        forward = (op for op in ops if op.site.phase == "forward")
        now = _numbers((op, frames.readable(op.site.stack)) for op in forward)
        if self._differing is None:
            recorded = self._recorded
            self._differing = {k: v for k, v in now.items() if not recorded.get(k, v) <= v}
        else:
            moved = (
                key[0] for key, first in self._differing.items() if now.get(key, first) != first
            )
            self.line = self.line or next(moved, None)

    @property
    def has_other_numbers(self) -> bool:
        return bool(self._differing)


def _numbers(ops: Iterable[tuple[Op | LiveOp, tuple[Frame, ...]]]) -> Numbers:
    found: Numbers = {}
    for op, stack in ops:
        given = (*op.args, *op.kwargs.values())
        numbers = {value for value in given if type(value) in (int, float) and value == value}
        frame = frames.blamed(stack) if op.traits.pointwise and numbers else None
        if frame and frame.user:
            found.setdefault((frame.code, op.name), set()).update(numbers)
    return found
