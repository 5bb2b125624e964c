"""Note, at each update, the changes in learning rates, layers' modes and optimizer state."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import MutableMapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from nandiag import words
from nandiag.compat import names
from nandiag.compat.tensors import is_dense, unobserved
from nandiag.job.counter import Moment, StepCounter
from nandiag.models.layer_names import named_layers
from nandiag.models.registry import ModelRegistry, by_optimizer, parameters_of, state_of
from nandiag.verdict.changes import Change, LoadedState, ModeChange, RateChange

_MOST_CHANGES = 32  # Of each kind; the latest are kept.
_RATE_JUMP = 5.0
_WARM_UP_UPDATES = 3  # A warm-up from almost 0 multiplies the rate by any factor at first.
# Adam's first moment is at most 7.3 times the root of its second, with the default betas.
_MOMENT_RATIO = 100.0
_MOMENTS_CHECKED = 1 << 20  # Entries of each parameter.


@dataclass
class _Known:
    """What held at an optimizer's latest update."""

    updates: int = 0
    rates: list[Any] = field(default_factory=list)
    state: int = 0  # The id of its state, which loading replaces.
    generation: int = -1  # The registry's, when the next two were listed.
    groups: list[str] = field(default_factory=list)
    norms: list[tuple[str, weakref.ref[nn.Module]]] = field(default_factory=list)
    modes: list[bool] | None = None


class ChangeLog:
    """Keeps the latest changes that may explain why a run turned for the worse."""

    def __init__(self, counter: StepCounter, registry: ModelRegistry) -> None:
        self._counter, self._registry = counter, registry
        self._known: MutableMapping[Optimizer, _Known] = by_optimizer()
        self._changes: dict[type, deque[tuple[Moment, Change]]] = {}
        self._stage: Moment | None = None  # The first update of the latest stage.
        self._trained: set[int] = set()  # The ids of the newest optimizer's weights.
        self.configured_rates: dict[str, float] = {}  # By group: what its schedule started from.

    def note(self, moment: Moment, change: Change) -> None:
        """Its step is settled later, from `moment`."""
        latest = self._changes.setdefault(type(change), deque(maxlen=_MOST_CHANGES))
        latest.append((moment, change))

    def changes(self) -> tuple[Change, ...]:
        noted = (pair for latest in self._changes.values() for pair in latest)
        return tuple(replace(change, step=self._counter.step(moment)) for moment, change in noted)

    def stage_began(self) -> int:
        """The step from which the curves are those of the present weights and optimizer."""
        return self._counter.step(self._stage) if self._stage else 0

    def before_update(self, optimizer: Optimizer) -> tuple[list[str], list[Any]]:
        """Returns the names of its groups, and their learning rates."""
        known = self._known.get(optimizer) or self._known.setdefault(optimizer, _Known())
        rates = [group.get("lr") for group in optimizer.param_groups]
        if known.generation != self._registry.generation or len(known.groups) != len(rates):
            known.generation = self._registry.generation
            known.groups, known.norms = self._group_names(optimizer), self._norms(optimizer)
        if not known.updates:
            self._note_new(optimizer, known)
        self._note_rates(known, rates)
        if known.norms:
            self._note_modes(known)
        if known.state != id(state_of(optimizer)):
            known.state = id(state_of(optimizer))
            self._note_state(optimizer)
        known.updates += 1
        return known.groups, rates

    def _note_new(self, optimizer: Optimizer, known: _Known) -> None:
        """A fresh optimizer for other weights begins a stage. One with a loaded state resumes."""
        for name, group in zip(known.groups, optimizer.param_groups):
            self.configured_rates.pop(name, None)
            if isinstance(rate := group.get("max_lr", group.get("initial_lr")), float):
                self.configured_rates[name] = rate
        earlier, self._trained = self._trained, set(map(id, parameters_of(optimizer)))
        if earlier != self._trained and not _has_made_updates(optimizer):
            self._stage = self._counter.now

    def _group_names(self, optimizer: Optimizer) -> list[str]:
        groups, kind = optimizer.param_groups, type(optimizer).__name__
        if len(groups) == 1 and len(self._registry.optimizers) <= 1:
            return [""]
        names = {id(t.tensor): self._registry.label(t) for t in self._registry.parameters()}
        return [
            f"{kind if len(groups) == 1 else f'group {number} of {kind}'}, which trains "
            + words.listing([names.get(id(p), "a tensor") for p in group["params"]], 1)
            for number, group in enumerate(groups)
        ]

    def _note_rates(self, known: _Known, rates: list[Any]) -> None:
        earlier, known.rates = known.rates, rates
        if len(earlier) != len(rates):
            earlier = [0.0] * len(rates)
        for group, before, after in zip(known.groups, earlier, rates):
            if before is after or not (isinstance(before, Real) and isinstance(after, Real)):
                continue
            old, new = float(before), float(after)
            jumps = 0 < old * _RATE_JUMP <= new and known.updates >= _WARM_UP_UPDATES
            if jumps or new < 0 <= old:
                self.note(self._counter.now, RateChange(0, group, old, new))

    def _norms(self, optimizer: Optimizer) -> list[tuple[str, weakref.ref[nn.Module]]]:
        """The layers with running statistics in the models that it trains, unless frozen."""
        trained = set(map(id, parameters_of(optimizer)))
        return [
            (path, weakref.ref(module))
            for root in self._registry.roots()
            if not trained.isdisjoint(map(id, names.weights_in(root)))
            for path, module in named_layers(root)
            if vars(module).get("track_running_stats") is True
            if trained.issuperset(map(id, module.parameters(recurse=False)))
        ]

    def _note_modes(self, known: _Known) -> None:
        modes = [getattr(norm(), "training", True) for _, norm in known.norms]
        earlier, known.modes = known.modes, modes
        if modes == earlier:
            return
        latest = self._changes.get(ModeChange)
        if latest and isinstance(last := latest[-1][1], ModeChange) and last.until is None:
            latest[-1] = latest[-1][0], replace(last, until=self._counter.step(self._counter.now))
        if earlier is None or len(earlier) != len(modes):
            earlier = [False] * len(modes)
        left = [
            (path, was_training)
            for (path, norm), training, was_training in zip(known.norms, modes, earlier)
            if not training and _is_unfrozen(norm()) and (was_training or _is_new(norm()))
        ]
        if left:
            paths, trained = zip(*left)
            self.note(self._counter.now, ModeChange(0, paths, any(trained)))

    def _note_state(self, optimizer: Optimizer) -> None:
        if not state_of(optimizer):
            return
        names = {id(tracked.tensor): tracked.name for tracked in self._registry.parameters()}
        with unobserved():
            found = [
                (*counts, names.get(id(parameter)))
                for group in optimizer.param_groups
                for parameter in group["params"]
                if (counts := _damaged(state_of(optimizer).get(parameter), group.get("eps")))
            ]
        damaged, checked = sum(entry[0] for entry in found), sum(entry[1] for entry in found)
        worst = max(found, key=lambda entry: entry[0])[2] if damaged else None
        # Some optimizers, such as Adagrad, fill their state as they are made.
        if found or self._known[optimizer].updates:
            change = LoadedState(0, type(optimizer).__name__, damaged, checked, worst)
            self.note(self._counter.now, change)


def _has_made_updates(optimizer: Optimizer) -> bool:
    """Whether its state is from earlier updates. Adagrad fills one as it is made, at step 0."""
    state = next(iter(state_of(optimizer).values()), None)
    step = state.get("step") if isinstance(state, dict) else None
    with unobserved():
        is_at_zero = isinstance(step, Tensor) and step.is_cpu and not step.any()
    return bool(state) and not is_at_zero


def _is_unfrozen(norm: nn.Module | None) -> bool:
    return norm is not None and all(p.requires_grad for p in norm.parameters(recurse=False))


def _is_new(norm: nn.Module | None) -> bool:
    """Whether its running statistics are still the initial ones, unlike a pretrained layer's."""
    mean, variance = (getattr(norm, name, None) for name in ("running_mean", "running_var"))
    if not (isinstance(mean, Tensor) and isinstance(variance, Tensor)):
        return False
    with unobserved():
        return is_dense(mean) and bool(((mean == 0) & (variance == 1)).all())


def _damaged(state: Any, eps: Any) -> tuple[int, int] | None:
    """How many of Adam's moments can't belong together, and how many were looked at."""
    known = state if type(state) is dict else {}
    moments = [known.get(key) for key in ("exp_avg", "exp_avg_sq")]
    flat = [m.reshape(-1)[:_MOMENTS_CHECKED] for m in moments if type(m) is Tensor and is_dense(m)]
    if len(flat) != 2:
        return None
    first, second = flat
    if first.shape != second.shape or not first.is_floating_point():
        return None
    root = second.float().sqrt() + (eps if isinstance(eps, float) else 1e-8)
    return int((first.abs() > _MOMENT_RATIO * root).sum()), first.numel()
