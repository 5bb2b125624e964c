"""Warn of a fix that keeps the recorded step finite without making it sound."""

from __future__ import annotations

import math

from nandiag import trend, words
from nandiag.diagnosis import History
from nandiag.verdict.evidence import ScriptReplay

_ABSURD = 100.0  # Times the usual size, or times 1.
_ABSURD_FROM_THE_START = 1e6
_MANY = 0.25  # Of a guard's elements.
_FEWEST = 4  # One number says nothing about a share.
_HIDES = "The fix may only hide the fault:"


def warnings(script: ScriptReplay, history: History | None) -> list[str]:
    """Warn of each sign that the fix only hides the fault. `history` is that of the replay."""
    found = [
        f"{_HIDES} {guard.op} at {guard.place} changed {guard.changed:,} of {guard.size:,} values."
        for guard in script.guards
        if guard.changed >= max(_FEWEST, _MANY * guard.size)
    ]
    if history is None:
        return found
    recorded = script.recorded_history or History()
    step = min([script.first_step, *(t.step for t in trend.turns(recorded, script.first_step))])
    return [*_absurd(script, history, recorded, step), *_stopped(script, history, recorded), *found]


def _replayed(script: ScriptReplay, history: History, curve: trend.Curve) -> list[float]:
    pairs = zip(history.steps, curve)
    return [v for s, v in pairs if script.first_step <= s <= script.last_step and v is not None]


def _absurd(script: ScriptReplay, history: History, recorded: History, turn: int) -> list[str]:
    """Warn of a huge loss or gradient norm. The recorded run was healthy up to the step `turn`."""
    for name, curve, before in (
        ("loss", history.loss, recorded.loss),
        ("gradient norm", history.gradient_norm, recorded.gradient_norm),
    ):
        value = max(filter(math.isfinite, _replayed(script, history, curve)), key=abs, default=0)
        # A fix may change the loss's scale. Then the replay's own earlier steps show the new one.
        own = trend.level_before(history.steps, curve, turn)
        usual = trend.level_before(recorded.steps, before, turn) if own is None else own
        if abs(value) <= (_ABSURD_FROM_THE_START if usual is None else _ABSURD * max(usual, 1)):
            continue
        text = f"the {name} was {value:.3g}"
        text += "" if usual is None else f", where up to {usual:.3g} is usual"
        if turn < script.first_step:
            return [
                f"The step stayed finite, but {text}. The stored weights had been diverging since "
                f"step {turn}, so test a fix for that with `nandiag run`."
            ]
        return [f"{_HIDES} {text}."]
    return []


def _stopped(script: ScriptReplay, history: History, recorded: History) -> list[str]:
    """Warn of layers that had a gradient in each of the steps before, and get none now."""

    def was_learning(curve: trend.Curve) -> bool:
        earlier = [v for s, v in zip(recorded.steps, curve) if s < script.first_step][-5:]
        return all(earlier)

    stopped = [
        layer
        for layer, curve in history.gradients.items()
        if set(_replayed(script, history, curve)) == {0}
        and layer in recorded.gradients
        and was_learning(recorded.gradients[layer])
    ]
    # Before its first update, a network that starts with a layer of zeros has such gradients too.
    is_all = set(_replayed(script, history, history.gradient_norm)) == {0}
    has_stopped_in_training = stopped and script.first_step
    if is_all or has_stopped_in_training:
        which = "every layer" if is_all else words.listing(stopped, 3)
        return [
            f"{_HIDES} the gradient of {which} was 0, so nothing was learnt there in that step."
        ]
    return []
