"""Give a script the recorded batches, and tell whether the restored step met them."""

from __future__ import annotations

import dataclasses
from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor

from nandiag.compat.hooks.loaders import Fetch
from nandiag.compat.tensors import is_dense, unobserved
from nandiag.job.context import StepContext
from nandiag.tape.snapshot import Snapshot
from nandiag.tensors import stats
from nandiag.tensors.containers import copy_with_fields, tensors_in
from nandiag.verdict.evidence import BatchMet

_MOST_CONTEXTS = 64  # In which the recorded batch is looked for.
_MOST_COMPARED = 1 << 16  # Elements.


class RecordedBatches:
    """Hands out the recorded batches in order, and compares the script's own with them."""

    def __init__(self, recorded: Snapshot) -> None:
        self._recorded = recorded
        self._contexts: dict[StepContext, None] = {}  # Those that ran on the restored state.
        self._fed = 0
        self._datasets: set[int] = set()

    def note_first_fetch(self, fetch: Fetch, is_restored: bool) -> None:
        """Start over if a sanity check or a look at the data has used up the training batches."""
        if is_restored or fetch.dataset_id in self._datasets:
            self._fed = 0
        self._datasets.add(fetch.dataset_id)

    def in_place_of(self, live: Any, fetch: Fetch) -> Any:
        """The next recorded batch, or `live` if none is left or it is built otherwise."""
        if self._fed >= len(self._recorded.batches):
            return live
        recorded = self._recorded.batches[self._fed]
        try:
            with unobserved():
                batch = _restore_batch(recorded["content"], live)
        except _OtherShape:
            return live
        self._fed += 1
        fetch.indices = recorded["indices"]
        return batch

    def note_context(self, context: StepContext) -> None:
        if len(self._contexts) < _MOST_CONTEXTS:
            self._contexts[context] = None

    @property
    def has_trained(self) -> bool:
        """Whether the script has trained on the restored state."""
        return any(context.trains for context in self._contexts)

    def met(self) -> BatchMet | None:
        """How the step's batch compares with the recorded one. None if none was recorded."""
        recorded, contexts = self._recorded, list(self._contexts)
        batches = [batch for context in contexts for batch in context.batches]
        wanted = [tensor for batch in recorded.batches for tensor in tensors_in(batch["content"])]
        found = [tensor for batch in batches for tensor in tensors_in(batch.content)]
        if not wanted:
            wanted, found = recorded.inputs, [t for context in contexts for _, t in context.inputs]
        if not wanted:
            return None
        samples = [set(batch["indices"]) for batch in recorded.batches if batch["indices"]]
        with unobserved():
            found = [tensor for tensor in found if is_dense(tensor)]
            if all(any(stats.same_values(one, other) for other in found) for one in wanted):
                return "same"
            if samples:
                drawn = [set(batch.dataset_indices) for batch in batches]
                is_in_place = all(own in drawn for own in samples)
            else:
                sizes = {size for tensor in found for size in tensor.shape}
                is_in_place = all(set(tensor.shape[:1]) <= sizes for tensor in wanted)
            if not is_in_place:
                return "other"
            is_edited = any(_is_edit_of(one, other) for one in wanted for other in found)
        return "edited" if is_edited else "in_its_place"


class _OtherShape(Exception):
    """The script's batch is not built like the recorded one."""


def _restore_batch(stored: Any, live: Any) -> Any:
    """The recorded values, in containers of the types that the script expects."""
    if isinstance(live, Tensor):
        if not isinstance(stored, Tensor) or stored.dim() != live.dim():
            raise _OtherShape
        return stored.to(live.device, live.dtype, copy=True)
    if isinstance(live, MutableMapping) or dataclasses.is_dataclass(live):
        twin, fields = copy_with_fields(live)
        if not isinstance(stored, dict) or stored.keys() != set(fields):
            raise _OtherShape
        for key, value in stored.items():
            fields[key] = _restore_batch(value, fields[key])
        return twin
    if isinstance(live, list | tuple):
        if not isinstance(stored, list) or (stored and not live):
            raise _OtherShape
        items = [_restore_batch(item, live[min(i, len(live) - 1)]) for i, item in enumerate(stored)]
        return type(live)(*items) if hasattr(live, "_fields") else type(live)(items)
    if live is not None and stored is None:
        raise _OtherShape
    return stored


def _is_edit_of(recorded: Tensor, found: Tensor) -> bool:
    """Whether `found` is `recorded` repaired, with many equal values, or scaled, in its order."""
    are_comparable = recorded.shape == found.shape and not recorded.is_complex()
    if not are_comparable or recorded.numel() < 2:
        return False
    one, other = (t.flatten()[:_MOST_COMPARED].to("cpu").double() for t in (recorded, found))
    varies = one != one.mode().values  # Padding is the same in any batch.
    if varies.any() and (one == other)[varies].double().mean() >= 0.5:
        return True
    ranks = torch.stack([values.argsort().argsort().double() for values in (one, other)])
    return recorded.is_floating_point() and len(one) >= 16 and float(ranks.corrcoef()[0, 1]) > 0.8
