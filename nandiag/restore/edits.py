"""Tell what an edit has changed in a script's own run from what chance has."""

from __future__ import annotations

import torch
from torch import Tensor

from nandiag.compat.tensors import is_dense, unobserved
from nandiag.models.registry import ModelRegistry, StateTensor
from nandiag.tape.checkpoint import Checkpoint
from nandiag.tensors import stats


class Edits:
    """Compares the script's seed and first buffer values with those of the recorded run."""

    def __init__(self, stored: Checkpoint) -> None:
        self._stored = stored
        self._seed: int | None = None
        self._generation = -1
        self._first: dict[int, tuple[Tensor, Tensor]] = {}  # By id: a buffer, and its first values.

    def note_seed(self) -> None:
        """Call this before the recorded random state, which holds its own seed, is restored."""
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
