"""Rank the suspects: what changed where the run turned, and what the tape has shown."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from nandiag import trend, words
from nandiag.diagnosis import Fault, History, Suspect
from nandiag.verdict import advice
from nandiag.verdict.changes import Change, LoadedState, ModeChange, OddBatch, RateChange
from nandiag.verdict.evidence import Growth, Progress, Upstream

DIVERGED = "The run has diverged, although its numbers are still finite."
_FIRST_STEPS = 10
_MOST_SUSPECTS = 4
_MOST_POWERS = 4  # Of ten, by which a lower rate is advised.
_RESTART = "Then start again from before that step."
_MOVED_FAR = 3.0  # Times its first norm.


@dataclass(frozen=True)
class _Worsening:
    """When the run turned, and the numbers that show it."""

    step: int
    last_step: int  # Nothing that changed later can have caused it.
    evidence: str
    rise: float | None = None  # The factor, if the curves show it. If not, it overflowed at once.
    growth: Growth | None = None  # Of the weights, if that is known.

    @property
    def weights_moved(self) -> bool | None:
        return None if self.growth is None else self.growth.factor >= _MOVED_FAR

    @staticmethod
    def of(turns: list[trend.Turn]) -> _Worsening:
        step, last_step = min(t.step for t in turns), min(t.tenfold_at for t in turns)
        return _Worsening(step, last_step, str(turns[0]), max(turn.factor for turn in turns))

    @property
    def is_clear(self) -> bool:
        """Whether there is more to show for it than one overflow."""
        return self.rise is not None or bool(self.weights_moved)


def rank(fault: Fault, progress: Progress, upstream: Upstream | None) -> tuple[Suspect, ...]:
    """The fault's suspects, the likeliest first. There is none without evidence."""
    origin = fault.origin
    if origin and origin.cause == advice.UNINITIALISED and origin.why and origin.remedy:
        return (Suspect("state", origin.why, origin.remedy, None, origin.layer, origin.tensor),)
    has_diverged = fault.trend is not None and fault.trend.kind == "divergence"
    if upstream is None:  # Without a tape, only a run that diverged leaves something to go by.
        is_computed = origin is None or origin.op is not None
        upstream = Upstream("value" if is_computed and has_diverged else "neither")
    worsening = _worsening(progress.history, (origin or fault).step, upstream)
    earlier = _from_the_history(progress, worsening) if worsening else []
    if upstream.faults_of_setup:  # With those, a run diverges at any learning rate.
        return upstream.faults_of_setup
    on_the_tape = list(upstream.suspects)
    weights_stayed = worsening is not None and worsening.weights_moved is False
    is_everything_large = earlier or (has_diverged and not weights_stayed)
    if is_everything_large:
        on_the_tape = [s for s in on_the_tape if s.kind == "data"]
    if any(s.kind == "data" for s in earlier):
        on_the_tape = []
    return (*earlier, *on_the_tape)[:_MOST_SUSPECTS]


def _worsening(history: History | None, step: int, upstream: Upstream) -> _Worsening | None:
    if upstream.trouble == "neither" or not upstream.is_from_weights:
        return None
    turns = [turn for turn in trend.turns(history, step) if turn.step < step] if history else []
    if upstream.trouble == "value":  # A 0 has many causes. Only a great rise is likely to be one.
        turns = [turn for turn in turns if turn.factor >= 10]
    growth = upstream.growth
    if turns:
        return replace(_Worsening.of(turns), growth=growth)
    if upstream.trouble != "size":
        return None
    evidence = f"a value overflowed at step {step}"
    if growth and growth.factor >= _MOVED_FAR:
        norms = f"from {growth.first:.3g} to {growth.now:.3g}"
        evidence += f", when the norm of {growth.name} had gone {norms}"
    return _Worsening(step, step, evidence, None, growth)


def _from_the_history(progress: Progress, worsening: _Worsening) -> list[Suspect]:
    """Suspect the changes before the turn. The last one is the likeliest to have caused it."""
    fitting = [change for change in progress.changes if _can_explain(change, worsening)]
    fitting.sort(
        key=lambda change: (not _is_a_mistake(change), _may_be_an_effect(change), -change.step)
    )
    kinds = dict.fromkeys(map(type, fitting))
    found = [_suspect(next(c for c in fitting if type(c) is kind)) for kind in kinds]
    if not found and (too_high := _rate_too_high(progress, worsening)):
        found = [too_high]
    evidence = worsening.evidence[0].upper() + worsening.evidence[1:]
    return [replace(suspect, why=f"{suspect.why} {evidence}.") for suspect in found]


def _is_a_mistake(change: Change) -> bool:
    """Whether it is wrong in any run."""
    if isinstance(change, RateChange):
        return change.after < 0
    return isinstance(change, LoadedState) and change.damaged > 0


def _may_be_an_effect(change: Change) -> bool:
    """Whether a whole input is large, so a model may have made it, as a carried hidden state."""
    return isinstance(change, OddBatch) and len(change.rows) == change.batch_size > 1


def _can_explain(change: Change, worsening: _Worsening) -> bool:
    if change.step > worsening.last_step:
        return False
    delay, is_on_the_curves = worsening.step - change.step, worsening.rise is not None
    if isinstance(change, OddBatch):  # Its own step's loss shows it, and momentum carries it on.
        return delay <= 20 if is_on_the_curves else worsening.is_clear and 0 < delay <= 3
    if isinstance(change, ModeChange):
        is_still_on = change.until is None or change.until >= worsening.step
        return is_still_on and (is_on_the_curves or delay <= 1)
    if change.step == worsening.last_step:  # Its update came after that step's loss.
        return False
    if isinstance(change, LoadedState):
        is_just_resumed = change.step > 0 and delay <= 2
        return delay <= 20 if change.damaged else worsening.is_clear and is_just_resumed
    return worsening.is_clear and (change.after < 0 or delay <= 30)


def _suspect(change: Change) -> Suspect:
    if isinstance(change, RateChange):
        return _of_rate(change)
    if isinstance(change, ModeChange):
        return _of_mode(change)
    return _of_state(change) if isinstance(change, LoadedState) else _of_batch(change)


def _of_rate(change: RateChange) -> Suspect:
    rate = trend.Rate(change.after, change.group)
    if change.after < 0:
        why = f"The learning rate fell below 0 at step {change.step}, to {rate}."
        remedy = "Make the schedule as long as the run, or have it stop at 0."
    else:
        why = f"The learning rate jumped at step {change.step}, from {change.before:.3g} to {rate}."
        remedy = (
            f"Keep the learning rate near {change.before:.3g}: see what sets it at step "
            f"{change.step}, such as a schedule that restarts."
        )
    return Suspect("learning_rate", why, f"{remedy} {_RESTART}", change.step)


def _of_mode(change: ModeChange) -> Suspect:
    layers = (
        f"Normalisation layer{'s' * (len(change.layers) > 1)} {words.listing(change.layers, 3)}"
    )
    kept = "stale" if change.were_ever_trained else "initial"
    return Suspect(
        "mode",
        f"{layers} went on training in evaluation mode from step {change.step}, so with the "
        f"{kept} running statistics in place of each batch's.",
        "Call model.train() before training, and again after each evaluation.",
        change.step,
        layer=change.layers[0],
    )


def _of_state(change: LoadedState) -> Suspect:
    why = f"{change.optimizer} began step {change.step} with state that had been loaded into it"
    remedy = "See that this state was saved with these weights, or resume with a new optimizer."
    if change.damaged:
        why += (
            f", in which {change.damaged:,} of {change.checked:,} second moments are too small "
            "for their first moments, so its steps there are over 100 times too large"
        )
        remedy = (
            "Save and load the optimizer's state in float32: narrower types round small moments "
            "to 0. To go on from this checkpoint, load only its weights."
        )
    tensor = change.tensor and f"exp_avg_sq of {change.tensor}"
    return Suspect("state", f"{why}.", remedy, change.step, tensor=tensor)


def _of_batch(change: OddBatch) -> Suspect:
    is_whole = len(change.rows) == change.batch_size > 1
    rows = f"{words.count(len(change.rows), 'row')} of {change.batch_size}"
    return Suspect(
        "data",
        f"At step {change.step}, {change.field} held values as far out as {change.value:.4g} in "
        f"{rows}, where its magnitude is usually up to {change.usual:.3g}.",
        "Scale this batch like the others: see where its data comes from."
        if is_whole
        else f"{words.REPAIR_DATA} {_RESTART}",
        change.step,
        tensor=change.field if change.dataset_indices else None,
        dataset_indices=change.dataset_indices,
    )


def _rate_too_high(progress: Progress, worsening: _Worsening) -> Suspect | None:
    """Suspect the learning rate, if the run diverged before it had learnt, or as the rate rose."""
    history, step = progress.history, worsening.step
    if history is None or step <= progress.stage_began:
        return None
    is_early = step - progress.stage_began <= _FIRST_STEPS
    rate = trend.highest_rate(history.steps, progress.rates, step)
    has_exploded = worsening.rise is not None and worsening.rise >= 100
    if worsening.weights_moved is False:  # Then the updates are not what made anything large.
        return None
    has_weights_to_blame = worsening.weights_moved and (is_early or worsening.rise)
    if not (has_exploded or has_weights_to_blame):
        return None
    first = history.loss[0] if history.steps[0] == progress.stage_began else None
    level = trend.level_before(history.steps, history.loss, step)
    has_learnt = first is None or level is None or level < abs(first) / 2
    if rate is None:
        return _updates_too_large(progress, worsening) if is_early or not has_learnt else None
    if rate.value <= 0:
        return None
    earlier = [r for s, r in zip(history.steps, progress.rates[rate.group]) if s < step and r]
    halfway = earlier[len(earlier) // 2]
    configured = progress.configured_rates.get(rate.group, 0.0)
    if configured >= 1.5 * rate.value and _is_rising(progress, rate):
        # At its first steps a run can't show where the limit lies, and momentum has yet to build.
        safe = rate.value / 100 if is_early else halfway / 2
        why = f"The run diverged in the warm-up to a learning rate of {configured:.3g}, at {rate}."
        remedy = (
            f"Lower the configured rate from {configured:.3g} to {safe:.3g}, and further if the "
            "run still diverges."
        )
    elif rate.value >= 1.5 * halfway and not is_early:
        why = f"The learning rate had risen from {halfway:.3g} to {rate} when the run turned."
        remedy = f"Keep the learning rate at or below {halfway:.3g}."
    elif is_early or not has_learnt:
        why = f"The run diverged from its start, at a learning rate of {rate}."
        lower = rate.value / _overshoot(history, step)
        remedy = (
            f"Lower that learning rate to {lower:.3g}, and further if the run still "
            "diverges. If the inputs or targets are large, standardise them instead."
        )
    else:
        return None
    return Suspect("learning_rate", why, remedy, step - 1)


def _overshoot(history: History, turn: int) -> float:
    """The power of ten by which the rate is too high, judged by the loss's first jump.

    In a quadratic bowl, a step that is k times too long multiplies the loss by about k².
    """
    losses = dict(zip(history.steps, history.loss))
    before, after = losses.get(turn - 1), losses.get(turn)
    if not (before and after and 1 < after / before < math.inf):
        return 10.0
    return 10.0 ** min(_MOST_POWERS, math.ceil(math.log10(after / before) / 2))


def _is_rising(progress: Progress, rate: trend.Rate) -> bool:
    """Whether the group's schedule began lower than this, or went on from it to a higher rate."""
    rates = [own for own in progress.rates[rate.group] if own is not None]
    return rates[0] < rate.value or rates[-1] > rate.value


def _updates_too_large(progress: Progress, worsening: _Worsening) -> Suspect | None:
    """Suspect the rate of a hand-written update, if the weights' growth shows its size."""
    growth = worsening.growth
    history = progress.history
    assert history
    if any(history.learning_rate) or not any(history.gradient_norm):
        return None
    if growth is None or not worsening.weights_moved:
        return None
    why = "No optimizer gives a learning rate, but the updates are too large"
    if worsening.rise:
        why += f": the norm of {growth.name} went from {growth.first:.3g} to {growth.now:.3g}"
    remedy = "Lower the rate of the update tenfold, and further if the run still diverges."
    return Suspect("learning_rate", f"{why}.", remedy, worsening.step - 1)


def divergence_warning(progress: Progress) -> str | None:
    """Warn of a run whose loss or gradients have exploded, although nothing has overflowed.

    In reinforcement learning both can grow a hundredfold with the returns. So a lesser rise counts
    only if the optimizer or a layer's mode changed just before it.
    """
    progress = progress.of_last_stage()
    history = progress.history
    turns = trend.turns(history, history.steps[-1]) if history else []
    turns = [turn for turn in turns if turn.steps_since >= 5]
    if not turns:
        return None
    worsening = _Worsening.of(turns)
    factor = max(turn.factor for turn in turns)
    changed = {type(change) for change in progress.changes if _can_explain(change, worsening)}
    both_rose = len(turns) == 2 and min(turn.factor for turn in turns) >= 100
    if changed - {OddBatch}:
        has_exploded = factor >= 30
    else:
        has_exploded = factor >= 1e6 or (both_rose and factor >= 1e4 and not changed)
    if not has_exploded:
        return None
    suspect = next(iter(_from_the_history(progress, worsening)), None)
    if suspect is None:
        return f"{DIVERGED} F{worsening.evidence[1:]}."
    indices = words.listing(suspect.dataset_indices, 3)
    samples = f" Dataset indices: {indices}." if indices else ""
    return f"{DIVERGED} {suspect.why}{samples} {suspect.remedy}"
