"""A step's batch as the search sees it, and one edit of it."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass, field

from torch import Tensor

from nandiag.probe.margins import RiskyOp
from nandiag.rerun.logged_call import Output


@dataclass(frozen=True, eq=False)
class Field:
    """One tensor of a batch."""

    name: str
    source: Tensor | Output  # The script's own tensor, or the result of one of the step's calls.
    values: Tensor  # A copy on the CPU, as the step found it.
    view: Tensor | None = None  # Unless a DataLoader gave it: its values where they lie.


@dataclass(frozen=True)
class StepBatch:
    fields: tuple[Field, ...]
    size: int
    # What to cut for a batch of one: the fields, or the indices that picked them. There is nothing
    # if the script's batches are always full.
    cuttable: tuple[Field, ...]
    fetch: int | None = None  # If a DataLoader gave it: how many batches came before,
    content: tuple[Tensor, ...] = ()  # and all its tensors.

    def has_rows(self, own: Field) -> bool:
        """Whether it has one row for each sample, unlike a graph's edges."""
        return len(own.values) == self.size


@dataclass(frozen=True)
class Edit:
    kind: str = ""  # Such as "constant row".
    words: str = ""
    values: dict[Field, Tensor] = field(default_factory=dict)  # Of the fields that it changes.
    skipped_draws: int = 0  # Of random numbers, before the step draws its first.
    sizes: tuple[int, int] | None = None  # The old and new batch size, to replace in logged calls.

    @property
    def is_none(self) -> bool:
        return not self.kind

    @property
    def changes_indices(self) -> bool:
        return any(
            not new.is_floating_point() or new.shape != own.values.shape
            for own, new in self.values.items()
        )


Distances = dict[RiskyOp, float]
# Makes the edits of one kind. It is sent what came of each: None if that did harm.
Kind = Generator[Edit, Distances | None, None]
