"""Put live sites and births into the plain words of a report."""

from __future__ import annotations

import functools
from dataclasses import replace
from pathlib import Path

from nandiag import frames
from nandiag.causes import explained
from nandiag.diagnosis import Event, Frame, Kind, SourceLine
from nandiag.loop.position import Site
from nandiag.loop.registry import StateTensor
from nandiag.loop.steps import StepCounter
from nandiag.tape.provenance import Origin, Provenance, dated
from nandiag.trace.record import StorageInfo


class EventBuilder:
    def __init__(
        self, counter: StepCounter, folder: Path, rank: int, state: dict[StorageInfo, StateTensor]
    ) -> None:
        self._counter, self._folder, self._rank, self._state = counter, folder, rank, state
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
            step=self._counter.step(site.moment),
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

    def arrival(self, slot: StorageInfo | None, site: Site, kind: Kind = "nan") -> Event:
        """A value that no op made: state if it lies in a model or an optimizer, or else data."""
        held = self._state.get(slot) if slot else None
        if held:
            event = self.at(Site(site.moment, "state", held.layer, ()), kind)
            return replace(event, tensor=held.name)
        return self.at(Site(site.moment, "input", None, site.stack), kind)

    def of(self, birth: Origin) -> Event:
        if birth.op is None and birth.site.phase != "state":
            event = self.arrival(birth.ref and birth.ref.slot, birth.site, birth.kind)
        else:
            event = replace(self.at(birth.site, birth.kind), op=birth.op, **birth.details)
        is_custom = event.op and not event.op.startswith("aten.")
        return explained(event) if not event.op or (is_custom and not event.why) else event

    def is_state(self, slot: StorageInfo) -> bool:
        return slot in self._state

    def is_undated(self, chain: Provenance) -> bool:
        origin = chain.origin
        in_state = origin.op is None and origin.ref and origin.ref.slot in self._state
        return chain.entered is None and origin.is_data and not in_state

    def of_chain(self, chain: Provenance, harm_step: int) -> tuple[Event, Event | None]:
        origin = self.of(chain.origin)
        first_nan = self.of(chain.first_nan) if chain.first_nan else None
        step = harm_step if chain.entered is None else self._counter.step(chain.entered)
        return dated(origin, step), first_nan and dated(first_nan, step)
