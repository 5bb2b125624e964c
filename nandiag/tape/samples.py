"""Put a fault's samples into words, from the batch that its checkpoint holds."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from nandiag.causes.phrases import dtype_name
from nandiag.diagnosis import Fault
from nandiag.tape.snapshot import Snapshot

_MOST_SAMPLES, _MOST_FIELDS, _MOST_VALUES, _LONGEST_TEXT = 3, 8, 12, 400


def describe(snapshot: Snapshot, fault: Fault | None) -> tuple[str, ...]:
    """A line for each field of each sample: its text or path, or a summary of its numbers."""
    indices = fault.sample.dataset_indices if fault and fault.sample else ()
    suspects = fault.suspects if fault else ()
    if suspects and not indices:
        indices = suspects[0].dataset_indices
    lines = []
    for index in indices[:_MOST_SAMPLES]:
        for batch in [own for own in snapshot.batches if index in own["indices"]][:1]:
            row, size = batch["indices"].index(index), len(batch["indices"])
            fields = list(_fields(batch["content"], "batch", row, size))[:_MOST_FIELDS]
            lines += [f"index {index}, {name}: {_shown(value)}" for name, value in fields]
    return tuple(lines)


def _fields(content: Any, name: str, row: int, size: int) -> Iterator[tuple[str, Any]]:
    if isinstance(content, Tensor):
        if content.dim() and len(content) == size:
            yield name, content[row]
    elif isinstance(content, dict):
        for key, value in content.items():
            yield from _fields(value, f"{name}.{key}", row, size)
    elif isinstance(content, list):
        has_rows = len(content) == size and all(isinstance(v, str | int | float) for v in content)
        if has_rows:
            yield name, content[row]
        for place, value in enumerate([] if has_rows else content):
            yield from _fields(value, f"{name}[{place}]", row, size)


def _shown(value: Any) -> str:
    if not isinstance(value, Tensor):
        text = repr(value)
        return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}..."
    typed = f"{dtype_name(value.dtype)}{list(value.shape)}"
    numbers = (value.abs() if value.is_complex() else value).flatten().double()
    if len(numbers) <= _MOST_VALUES:
        return f"{typed} {', '.join(f'{number:g}' for number in numbers.tolist())}"
    finite = numbers[numbers.isfinite()]
    span = f", from {finite.min():g} to {finite.max():g}" if len(finite) else ""
    bad = len(numbers) - len(finite)
    return f"{typed}{span}" + (f", {bad:,} not finite" if bad else "")
