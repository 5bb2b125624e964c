"""Write a checkpoint's weights, buffers, scalers and optimizer state into the script's own."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from nandiag import words
from nandiag.compat import names
from nandiag.compat.tensors import dense_parts, unobserved
from nandiag.errors import UsageError
from nandiag.job.job import Job
from nandiag.models.registry import StateTensor, parameters_of
from nandiag.restore.edits import Edits
from nandiag.tape.snapshot import Snapshot
from nandiag.tensors import stats
from nandiag.trace.op_buffer import value_before
from nandiag.trace.tracer import Tracer

_OWN_WEIGHTS = (
    "The failing update had overwritten the weights and the optimizer's state, so the script ran "
    "on its own."
)

Refuse = Callable[[UsageError], None]  # Ends the run; an exception might be caught by the script.


class StateLoader:
    """Matches the recorded tensors with the script's by name, and copies their values in."""

    def __init__(self, state: Snapshot, edits: Edits, refuse: Refuse) -> None:
        self.replaced: list[str] = []  # The tensors in which the script had other values.
        self._state, self._edits, self._refuse = state, edits, refuse
        self._owners: dict[int, tuple[str, str]] = {}  # A parameter's id: its recorded names.
        self._optimizers: set[int] = set()

    def load_models(self, job: Job, tracer: Tracer | None) -> list[StateTensor]:
        """Load the weights, buffers and scalers. Returns the tensors that were overwritten."""
        with unobserved(), torch.no_grad():
            # An update had overwritten part of an incomplete state, so the script's own is truer.
            differing, missed = self._match(job, tracer) if self._state.complete else ([], [])
            kept = self._edits.edited_constants([tracked for tracked, _ in differing])
            replaced = []
            for tracked, value in differing:
                if not any(tracked is constant for constant in kept):
                    replaced.append(tracked)
                    dense_parts(tracked.tensor)[0].data.copy_(value)
                    self.replaced.append(tracked.name)
            for scaler, state in zip(job.registry.scalers, self._state.scalers):
                if state:
                    names.restore_scaler(scaler, state)
        shown = words.listing(missed, 5)
        if missed and not self._owners:
            self._refuse(
                UsageError(f"The script's model has none of the recorded tensors: {shown}.")
            )
        if missed:
            job.notes.note(f"Not restored, since the script has no such tensor: {shown}.")
        if kept:
            shown = words.listing([tracked.name for tracked in kept], 5)
            job.notes.note(f"Not restored, since the script now sets other constants: {shown}.")
        if not self._state.complete:
            job.notes.note(_OWN_WEIGHTS)
        return replaced

    def _match(
        self, job: Job, tracer: Tracer | None
    ) -> tuple[list[tuple[StateTensor, Tensor]], list[str]]:
        """The script's tensors that differ, with their recorded values, and the names it lacks."""
        live: dict[str, dict[str, StateTensor]] = {}
        for tracked in job.registry.parameters() + job.registry.buffers():
            live.setdefault(tracked.model_name, {})[tracked.name] = tracked
        differing, missed = [], []
        step = [tracer.op_buffer.current] if tracer else []
        for name, tensors in self._state.models.items():
            own = _take_best(live, name, tensors)
            own = {words.without_module(key): tracked for key, tracked in own.items()} | own
            for key, value in tensors.items():
                parts = dense_parts(own[key].tensor) if key in own else []
                if len(parts) != 1 or parts[0].shape != value.shape:
                    missed.append(key)
                    continue
                self._owners[id(own[key].tensor)] = (name, key)
                # If the script got there by itself, what it has written since stands.
                found = value_before(tracer.storages.ref(parts[0]), step) if tracer else None
                if found is None or not stats.same_values(found, value):
                    differing.append((own[key], value))
        return differing, missed

    def load_optimizer(self, job: Job, optimizer: Optimizer) -> bool:
        """Load its state, unless that is done or the record lacks it. Returns whether it tried."""
        if not self._state.complete or id(optimizer) in self._optimizers:
            return False
        self._optimizers.add(id(optimizer))
        kind = type(optimizer).__name__
        alike = (stored for stored in self._state.optimizers if stored["class"] == kind)
        entries = (entry for stored in alike for entry in stored["parameters"])
        recorded = {(entry["model"], entry["parameter"]): entry["state"] for entry in entries}
        if not recorded:
            job.notes.note(f"The state of {kind} was not restored: the recorded run had no {kind}.")
        with unobserved():
            for parameter in parameters_of(optimizer):
                state = recorded.get(self._owners.get(id(parameter), ("", "")))
                if state is not None:
                    optimizer.state[parameter] = _fitted(state, parameter, optimizer)
        return True


def _take_best(
    live: dict[str, dict[str, StateTensor]], name: str, tensors: Mapping[str, Any]
) -> dict[str, StateTensor]:
    """The script's model of that name, or else the one that shares the most tensor names."""
    wanted = set(map(words.without_module, tensors))
    shared = {own: len(wanted.intersection(map(words.without_module, live[own]))) for own in live}
    best = max(shared, key=lambda own: (shared[own], own == name), default=None)
    return live.pop(best) if best is not None and shared[best] else {}


def _fitted(state: dict[str, Any], parameter: Tensor, optimizer: Optimizer) -> dict[str, Any]:
    """The state on the parameter's device and in its type, which the fix may have changed."""
    on_device = any(optimizer.defaults.get(option) for option in ("fused", "capturable"))

    def fit(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [fit(key, item) for item in value]
        if not isinstance(value, Tensor):
            return value
        is_moment = value.shape == parameter.shape and value.is_floating_point() and key != "step"
        if is_moment:
            dtype = torch.promote_types(value.dtype, parameter.dtype)
            return value.to(
                parameter.device, dtype if value.dim() == 0 else parameter.dtype, copy=True
            )
        return value.to(parameter.device if on_device or value.dim() else "cpu", copy=True)

    return {key: fit(key, value) for key, value in state.items()}
