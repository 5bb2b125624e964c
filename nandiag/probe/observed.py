"""What the batches so far show about a field: its ranges, its padding, and its ties to others.

An edit is plausible if it keeps to all of that. In doubt, a value is left alone.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from nandiag.probe.edit import Field, StepBatch
from nandiag.tensors import stats

_SAMPLE = 1 << 16  # Elements that are sorted or counted.
_FEW_VALUES = 16  # Up to here a field is discrete.
_ENOUGH_ROWS = 8  # For an order that all of them show not to be chance.
_NARROW = 64  # Columns. So few are features with scales of their own, and more are a signal.
_SIGNALS = (torch.uint8, torch.int8, torch.int16)  # Pixels and audio samples, unlike ids.


class Observed:
    """The values that one field of a batch may take."""

    def __init__(self, own: Field, batch: StepBatch, earlier: Sequence[Tensor]) -> None:
        """`earlier` has the field's values in the steps before."""
        self.field, self.has_rows = own, batch.has_rows(own)
        self.is_frozen = own.values.is_complex() or own.values.dtype == torch.bool
        values = own.values.abs() if own.values.is_complex() else own.values
        alike = [t for t in earlier if t.shape[1:] == values.shape[1:] and t.is_floating_point()]
        self._pool = pool = _wide(torch.cat([*alike, values]))  # Ids may mean other things there.
        self._others = [other for other in batch.fields if other is not own]
        distinct, counts = _sample(pool[pool.isfinite()]).unique(return_counts=True)
        is_number = values.is_floating_point() or values.dtype in _SIGNALS
        are_all_different = len(distinct) > 2 and counts.max() == 1 and (distinct % 1).any()
        self.is_continuous = is_number and bool(len(distinct) > _FEW_VALUES or are_all_different)
        self.is_binary = len(distinct) <= 2
        self.padding = _sentinels(distinct, counts) + ([] if is_number else _padding_ids(values))
        self.is_ordinary = self._ordinary(_wide(values))
        self.editable = self.is_ordinary & ~self._masked_out()
        seen = self._ordinary(pool) & ((pool != 0) | self.is_binary | (not is_number))
        self.values = _sample(pool[seen]).sort().values  # Those that an edit may use.
        # One or two rows say nothing about columns. Only a short row of numbers may yet have some.
        is_sequence = pool.dim() == 2 and (pool.shape[1] > _NARROW or not is_number)
        by_column = self.has_rows and not (is_sequence and len(pool) < 3)
        self.low, self.high = _ranges(pool, seen, by_column)
        is_flag = self.is_binary and own is not batch.fields[0]  # A mask, unless it is the input.
        self.is_frozen |= is_flag or not len(self.values) or self._has_structure(is_number)
        is_table = self.is_continuous and pool.dim() == 2
        if is_table and len(pool) >= _ENOUGH_ROWS:
            self.editable &= ~((pool == 0) | (pool == 1)).all(0)  # Its one-hot columns.

    @property
    def is_waveform(self) -> bool:
        """Whether its rows are long, and swing about 0."""
        is_long = self._pool.dim() in (2, 3) and self._pool.shape[-1] > _NARROW
        swings = bool((self.low < 0).all() and (self.high > 0).all())
        return self.is_continuous and is_long and swings

    def _ordinary(self, values: Tensor) -> Tensor:
        return values.isfinite() & ~torch.isin(
            values, torch.tensor(self.padding, dtype=values.dtype)
        )

    def _masked_out(self) -> Tensor:
        """The elements that a mask, or a field of lengths, marks as padding."""
        values = self.field.values
        found = torch.zeros(values.shape, dtype=torch.bool)
        for other in self._others:
            found |= _padding_by(other.values, values)
        return found

    def _has_structure(self, is_number: bool) -> bool:
        """Whether the values hang together, so that none can change alone."""
        values, pool = self.field.values, self._pool
        if any(_padding_by(values, other.values).any() for other in self._others):
            return True
        if pool.shape[-1] >= _ENOUGH_ROWS and (pool.diff() >= 0).all():  # Offsets, or times.
            return True
        if not is_number:
            return values.dim() == 1 and len(values.unique()) == len(values)
        if pool.dim() == 1 or not pool.isfinite().all():
            return False
        if pool.shape[-1] == pool.shape[-2] and torch.allclose(pool, pool.mT):
            return True
        # As in probabilities, unit vectors and standardised samples.
        axes = {(1,), (pool.dim() - 1,), tuple(range(1, pool.dim()))}
        totals = [total.sum(axis) for axis in axes for total in (pool, pool.square())]
        return any(t.numel() > 1 and t.std() <= 1e-3 * t.abs().mean() + 1e-6 for t in totals)

    def _likely_range(self) -> tuple[Tensor, Tensor]:
        """Each column's seen range, widened: a few rows show only its sign, and a bound of 1."""
        width = (self.high - self.low) / 2
        low = torch.where(self.low >= 0, (self.low - width).clamp(min=0), self.low - width)
        high = torch.where(self.high <= 0, (self.high + width).clamp(max=0), self.high + width)
        return low, torch.where(self.high <= 1, high.clamp(max=1), high)

    def is_near_range(self, row: Tensor) -> bool:
        if self.is_frozen:
            return False
        low, high = self._likely_range()
        return bool(((row >= low) & (row <= high) | ~row.isfinite()).all())

    def constants(self) -> list[float]:
        """A few seen values that fit every column."""
        low, high = self._likely_range()
        used = self.editable.any(0, keepdim=True)
        floor = torch.where(used, low, -math.inf).amax()
        ceiling = torch.where(used, high, math.inf).amin()
        fitting = self.values[
            (self.values >= floor) & (self.values <= ceiling) & (self.values != 0)
        ]
        if not len(fitting):
            return []
        places = (len(fitting) // 2, 0, -1, int(fitting.abs().argmin()))
        return list(dict.fromkeys(float(fitting[place]) for place in places))

    def changed(self, where: Tensor, new: Tensor | float) -> dict[Field, Tensor] | None:
        """The field with `new` in those places that may change, and any copy of it likewise.

        None if nothing would change, or if that would break an order that the data has shown.
        """
        old = self.field.values
        if self.is_frozen:
            return None
        values = torch.where(where & self.editable, torch.as_tensor(new).to(old.dtype), old)
        twins = [other for other in self._others if _is_copy(other.values, old)]
        has_blank_row = old.dim() > 1 and (_blank_rows(values) & ~_blank_rows(old)).any()
        if stats.same_values(values, old):
            return None
        if has_blank_row or not self._keeps_order(values, twins):
            return None
        copies = {own: torch.where(own.values == old, values, own.values) for own in twins}
        return {self.field: values, **copies}

    def _keeps_order(self, values: Tensor, twins: list[Field]) -> bool:
        """Whether the values keep the data's orders, such as that no start is after its end."""
        old, pool = self.field.values, self._pool
        for other in (other.values for other in self._others if other not in twins):
            if (other.shape, other.dtype) == (old.shape, old.dtype) and old.numel() >= _ENOUGH_ROWS:
                for compare in (torch.le, torch.ge):
                    if compare(old, other).all() and not compare(values, other).all():
                        return False
        has_few_columns = pool.dim() != 1 and pool.shape[-1] <= _FEW_VALUES
        if not (has_few_columns and self.has_rows):
            return True
        return bool((_column_order(values) | ~_column_order(pool)).all())


def _wide(values: Tensor) -> Tensor:
    return values if values.dtype in stats.WIDE else values.double()


def _sample(values: Tensor) -> Tensor:
    """A sample that is evenly spread over a flat tensor, and has both extremes."""
    if len(values) <= _SAMPLE:
        return values
    return torch.cat([values[:: len(values) // _SAMPLE | 1], torch.stack(values.aminmax())])


def _is_copy(other: Tensor, values: Tensor) -> bool:
    """Whether the two are equal, but for negative ids, as a language model's input and labels."""
    if (other.shape, other.dtype) != (values.shape, values.dtype):
        return False
    if values.is_floating_point() or values.is_complex():
        return stats.same_values(other, values)
    return bool(((other == values) | (other < 0) | (values < 0)).all())


def _blank_rows(values: Tensor) -> Tensor:
    return (values == 0).flatten(1).all(1)


def _column_order(values: Tensor) -> Tensor:
    rows = values.flatten(0, -2)
    return ~(rows[:, :, None] > rows[:, None, :]).any(0)


def _sentinels(distinct: Tensor, counts: Tensor) -> list[float]:
    """The extremes that repeat far from the rest, as -1 for "not known" or 255 for "no class"."""
    if len(distinct) < 3:
        return []
    gaps = distinct.diff()
    far = max(10 * float(gaps.median()), float(distinct[-2] - distinct[1]) / 10)
    return [float(distinct[end]) for end in (0, -1) if counts[end] > 1 and gaps[end] > far]


def _padding_ids(values: Tensor) -> list[float]:
    """Negative ids, those that fill a row's start or end, and those that each row has once."""
    found = set(values[values < 0].unique().tolist())
    if values.dim() == 2 and values.shape[1] > 2:
        for end, inner in ((0, 1), (-1, -2)):
            found.update(values[values[:, end] == values[:, inner], end].tolist())
        if len(values) > 2:
            found.update(v for v in values[0].tolist() if ((values == v).sum(1) == 1).all())
    return sorted(map(float, found))


def _padding_by(marks: Tensor, values: Tensor) -> Tensor:
    """The elements of `values` that are all alike where a mask or a list of lengths says so."""
    nothing = torch.zeros((), dtype=torch.bool)
    are_real = not (marks.is_complex() or values.is_complex())
    if not are_real or len(marks) != len(values):
        return nothing
    choices = []
    is_integer = not marks.is_floating_point() and marks.dtype != torch.bool
    if marks.dim() == 1 and is_integer:  # It may be a list of lengths.
        for axis in (axis for axis in range(1, values.dim()) if values.shape[axis] >= marks.max()):
            beyond = torch.arange(values.shape[axis]) >= marks[:, None]
            shape = [size if own in (0, axis) else 1 for own, size in enumerate(values.shape)]
            choices.append(beyond.reshape(shape))
    elif marks.dim() <= values.dim() and len(_sample(marks.flatten()).unique()) == 2:
        mask = (marks != 0).reshape(*marks.shape, *[1] * (values.dim() - marks.dim()))
        if all(own in (1, size) for own, size in zip(mask.shape, values.shape)):
            choices += [~mask, mask]
    for choice in (choice.expand(values.shape) for choice in choices):
        inside = _wide(values[choice]).nan_to_num(0.5)
        if len(inside) and inside.amin() == inside.amax():
            return choice
    return nothing


def _ranges(pool: Tensor, seen: Tensor, by_column: bool) -> tuple[Tensor, Tensor]:
    """The lowest and highest value: for each channel or column, where those differ."""
    lows, highs = torch.where(seen, pool, math.inf), torch.where(seen, pool, -math.inf)
    whole = [1] * pool.dim()
    low, high = lows.amin().reshape(whole), highs.amax().reshape(whole)
    for axis in {1, pool.dim() - 1} if by_column and pool.dim() > 1 else ():
        rest = [own for own in range(pool.dim()) if own != axis]
        own_low, own_high = lows.amin(rest, keepdim=True), highs.amax(rest, keepdim=True)
        if _differ(torch.where(seen, pool, math.nan), rest, own_high - own_low):
            is_seen = own_low <= own_high
            low = torch.where(is_seen, torch.maximum(low, own_low), low)
            high = torch.where(is_seen, torch.minimum(high, own_high), high)
    return low, high


def _differ(values: Tensor, rest: list[int], widths: Tensor) -> bool:
    """Whether the slices along the one axis that is not in `rest` differ in level or in spread."""
    widths = widths[widths.isfinite()]
    if len(widths) < 2:
        return False
    means = values.nanmean(rest, keepdim=True)
    within = (values - means).square().nanmean()
    between = (means - values.nanmean()).square().nanmean() * values.numel() / means.numel()
    most = 10 if len(widths) <= _NARROW else 1000
    return bool(between > 4 * within or widths.amax() > most * widths.amin())
