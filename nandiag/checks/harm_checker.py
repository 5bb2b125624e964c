"""Measure the places where harm shows, and apply the harm policy to what is found there."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from nandiag.diagnosis import Kind, Reached
from nandiag.harm import (
    Role,
    is_in_training,
    is_starting_value,
    is_worse,
    looks_intended_in_state,
    must_be_finite,
    only_kind,
)
from nandiag.job.job import Job
from nandiag.job.position import Site
from nandiag.models.registry import StateTensor, floats_of
from nandiag.source.nan_tests import is_tested
from nandiag.tensors import stats
from nandiag.tensors.containers import Named
from nandiag.tensors.scalars import Reading

EVALUATION_LOSS = "evaluation loss"


class BadTensor(NamedTuple):
    name: str
    tensor: Tensor
    kind: Kind
    tracked: StateTensor | None = None


@dataclass(eq=False)
class Harm:
    reached: Reached
    site: Site
    bad_tensors: list[BadTensor]
    only: Kind | None = None  # Inf is no harm here.
    beside: list[Named] = field(default_factory=list)  # Checked with them, and finite.

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(bad.name for bad in self.bad_tensors))

    @property
    def has_nan(self) -> bool:
        return any(bad.kind == "nan" for bad in self.bad_tensors)

    @property
    def in_training(self) -> bool:
        return is_in_training(self.reached, self.site.phase)

    @property
    def is_evaluation_loss(self) -> bool:
        return self.reached == "loss" and not self.in_training


class HarmChecker:
    """Takes measurements without waiting for them, and rules on them all at once."""

    def __init__(self, job: Job) -> None:
        self.queue, self._registry, self._ignore = job.queue, job.registry, job.ignore
        self._notes = job.notes
        self._evaluation_loss: Tensor | None = None  # The latest that has not been ruled on.
        self.is_tested = functools.lru_cache(maxsize=64)(is_tested)
        self._open: list[tuple[Reading, Callable[[], list[Harm]]]] = []
        self._seen: set[object] = set()
        self._first_norms: dict[object, float] = {}
        # State that is non-finite without having been harmed: it came so, or it is meant to be.
        self.tolerated: dict[object, tuple[StateTensor, Kind]] = {}

    def for_second_run(self, job: Job) -> HarmChecker:
        """A checker that knows what this one does, and whose findings stay its own."""
        second = HarmChecker(job)
        second._seen, second.tolerated = set(self._seen), dict(self.tolerated)
        return second

    def values(
        self,
        reached: Reached,
        named: Sequence[Named],
        site: Site,
        unless: Reading | None = None,
        later: bool = False,
        scalar: bool = False,
        on_inf: Callable[[str, Tensor, Site], None] | None = None,
    ) -> Reading:
        """A differentiated loss, gradients about to be applied, or outputs in evaluation.

        For a ruling that comes `later`, one number stands for each tensor: by then the script may
        want its memory back, or a CUDA graph may have overwritten it. `on_inf` is told of an Inf
        that is no harm.
        """
        tensors = [tensor for _, tensor in named]
        only = only_kind(reached, scalar=scalar)
        if reached == "loss" and all(t.dim() == 0 and not t.is_complex() for t in tensors):
            reading = self.queue.scalars([t.clone() if later else t.detach() for t in tensors])
        else:
            reading = self.queue.norms(tensors)
        if later and reached == "output":  # A mask's -inf does not show in the largest value.
            named = [(name, _largest(tensor)) for name, tensor in named]
        elif later:
            named = [(name, number) for (name, _), number in zip(named, reading.scalars)]

        def rule() -> list[Harm]:
            if unless and any(unless.values):
                return []
            harm = Harm(reached, site, [], only)
            for (name, tensor), norm in zip(named, reading.values):
                kind = _kind(tensor, norm)
                is_bad_output = kind and reached == "output"
                if is_bad_output and self._ignore.matches(name):
                    continue
                if kind and only in (None, kind):
                    harm.bad_tensors.append(BadTensor(name, tensor, kind))
                elif not kind:
                    harm.beside.append((name, tensor))
                elif on_inf:
                    on_inf(name, tensor, site)
            return [harm] if harm.bad_tensors else []

        self._open.append((reading, rule))
        return reading

    def evaluation_loss(self, loss: Tensor, site: Site) -> None:
        """What one of torch's loss functions has returned. NaN is harm, unless it is tested for."""
        loss = self._evaluation_loss = loss.detach()
        reading = self.queue.scalars([loss.clone()])

        def rule() -> list[Harm]:
            is_nan = any(map(math.isnan, reading.values)) and stats.kind_of(loss) == "nan"
            if not is_nan:
                return []
            if self._ignore.matches(EVALUATION_LOSS) or self.is_tested(site.stack):
                return []
            return [Harm("loss", site, [BadTensor(EVALUATION_LOSS, loss, "nan")], "nan")]

        self._open.append((reading, rule))

    def has_evaluation_losses(self, also_remote: bool) -> bool:
        loss = self._evaluation_loss
        return loss is not None and (also_remote or not self.queue.is_remote(loss))

    def await_reading(
        self, reading: Reading, if_nonfinite: Callable[[], None] | None = None
    ) -> None:
        """Have it read with the next ruling, although nothing in it is harm."""

        def rule() -> list[Harm]:
            if if_nonfinite and not reading.finite:
                if_nonfinite()
            return []

        self._open.append((reading, rule))

    def tolerate_starting_values(self, state: Sequence[tuple[StateTensor, Tensor]]) -> None:
        """For new optimizer state that was made from calm gradients."""
        reading = self.queue.norms([tensor for _, tensor in state])

        def rule() -> list[Harm]:
            for (tracked, tensor), norm in zip(state, reading.values):
                if is_starting_value(tensor, _kind(tensor, norm)):
                    self.tolerate(tracked, "inf")
            return []

        self._open.append((reading, rule))

    def state(
        self, state: Sequence[tuple[StateTensor, Tensor]], site: Site, origin_known: bool
    ) -> None:
        """Parameters, buffers or optimizer state. Harm to them is a change for the worse."""
        reading = self.queue.norms([tensor for _, tensor in state])

        def rule() -> list[Harm]:
            harms: dict[Reached, Harm] = {}
            for (tracked, tensor), norm in zip(state, reading.values):
                before = self.tolerated.get(_key(tracked), (tracked, None))[1]
                seen = stats.kind_of_number(norm)
                if seen and not is_worse(before, seen):
                    continue
                kind = _kind(tensor, norm)
                self.tolerated.pop(_key(tracked), None)
                if kind is None:
                    continue
                intended = looks_intended_in_state(
                    tensor, kind, tracked.role, tracked.name, origin_known=origin_known
                )
                if intended or self._is_ignored(tracked):
                    self.tolerate(tracked, kind)
                else:
                    harm = harms.setdefault(tracked.role, Harm(tracked.role, site, []))
                    harm.bad_tensors.append(
                        BadTensor(self._registry.label(tracked), tensor, kind, tracked)
                    )
            return list(harms.values())

        self._open.append((reading, rule))

    def _is_ignored(self, tracked: StateTensor) -> bool:
        return self._ignore.matches(tracked.name) or self._ignore.matches(
            tracked.layer and tracked.layer.path
        )

    def forget(self, state: Iterable[StateTensor]) -> None:
        for key in map(_key, state):
            self._seen.discard(key)
            self.tolerated.pop(key, None)

    @property
    def tolerates_more_than_buffers(self) -> bool:
        return bool(self.tolerated) and any(h.role != "buffer" for h, _ in self.tolerated.values())

    def is_tolerated(self, tracked: StateTensor) -> bool:
        return _key(tracked) in self.tolerated

    def tolerate(self, tracked: StateTensor, kind: Kind) -> None:
        self.tolerated[_key(tracked)] = (tracked, kind)

    def unseen(self, state: Iterable[StateTensor]) -> list[StateTensor]:
        return [tracked for tracked in state if _key(tracked) not in self._seen]

    def first_norm(self, tracked: StateTensor) -> float | None:
        """Its norm when it was first seen."""
        return self._first_norms.get(_key(tracked))

    def survey(self) -> list[BadTensor]:
        """The non-finite tensors among the state that has not been seen before."""
        new = floats_of(self.unseen(self._registry.everything()))
        reading = self.queue.norms([tensor for _, tensor in new])
        if new:
            self.queue.read()
        self._seen.update(_key(tracked) for tracked, _ in new)
        found = []
        for (tracked, tensor), norm in zip(new, reading.values):
            self._first_norms[_key(tracked)] = norm
            if kind := _kind(tensor, norm):
                self.tolerate(tracked, kind)
                if not self._is_ignored(tracked):
                    found.append(BadTensor(self._registry.label(tracked), tensor, kind, tracked))
        return found

    def in_use(self, role: Role, site: Site) -> list[Harm]:
        """A NaN that came in a weight or in running statistics is harm once they are used."""
        used = [
            tracked
            for tracked, kind in self.tolerated.values()
            if kind == "nan" and tracked.role == role and must_be_finite(role, tracked.name)
            if role == "buffer" or tracked.tensor.grad is not None
            if self._registry.is_in_use(tracked) and not self._is_ignored(tracked)
        ]
        bad_tensors = []
        for tracked, tensor in floats_of(used):
            self.tolerated.pop(_key(tracked), None)
            if stats.kind_of(tensor) == "nan":
                bad_tensors.append(BadTensor(self._registry.label(tracked), tensor, "nan", tracked))
        return [Harm(role, site, bad_tensors)] if bad_tensors else []

    def abandon(self) -> None:
        """The device can't be read any more, so there will be no ruling on what is open."""
        self._open = []

    @property
    def has_open(self) -> bool:
        return bool(self._open)

    def rule(self) -> list[Harm]:
        """The harms among everything measured so far, in order. This waits for the device."""
        pending, self._open, self._evaluation_loss = self._open, [], None
        if not pending:
            return []
        self.queue.read()
        harms = []
        for reading, rule in pending:
            try:
                if self.tolerated or not reading.finite:
                    harms += rule()
            except Exception as error:  # One measurement must not take the others with it.
                self._notes.step_aside("A non-finite tensor", error)
        return harms


def _largest(tensor: Tensor) -> Tensor:
    return stats.real(tensor).amax() if tensor.numel() else tensor.new_zeros(())


def _key(tracked: StateTensor) -> object:
    return tracked.name, tracked.layer and tracked.layer.model


def _kind(tensor: Tensor, norm: float) -> Kind | None:
    if math.isfinite(norm):
        return None
    return "nan" if norm != norm else stats.kind_of(tensor)
