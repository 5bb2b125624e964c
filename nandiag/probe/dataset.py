"""Where a batch is a slice of tensors in memory, find their most unusual samples."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from nandiag.probe.edit import Edit, Field, Kind, StepBatch

_MOST_ELEMENTS = 1 << 25  # That are read of each tensor, which may be mapped from a huge file.


def unusual_samples(batch: StepBatch, row: int) -> Kind:
    """The run is going to meet these by itself. Each takes the place of `row`, in all fields."""
    fields = [own for own in batch.fields if batch.has_rows(own)]
    found = {own: rest for own in fields if (rest := _rest_of_dataset(own))}
    starts = {start for start, _ in found.values()}
    if len(found) < len(batch.fields) or len(starts) != 1:
        return
    length = min(len(samples) for _, samples in found.values())
    tables = {own: samples[:length].to("cpu") for own, (_, samples) in found.items()}
    tried: set[int] = set()
    for own, samples in tables.items():
        for what, scores in _scores(samples.reshape(length, -1)):
            index = int(scores.argmax())
            if index < batch.size or index in tried:
                continue
            tried.add(index)
            values = {other: other.values.clone() for other in tables}
            for other, new in values.items():
                new[row] = tables[other][index]
            sample = f"sample {min(starts) + index:,} of the data"
            words = f"row {row} replaced by {sample}, whose {own.name} has {what}"
            yield Edit("unusual sample", words, values)


def _rest_of_dataset(own: Field) -> tuple[int, Tensor] | None:
    """The number of its first row in the tensor that it is a view of, and all rows from there."""
    view = own.view
    if view is None or view.is_complex() or not view.stride(0):
        return None
    shape, strides = view.shape[1:], view.stride()
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides[1:]))
    left = view.untyped_storage().nbytes() // view.element_size() - int(view.storage_offset())
    rows = min((left - extent) // strides[0] + 1, _MOST_ELEMENTS // shape.numel())
    if extent > strides[0] or rows <= len(view):  # Its rows are not the dataset's, or are the last.
        return None
    return int(view.storage_offset()) // strides[0], view.as_strided((rows, *shape), strides)


def _scores(samples: Tensor) -> Iterator[tuple[str, Tensor]]:
    """A sample with a NaN or an Inf has none: the script may well have a list of those."""
    values = samples.float()
    is_finite = values.isfinite().all(1)
    high, low = values.amax(1), values.amin(1)
    scores = {"the highest value": high, "the lowest value": -low}
    if values.shape[1] > 1:
        scores["the least spread"] = low - high
        scores["the most zeros"] = (values == 0).sum(1).float()
    for what, score in scores.items():
        yield what, torch.where(is_finite, score, -torch.inf)
