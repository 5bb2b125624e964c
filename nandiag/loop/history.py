"""A bounded history of the run's magnitudes, to tell a sudden fault from one that grew."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from nandiag import diagnosis, harm
from nandiag.compat.tensors import unobserved
from nandiag.loop.registry import Layer
from nandiag.loop.steps import Moment, StepCounter
from nandiag.tensors.scalars import Reading, ScalarQueue
from nandiag.tensors.stats import HALF, WIDE

_RECENT = 200  # Steps kept in full; as many again are kept of the thinner past.
_NEVER_NEAR = (0.01,)  # No smaller share needs a closer look.
_LIMITS = {dtype: torch.finfo(dtype).max for dtype in WIDE | HALF}


@dataclass(slots=True)
class Row:
    """The measurements of one step. A Reading is read from the device later."""

    moment: Moment
    loss: float | Reading | None = None
    learning_rate: float | Reading | None = None
    scale: Reading | None = None
    gradients: tuple[Sequence[Layer | None], Reading, Reading | None] | None = None
    outputs: dict[Layer, float] = field(default_factory=dict)

    @property
    def latest_loss(self) -> float:
        """0 if there is none, or if it has not been read."""
        return _number(self.loss) or 0.0

    def note_loss(self, loss: float | Reading) -> None:
        self.loss = loss

    def note_learning_rate(self, rate: Any, queue: ScalarQueue) -> None:
        if isinstance(rate, Tensor):
            with unobserved():
                self.learning_rate = queue.scalars([rate.reshape(-1)[0].clone()])
        else:
            self.learning_rate = float(rate) if isinstance(rate, (float, int)) else None

    def note_scale(self, scale: Reading) -> None:
        self.scale = scale

    def note_gradients(
        self, layers: Sequence[Layer | None], norms: Reading, scale: Reading | None = None
    ) -> None:
        """`scale` is what the gradients have yet to be divided by."""
        self.gradients = layers, norms, scale


class HistoryRecorder:
    """Keeps a row for each recent step and for some earlier ones, and draws curves from them."""

    def __init__(self, counter: StepCounter) -> None:
        self._counter = counter
        self._rows = [Row(counter.now)]
        self._near: dict[Layer, tuple[float, float, torch.dtype, Moment]] = {}

    @property
    def row(self) -> Row:
        counter, row = self._counter, self._rows[-1]
        if row.moment is not counter.now:
            same = row.moment.round is counter.now.round
            if same and not counter.has_optimizer:
                same = counter.step(row.moment) == counter.step(counter.now)
            if not same:
                row = Row(counter.now)
                self._rows.append(row)
                if len(self._rows) > 2 * _RECENT:
                    del self._rows[1:_RECENT:2]
        return row

    def note_output(self, layer: Layer, dtype: torch.dtype, peak: float) -> None:
        """The largest magnitude that one of the layer's own ops made."""
        share = peak / _LIMITS.get(dtype, math.inf)
        if not harm.is_fill_value(share):
            outputs = self.row.outputs
            if peak > outputs.get(layer, -1.0):
                outputs[layer] = peak
            highest = share > self._near.get(layer, _NEVER_NEAR)[0]
            if highest and harm.is_near_overflow(peak, dtype):
                self._near[layer] = (share, peak, dtype, self._counter.now)

    def warnings(self, name: Callable[[Layer], str]) -> tuple[str, ...]:
        """The layers that came closest to overflowing."""
        closest = sorted(self._near.items(), key=lambda item: -item[1][0])[:5]
        return tuple(
            f"{name(layer)} reached {peak:,.6g} at step {self._counter.step(moment)}: "
            f"{share:.0%} of the largest {str(dtype).removeprefix('torch.')}"
            for layer, (share, peak, dtype, moment) in closest
        )

    def curves(self, name: Callable[[Layer], str]) -> diagnosis.History:
        merged: dict[int, dict[tuple[str, str], float]] = {}
        for row in self._rows:
            values = _values(row, name)
            if values:  # Of two optimizers in one step, the first speaks for the shared curves.
                step = self._counter.step(row.moment)
                merged[step] = values | merged.get(step, {})
        steps = sorted(merged)
        keys = dict.fromkeys(key for step in steps for key in merged[step])

        def curve(group: str, key: str = "") -> tuple[float | None, ...]:
            return tuple(merged[step].get((group, key)) for step in steps)

        return diagnosis.History(
            steps=tuple(steps),
            loss=curve("loss"),
            learning_rate=curve("learning_rate"),
            loss_scale=curve("scale"),
            gradient_norm=curve("gradient_norm"),
            activations={key: curve(group, key) for group, key in keys if group == "output"},
            gradients={key: curve(group, key) for group, key in keys if group == "gradient"},
        )


def _number(measured: float | Reading | None) -> float | None:
    if isinstance(measured, Reading):
        return sum(measured.values) if measured.values else None
    return measured


def _values(row: Row, name: Callable[[Layer], str]) -> dict[tuple[str, str], float]:
    found: dict[tuple[str, str], float | None] = {}
    found |= {("output", name(layer)): peak for layer, peak in row.outputs.items()}
    found["loss", ""] = _number(row.loss)
    found["learning_rate", ""] = _number(row.learning_rate)
    found["scale", ""] = _number(row.scale)
    if row.gradients and row.gradients[1].values:
        layers, reading, scale = row.gradients
        norms = [norm / (_number(scale) or 1.0) for norm in reading.values]
        found["gradient_norm", ""] = math.hypot(*norms)
        for layer, norm in zip(layers, norms):
            if layer:
                key = ("gradient", name(layer))
                found[key] = math.hypot(found.get(key) or 0.0, norm)
    return {key: float(f"{value:.5g}") for key, value in found.items() if value is not None}
