"""Cut a tape out of the live record: the ops that led to the harm, and the bytes that they read."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from nandiag.diagnosis import Sample
from nandiag.tape import ops
from nandiag.tape.operators import substitute
from nandiag.tape.ops import Carried, Check, Op, Tape
from nandiag.tape.provenance import earliest
from nandiag.tape.refs import TensorRef, extent
from nandiag.tensors import stats
from nandiag.trace.events import EventBuilder
from nandiag.trace.op_buffer import Segment
from nandiag.trace.record import (
    LiveCheck,
    LiveLeaf,
    LiveOp,
    LiveProvenance,
    LiveRef,
    StorageInfo,
    Taint,
)

Key = tuple[StorageInfo, int]


class LostLeaf(Exception):
    """A tensor that the step read was overwritten, and was too large to keep."""


class Exports:
    """CPU tensors for the file. Each storage is exported once, so that the file holds it once."""

    def __init__(self) -> None:
        self._whole: dict[int, tuple[UntypedStorage, Tensor]] = {}

    def elements(self, storage: UntypedStorage, dtype: torch.dtype, start: int, end: int) -> Tensor:
        flat = torch.empty(0, dtype=dtype, device=storage.device)
        flat.set_(storage, start, (end - start,), (1,))
        if flat.nbytes != storage.nbytes():
            return flat.to("cpu", copy=True)
        known = self._whole.setdefault(id(storage), (storage, flat.cpu()))[1]
        return known if known.dtype == dtype else flat.to("cpu", copy=True)

    def tensor(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        fills_its_storage = tensor.numel() and tensor.nbytes == storage.nbytes()
        if not fills_its_storage or tensor.is_conj():
            return tensor.detach().to("cpu", copy=True).resolve_conj()
        flat = self.elements(storage, tensor.dtype, 0, tensor.numel())
        return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _key(ref: LiveRef) -> Key:
    return ref.storage, ref.generation


def _needed(segments: Sequence[Segment], checks: Sequence[LiveCheck]) -> list[LiveOp | LiveCheck]:
    """The checks, and every op that they depend on or that is a suspect."""
    provenances = [p for check in checks for p in check.provenances]
    suspects = {
        b.serial for p in provenances for b in (p.origin, p.first_nan) if b and not p.intended
    }
    wanted: set[Key] = set()
    forward_sites: set[object] = set()
    kept: list[LiveOp | LiveCheck] = []
    for entry in (entry for segment in segments[::-1] for entry in segment.entries[::-1]):
        if isinstance(entry, Check):
            if entry in checks:
                wanted.update(_key(ref) for _, ref in entry.tensors)
                kept.append(entry)
            continue
        feeds = any(_key(ref) in wanted for ref in entry.outputs)
        is_needed = feeds or entry.serial in suspects or entry.site in forward_sites
        if is_needed:
            wanted.update(map(_key, entry.reads))
            forward_sites.add(entry.site.forward)
            kept.append(entry)
    return kept[::-1]


def is_innocent(segments: Sequence[Segment], checks: Sequence[LiveCheck], index: int) -> bool:
    """Whether the run itself clears the op that their tape blames, which is its entry `index`."""
    entry = _needed(segments, checks)[index]
    if not isinstance(entry, Op) or entry.traits.blank:  # Uninitialised memory is not checked.
        return False
    if any(segment.has_hidden_write for segment in segments):
        return all(p.origin.serial != entry.serial for c in checks for p in c.provenances)
    return not any(entry.serial in segment.nonfinite for segment in segments)


def entry_of(segments: Sequence[Segment], checks: Sequence[LiveCheck], serial: int) -> int | None:
    """The place of a recorded op on the tape of these checks, if it is on it."""
    entries = enumerate(_needed(segments, checks))
    return next((i for i, op in entries if isinstance(op, Op) and op.serial == serial), None)


class _Plan:
    """The entries that go on the tape, and how they use each storage."""

    def __init__(self, segments: Sequence[Segment], checks: Sequence[LiveCheck]) -> None:
        self.entries = _needed(segments, checks)
        if not any(isinstance(entry, Check) for entry in self.entries):
            raise LostLeaf
        self.leaves: dict[Key, LiveLeaf] = {}
        for segment in segments:
            for key, leaf in segment.leaves.items():
                self.leaves.setdefault(key, leaf)
        self.refs: dict[Key, dict[LiveRef, None]] = defaultdict(dict)
        self.first_reader: dict[Key, LiveOp | LiveCheck] = {}
        self.written: set[Key] = set()
        made: set[Key] = set()
        for entry in self.entries:
            for ref in entry.reads:
                self.refs[_key(ref)][ref] = None
                if _key(ref) not in made:
                    self.first_reader.setdefault(_key(ref), entry)
            if isinstance(entry, Op):
                self.written.update(map(_key, entry.written))
                for ref in entry.outputs:
                    self.refs[_key(ref)][ref] = None
                made.update(_key(ref) for ref in entry.results if ref)
        self.numbers = {e.serial: i for i, e in enumerate(self.entries) if isinstance(e, Op)}


def cut(
    segments: Sequence[Segment],
    checks: Sequence[LiveCheck],
    events: EventBuilder,
    exports: Exports,
    sample_of: Callable[[Tensor], Sample | None],
) -> Tape:
    plan = _Plan(segments, checks)
    tape = Tape([], {}, {})
    views: dict[LiveRef, TensorRef] = {}
    for key, refs in plan.refs.items():
        reader, leaf = plan.first_reader.get(key), plan.leaves.get(key)
        if reader is None or leaf is None:  # Made on the tape, or zeroed there from nothing.
            number = len(tape.devices)
            tape.devices[number] = str(key[0].device)
            views |= {ref: ref.numbered(number) for ref in refs}
            continue
        storage = leaf.storage
        if storage is None or storage.nbytes() < max(ref.span[1] for ref in refs):
            if any(ref.numel for ref in refs):
                raise LostLeaf
            storage = torch.UntypedStorage(0)
        taints = key[0].taints if leaf.taints is None else leaf.taints
        arrival = events.arrival(key[0], reader.site)
        for data, placed in _pieces(storage, list(refs), key in plan.written, exports):
            number = len(tape.devices)
            tape.devices[number] = str(key[0].device)
            own = {ref: view._replace(storage=number) for ref, view in placed.items()}
            views |= own
            sample, carried = None, []
            if stats.kind_of(data):
                sample = next(filter(None, (sample_of(r.on(storage)) for r in own)), None)
                for ref, view in own.items():
                    if provenances := _overlapping(ref, taints):
                        carried.append(_carried(view, provenances, events, plan.numbers))
            literal = key[0].nature == "literal"
            kinds = events.is_trained(key[0]), events.is_carried(key[0])
            tape.leaves[number] = ops.Leaf(data, arrival, literal, carried, sample, *kinds)
    tape.entries += _entries(plan.entries, checks, views, events)
    return tape


def _entries(
    entries: list[LiveOp | LiveCheck],
    checks: Sequence[LiveCheck],
    views: dict[LiveRef, TensorRef],
    events: EventBuilder,
) -> Iterator[Op | Check]:
    sites = {e.site: i for i, e in reversed(list(enumerate(entries))) if isinstance(e, Op)}
    blank = {p.origin.site for k in checks for p in k.provenances if p.origin.nature == "blank"}
    for entry in entries:
        site = events.at(entry.site)
        if isinstance(entry, Check):
            named = [(name, views[ref]) for name, ref in entry.tensors]
            yield Check(entry.reached, named, site, entry.only)
            continue
        args, kwargs, written, results = substitute(
            [entry.args, entry.kwargs, entry.written, entry.results], TensorRef, views.__getitem__
        )
        args, kwargs = substitute([args, kwargs], torch.Generator, _nothing)
        forward = sites.get(entry.site.forward) if entry.site.forward else None
        yield Op(
            entry.traits,
            args,
            kwargs,
            [views[ref] for ref in entry.reads],
            written,
            results,
            site,
            entry.rng,
            forward=forward,
            optimizer=entry.site.optimizer,
            garbage=entry.traits.blank and entry.site in blank,
        )


def _nothing(_: Any) -> None:
    """Stands in for a generator, whose state is stored with the op."""


def _pieces(
    storage: UntypedStorage, refs: list[LiveRef], written: bool, exports: Exports
) -> list[tuple[Tensor, dict[LiveRef, TensorRef]]]:
    """Export only what was read: the span that the views share, or each view if that is less."""
    dtype = max((ref.dtype for ref in refs), key=lambda candidate: candidate.itemsize)
    width = dtype.itemsize
    spans = [ref.span for ref in refs if ref.numel] or [(0, 0)]
    start = min(first for first, _ in spans) // width
    end = min(math.ceil(max(last for _, last in spans) / width), storage.nbytes() // width)
    distinct = [ref._replace(size=_unexpanded(ref)) for ref in refs]
    if not written and sum(r.numel * r.dtype.itemsize for r in distinct) < (end - start) * width:
        copies = [
            (ref, once.on(storage).to("cpu", copy=True).expand(ref.size))
            for ref, once in zip(refs, distinct)
        ]
        return [
            (
                copy.as_strided((extent(copy.shape, copy.stride()),), (1,)),
                {ref: TensorRef(0, ref.dtype, 0, ref.size, copy.stride(), ref.bits)},
            )
            for ref, copy in copies
        ]
    placed = {}
    for ref in refs:
        offset = ref.offset - start * width // ref.dtype.itemsize if ref.numel else 0
        placed[ref] = TensorRef(0, ref.dtype, offset, ref.size, ref.stride, ref.bits)
    return [(exports.elements(storage, dtype, start, end), placed)]


def _unexpanded(ref: LiveRef) -> tuple[int, ...]:
    return tuple(count if step else min(count, 1) for count, step in zip(ref.size, ref.stride))


def _overlapping(ref: LiveRef, taints: Sequence[Taint]) -> list[LiveProvenance]:
    """The provenances of a view's values. Writes to just this view, if any, alone count."""
    low, high = ref.span
    near = [taint for taint in taints if taint.ref.span[0] < high and low < taint.ref.span[1]]
    same = [taint for taint in near if taint.ref.window == ref.window]
    return earliest(p for taint in same or near for p in taint.provenances)


def _carried(
    view: TensorRef,
    provenances: list[LiveProvenance],
    events: EventBuilder,
    numbers: dict[int, int],
) -> Carried:
    provenance = provenances[0]
    origin, first_nan = events.of_provenance(provenance, 0)
    made = {p.origin for p in provenances if not p.intended and p.origin.nature != "arrived"}
    return Carried(
        view,
        origin,
        provenance.origin.nature,
        first_nan,
        dated=not events.is_undated(provenance),
        rivals=len(made - {provenance.origin}),
        made_by=numbers.get(provenance.origin.serial)
        if provenance.origin.nature == "made"
        else None,
    )
