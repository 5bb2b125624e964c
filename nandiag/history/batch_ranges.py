"""Find the input or target that made the loss jump.

Measuring every batch would cost launches in every step. So a few batches are measured to learn the
usual ranges, and any other only if the loss or the gradient norm has just jumped.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from statistics import median

import torch
from torch import Tensor

from nandiag import frames
from nandiag.compat.tensors import is_dense
from nandiag.job.carried import CarriedState
from nandiag.job.context import Batch, StepContext
from nandiag.job.position import Site
from nandiag.models.registry import ModelRegistry
from nandiag.tensors.containers import named_tensors
from nandiag.tensors.scalars import Reading, ScalarQueue
from nandiag.verdict.changes import OddBatch

_MEASURE_EVERY = 256  # Steps, once the powers of two are that far apart.
_MEASUREMENTS_KEPT = 7
_MOST_FIELDS = 64
_ABOVE_EARLIER_BATCHES = 20.0
_ABOVE_OTHER_ROWS = 300.0  # Counts and rewards are far apart within every healthy batch.
_MOST_INDICES = 64

Key = tuple[object, ...]  # What tells one field from another, from step to step.


class BatchRanges:
    """Knows how large each input and target usually is."""

    def __init__(self, queue: ScalarQueue, registry: ModelRegistry, carried: CarriedState) -> None:
        self._queue, self._registry, self._carried = queue, registry, carried
        self._usual: deque[tuple[list[Key], Reading]] = deque(maxlen=_MEASUREMENTS_KEPT)
        self._steps = 0

    def is_due(self) -> bool:
        """Whether to measure the step that has just ended. Ask once for each step."""
        self._steps += 1
        return self._steps.bit_count() == 1 or self._steps % _MEASURE_EVERY == 0

    def measure(self, context: StepContext, read: Iterable[tuple[Site, Tensor]]) -> None:
        """`read` are the tensors that the step read from outside. This waits for no device."""
        fields = self._fields(context, read)
        peaks = [_row_peaks(tensor).amax() for _, _, tensor in fields]
        self._usual.append(([key for key, _, _ in fields], self._queue.scalars(peaks)))

    def odd_one(self, context: StepContext, read: Iterable[tuple[Site, Tensor]]) -> OddBatch | None:
        """The field that lies furthest above its usual range, if any lies far above it."""
        found = []
        for key, name, tensor in self._fields(context, read):
            peaks = _row_peaks(tensor).tolist()
            if usual := self._usual_if_exceeded(key, peaks):
                found.append((max(peaks) / usual, name, tensor, peaks, usual))
        if not found:
            return None
        _, name, tensor, peaks, usual = max(found, key=lambda entry: entry[0])
        far = (max(peaks) * usual) ** 0.5
        rows = tuple(row for row, peak in enumerate(peaks) if peak > far)
        worst = tensor[peaks.index(max(peaks))].reshape(-1).float().nan_to_num(0, 0, 0)
        value = worst[worst.abs().argmax()].item()
        field, indices = _in_batches(context.batches, peaks) or (name, ())
        chosen = tuple(indices[row] for row in rows[:_MOST_INDICES] if indices)
        return OddBatch(0, field, value, usual, rows, len(peaks), chosen)

    def _usual_if_exceeded(self, key: Key, peaks: list[float]) -> float | None:
        earlier = [
            max(own)
            for keys, reading in self._usual
            if (own := [peak for known, peak in zip(keys, reading.values) if known == key])
        ]
        if earlier and 0 < median(earlier) * _ABOVE_EARLIER_BATCHES < max(peaks):
            return median(earlier)
        most = sorted(peaks)[(len(peaks) - 1) * 3 // 4]
        are_fractions = max(peaks) <= 1  # Such as a noise schedule's, which span many powers.
        return most if 0 < most * _ABOVE_OTHER_ROWS < max(peaks) and not are_fractions else None

    def _fields(
        self, context: StepContext, read: Iterable[tuple[Site, Tensor]]
    ) -> list[tuple[Key, str, Tensor]]:
        """The models' inputs, and the other tensors with as many rows, such as targets."""
        named = [(f"the model's {name}", t) for name, t in context.inputs if _has_rows(t)]
        sizes = {len(tensor) for _, tensor in named}
        state = (t.tensor for t in self._registry.parameters() + self._registry.buffers())
        seen = {t.untyped_storage() for t in (*state, *(t for _, t in named)) if is_dense(t)}
        for site, tensor in read:
            if len(named) >= _MOST_FIELDS:
                break
            fits = _has_rows(tensor) and len(tensor) in sizes
            if fits and (storage := tensor.untyped_storage()) not in seen:
                seen.add(storage)
                named.append((f"a tensor that {frames.place(site.stack)} reads", tensor))
        named = [(name, t) for name, t in named if not self._carried.holds(t.untyped_storage())]
        return [((name, t.dtype, t.dim(), t.shape[1:2]), name, t) for name, t in named]


def _has_rows(tensor: Tensor) -> bool:
    is_numeric = tensor.is_floating_point() or tensor.dtype in (torch.int32, torch.int64)
    plain = type(tensor) is Tensor and is_dense(tensor) and not tensor.requires_grad
    return plain and is_numeric and tensor.dim() > 0 and tensor.numel() > 0


def _row_peaks(tensor: Tensor) -> Tensor:
    """Each row's largest magnitude. A row with a mask's -inf or a missing value counts as 0."""
    rows = tensor.unsqueeze(-1) if tensor.element_size() > 1 else tensor.float().unsqueeze(-1)
    others = tuple(range(1, rows.dim()))
    peaks = torch.maximum(rows.amax(others), -rows.amin(others)).float()
    return peaks.nan_to_num(0, 0, 0)


def _in_batches(batches: Sequence[Batch], peaks: list[float]) -> tuple[str, Sequence[int]] | None:
    """The name and dataset indices of the DataLoader's field whose rows have these peaks."""

    def fields() -> Iterator[tuple[Batch, str, Tensor]]:
        for batch in reversed(batches):
            yield from ((batch, *field) for field in named_tensors(batch.content, "batch"))

    for batch, name, tensor in fields():
        has_as_many_rows = _has_rows(tensor) and len(tensor) == len(peaks)
        if has_as_many_rows and _row_peaks(tensor).tolist() == peaks:
            indices = batch.dataset_indices
            return name, indices if len(indices) == len(peaks) else ()
    return None
