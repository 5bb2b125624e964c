"""The definition of harm: which non-finite values count, and where."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from nandiag.diagnosis import Kind, Reached
from nandiag.internals.ranks import summed_over_ranks
from nandiag.internals.tensors import dense_parts
from nandiag.observe import probe
from nandiag.observe.census import Census, Held, Role
from nandiag.observe.ignoring import Ignore
from nandiag.observe.position import Site
from nandiag.observe.probe import INEXACT, Gauge, Reading

Named = tuple[str, Tensor]


class Victim(NamedTuple):
    name: str
    tensor: Tensor
    kind: Kind
    held: Held | None = None


@dataclass(eq=False)
class Harm:
    reached: Reached
    site: Site
    victims: list[Victim]
    only: Kind | None = None  # Inf is no harm here.
    beside: list[Named] = field(default_factory=list)  # Checked with them, and finite.

    @property
    def has_nan(self) -> bool:
        return any(victim.kind == "nan" for victim in self.victims)


def floats_of(held: Iterable[Held]) -> list[tuple[Held, Tensor]]:
    return [(h, part) for h in held for part in dense_parts(h.tensor) if part.dtype in INEXACT]


class Judge:
    """Takes measurements without waiting for them, and rules on them all at once."""

    def __init__(self, gauge: Gauge, census: Census, ignore: Ignore) -> None:
        self._gauge, self._census, self._ignore = gauge, census, ignore
        self._open: list[tuple[Reading, Callable[[], list[Harm]]]] = []
        self._values: list[Reading] = []  # Those of the open readings that are not of state.
        self._seen: set[object] = set()
        # State that is non-finite without having been harmed: it came so, or it is meant to be.
        self.tolerated: dict[object, tuple[Held, Kind]] = {}

    def values(
        self,
        reached: Reached,
        named: Sequence[Named],
        site: Site,
        only: Kind | None = None,
        unless: Reading | None = None,
        later: bool = False,
    ) -> Reading:
        """A differentiated loss, gradients about to be applied, or outputs in evaluation.

        For a ruling that comes `later`, one number stands for each tensor: by then the script may
        want its memory back, or a CUDA graph may have overwritten it.
        """
        tensors = [tensor for _, tensor in named]
        if reached == "loss" and all(t.dim() == 0 and not t.is_complex() for t in tensors):
            reading = self._gauge.scalars([t.clone() if later else t.detach() for t in tensors])
        else:
            reading = self._gauge.norms(tensors)
        if later:
            named = [(name, number) for (name, _), number in zip(named, reading.scalars)]

        def rule() -> list[Harm]:
            if unless and any(unless.values):
                return []
            harm = Harm(reached, site, [], only)
            for (name, tensor), norm in zip(named, reading.values):
                kind = _kind(tensor, norm)
                if kind and reached == "output" and self._ignore.matches(name):
                    continue
                if kind and only in (None, kind):
                    harm.victims.append(Victim(name, tensor, kind))
                elif not kind:
                    harm.beside.append((name, tensor))
            return [harm] if harm.victims else []

        self._open.append((reading, rule))
        self._values.append(reading)
        return reading

    def await_reading(self, reading: Reading) -> None:
        """Have it read with the next ruling, although nothing in it is harm."""
        self._open.append((reading, list))

    def tolerate_starting_values(self, state: Sequence[tuple[Held, Tensor]]) -> None:
        """An Inf in new optimizer state, made from calm gradients, is where a minimum starts."""
        reading = self._gauge.norms([tensor for _, tensor in state])

        def rule() -> list[Harm]:
            for (held, tensor), norm in zip(state, reading.values):
                if tensor.dtype in probe.WIDE and _kind(tensor, norm) == "inf":
                    self.tolerate(held, "inf")
            return []

        self._open.append((reading, rule))

    def state(self, state: Sequence[tuple[Held, Tensor]], site: Site, by_look: bool) -> None:
        """Harm is a change for the worse. With `by_look`, what looks like a sentinel is none."""
        reading = self._gauge.norms([tensor for _, tensor in state])

        def rule() -> list[Harm]:
            harms: dict[Reached, Harm] = {}
            for (held, tensor), norm in zip(state, reading.values):
                before = self.tolerated.get(_key(held), (held, None))[1]
                if before and not math.isfinite(norm) and (before == "nan" or norm == norm):
                    continue
                kind = _kind(tensor, norm)
                self.tolerated.pop(_key(held), None)
                meant = kind == "inf" and _looks_meant(held, tensor, by_look)
                if kind and (meant or self._is_ignored(held)):
                    self.tolerate(held, kind)
                elif kind:
                    harm = harms.setdefault(held.role, Harm(held.role, site, []))
                    harm.victims.append(Victim(self._census.label(held), tensor, kind, held))
            return list(harms.values())

        self._open.append((reading, rule))

    def _is_ignored(self, held: Held) -> bool:
        return self._ignore.matches(held.name) or self._ignore.matches(
            held.layer and held.layer.path
        )

    def forget(self, state: Iterable[Held]) -> None:
        for key in map(_key, state):
            self._seen.discard(key)
            self.tolerated.pop(key, None)

    @property
    def tolerates_more_than_buffers(self) -> bool:
        return bool(self.tolerated) and any(h.role != "buffer" for h, _ in self.tolerated.values())

    def is_tolerated(self, held: Held) -> bool:
        return _key(held) in self.tolerated

    def tolerate(self, held: Held, kind: Kind) -> None:
        self.tolerated[_key(held)] = (held, kind)

    def survey(self) -> list[Victim]:
        """The non-finite tensors among the state that has not been seen before."""
        new = floats_of(held for held in self._census.everything() if _key(held) not in self._seen)
        reading = self._gauge.norms([tensor for _, tensor in new])
        if new:
            self._gauge.read()
        self._seen.update(_key(held) for held, _ in new)
        found = []
        for (held, tensor), norm in zip(new, reading.values):
            if kind := _kind(tensor, norm):
                self.tolerate(held, kind)
                if not self._is_ignored(held):
                    found.append(Victim(self._census.label(held), tensor, kind, held))
        return found

    def in_use(self, role: Role, site: Site) -> list[Harm]:
        """A NaN that came in a weight or in running statistics is harm once they are used."""
        used = [
            held
            for held, kind in self.tolerated.values()
            if kind == "nan" and held.role == role and held.must_be_finite
            if role == "buffer" or held.tensor.grad is not None
            if self._census.is_in_use(held) and not self._is_ignored(held)
        ]
        victims = []
        for held, tensor in floats_of(used):
            self.tolerated.pop(_key(held), None)
            if probe.kind_of(tensor) == "nan":
                victims.append(Victim(self._census.label(held), tensor, "nan", held))
        return [Harm(role, site, victims)] if victims else []

    def rule_with_ranks(self, device: torch.device) -> tuple[list[Harm], bool]:
        """Also says whether any rank found harm. On a healthy step that takes one collective."""
        unread = [s.to(device, torch.float32) for reading in self._values for s in reading.scalars]
        own = torch.stack(unread).sum() if unread else torch.zeros((), device=device)
        total = self._gauge.scalars([summed_over_ranks(own)])
        harms = self.rule()
        if total.finite:
            return harms, bool(harms)
        return harms, bool(summed_over_ranks(torch.tensor(len(harms), device=device)))

    def abandon(self) -> None:
        """The device can't be read any more, so there will be no ruling on what is open."""
        self._open, self._values = [], []

    @property
    def has_open(self) -> bool:
        return bool(self._open)

    def rule(self) -> list[Harm]:
        """The harms among everything measured so far, in order. This waits for the device."""
        pending, self._open, self._values = self._open, [], []
        if not pending:
            return []
        self._gauge.read()
        return [
            harm
            for reading, rule in pending
            if self.tolerated or not reading.finite
            for harm in rule()
        ]


def _key(held: Held) -> object:
    return held.name, held.layer and held.layer.model


def _kind(tensor: Tensor, norm: float) -> Kind | None:
    if math.isfinite(norm):
        return None
    return "nan" if norm != norm else probe.kind_of(tensor)


def _looks_meant(held: Held, tensor: Tensor, by_look: bool) -> bool:
    """A mask of 0 and -inf is meant however it was made, as by the log of a triangle of ones."""
    if held.role != "buffer" or held.must_be_finite or not probe.is_sentinel(tensor):
        return False
    return by_look or (tensor.dim() > 1 and bool((probe.real(tensor) == 0).any()))
