"""The edits that are tried on a batch: one function for each kind."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from nandiag.probe.edit import Edit, Field, Kind, StepBatch
from nandiag.probe.observed import Observed
from nandiag.tensors import stats

BOLD = "bold edit: "
_ROWS = 2  # That each kind is tried on.
_MOST_CLASSES = 3
_RAREST = 1e-6  # Of an edit's batches, among those that a long run may draw.
_DRAWS, _DRAWS_OF_DROPOUT = 100, 2
_DROPOUT = ("bernoulli", "dropout", "attention", "rnn")
_MOST_ELEMENTS = 1 << 25  # That are read of each tensor, which may be mapped from a huge file.


class Edits:
    """Makes the edits of one batch."""

    def __init__(
        self,
        batch: StepBatch,
        observed: Sequence[Observed],
        predictions: Sequence[tuple[Tensor, Tensor]],
        chance: random.Random,
    ) -> None:
        """`predictions` has each after the target that the step compared it with."""
        self._batch, self._predictions = batch, predictions
        self._observed = [own for own in observed if own.has_rows]
        # Rows with the least padding come first: one that has little else is bold on its own.
        filled = torch.zeros(batch.size)
        for own in self._observed:
            is_filled = own.is_ordinary & ((own.field.values != 0) | _is_label(own))
            filled += is_filled.reshape(batch.size, -1).float().mean(1)
        rows = chance.sample(range(batch.size), batch.size)
        self._rows = sorted(rows, key=filled.tolist().__getitem__, reverse=True)

    def plausible(self) -> list[Kind]:
        return [
            unusual_samples(self._batch, self._rows[0]),
            self._constant_rows(),
            self._silent_ends(),
            self._duplicates(),
            self._copies_between_fields(),
            self._exact_predictions(self._rows[:_ROWS]),
            self._batches_of_one(),
            self._rare_classes(),
        ]

    def _row(self, own: Observed, *rows: int) -> Tensor:
        where = torch.zeros(self._batch.size, *[1] * (own.field.values.dim() - 1), dtype=torch.bool)
        where[list(rows)] = True
        return where

    def _with_rows(self, rows: Sequence[int]) -> dict[Field, Tensor]:
        """The batch made of these rows. Whole samples move, so all ties between fields hold."""
        return {own.field: own.field.values[list(rows)] for own in self._observed}

    def _constant_rows(self) -> Kind:
        for own in self._observed:
            values = own.field.values
            is_number = own.is_continuous or values.is_floating_point()
            constants = own.constants() if values[0].numel() > 1 else []
            for value in constants[: None if is_number else 1]:  # No id is larger than another.
                row = self._rows[0]
                if changed := own.changed(self._row(own, row), value):
                    words = f"made constant, at {value:.4g}, a value seen in the data"
                    yield Edit("constant row", f"row {row} of {own.field.name} {words}", changed)

    def _silent_ends(self) -> Kind:
        """Silence the second half of a waveform, as in a short clip or at a pause."""
        for own in (own for own in self._observed if own.is_waveform):
            row, length = self._rows[0], own.field.values.shape[-1]
            where = self._row(own, row) & (torch.arange(length) >= length // 2)
            if changed := own.changed(where, 0.0):
                words = f"the second half of row {row} of {own.field.name} made silent"
                yield Edit("silence", words, changed)

    def _duplicates(self) -> Kind:
        size = self._batch.size
        for row in self._rows[:_ROWS] if size > 1 else ():
            for other in dict.fromkeys(((row + 1) % size, (row + size // 2) % size)):
                rows = [row if own == other else own for own in range(size)]
                yield Edit(
                    "duplicate", f"row {other} made a copy of row {row}", self._with_rows(rows)
                )

    def _copies_between_fields(self) -> Kind:
        """Make a row of one field equal to that of another, as in a pair of equal images."""
        for one, other in itertools.combinations(self._observed, 2):
            first, second = one.field.values, other.field.values
            if first.dim() < 2 or (first.shape, first.dtype) != (second.shape, second.dtype):
                continue
            rows = (row for row in self._rows if one.editable[row].equal(other.editable[row]))
            for row in itertools.islice((r for r in rows if other.is_near_range(first[r])), 1):
                if changed := other.changed(self._row(other, row), first):
                    words = (
                        f"row {row} of {other.field.name} made equal to that of {one.field.name}"
                    )
                    yield Edit("duplicate", words, changed)

    def _exact_predictions(self, rows: Sequence[int], together: bool = False) -> Kind:
        for own, (target, prediction) in itertools.product(self._observed, self._predictions):
            values = own.field.values
            if not own.is_continuous or not stats.same_values(target.flatten(), values.flatten()):
                continue
            new = prediction.to("cpu").reshape(values.shape)
            fitting = [row for row in self._rows if together or own.is_near_range(new[row])]
            for chosen in [rows] if together else ([row] for row in fitting[: len(rows)]):
                which = "every row" if together else f"row {chosen[0]}"
                if changed := own.changed(self._row(own, *chosen), new):
                    words = f"{which} of {own.field.name} set to the model's own prediction"
                    yield Edit("exact prediction", words, changed)

    def _batches_of_one(self) -> Kind:
        size, row = self._batch.size, self._rows[0]
        values = {own: own.values[[row]] for own in self._batch.cuttable if len(own.values) == size}
        if values and size > 1:
            words = f"the batch cut to row {row} alone, as an epoch's last batch may be"
            for sizes in (None, (size, 1)):
                yield Edit("batch of one", words, values, sizes=sizes)

    def _rare_classes(self) -> Kind:
        size = self._batch.size
        for own in filter(_is_label, self._observed):
            labels = own.field.values.flatten()
            classes, counts = labels[own.is_ordinary.flatten()].unique(return_counts=True)
            is_balanced = len(counts.unique()) == 1  # By a sampler, or there are no classes.
            for place in () if is_balanced else counts.argsort(stable=True)[:_MOST_CLASSES]:
                label, count = classes[place].item(), int(counts[place])
                members = (labels == label).nonzero().flatten().tolist()
                others = [r for r in self._rows if r not in members and own.is_ordinary[r].all()]
                if (1 - count / size) ** size < _RAREST:
                    continue
                for left in range(min(count, 2)):
                    replaced = dict(zip(members[left:], itertools.cycle(others)))
                    rows = [replaced.get(row, row) for row in range(size)]
                    how = "with one member only" if left else "absent"
                    words = (
                        f"class {label:g} of {own.field.name} {how}, and other rows in its place"
                    )
                    yield Edit("rare class", words, self._with_rows(rows))

    def bold(self) -> list[Kind]:
        """The kinds of edit that go beyond what the data has shown."""
        kinds = (
            self._blank_rows(),
            self._negated_rows(),
            self._copies_of_one_row(),
            self._exact_predictions(self._rows, together=True),
        )
        return list(map(_labelled_bold, kinds))

    def _filled(self, own: Observed, where: Tensor, new: Tensor | float) -> dict[Field, Tensor]:
        values = own.field.values
        return {own.field: torch.where(where, torch.as_tensor(new).to(values.dtype), values)}

    def _blank_rows(self) -> Kind:
        row = self._rows[0]
        everything: dict[Field, Tensor] = {}
        for own in (own for own in self._observed if own.field.values.dim() > 1):
            name, where = own.field.name, self._row(own, row)
            for value in dict.fromkeys((*own.padding[:2], 0.0)):
                what = f"all padding ({value:g})" if value in own.padding else "all zero"
                yield Edit("", f"row {row} of {name} made {what}", self._filled(own, where, value))
            everything |= self._filled(own, where, next(iter(own.padding), 0.0))
            length = own.field.values.shape[-1]
            for end, part in (("start", slice(length // 2)), ("end", slice(length // 2, None))):
                half = torch.zeros(length, dtype=torch.bool)
                half[part] = True
                words = f"the {end} of row {row} of {name} made zero"
                yield Edit("", words, self._filled(own, where & half, 0.0))
        if len(everything) > 1:
            yield Edit("", f"row {row} made all padding or zero, in every field", everything)

    def _negated_rows(self) -> Kind:
        row = self._rows[0]
        for own in (own for own in self._observed if own.field.values.is_floating_point()):
            negated = self._filled(own, self._row(own, row), -own.field.values)
            yield Edit("", f"row {row} of {own.field.name} negated", negated)

    def _copies_of_one_row(self) -> Kind:
        row, size = self._rows[0], self._batch.size
        if size > 1:
            yield Edit("", f"every row made a copy of row {row}", self._with_rows([row] * size))


def _labelled_bold(kind: Kind) -> Kind:
    for edit in kind:
        yield Edit("bold", BOLD + edit.words, edit.values)


def other_draws(random_ops: set[str]) -> Kind:
    """Draw the step's random numbers anew, as a long run does for noise, masks and samples."""
    is_dropout = all(any(word in op for word in _DROPOUT) for op in random_ops)
    for number in range(1, 1 + (_DRAWS_OF_DROPOUT if is_dropout else _DRAWS) * bool(random_ops)):
        words = "the step's random numbers drawn anew"
        yield Edit("other random numbers", words, skipped_draws=number)


def _is_label(own: Observed) -> bool:
    values = own.field.values
    is_discrete = own.is_binary or not (values.is_floating_point() or own.is_continuous)
    return values[0].numel() == 1 and is_discrete and not values.is_complex()


def unusual_samples(batch: StepBatch, row: int) -> Kind:
    """Put the dataset's most unusual samples in place of `row`, if the batch is a slice of it.

    The run is going to meet these by itself.
    """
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
    """Each sample's scores. One with a NaN or Inf has none: the script may well list those."""
    values = samples.float()
    is_finite = values.isfinite().all(1)
    high, low = values.amax(1), values.amin(1)
    scores = {"the highest value": high, "the lowest value": -low}
    if values.shape[1] > 1:
        scores["the least spread"] = low - high
        scores["the most zeros"] = (values == 0).sum(1).float()
    for what, score in scores.items():
        yield what, torch.where(is_finite, score, -torch.inf)
