"""An edit of one step's batch, in a form that another run of the script can be given."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from nandiag.plain import expect


@dataclass(frozen=True)
class Witness:
    """An edit of one step's batch. Its fields are the keys of `witness` in a checkpoint."""

    edit: str  # In words.
    step: int
    updates: int  # It applies once the script has made this many updates,
    backwards: int  # and this many backward passes.
    skipped_draws: int = 0  # Of torch's random numbers, before the step draws its first.
    fetch: int | None = None  # For a DataLoader's batch: how many batches come before it,
    batch: list[Tensor | None] = field(default_factory=list)  # and its tensors (None: unedited).
    replaced: list[list[Tensor]] = field(default_factory=list)  # Otherwise: old and new values.

    @staticmethod
    def checked(data: Any) -> Witness:
        witness = Witness(**data)
        expect(witness.edit, str)
        for number in (witness.step, witness.updates, witness.backwards, witness.skipped_draws):
            expect(number, int)
        for old, new in witness.replaced:
            expect(old, Tensor), expect(new, Tensor)
        for tensor in witness.batch:
            expect(tensor, Tensor | None)
        return witness
