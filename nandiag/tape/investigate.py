"""From a tape to a fault. `run`, `watch` and `replay` all end here."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import torch

from nandiag import causes
from nandiag.causes import explained
from nandiag.compat.tensors import unobserved
from nandiag.debugging import without_warnings
from nandiag.diagnosis import Event, Fault, Hop, Sample
from nandiag.tape import scenes
from nandiag.tape.attribution import Attribution, Trail
from nandiag.tape.interpreter import (
    Interpreter,
    OutOfMemory,
    Unrunnable,
    first_line,
    is_out_of_memory,
)
from nandiag.tape.ops import Op, Tape
from nandiag.tape.provenance import Origin, Provenance, culprit, dated
from nandiag.tensors.rng import RngState
from nandiag.tensors.stats import bad_elements, first_true

_LONGEST_PATH = 40


@dataclass(frozen=True)
class Findings:
    """What running a tape has shown."""

    fault: Fault | None
    notes: tuple[str, ...]
    redrawn: bool
    entry: int | None = None  # The origin's op, if it is on the tape.
    provenance: Provenance | None = None
    trail: Trail | None = None  # Where it left that op.
    doubted: bool = False  # The origin was blamed somewhere without proof.
    moved_to_cpu: bool = False  # The device had no memory for it.


@contextmanager
def undisturbed(tape: Tape, device: torch.device | None) -> Iterator[None]:
    """Hide a tape's run from all modes, and put the random number generators back after it."""
    used = device or max(map(torch.device, tape.devices.values()), key=lambda d: d.type != "cpu")
    with unobserved(autograd=True), without_warnings():
        before = RngState.now(used)
        try:
            yield
        except (RuntimeError, MemoryError) as error:  # Torch refused to measure or copy a tensor.
            if is_out_of_memory(error):
                raise OutOfMemory("Running the tape takes more memory than there is") from error
            raise Unrunnable(f"The tape could not run: {first_line(error)}") from error
        finally:
            before.restore()


def investigate(
    tape: Tape, device: torch.device | None = None, dtype: torch.dtype | None = None
) -> Findings:
    """Run the tape, and find the origin of its harm. Raises Unrunnable if an op can't run here."""
    with undisturbed(tape, device):
        interpreter = Interpreter(tape, device, dtype)
        attribution = Attribution(tape, interpreter)
        attribution.run()
        provenance = culprit([hit.provenances for hit in attribution.hits])
        if provenance is None:
            return Findings(None, tuple(interpreter.notes), interpreter.redrawn)
        first = attribution.hits[0]
        step = first.mark.site.step
        trails = (hit.trails.get(provenance.origin) for hit in attribution.hits)
        path = _unwind(next(filter(None, trails), None))
        events = _describe(tape, Interpreter(tape, device, dtype), attribution, provenance, path)
    entered = step if provenance.entered is None else provenance.entered
    harmful = {other.origin for hit in attribution.hits for other in hit.provenances}
    leaf = attribution.leaf_of.get(provenance.origin)
    fault = Fault(
        step=step,
        reached=first.mark.reached,
        origin=dated(events[provenance.origin], entered),
        first_nan=dated(events[provenance.first_nan], entered) if provenance.first_nan else None,
        harmed=first.names,
        ruled_out=len(path[-1].met - harmful) if path else 0,
        path=_hops(tape, path),
        sample=(leaf and leaf.sample) or _sample(tape, path),
    )
    entry = _entry(provenance.origin)
    trail = next((trail for trail in path if trail.entry == entry), None)
    notes, doubted = tuple(interpreter.notes), provenance.origin in attribution.doubted
    return Findings(fault, notes, interpreter.redrawn, entry, provenance, trail, doubted)


def investigate_anywhere(tape: Tape, free_memory: Callable[[], None] | None) -> Findings:
    """Investigate on the tape's device; if that is full, after `free_memory`, then on the CPU."""
    with suppress(OutOfMemory):
        return investigate(tape)
    gc.collect()  # The first attempt's tensors hang on its error's frames.
    if free_memory:
        free_memory()
        with suppress(OutOfMemory):
            return investigate(tape)
    if tape.is_on_the_cpu:
        raise OutOfMemory("Running the tape takes more memory than there is")
    return replace(investigate(tape, torch.device("cpu")), moved_to_cpu=True)


def _entry(origin: Origin) -> int | None:
    return origin.serial // 2 if origin.ref is None else None


def _unwind(trail: Trail | None) -> list[Trail]:
    path = []
    while trail:
        path.append(trail)
        trail = trail.before
    return path[::-1]


def _describe(
    tape: Tape,
    interpreter: Interpreter,
    attribution: Attribution,
    provenance: Provenance,
    path: list[Trail],
) -> dict[Origin, Event]:
    origins = list(dict.fromkeys(filter(None, (provenance.origin, provenance.first_nan))))
    entries = {origin: index for origin in origins if (index := _entry(origin)) is not None}
    events = {origin: origin.site for origin in origins}
    is_undescribed = provenance.origin.site.output is None
    if is_undescribed and provenance.origin.op is None:
        events[provenance.origin] = _arrival(provenance.origin, interpreter, attribution)
    elif is_undescribed and provenance.origin.site.cause == causes.CUSTOM_KERNEL:
        result = interpreter.tensor(provenance.origin.found_in)
        element = first_true(bad_elements(result, provenance.origin.kind))
        summary = causes.summarise("result", result)
        events[provenance.origin] = replace(provenance.origin.site, output=summary, element=element)
    if entries:
        ops = [op for index in entries.values() if isinstance(op := tape.entries[index], Op)]
        forward = [op.forward for op in ops if op.forward is not None]
        found = scenes.operations(tape, interpreter, [*entries.values(), *forward])
        trails = {trail.entry: trail for trail in path}
        for origin, index in entries.items():
            scene = scenes.scene(tape, found, index, origin.kind, trails.get(index))
            if scene and origin is not provenance.origin:
                scene = replace(scene, scale_collapsed=False)  # It is said once, of the origin.
            details = causes.describe(scene) if scene else {}
            events[origin] = replace(
                origin.site, op=origin.op, kind=origin.kind, reexecuted=True, **details
            )
    mask = provenance.mask
    if mask and mask.spent and mask.spent.site.phase != provenance.origin.site.phase:
        used = replace(mask.spent.site, op=mask.spent.op)
        events[provenance.origin] = causes.far_from_mask(events[provenance.origin], used)
    return events


def _arrival(origin: Origin, interpreter: Interpreter, attribution: Attribution) -> Event:
    sample = attribution.leaf_of[origin].sample
    name = origin.site.tensor or (sample.field if sample else None)
    tensor = interpreter.tensor(origin.found_in)
    element = first_true(bad_elements(tensor, origin.kind))
    summary = causes.summarise(name or "value", tensor)
    return explained(
        replace(origin.site, kind=origin.kind, tensor=name, output=summary, element=element)
    )


def _hops(tape: Tape, path: list[Trail]) -> tuple[Hop, ...]:
    half = _LONGEST_PATH // 2
    hops = []
    for trail in path if len(path) <= _LONGEST_PATH else path[:half] + path[-half:]:
        op = tape.op(trail.entry)
        site, size = op.site, torch.Size(trail.size).numel()
        place = (site.layer, site.grad_fn, site.file, site.line)
        hops.append(Hop(op.name, site.phase, trail.kind, trail.bad, size, *place))
    return tuple(hops)


def _sample(tape: Tape, path: list[Trail]) -> Sample | None:
    """The rows at the first place on the way whose first dimension can only be the batch."""
    size = tape.batch_size
    weights = {
        view.size
        for view in tape.views()
        if (leaf := tape.leaves.get(view.storage)) and leaf.arrival.phase == "state"
    }
    from_the_batch = _computed_from_data(tape)
    is_one_known_sample = size == 1 and tape.dataset_indices
    is_about_it = is_one_known_sample and path and _is_about_the_only_row(tape, path[0])
    if is_about_it:
        only_row = Sample((0,), 1, None, tape.dataset_indices)
        return only_row if path[0].entry in from_the_batch else None
    for trail in path:
        if trail.rows is None or size is None or trail.entry not in from_the_batch:
            continue
        site = tape.entries[trail.entry].site
        is_weight_gradient = site.phase == "backward" and trail.size in weights
        if site.phase == "optimizer" or is_weight_gradient:
            return None
        if size > 1 and len(trail.rows) == size:
            return None
        if size not in trail.size[1:] or trail.size in tape.input_shapes:
            indices = tape.dataset_indices
            return Sample(trail.rows, size, None, tuple(indices[r] for r in trail.rows if indices))
    return None


def _is_about_the_only_row(tape: Tape, first: Trail) -> bool:
    """Whether it is a forward value without rows, such as a loss, in a batch of one."""
    return tape.entries[first.entry].site.phase == "forward" and first.rows is None


def _computed_from_data(tape: Tape) -> set[int]:
    """The entries that depend on more than weights and constants. Only their rows are samples."""
    data = {
        storage
        for storage, leaf in tape.leaves.items()
        if leaf.arrival.phase != "state" and len(leaf.data) > 1
    }
    entries = set()
    for index, op in enumerate(tape.entries):
        if not isinstance(op, Op):
            continue
        makes_data = op.site.layer is None and (op.traits.random or not op.reads)
        if makes_data or any(view.storage in data for view in op.reads):
            data.update(view.storage for view in op.outputs)
            entries.add(index)
    return entries
