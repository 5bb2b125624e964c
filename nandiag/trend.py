"""Judge from a run's curves whether a fault was sudden or had been building up."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from nandiag import words
from nandiag.diagnosis import History, Trend

Curve = Sequence[float | None]

_ENOUGH_STEPS = 4
_CALM_STEPS = 5  # In a row, after which a jump is over.
_FLOAT16_MAX = 65504.0
# A rise is measured from these levels at least. Wasserstein losses and zero-initialised layers
# leave zero by many orders of magnitude in a healthy run, and small numbers overflow nothing.
_FLOOR = 1.0
_LAYER_FLOOR = 8.0  # Ten times this is about where exp overflows.


@dataclass(frozen=True)
class _Climb:
    since: int
    start: float
    end: float

    def __str__(self) -> str:
        return f"from {self.start:.3g} to {self.end:.3g}"


@dataclass(frozen=True)
class Turn:
    """Where the loss or the gradient norm left its level, never to come back."""

    step: int
    tenfold_at: int  # Up to this step the rise might still have been noise.
    curve: str
    level: float
    end: float
    steps_since: int

    @property
    def factor(self) -> float:
        """How many times it rose, counted from 1 at least: small numbers overflow nothing."""
        return abs(self.end) / max(self.level, _FLOOR)

    def __str__(self) -> str:
        rise = f"from {self.level:.3g} to {self.end:.3g}"
        return f"from step {self.step} on, the {self.curve} went {rise}"


@dataclass(frozen=True)
class Rate:
    """A group's learning rate."""

    value: float
    group: str  # Empty if the run has only one.

    def __str__(self) -> str:
        return f"{self.value:.3g} in {self.group}" if self.group else f"{self.value:.3g}"


def highest_rate(steps: Sequence[int], rates: Mapping[str, Curve], step: int) -> Rate | None:
    """The highest learning rate of all groups, in the last update before `step`."""
    latest = [
        Rate(earlier[-1], group)
        for group, curve in rates.items()
        if (earlier := _Series(steps, curve).before(max(step, 1)))
    ]
    return max(latest, key=lambda rate: rate.value, default=None)


def turns(history: History, step: int) -> list[Turn]:
    """The turn of the loss, then that of the gradient norm, if they have one up to `step`."""
    steps = [s for s in history.steps if s <= step]
    found = (
        _Series(steps, history.loss).turn("loss", 10),
        _Series(steps, history.gradient_norm).turn("gradient norm", 30),
    )
    return [turn for turn in found if turn]


def level_before(steps: Sequence[int], curve: Curve, step: int) -> float | None:
    """How large a curve usually was in the steps before `step`."""
    earlier = _Series(steps, curve).before(step)[-20:]
    return _usual(earlier) if earlier else None


def judge(history: History, step: int, rates: Mapping[str, Curve] | None = None) -> Trend:
    """Read the curves up to and including `step`, the step of the fault's origin."""
    steps = [s for s in history.steps if s <= step]
    loss, norm = _Series(steps, history.loss), _Series(steps, history.gradient_norm)
    output = _first_to_climb(steps, history.activations, 10)
    gradient = _first_to_climb(steps, history.gradients, 30)
    layer, layer_climb = output or gradient or (None, None)

    what, climb = _divergence(loss, norm)
    if climb:
        first = "" if layer is None else f", first in {words.layer(layer)}"
        summary = f"Divergence since step {climb.since}{first}: the {what} grew {climb}."
        rate = highest_rate(steps, rates or {"": history.learning_rate}, climb.since)
        was = f" (it was {rate})" if rate else ""
        remedy = f"Lower the learning rate{was}; also check the inputs' scale, or clip gradients."
        return Trend("divergence", summary, climb.since, layer, remedy)

    if layer is not None and layer_climb:
        what = f"the {'largest output' if output else 'gradient norm'} of {words.layer(layer)}"
        summary = f"Growth since step {layer_climb.since}: {what} rose {layer_climb}."
        return Trend("growth", summary, layer_climb.since, layer)
    if climb := norm.climb(30):
        summary = f"Growth since step {climb.since}: the gradient norm rose {climb}."
        return Trend("growth", summary, climb.since)

    named = {"the loss": loss, "the gradient norm": norm}
    known = [name for name, series in named.items() if len(series.before(step)) >= _ENOUGH_STEPS]
    if not known:
        return Trend("unknown", "Too few steps came before it to show a trend.")
    return Trend("sudden", f"Sudden: no steady climb in {' or '.join(known)} led up to it.")


def _divergence(loss: _Series, norm: _Series) -> tuple[str, _Climb | None]:
    if climb := loss.climb(100):
        return "loss", climb
    # Cross-entropy rises only a few times over in a run that is blowing up, so the gradients have
    # a say. But they also grow near a singularity or under an unbounded objective, where the loss
    # keeps improving and the learning rate is not to blame.
    if climb := norm.climb(30):
        direction = loss.direction(climb.since)
        is_blowing_up = direction > 0 or (direction == 0 and norm.climb(1000))
        if is_blowing_up:
            return "gradient norm", climb
    return "", None


def _first_to_climb(
    steps: Sequence[int], curves: Mapping[str, Curve], factor: float
) -> tuple[str, _Climb] | None:
    """The layer whose climb began earliest; of several, the one that runs first."""
    found = []
    for layer, curve in curves.items():
        series = _Series(steps, curve)
        # Just under float16's limit, a slow creep is enough to explain an overflow.
        at_limit = any(_FLOAT16_MAX * 0.75 < value <= _FLOAT16_MAX for value in series.values[-2:])
        if climb := series.climb(2 if at_limit else factor, _LAYER_FLOOR):
            found.append((layer, climb))
    return min(found, key=lambda pair: pair[1].since, default=None)


class _Series:
    """The finite points of a curve. Steps that GradScaler skipped say nothing about a trend."""

    def __init__(self, steps: Sequence[int], curve: Curve) -> None:
        points = [(s, v) for s, v in zip(steps, curve) if v is not None and math.isfinite(v)]
        self.steps = [step for step, _ in points]
        self.values = [value for _, value in points]

    def after(self, step: int) -> list[float]:
        return [value for s, value in zip(self.steps, self.values) if s >= step]

    def before(self, step: int) -> list[float]:
        return [value for s, value in zip(self.steps, self.values) if s < step]

    def turn(self, name: str, factor: float) -> Turn | None:
        """The earliest jump or climb after which the curve ends `factor` times above its level."""
        sizes = list(map(abs, self.values))
        climb = self.climb(factor)
        for index in range(1, len(sizes)):
            level = _usual(sizes[max(0, index - 20) : index])
            is_jump = sizes[index] > 3 * level > 0
            is_start_of_climb = climb and climb.since == self.steps[index]
            if not (is_jump or is_start_of_climb):
                continue
            tail = self.values[index:]
            end = sorted(tail[-3:], key=abs)[-1 if len(tail) < 5 else 1]
            calm = [size <= 2 * level for size in sizes[index:]]
            recovers = any(all(calm[i : i + _CALM_STEPS]) for i in range(len(calm) - _CALM_STEPS))
            if abs(end) > factor * level and not recovers:
                step, later = self.steps[index], zip(self.steps[index:], sizes[index:])
                tenfold_at = next(s for s, size in later if size > 10 * level)
                return Turn(step, tenfold_at, name, level, end, self.steps[-1] - step)
        return None

    def direction(self, since: int) -> int:
        """1 if the curve ends well above its level before `since`, -1 if below it, else 0."""
        before = self.values[: len(self.values) - len(self.after(since))][-20:]
        if not before:
            return 0
        end = median(self.values[-3:])
        if end > max(_FLOOR, 2 * _usual(before)):
            return 1
        return -1 if end < min(before) else 0

    def climb(self, factor: float, floor: float = _FLOOR) -> _Climb | None:
        """The longest steady rise to `factor` times the earlier level that lasts to the end."""
        values = self.values
        if len(values) < 3 or max(values[-3:]) < factor * floor:
            return None
        longest = len(values) - 1
        lengths = {min(longest, round(2 * 1.3**power)) for power in range(30)}
        for length in sorted(lengths, reverse=True):
            before, tail = values[:-length][-20:], values[-length:]
            level = max(floor, _usual(before))
            if _rises(level, tail, factor):
                # The rise may have begun a little before `tail`, and so have lifted `level`.
                earlier = values[: -(length + length // 2)][-20:] or before
                quiet = max(floor, min(level, _usual(earlier)))
                start = self._departure(quiet * min(2, factor**0.25))
                return _Climb(self.steps[start], values[start - 1], max(values[-3:]))
        return None

    def _departure(self, level: float) -> int:
        """The index from which the curve stays above `level`, but for single dips."""
        start = len(self.values) - 1
        for index in range(start, 0, -1):
            if self.values[index] > level:
                start = index
            elif start - index > 1:
                break
        return start


def _usual(values: Sequence[float]) -> float:
    """The top of the noise: the largest magnitude, leaving out rare spikes."""
    return sorted(map(abs, values))[-1 - len(values) // 10]


def _rises(level: float, tail: Sequence[float], factor: float) -> bool:
    if len(tail) == 2:  # Deep networks explode so fast that only two finite steps show it.
        return tail[0] > 10 * level and tail[1] > 1e4 * tail[0]
    # Medians of thirds ignore spikes, and tell a climb from one jump to a new level.
    third = len(tail) // 3
    first, middle, last = map(median, (tail[:third], tail[third:-third], tail[-third:]))
    # In a short tail, noise can line up by chance, so each rise must be steeper.
    ratio = min(1.5, factor**0.25) if third > 2 else 3
    return (
        first > level
        and middle > ratio * first
        and last > ratio * middle
        and max(last, min(tail[-2:])) > factor * level
        and median(tail[-3:]) >= middle  # An excursion that has ended explains nothing.
    )
