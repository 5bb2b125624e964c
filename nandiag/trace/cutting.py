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
from nandiag.tape.ops import Carried, Check, Op, Tape, TensorRef, extent
from nandiag.tape.provenance import Provenance, earliest
from nandiag.tensors import stats
from nandiag.trace.events import EventBuilder
from nandiag.trace.record import LiveCheck, LiveLeaf, LiveOp, LiveRef, Segment, StorageInfo, Taint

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
        if tensor.nbytes != storage.nbytes() or tensor.is_conj() or not tensor.numel():
            return tensor.detach().to("cpu", copy=True).resolve_conj()
        flat = self.elements(storage, tensor.dtype, 0, tensor.numel())
        return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _key(ref: LiveRef) -> Key:
    return ref.slot, ref.generation


def _needed(segments: Sequence[Segment], checks: Sequence[LiveCheck]) -> list[LiveOp | LiveCheck]:
    """The checks, and every op that they depend on or that is a suspect."""
    chains = [chain for check in checks for chain in check.chains]
    suspects = {b.serial for c in chains for b in (c.origin, c.first_nan) if b and not c.intended}
    wanted: set[Key] = set()
    forward_sites: set[object] = set()
    kept: list[LiveOp | LiveCheck] = []
    for entry in (entry for segment in segments[::-1] for entry in segment.entries[::-1]):
        if isinstance(entry, LiveCheck):
            if entry in checks:
                wanted.update(_key(ref) for _, ref in entry.refs)
                kept.append(entry)
            continue
        outputs = entry.written + [ref for ref in entry.results if ref]
        feeds = any(_key(ref) in wanted for ref in outputs)
        if feeds or entry.serial in suspects or entry.site in forward_sites:
            wanted.update(map(_key, entry.reads))
            forward_sites.add(entry.site.forward)
            kept.append(entry)
    return kept[::-1]


def is_innocent(segments: Sequence[Segment], checks: Sequence[LiveCheck], index: int) -> bool:
    """Whether the run itself clears the op that their tape blames, which is its entry `index`."""
    entry = _needed(segments, checks)[index]
    if not isinstance(entry, LiveOp) or entry.traits.blank:  # Uninitialised memory is not checked.
        return False
    if any(segment.has_hidden_write for segment in segments):
        return all(chain.origin.serial != entry.serial for c in checks for chain in c.chains)
    return not any(entry.serial in segment.nonfinite for segment in segments)


class _Plan:
    """The entries that go on the tape, and how they use each storage."""

    def __init__(self, segments: Sequence[Segment], checks: Sequence[LiveCheck]) -> None:
        self.entries = _needed(segments, checks)
        if not any(isinstance(entry, LiveCheck) for entry in self.entries):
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
            reads = entry.reads if isinstance(entry, LiveOp) else [ref for _, ref in entry.refs]
            for ref in reads:
                self.refs[_key(ref)][ref] = None
                if _key(ref) not in made:
                    self.first_reader.setdefault(_key(ref), entry)
            if isinstance(entry, LiveOp):
                self.written.update(map(_key, entry.written))
                for ref in (*entry.written, *filter(None, entry.results)):
                    self.refs[_key(ref)][ref] = None
                made.update(_key(ref) for ref in entry.results if ref)
        self.numbers = {e.serial: i for i, e in enumerate(self.entries) if isinstance(e, LiveOp)}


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
            views |= {ref: TensorRef(number, *ref[2:]) for ref in refs}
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
            stored = ops.Leaf(data, arrival, key[0].nature == "literal")
            tape.leaves[number] = stored
            if stats.kind_of(data):
                stored.sample = next(filter(None, (sample_of(r.on(storage)) for r in own)), None)
                for ref, view in own.items():
                    if chains := _overlapping(ref, taints):
                        stored.carried.append(_carried(view, chains, events, plan.numbers))
    tape.entries += _entries(plan.entries, checks, views, events)
    return tape


def _entries(
    entries: list[LiveOp | LiveCheck],
    checks: Sequence[LiveCheck],
    views: dict[LiveRef, TensorRef],
    events: EventBuilder,
) -> Iterator[Op | Check]:
    sites = {e.site: i for i, e in reversed(list(enumerate(entries))) if isinstance(e, LiveOp)}
    blank = {c.origin.site for k in checks for c in k.chains if c.origin.nature == "blank"}
    for entry in entries:
        site = events.at(entry.site)
        if isinstance(entry, LiveCheck):
            named = [(name, views[ref]) for name, ref in entry.refs]
            yield Check(entry.reached, named, site, entry.only)
            continue
        args, kwargs, written, results = substitute(
            [entry.args, entry.kwargs, entry.written, entry.results], LiveRef, views.__getitem__
        )
        args, kwargs = substitute([args, kwargs], torch.Generator, _nothing)
        forward = sites.get(entry.site.forward) if entry.site.forward else None
        garbage = entry.traits.blank and entry.site in blank
        name, optimizer = entry.traits.name, entry.site.optimizer
        yield Op(name, args, kwargs, written, results, site, entry.rng, forward, optimizer, garbage)


def _nothing(_: Any) -> None:
    """The state that a generator had is stored with the op."""


def _pieces(
    storage: UntypedStorage, refs: list[LiveRef], written: bool, exports: Exports
) -> list[tuple[Tensor, dict[LiveRef, TensorRef]]]:
    """Only what was read: the span that the views share, or each on its own if that is less."""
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


def _overlapping(ref: LiveRef, taints: Sequence[Taint]) -> list[Provenance]:
    """If some writes were to just this view, they alone speak for it."""
    low, high = ref.span
    near = [taint for taint in taints if taint.ref.span[0] < high and low < taint.ref.span[1]]
    same = [taint for taint in near if taint.ref[2:6] == ref[2:6]]
    return earliest(chain for taint in same or near for chain in taint.chains)


def _carried(
    view: TensorRef, chains: list[Provenance], events: EventBuilder, numbers: dict[int, int]
) -> Carried:
    chain = chains[0]
    origin, first_nan = events.of_chain(chain, 0)
    made = {c.origin for c in chains if not c.intended and c.origin.nature != "arrived"}
    return Carried(
        view,
        origin,
        chain.origin.nature,
        first_nan,
        dated=not events.is_undated(chain),
        rivals=len(made - {chain.origin}),
        made_by=numbers.get(chain.origin.serial) if chain.origin.nature == "made" else None,
    )
