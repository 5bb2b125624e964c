"""Choose a history's curves and scale them, for sparklines and charts alike."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from nandiag.diagnosis import Diagnosis

BARS = "▁▂▃▄▅▆▇█"


@dataclass(frozen=True)
class Curve:
    """The measured points of one quantity; there is at least one."""

    name: str
    steps: tuple[int, ...]
    values: tuple[float, ...]


@dataclass(frozen=True)
class Scale:
    low: float
    high: float

    @classmethod
    def of(cls, values: Iterable[float]) -> Scale:
        finite = [value for value in values if math.isfinite(value)]
        return cls(min(finite, default=0.0), max(finite, default=0.0))

    @property
    def logarithmic(self) -> bool:
        return self.low > 0 and self.high > 100 * self.low

    def fraction(self, value: float) -> float:
        """Where a finite value lies, from 0 to 1."""
        ends = self.low, self.high, min(max(value, self.low), self.high)
        # Halving keeps the difference of two huge floats finite.
        low, high, at = (math.log(x) if self.logarithmic else x / 2 for x in ends)
        return (at - low) / (high - low) if high > low else 0.0


def curves(diagnosis: Diagnosis) -> list[Curve]:
    """The curves that were measured, the most telling first."""
    history = diagnosis.history
    if history is None:
        return []
    named = {"loss": history.loss, "gradient norm": history.gradient_norm}
    trend = diagnosis.fault.trend if diagnosis.fault else None
    if trend and trend.layer is not None:
        # The trend's summary names the layer, and a long name would crowd out the curve.
        if trend.layer in history.activations:
            named["layer's output"] = history.activations[trend.layer]
        else:
            named["layer's gradient"] = history.gradients.get(trend.layer, ())
    named |= {"loss scale": history.loss_scale, "learning rate": history.learning_rate}
    found = []
    for name, values in named.items():
        if points := [(s, v) for s, v in zip(history.steps, values) if v is not None]:
            found.append(Curve(name, tuple(s for s, _ in points), tuple(v for _, v in points)))
    return found


def worst(values: Sequence[float]) -> float:
    """What stands for several values in one cell: never an average, which would hide a spike."""
    return max(values, key=lambda value: (math.isnan(value), abs(value)))


def spans(length: int, limit: int) -> list[slice]:
    """Cut `length` items into at most `limit` even parts."""
    parts = min(length, limit)
    return [slice(i * length // parts, (i + 1) * length // parts) for i in range(parts)]


def sparkline(values: Sequence[float], width: int) -> str:
    """One bar per cell, and "!" for a NaN or Inf."""
    cells = [worst(values[span]) for span in spans(len(values), width)]
    scale = Scale.of(cells)
    return "".join(
        BARS[round(scale.fraction(cell) * (len(BARS) - 1))] if math.isfinite(cell) else "!"
        for cell in cells
    )
