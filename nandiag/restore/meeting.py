"""Whether the restored step met the recorded batch, which the fix may have changed."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from nandiag.compat.tensors import is_dense, unobserved
from nandiag.job.context import StepContext
from nandiag.tape.snapshot import Snapshot
from nandiag.tensors import stats
from nandiag.tensors.containers import tensors_in
from nandiag.verdict.evidence import BatchMet

_MOST_COMPARED = 1 << 16  # Elements.


def batch_met(recorded: Snapshot, contexts: Sequence[StepContext]) -> BatchMet | None:
    """None if no batch was recorded."""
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


def _is_edit_of(recorded: Tensor, found: Tensor) -> bool:
    """A repair leaves many values as they were, and a change of scale leaves their order."""
    if recorded.shape != found.shape or recorded.numel() < 2 or recorded.is_complex():
        return False
    one, other = (t.flatten()[:_MOST_COMPARED].to("cpu").double() for t in (recorded, found))
    varies = one != one.mode().values  # Padding is the same in any batch.
    if varies.any() and (one == other)[varies].double().mean() >= 0.5:
        return True
    ranks = torch.stack([values.argsort().argsort().double() for values in (one, other)])
    return recorded.is_floating_point() and len(one) >= 16 and float(ranks.corrcoef()[0, 1]) > 0.8
