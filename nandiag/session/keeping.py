"""Gather, at a fault, the state that the step started from and the batch that it ran on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from nandiag.diagnosis import Sample
from nandiag.internals import names
from nandiag.internals.tensors import dense_parts, is_dense, unobserved
from nandiag.observe import probe
from nandiag.observe.census import parameters_of
from nandiag.observe.journal import Batch, Page
from nandiag.observe.supervisor import Supervisor
from nandiag.tape.capture import Exports
from nandiag.tape.snapshot import Snapshot, as_plain, dump_rng
from nandiag.trace.births import bad_elements
from nandiag.trace.record import Call, Segment
from nandiag.trace.reel import value_before
from nandiag.trace.tracer import Tracer

LOOSE = "(no model)"  # Stands for the model of parameters that belong to none.


class Keeper:
    def __init__(self, supervisor: Supervisor, tracer: Tracer, exports: Exports) -> None:
        self._supervisor, self._slots, self._exports = supervisor, tracer.slots, exports
        self._segments = tracer.reel.segments

    def _since(self, step: int) -> list[Segment]:
        clock = self._supervisor.clock
        later = [s for s in self._segments if clock.step(s.page.moment) >= step]
        return later or self._segments[-1:]

    def _before(self, tensor: Tensor, segments: Sequence[Segment]) -> Tensor | None:
        for segment in reversed(segments):
            tensor = segment.page.replaced.get(id(tensor), tensor)
        parts = dense_parts(tensor)
        if len(parts) != 1 or tensor.layout is not torch.strided:
            return None
        return value_before(self._slots.ref(parts[0]), segments)

    def _export(self, tensor: Tensor, segments: Sequence[Segment]) -> Tensor | None:
        """As it was before the step, or as it is if the step made it."""
        found = self._before(tensor, segments)
        if found is None and is_dense(tensor):
            found = tensor
        return None if found is None else self._exports.tensor(found)

    def batches(self, segments: Sequence[Segment]) -> list[Batch]:
        """Those that the step used, which are not always those that it fetched."""
        pages = _pages(segments)
        inputs = [tensor for page in pages for _, tensor in page.inputs]
        read = {slot for segment in segments for slot, _ in segment.leaves}

        def was_used(batch: Batch) -> bool:
            tensors = [tensor for _, tensor in probe.tensors_in(batch.content)]
            if any(ref.slot in read for ref, _ in self._slots.parts(tensors)):
                return True
            return any(probe.same_values(tensor, other) for tensor in tensors for other in inputs)

        return [b for b in dict.fromkeys(b for page in pages for b in page.batches) if was_used(b)]

    def batch_facts(self, step: int) -> dict[str, Any]:
        """What a tape needs to know to name rows of the batch."""
        segments = self._since(step)
        batches = self.batches(segments)
        shapes = [
            tuple(t.shape) for page in _pages(segments) for _, t in page.inputs if is_dense(t)
        ]
        firsts = {shape[0] for shape in shapes if shape}
        indices = _indices(batches[0]) if len(batches) == 1 else ()
        size = (
            len(indices) if len(indices) in firsts else firsts.pop() if len(firsts) == 1 else None
        )
        return {
            "batch_size": size,
            "dataset_indices": indices if len(indices) == size else (),
            "input_shapes": tuple(dict.fromkeys(shapes)),
        }

    def sample_of(self, values: Tensor) -> Sample | None:
        """The field and rows of the batch that hold exactly these non-finite values."""
        pages = _pages(self._segments)[::-1]
        fields = [
            (name, tensor, _indices(batch))
            for page in pages
            for batch in reversed(page.batches)
            for name, tensor in probe.floats_in(batch.content, "batch")
        ] + [(name, tensor, ()) for page in pages for name, tensor in page.inputs]
        wanted = bad_elements(values).cpu().reshape(-1)
        for name, tensor, indices in fields:
            if not is_dense(tensor) or tensor.numel() != len(wanted) or not tensor.dim():
                continue
            bad = bad_elements(tensor).cpu()
            if wanted.any() and torch.equal(bad.reshape(-1), wanted):
                rows = tuple(bad.reshape(len(bad), -1).any(1).nonzero().flatten().tolist())
                chosen = tuple(indices[row] for row in rows) if len(indices) == len(bad) else ()
                return Sample(rows, len(bad), name, chosen)
        return None

    def free_activations(self) -> None:
        """Give back the memory that the step's ops made. The script can't go on after."""
        pages = _pages(self._segments)
        kept = [held.tensor for held in self._supervisor.census.everything()]
        kept += [tensor for page in pages for _, tensor in page.inputs]
        kept += [t for p in pages for b in p.batches for _, t in probe.tensors_in(b.content)]
        kept += [tensor for page in pages for tensor in page.replaced.values()]
        with unobserved():
            wanted = {ref.slot for ref, _ in self._slots.parts(kept)}
        calls = (e for segment in self._segments for e in segment.entries if isinstance(e, Call))
        for slot in {ref.slot for call in calls for ref in call.results if ref} - wanted:
            storage = slot.storage()
            # One that went into a collective is no longer `born` here, and may still be in use.
            if storage is not None and slot.born >= 0:
                names.free(storage)

    def snapshot(self, step: int, last_step: int) -> Snapshot:
        supervisor, segments = self._supervisor, self._since(step)
        census, pages = supervisor.census, _pages(segments)
        page = next((page for page in pages if page.rng), pages[0])
        moment = page.moment

        def export(tensor: Tensor) -> Tensor | None:
            return self._export(tensor, segments)

        models: dict[str, dict[str, Tensor]] = {}
        for held in census.parameters() + census.buffers():
            if (tensor := export(held.tensor)) is not None:
                models.setdefault(held.layer.model if held.layer else LOOSE, {})[held.name] = tensor
        return Snapshot(
            position={
                "step": supervisor.clock.step(moment),
                "last_step": last_step,
                "updates": moment.updates,
                "backwards": moment.backwards,
                "grads": moment.grads,
                "calls": page.first_call,
                "call": page.calls_before,
                "trains": int(any(page.trains for page in pages)),
            },
            complete=not any(segment.midway for segment in segments),
            models=models,
            optimizers=[self._optimizer(optimizer, segments) for optimizer in census.optimizers],
            scalers=[as_plain(names.scaler_tensors(scaler), export) for scaler in census.scalers],
            rng=dump_rng(page.rng),
            rng_before_data=dump_rng(page.rng_before_data),
            batches=[
                {"content": as_plain(batch.content, export), "indices": list(_indices(batch))}
                for batch in self.batches(segments)
            ],
            inputs=[t for p in pages for _, own in p.inputs if (t := export(own)) is not None],
        )

    def _optimizer(self, optimizer: Optimizer, segments: Sequence[Segment]) -> dict[str, Any]:
        held = {id(held.tensor): held for held in self._supervisor.census.parameters()}
        state = []
        for parameter in parameters_of(optimizer):
            own = optimizer.state.get(parameter, {})
            tensors = [value for value in own.values() if isinstance(value, Tensor)]
            new = any(self._before(tensor, segments) is None for tensor in tensors)
            values = {} if new else as_plain(own, lambda tensor: self._export(tensor, segments))
            owner = held[id(parameter)]
            model = owner.layer.model if owner.layer else LOOSE
            state.append({"model": model, "parameter": owner.name, "state": values})
        groups = [{k: v for k, v in g.items() if k != "params"} for g in optimizer.param_groups]
        return {
            "class": type(optimizer).__name__,
            "groups": as_plain(groups, lambda tensor: self._export(tensor, segments)),
            "parameters": state,
        }


def _pages(segments: Sequence[Segment]) -> list[Page]:
    return list(dict.fromkeys(segment.page for segment in segments))


def _indices(batch: Batch) -> tuple[int, ...]:
    indices = batch.indices
    if isinstance(indices, list | tuple) and all(hasattr(i, "__index__") for i in indices):
        return tuple(map(int, indices))
    return ()
