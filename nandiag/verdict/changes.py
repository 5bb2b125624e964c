"""What can change in a run and turn it for the worse, as plain data."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class RateChange:
    """A group's learning rate turned negative, or jumped up."""

    step: int
    group: str  # Empty if the run has only one.
    before: float
    after: float


@dataclass(frozen=True)
class ModeChange:
    """Normalisation layers that are being trained were in evaluation mode from this step on."""

    step: int
    layers: tuple[str, ...]
    were_ever_trained: bool  # If not, their running statistics are still the initial ones.
    until: int | None = None


@dataclass(frozen=True)
class LoadedState:
    """An optimizer made this step's update from state that had been loaded into it."""

    step: int
    optimizer: str
    damaged: int = 0  # Entries whose second moment is far too small for their first,
    checked: int = 0  # among so many,
    tensor: str | None = None  # and the parameter that has most of them.


@dataclass(frozen=True)
class OddBatch:
    """An input or a target was far larger than the others."""

    step: int
    field: str
    value: float
    usual: float  # The largest magnitude in earlier batches, or else in most of its own rows.
    rows: tuple[int, ...]
    batch_size: int
    dataset_indices: tuple[int, ...] = ()


Change = RateChange | ModeChange | LoadedState | OddBatch
