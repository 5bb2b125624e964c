"""Gather, at a fault, the state that the step started from and the batch that it ran on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from nandiag import frames
from nandiag.checks.incident import Incident
from nandiag.compat import names
from nandiag.compat.tensors import dense_parts, is_dense, unobserved
from nandiag.diagnosis import Sample
from nandiag.history.starting_point import StartingPoint
from nandiag.job.context import Batch, StepContext
from nandiag.loop.monitor import LoopMonitor
from nandiag.models.registry import parameters_of, state_of
from nandiag.tape.ops import Op
from nandiag.tape.provenance import culprit
from nandiag.tape.snapshot import Snapshot, as_plain, dump_rng
from nandiag.tensors import stats
from nandiag.tensors.containers import named_floats, tensors_in
from nandiag.tensors.stats import bad_elements
from nandiag.trace.cutting import Exports
from nandiag.trace.op_buffer import Segment, value_before
from nandiag.trace.taint import was_made_in_setup
from nandiag.trace.tracer import Tracer

_LARGEST_BATCH = 8192


class SnapshotBuilder:
    """Builds a checkpoint's snapshot from live state and the tracer's copies of earlier values."""

    def __init__(
        self, monitor: LoopMonitor, incident: Incident, tracer: Tracer, exports: Exports
    ) -> None:
        self._job, self._start = monitor.job, monitor.history.starting_point or StartingPoint()
        self._incident, self._storages, self._exports = incident, tracer.storages, exports
        self._segments = tracer.op_buffer.segments

    def _since(self, step: int) -> list[Segment]:
        counter = self._job.counter
        later = [s for s in self._segments if counter.step(s.context.moment) >= step]
        return later or self._segments[-1:]

    def _before(self, tensor: Tensor, segments: Sequence[Segment]) -> Tensor | None:
        for segment in reversed(segments):
            tensor = segment.context.replaced.get(id(tensor), tensor)
        parts = dense_parts(tensor)
        if len(parts) != 1 or tensor.layout is not torch.strided:
            return None
        return value_before(self._storages.ref(parts[0]), segments)

    def _export(self, tensor: Tensor, segments: Sequence[Segment]) -> Tensor | None:
        """The tensor for the file: as it was before the step, or as it is if the step made it."""
        found = self._before(tensor, segments)
        if found is None and is_dense(tensor):
            found = tensor
        return None if found is None else self._exports.tensor(found)

    def batches(self, segments: Sequence[Segment]) -> list[Batch]:
        """The batches that the step used, which are not always those that it fetched.

        Text that the script turns into tensors itself counts while one of its variables holds it.
        """
        contexts = _contexts(segments)
        inputs = [tensor for context in contexts for _, tensor in context.inputs]
        read = {info for segment in segments for info, _ in segment.leaves}

        def was_used(batch: Batch) -> bool:
            tensors = list(tensors_in(batch.content))
            if any(ref.storage in read for ref, _ in self._storages.parts(tensors)):
                return True
            return any(stats.same_values(tensor, other) for tensor in tensors for other in inputs)

        fetched = dict.fromkeys(batch for context in contexts for batch in context.batches)
        used = [batch for batch in fetched if was_used(batch)]
        is_one_pass = self._job.counter.now.passes - contexts[0].moment.passes <= 1
        if used or not is_one_pass:
            return used
        texts = _texts_in([value for _, value in frames.user_variables()], 3)
        held = [batch for batch in fetched if any(t in texts for t in _texts_in(batch.content, 3))]
        return held if len(held) == 1 else []

    def batch_facts(self, step: int) -> dict[str, Any]:
        """What a tape needs to know to name rows of the batch."""
        segments = self._since(step)
        batches = self.batches(segments)
        inputs = (tensor for context in _contexts(segments) for _, tensor in context.inputs)
        shapes = [tuple(tensor.shape) for tensor in inputs if is_dense(tensor)]
        firsts = {shape[0] for shape in shapes if shape}
        indices = batches[0].dataset_indices if len(batches) == 1 else ()
        size = None
        if len(indices) in firsts:
            size = len(indices)
        elif len(firsts) == 1:
            size = firsts.pop()
        return {
            "batch_size": size,
            "dataset_indices": indices if len(indices) == size else (),
            "input_shapes": tuple(dict.fromkeys(shapes)),
        }

    def sample_of(self, values: Tensor) -> Sample | None:
        """The field and rows of the batch that hold exactly these non-finite values."""
        contexts = _contexts(self._segments)[::-1]
        fields: list[tuple[str, Tensor, Sequence[int]]] = []
        for context in contexts:
            for batch in reversed(context.batches):
                named = named_floats(batch.content, "batch")
                fields += [(name, tensor, batch.dataset_indices) for name, tensor in named]
        fields += [(name, tensor, ()) for context in contexts for name, tensor in context.inputs]
        wanted = bad_elements(values).cpu().reshape(-1)
        for name, tensor, indices in fields:
            may_hold_them = is_dense(tensor) and tensor.numel() == len(wanted) and tensor.dim()
            if not may_hold_them:
                continue
            bad = bad_elements(tensor).cpu()
            if wanted.any() and torch.equal(bad.reshape(-1), wanted):
                rows = tuple(bad.reshape(len(bad), -1).any(1).nonzero().flatten().tolist())
                chosen = tuple(indices[row] for row in rows) if len(indices) == len(bad) else ()
                return Sample(rows, len(bad), name, chosen)
        return None

    def free_activations(self) -> None:
        """Give back the memory that the step's ops made. The script can't go on after."""
        contexts = _contexts(self._segments)
        kept = [tracked.tensor for tracked in self._job.registry.everything()]
        kept += [tensor for context in contexts for _, tensor in context.inputs]
        kept += [t for p in contexts for b in p.batches for t in tensors_in(b.content)]
        kept += [tensor for context in contexts for tensor in context.replaced.values()]
        with unobserved():
            wanted = {ref.storage for ref, _ in self._storages.parts(kept)}
        calls = (e for segment in self._segments for e in segment.entries if isinstance(e, Op))
        for info in {ref.storage for op in calls for ref in op.results if ref} - wanted:
            storage = info.untyped()
            # One that went into a collective counts as made elsewhere, and may still be in use.
            if storage is not None and info.made_in >= 0:
                names.free(storage)

    def snapshot(self, step: int, last_step: int) -> Snapshot:
        job, segments = self._job, self._since(step)
        registry, contexts = job.registry, _contexts(segments)
        context = next((context for context in contexts if context.rng), contexts[0])
        moment = context.moment
        blamed = culprit([check.provenances for check in self._incident.checks])

        def export(tensor: Tensor) -> Tensor | None:
            return self._export(tensor, segments)

        models: dict[str, dict[str, Tensor]] = {}
        for tracked in registry.parameters() + registry.buffers():
            if (tensor := export(tracked.tensor)) is not None:
                models.setdefault(tracked.model_name, {})[tracked.name] = tensor
        weights = [tracked.tensor for tracked in registry.parameters() if is_dense(tracked.tensor)]
        has_new_weights = any(self._before(weight, segments) is None for weight in weights)
        return Snapshot(
            position={
                "step": job.counter.step(moment),
                "last_step": last_step,
                "updates": moment.updates,
                "backwards": moment.backwards,
                "grads": moment.grads,
                "calls": context.first_call,
                "call": context.calls_before,
                "trains": int(any(context.trains for context in contexts)),
                "made_in_setup": int(blamed is not None and was_made_in_setup(blamed)),
                **self._start._asdict(),
            },
            complete=not (has_new_weights or any(segment.midway for segment in segments)),
            models=models,
            optimizers=[self._optimizer(optimizer, segments) for optimizer in registry.optimizers],
            scalers=[as_plain(names.scaler_tensors(scaler), export) for scaler in registry.scalers],
            rng=dump_rng(context.rng),
            rng_before_data=dump_rng(context.rng_before_data),
            batches=[
                {"content": as_plain(batch.content, export), "indices": list(batch.dataset_indices)}
                for batch in self.batches(segments)
            ],
            inputs=[t for p in contexts for _, own in p.inputs if (t := export(own)) is not None],
        )

    def _optimizer(self, optimizer: Optimizer, segments: Sequence[Segment]) -> dict[str, Any]:
        tracked = {id(tracked.tensor): tracked for tracked in self._job.registry.parameters()}
        state = []
        for parameter in parameters_of(optimizer):
            own = state_of(optimizer).get(parameter, {})
            tensors = [value for value in own.values() if isinstance(value, Tensor)]
            new = any(self._before(tensor, segments) is None for tensor in tensors)
            values = {} if new else as_plain(own, lambda tensor: self._export(tensor, segments))
            owner = tracked[id(parameter)]
            model = owner.model_name
            state.append({"model": model, "parameter": owner.name, "state": values})
        groups = [{k: v for k, v in g.items() if k != "params"} for g in optimizer.param_groups]
        return {
            "class": type(optimizer).__name__,
            "groups": as_plain(groups, lambda tensor: self._export(tensor, segments)),
            "parameters": state,
        }


def _contexts(segments: Sequence[Segment]) -> list[StepContext]:
    return list(dict.fromkeys(segment.context for segment in segments))


def _texts_in(value: Any, depth: int) -> list[list[str]]:
    """Each list of strings in it, as a DataLoader makes for one field of text."""
    if not depth or not isinstance(value, list | tuple | dict) or len(value) > _LARGEST_BATCH:
        return []
    items = list(value.values() if isinstance(value, dict) else value)
    if items and all(isinstance(item, str) for item in items):
        return [items]
    return [texts for item in items for texts in _texts_in(item, depth - 1)]
