"""Move a few values at a time, and keep the moves that bring a risky op nearer to its edge."""

from __future__ import annotations

import math
import random
from collections.abc import Generator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nandiag import words
from nandiag.probe.edit import Distances, Edit, Kind
from nandiag.probe.margins import RiskyOp
from nandiag.probe.observed import Observed

_FIRST_MOVES = 48
_MOST_OPS = 3
_MOST_MOVES, _PATIENCE = 400, 100  # For one op: in all, and without getting nearer.


class _Attempt(NamedTuple):
    observed: Observed
    row: int | None  # The only one that it changes. None in a field that has no rows.
    values: Tensor


class Steering:
    """Climbs towards the edges of the few ops that the batch has the most hold on."""

    def __init__(
        self, observed: Sequence[Observed], start: Distances, chance: random.Random
    ) -> None:
        self._observed = [own for own in observed if not own.is_frozen]
        self._start, self._chance = start, chance
        self._generator = torch.Generator().manual_seed(chance.getrandbits(32))
        self._best: dict[RiskyOp, tuple[float, _Attempt]] = {}

    def edits(self) -> Kind:
        if not (self._observed and self._start):
            return
        for number in range(_FIRST_MOVES):
            own = self._observed[number % len(self._observed)]
            row = self._chance.randrange(len(own.field.values)) if own.has_rows else None
            yield from self._move(_Attempt(own, row, own.field.values))
        promising = [risky for risky in self._best if self._gain(risky) > 1]
        for risky in sorted(promising, key=self._gain, reverse=True)[:_MOST_OPS]:
            in_vain = 0
            for _ in range(_MOST_MOVES):
                before, start = self._best[risky]
                if not (yield from self._move(start)):
                    break
                in_vain = 0 if self._best[risky][0] < before else in_vain + 1
                if in_vain >= _PATIENCE:
                    break

    def _gain(self, risky: RiskyOp) -> float:
        return self._start.get(risky, 0) / self._best[risky][0]

    def _move(self, start: _Attempt) -> Generator[Edit, Distances | None, bool]:
        """Try one random move from `start`. Returns False if it did harm."""
        own, old = start.observed, start.observed.field.values
        values = torch.where(self._places(start), self._donor(start).to(old.dtype), start.values)
        changed = own.changed(values != old, values)
        if changed is None:
            return True
        values = changed[own.field]
        count = int(((values != old) & own.editable).sum())
        if start.row is None and 2 * count > old.numel():
            return True
        where = own.field.name if start.row is None else f"row {start.row} of {own.field.name}"
        what = f"{words.count(count, 'value')} in {where} replaced by others seen in the data"
        distances = yield Edit("steered", what, changed)
        for risky, distance in (distances or {}).items():
            # A move that changes nothing is kept too, since the next one may start from there.
            if risky not in self._best or distance <= self._best[risky][0]:
                self._best[risky] = distance, start._replace(values=values)
        return distances is not None

    def _places(self, start: _Attempt) -> Tensor:
        """A random few or many of the row's elements, or of its columns."""
        shape = list(start.values.shape)
        for axis in range(len(shape)):
            is_row = axis == 0 and start.row is not None
            moves_as_one = is_row or (axis < len(shape) - 1 and self._chance.random() < 0.5)
            if moves_as_one:
                shape[axis] = 1
        total = math.prod(shape)
        count = int(total ** (self._chance.random() ** 2) + 0.5)
        places = (torch.randperm(total, generator=self._generator) < count).reshape(shape)
        if start.row is None:
            return places
        rows = torch.arange(len(start.values)) == start.row
        return places & rows.reshape(-1, *[1] * (len(shape) - 1))

    def _donor(self, start: _Attempt) -> Tensor:
        """Values that the data has had in such places. Ids stay in their column, or their list."""
        own, values = start.observed, start.observed.field.values
        is_number = own.is_continuous or values.is_floating_point()
        if is_number and self._chance.random() < 0.7:
            return self._chance.choice((own.low, own.high))
        axis = -1 if start.row is None else 0
        place = self._chance.randrange(values.shape[axis])
        donor, is_usable = (t.narrow(axis, place, 1) for t in (values, own.editable))
        return torch.where(is_usable, donor, start.values)
