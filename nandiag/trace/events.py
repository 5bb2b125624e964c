"""Put live sites and origins into the plain words of a report."""

from __future__ import annotations

import functools
from dataclasses import replace
from pathlib import Path

from nandiag import frames
from nandiag.causes import explained
from nandiag.diagnosis import Event, Frame, Kind, SourceLine
from nandiag.job.carried import CarriedState
from nandiag.job.counter import StepCounter
from nandiag.job.position import Site
from nandiag.models.registry import StateTensor
from nandiag.tape.provenance import dated
from nandiag.trace.record import LiveOrigin, LiveProvenance, StorageInfo


class EventBuilder:
    """Turns a live site or origin into an `Event`, with its step, layer and source line."""

    def __init__(
        self,
        counter: StepCounter,
        folder: Path,
        rank: int,
        state: dict[StorageInfo, StateTensor],
        carried: CarriedState | None = None,
    ) -> None:
        self._carried = carried
        self._counter, self._folder, self._rank, self._state = counter, folder, rank, state
        self.made_by: dict[LiveOrigin, LiveOrigin] = {}  # For an arrival whose making was traced.
        self._place = functools.cache(self._locate)
        self._shown = functools.cache(self._shorten)

    def _shorten(self, frame: Frame) -> Frame:
        path = Path(frame.file)
        if cell := frames.cell_of(frame.file):
            return replace(frame, file=cell)
        if frame.user and path.is_relative_to(self._folder):
            return replace(frame, file=str(path.relative_to(self._folder)))
        return frame

    def _locate(
        self, stack: frames.Stack
    ) -> tuple[tuple[Frame, ...], Frame | None, tuple[SourceLine, ...]]:
        calls = frames.readable(stack)
        blamed = frames.blamed(calls)
        shown = tuple(map(self._shown, calls))
        return shown, blamed and self._shown(blamed), frames.context(blamed) if blamed else ()

    def at(self, site: Site, kind: Kind = "nan") -> Event:
        calls, blamed, source = self._place(site.stack)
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
            stack=calls + self._place(site.inner)[0],
        )

    def arrival(self, info: StorageInfo | None, site: Site, kind: Kind = "nan") -> Event:
        """The event of a value that no op made: state if a model or optimizer has it, or data."""
        tracked = self._state.get(info) if info else None
        if tracked:
            event = self.at(Site(site.moment, "state", tracked.layer, ()), kind)
            return replace(event, tensor=tracked.name)
        return self.at(Site(site.moment, "input", None, site.stack), kind)

    def of(self, origin: LiveOrigin) -> Event:
        if made := self.made_by.get(origin):
            return replace(self.of(made), step=self._counter.step(origin.site.moment))
        if origin.op is None and origin.site.phase != "state":
            event = self.arrival(origin.ref and origin.ref.storage, origin.site, origin.kind)
        else:
            event = replace(self.at(origin.site, origin.kind), op=origin.op, **origin.details)
        is_custom = event.op and not event.op.startswith("aten.")
        lacks_a_reason = not event.op or (is_custom and not event.why)
        return explained(event) if lacks_a_reason else event

    def is_state(self, info: StorageInfo) -> bool:
        return info in self._state

    def is_trained(self, info: StorageInfo) -> bool:
        return info in self._state and self._state[info].tensor.requires_grad

    def is_carried(self, info: StorageInfo) -> bool:
        """Whether a model returned this memory, and the script has handed it back."""
        return self._carried is not None and self._carried.holds(info.untyped())

    def is_undated(self, provenance: LiveProvenance) -> bool:
        origin = provenance.origin
        in_state = origin.op is None and origin.ref and origin.ref.storage in self._state
        return provenance.entered is None and origin.is_data and not in_state

    def of_provenance(
        self, provenance: LiveProvenance, harm_step: int
    ) -> tuple[Event, Event | None]:
        origin = self.of(provenance.origin)
        first_nan = self.of(provenance.first_nan) if provenance.first_nan else None
        step = harm_step if provenance.entered is None else self._counter.step(provenance.entered)
        return dated(origin, step), first_nan and dated(first_nan, step)
