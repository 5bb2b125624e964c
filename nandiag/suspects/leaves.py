"""Suspect an input, a weight or a buffer. Each is shown by running the tape again without it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from nandiag import words
from nandiag.causes.phrases import dtype_name, index, number
from nandiag.diagnosis import Event, Suspect
from nandiag.frames import on_line
from nandiag.suspects.phrases import is_cured_by_a_wider_type
from nandiag.suspects.terms import Step
from nandiag.suspects.values import Values
from nandiag.suspects.walk import TINY, Walk, is_out_of_range
from nandiag.tape.ops import Leaf
from nandiag.tape.refs import TensorRef
from nandiag.tensors.stats import REAL, peak_of
from nandiag.verdict import advice

_OUTLIER = 100.0  # Times the median magnitude.
_LEAST_OUTLIER = 10.0
_LARGE_DATA, _LARGE_STATE = 100.0, 10.0
_MOST_TRIALS = 3
_SAMPLE = 1 << 16  # Elements from which a median is taken.
_STRAYS = 0.25  # With a greater share of negative values, a weight is meant to have both signs.
_MOST_INDICES = 64
_WITH_WEIGHTS = ("addmm", "mm", "convolution", "bmm")


@dataclass(frozen=True)
class StateFacts:
    """What the run knows about its weights and buffers, by name."""

    never_initialised: Mapping[str, str] = field(default_factory=dict)  # Each with its role.
    constant: frozenset[str] = frozenset()  # Buffers that are as they were at the first step.


class Leaves:
    """Finds the suspects among the tensors that a culprit depends on."""

    def __init__(self, values: Values, culprit: Step, origin: Event, facts: StateFacts) -> None:
        self._values, self._tape, self._facts = values, values.tape, facts
        self._culprit, self._origin = culprit, origin
        self._readers: dict[int, tuple[TensorRef, Event]] = {}  # Each leaf's first.
        for entry in sorted(values.ancestors(culprit.written.entry)):
            op = values.op(entry)
            for view in () if op.traits.shape_only else op.reads:
                leaf = self._tape.leaves.get(view.storage)
                if leaf is None or leaf.from_model:
                    continue
                if leaf.literal and leaf.arrival.phase != "state":
                    continue
                if view.dtype == leaf.data.dtype and view.numel:
                    self._readers.setdefault(view.storage, (view, op.site))

    def _cures(self, storage: int, change: Callable[[Tensor], Tensor]) -> bool:
        written = self._culprit.written
        return bool(self._values.result_with(storage, change, written)[written.at].isfinite())

    def _each(self) -> Iterator[tuple[int, Leaf]]:
        return ((storage, self._tape.leaves[storage]) for storage in self._readers)

    def never_initialised(self) -> Suspect | None:
        names = self._facts.never_initialised
        found = [(storage, leaf) for storage, leaf in self._each() if leaf.arrival.tensor in names]
        for storage, leaf in found[:_MOST_TRIALS]:
            if self._cures(storage, _initialised):
                peak, name = peak_of(leaf.data), leaf.arrival.tensor
                held = f"values of up to {number(peak)}" if peak else "nothing but zeros"
                return self._of_state(
                    leaf,
                    f"{name} came from torch.empty, and nothing initialised it: it holds {held}. "
                    "With small random values in it, the failing op stays finite.",
                    advice.initialise(name, is_buffer=names[name or ""] == "buffer"),
                )
        return None

    def outlier(self) -> Suspect | None:
        """Suspect a few values that are far larger than the rest of their tensor."""
        found = []
        for storage, leaf in self._each():
            is_data = leaf.arrival.phase != "state"
            if not is_data and is_cured_by_a_wider_type(self._culprit):
                continue
            if sizes := _peak_and_median(leaf.data):
                found.append((not is_data, -sizes[0] / sizes[1], storage, *sizes))
        for _, _, storage, peak, usual in sorted(found)[:_MOST_TRIALS]:
            far = math.sqrt(peak) * math.sqrt(usual)
            if self._cures(storage, lambda data: data.masked_fill(data.abs() > far, usual)):  # noqa: B023
                return self._of_outlier(storage, far, usual)
        return None

    def _of_outlier(self, storage: int, far: float, usual: float) -> Suspect:
        leaf = self._tape.leaves[storage]
        odd = leaf.data[leaf.data.abs() > far]
        worst, them = number(odd[odd.abs().argmax()].item()), "them" if len(odd) > 1 else "it"
        held = (
            f"{words.count(len(odd), 'value')} as far out as {worst}, where the median magnitude "
            f"is {number(usual)}. Without {them}, the failing op stays finite."
        )
        if leaf.arrival.phase == "state":
            remedy = f"See where {leaf.arrival.tensor} was loaded or set, and repair it there."
            return self._of_state(leaf, f"{leaf.arrival.tensor} holds {held}", remedy)
        remedy = words.REPAIR_DATA
        if self._origin.remedy and peak_of(odd) < 1e4 * usual:
            remedy += f" If they are real: {words.lowered(self._origin.remedy)}"
        return self._of_data(storage, lambda data: data.abs() > far, held, remedy)

    def at_the_end_of(self, walk: Walk) -> Suspect | None:
        """Suspect the leaf at which the walk ends, which had the trouble already."""
        operand, trouble = walk.links[-1]
        storage, value = operand.view.storage, number(operand.value)
        if storage not in self._readers:
            return None
        leaf = self._tape.leaves[storage]
        if leaf.arrival.phase == "state":
            return self._state_at_the_end(walk, storage)
        if trouble == "large":
            feeds_a_layer = any(step.name in _WITH_WEIGHTS for step in walk.steps)
            is_large = feeds_a_layer and abs(operand.value) >= _LARGE_DATA
            if not (is_large and self._cures(storage, _scaled_down)):
                return None
            held = f"values such as {value}. Scaled down to 1, they leave the failing op finite."
            remedy = "Standardise the inputs, with the same mean and scale for every batch."
            return self._of_data(storage, torch.zeros_like, held, remedy)
        if abs(operand.value) < TINY:  # A blank row or a rounding error is no error in the data.
            return None

        def is_bad(data: Tensor) -> Tensor:
            return is_out_of_range(data, trouble)

        if not self._cures(storage, lambda data: data.masked_fill(is_bad(data), 0.5)):
            return None
        bad = int(is_bad(operand.tensor).sum())
        wrong = "below 0" if trouble == "negative" else "past 1"
        held = (
            f"{value} ({bad:,} of {operand.tensor.numel():,} values {wrong}). With all values in "
            "range, the failing op stays finite."
        )
        remedy = (
            f"Repair the data, or the formula if values {wrong} are valid. A clamp only hides it."
        )
        return self._of_data(storage, is_bad, held, remedy)

    def _state_at_the_end(self, walk: Walk, storage: int) -> Suspect | None:
        (operand, trouble), leaf = walk.links[-1], self._tape.leaves[storage]
        name = leaf.arrival.tensor or "a stored tensor"
        is_statistic = operand.name == "running_var"
        is_constant = name in self._facts.constant and storage not in self._tape.overwritten
        is_table = is_constant and not is_statistic and bool(leaf.data.any())
        if is_table:  # Such as a filter's taps, which hold any number on purpose.
            return None
        if trouble == "large":
            is_cure = abs(operand.value) >= _LARGE_STATE and self._cures(storage, _scaled_down)
            is_cure = is_cure and not is_cured_by_a_wider_type(self._culprit)
            remedy = f"Keep {name} bounded: see how it is initialised, loaded and trained."
        else:

            def is_bad(data: Tensor) -> Tensor:
                return data.abs() < TINY if trouble == "tiny" else is_out_of_range(data, trouble)

            is_cure = self._cures(storage, lambda data: data.masked_fill(is_bad(data), 0.5))
            remedy = _for_a_degenerate(name, leaf, is_statistic, self._origin.step)
        if not is_cure:
            return None
        at = index(operand.at) if operand.tensor.numel() > 1 and operand.tensor.dim() == 1 else ""
        why = (
            f"{name}{at} holds {number(operand.value)}, which the failing value goes back to. "
            "With ordinary values there, the failing op stays finite."
        )
        return self._of_state(leaf, why, remedy)

    def _of_state(self, leaf: Leaf, why: str, remedy: str) -> Suspect:
        return Suspect("state", why, remedy, None, leaf.arrival.layer, leaf.arrival.tensor)

    def _of_data(
        self, storage: int, is_bad: Callable[[Tensor], Tensor], held: str, remedy: str
    ) -> Suspect:
        view, site = self._readers[storage]
        data, tape = self._tape.leaves[storage].data, self._tape
        subject = f"The {dtype_name(view.dtype)}{list(view.size)} that is read{on_line(site)}"
        found = Suspect("data", f"{subject} holds {held}", remedy, self._origin.step)
        found = replace(found, file=site.file, line=site.line)
        if view.size[:1] != (tape.batch_size,) or not tape.dataset_indices:
            return found
        bad = is_bad(data.as_strided(view.size, view.stride, data.storage_offset() + view.offset))
        rows = bad.reshape(len(bad), -1).any(1).nonzero().flatten().tolist()[:_MOST_INDICES]
        return replace(found, dataset_indices=tuple(tape.dataset_indices[row] for row in rows))


def _for_a_degenerate(name: str, leaf: Leaf, is_statistic: bool, step: int) -> str:
    if is_statistic:
        return "Call reset_running_stats() on that layer, and estimate its statistics again."
    if len(leaf.data) > 1 and not leaf.data.any():
        return f"Start {name} from values other than 0, or wait with this step until it has some."
    is_signed = float((leaf.data < 0).float().mean()) > _STRAYS
    if is_signed or not step:  # Then it is no variance that training took too far.
        return (
            f"Have this line work for such values of {name}, or repair them where it is "
            "initialised or loaded."
        )
    return (
        f"Keep {name} in range: learn its logarithm if it is trained, or give it a floor where "
        "it is updated."
    )


def _initialised(data: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return (0.02 * torch.randn(data.shape, generator=generator, device="cpu")).to(data.dtype)


def _scaled_down(data: Tensor) -> Tensor:
    return data / peak_of(data)


def _peak_and_median(data: Tensor) -> tuple[float, float] | None:
    """The largest and the median nonzero magnitude, or None unless they are far apart."""
    if not (data.dtype in REAL or data.dtype in (torch.int32, torch.int64)):
        return None
    peak = peak_of(data)
    if not _LEAST_OUTLIER <= peak < math.inf:
        return None
    sample = data[:: len(data) // _SAMPLE + 1].abs().float()
    usual = float(sample[sample > 0].median()) if sample.any() else peak
    return (peak, usual) if peak >= _OUTLIER * usual else None
