"""A bounded history of the run's magnitudes, to tell a sudden fault from one that grew."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from nandiag import diagnosis, frames, harm
from nandiag.compat.tensors import unobserved
from nandiag.job.counter import Moment, StepCounter
from nandiag.job.position import Site
from nandiag.models.registry import Layer
from nandiag.tensors.scalars import Reading, ScalarQueue
from nandiag.tensors.stats import HALF, WIDE

_RECENT = 200  # Steps kept in full; as many again are kept of the thinner past.
_NEVER_NEAR = (0.01,)  # No smaller share needs a closer look.
_JUMP = 4.0  # Times the recent highest value,
_FADING = 0.95  # which fades by this factor in each step.
_HIGH = 30.0  # Times the level that the run has had at its best, or times 1.
_WIDER = "in a wider dtype, or keep the values smaller. (Untested.)"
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
    rates: tuple[Sequence[str], Sequence[Any]] = (), ()  # Each group's name and learning rate.
    clipping: tuple[Reading, float] | None = None  # The norm before it, and the most it allowed.

    @property
    def latest_loss(self) -> float:
        """0 if there is none, or if it has not been read."""
        return _number(self.loss) or 0.0

    @property
    def clipped_by(self) -> float:
        """The factor by which clipping has made the gradients smaller."""
        if self.clipping is None or not self.clipping[0].finite:
            return 1.0
        return max(1.0, sum(self.clipping[0].values) / self.clipping[1])

    def note_clipping(self, norm: Reading, most: float) -> None:
        self.clipping = norm, most

    def note_learning_rates(
        self, groups: Sequence[str], rates: Sequence[Any], queue: ScalarQueue
    ) -> None:
        self.rates, rate = (groups, rates), rates[0] if rates else None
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


class Level:
    """Follows the magnitude of one curve with a few operations for each step."""

    def __init__(self) -> None:
        self.has_jumped = False  # In the latest step. The first counts: nothing came before it.
        self.steps_high = 0  # In a row, far above its best level.
        self._recent: float | None = None
        self._best = math.inf

    def follow(self, value: float) -> None:
        if not 0 < (value := abs(value)) < math.inf:
            self.has_jumped = False
            return
        recent = self._recent
        self.has_jumped = recent is None or value > _JUMP * recent
        self._recent = recent = max(value, _FADING * (recent or 0.0))
        self._best = min(self._best, max(recent, 1.0))
        self.steps_high = self.steps_high + 1 if value > _HIGH * self._best else 0


class HistoryRecorder:
    """Keeps a row for each recent step and for some earlier ones, and draws curves from them."""

    def __init__(self, counter: StepCounter) -> None:
        self._counter = counter
        self._rows = [Row(counter.now)]
        self.loss, self.gradient_norm = Level(), Level()
        self._near: dict[Layer, tuple[float, float, torch.dtype, Moment]] = {}
        self._hidden: dict[Layer, tuple[str, Site]] = {}  # With the op that hid each overflow.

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

    def step_ended(self) -> Moment:
        """Brings the two levels up to date. Returns when the step began."""
        row = self._rows[-1]
        self.loss.follow(row.latest_loss)
        if row.gradients:
            _, norms, scale = row.gradients
            norm = math.hypot(*norms.values) * row.clipped_by
            self.gradient_norm.follow(norm / (_number(scale) or 1.0) if scale else norm)
        return row.moment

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

    def note_hidden_overflow(self, layer: Layer, op: str, site: Site) -> None:
        """An Inf from this layer's overflow went into a clamp or the like."""
        self._hidden.setdefault(layer, (op, site))

    def hidden_overflows(self, name: Callable[[Layer], str]) -> tuple[str, ...]:
        """A warning for each such layer. Several are first named together."""
        found = [
            f"{name(layer)} overflowed to Inf at step {self._counter.step(site.moment)}, and "
            f"{op} at {frames.place(site.stack)} hid it, so the results may be wrong."
            for layer, (op, site) in self._hidden.items()
        ]
        if len(found) < 2:
            return tuple(f"{text} Run it {_WIDER}" for text in found)
        layers = ", ".join(map(name, self._hidden))
        return (f"Clamps hid an Inf from each of {layers}. Run these layers {_WIDER}", *found)

    def warnings(self, name: Callable[[Layer], str]) -> tuple[str, ...]:
        """The layers that came closest to overflowing."""
        closest = sorted(self._near.items(), key=lambda item: -item[1][0])[:5]
        return tuple(
            f"{name(layer)} reached {peak:,.6g} at step {self._counter.step(moment)}: "
            f"{share:.0%} of the largest {str(dtype).removeprefix('torch.')}"
            for layer, (share, peak, dtype, moment) in closest
        )

    def rates(self, steps: Sequence[int]) -> dict[str, tuple[float | None, ...]]:
        """Each group's learning rate at these steps. One that is kept in a tensor is left out."""
        found: dict[str, dict[int, float]] = {}
        for row in self._rows:
            for group, rate in zip(*row.rates):
                if isinstance(rate, Real):
                    found.setdefault(group, {})[self._counter.step(row.moment)] = float(rate)
        return {group: tuple(map(by_step.get, steps)) for group, by_step in found.items()}

    def draw(self, name: Callable[[Layer], str]) -> diagnosis.History:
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
        factor = row.clipped_by / (_number(scale) or 1.0)
        norms = [norm * factor for norm in reading.values]
        found["gradient_norm", ""] = math.hypot(*norms)
        for layer, norm in zip(layers, norms):
            if layer:
                key = ("gradient", name(layer))
                found[key] = math.hypot(found.get(key) or 0.0, norm)
    return {key: float(f"{value:.5g}") for key, value in found.items() if value is not None}
