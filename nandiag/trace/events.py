"""Put live sites and births into the plain words of a report."""

from __future__ import annotations

import functools
from dataclasses import replace
from pathlib import Path

from nandiag import causes, frames
from nandiag.diagnosis import Event, Frame, Kind, SourceLine
from nandiag.observe.census import Held
from nandiag.observe.clock import Clock
from nandiag.observe.position import Site
from nandiag.trace.chains import Birth, Chain
from nandiag.trace.record import Slot


class Events:
    def __init__(self, clock: Clock, folder: Path, rank: int, state: dict[Slot, Held]) -> None:
        self._clock, self._folder, self._rank, self._state = clock, folder, rank, state
        self._place = functools.cache(self._locate)
        self._shown = functools.cache(self._shorten)

    def _shorten(self, frame: Frame) -> Frame:
        path = Path(frame.file)
        if frame.user and path.is_relative_to(self._folder):
            return replace(frame, file=str(path.relative_to(self._folder)))
        return frame

    def _locate(
        self, stack: frames.Stack
    ) -> tuple[tuple[Frame, ...], Frame | None, tuple[SourceLine, ...]]:
        chain = frames.readable(stack)
        blamed = frames.blamed(chain)
        shown = tuple(map(self._shown, chain))
        return shown, blamed and self._shown(blamed), frames.context(blamed) if blamed else ()

    def at(self, site: Site, kind: Kind = "nan") -> Event:
        chain, blamed, source = self._place(site.stack)
        layer = site.layer
        return Event(
            step=self._clock.step(site.moment),
            phase=site.phase,
            kind=kind,
            rank=self._rank,
            layer=layer and layer.path,
            model=layer and layer.model,
            module=layer and layer.kind,
            grad_fn=site.grad_fn,
            grad_fn_output=site.outputs[0] if site.outputs else None,
            file=blamed.file if blamed else None,
            line=blamed.line if blamed else None,
            function=blamed.function if blamed else None,
            source=source,
            stack=chain + self._place(site.inner)[0],
        )

    def arrival(self, slot: Slot | None, site: Site, kind: Kind = "nan") -> Event:
        """A value that no op made: state if it lies in a model or an optimizer, or else data."""
        held = self._state.get(slot) if slot else None
        if held:
            event = self.at(Site(site.moment, "state", held.layer, ()), kind)
            return replace(event, tensor=held.name)
        return self.at(Site(site.moment, "input", None, site.stack), kind)

    def of(self, birth: Birth) -> Event:
        if birth.op is None and birth.site.phase != "state":
            event = self.arrival(birth.ref and birth.ref.slot, birth.site, birth.kind)
        else:
            event = replace(self.at(birth.site, birth.kind), op=birth.op, **birth.details)
        is_custom = event.op and not event.op.startswith("aten.")
        return explained(event) if not event.op or (is_custom and not event.why) else event

    def is_state(self, slot: Slot) -> bool:
        return slot in self._state

    def is_undated(self, chain: Chain) -> bool:
        origin = chain.origin
        in_state = origin.op is None and origin.ref and origin.ref.slot in self._state
        return chain.entered is None and origin.is_data and not in_state

    def of_chain(self, chain: Chain, harm_step: int) -> tuple[Event, Event | None]:
        origin = self.of(chain.origin)
        first_nan = self.of(chain.first_nan) if chain.first_nan else None
        step = harm_step if chain.entered is None else self._clock.step(chain.entered)
        return dated(origin, step), first_nan and dated(first_nan, step)


def dated(event: Event, step: int) -> Event:
    """Bad data belongs to the step whose batch carried it in."""
    return replace(event, step=step) if event.phase == "input" else event


def explained(event: Event) -> Event:
    found = causes.explain_kernel(event) if event.op else causes.explain_arrival(event)
    return replace(event, cause=found.cause, why=found.why, remedy=found.remedy)
