"""Diagnose a checkpoint from its tensors alone."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nandiag import harm
from nandiag.causes.phrases import dtype_name
from nandiag.diagnosis import Diagnosis, Reached, Scan, TensorSummary
from nandiag.saved import roles
from nandiag.saved.formats.distributed import with_values
from nandiag.saved.inventory import Inventory, is_copy
from nandiag.saved.opening import Saved
from nandiag.saved.optimizer_state import parameter_names
from nandiag.saved.wording import listed
from nandiag.tensors.counting import tally
from nandiag.verdict.scan import Owner, of_scan

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Measured:
    nan: int = 0
    inf: int = 0
    largest: float | None = None  # The largest finite magnitude.
    is_mask: bool = False  # Zeros, and otherwise only -inf or the dtype's lowest value.
    near_overflow: bool = False


def measure(tensor: Tensor) -> Measured:
    """Count a tensor's bad values. Raises for one whose values cannot be read."""
    values = _scales(tensor) if tensor.is_quantized else tensor
    if not (values.is_floating_point() or values.is_complex()):
        return Measured()
    nan, inf, largest = tally(values)
    near_overflow = harm.is_near_overflow(largest or 0.0, values.dtype.to_real(), stored=True)
    is_mask = bool(inf or near_overflow) and not nan and harm.is_saved_mask(values)
    return Measured(nan, inf, largest, is_mask, near_overflow)


def _scales(quantized: Tensor) -> Tensor:
    """The scales of a quantized tensor, which are its only floating-point numbers."""
    if quantized.qscheme() == torch.per_tensor_affine:
        return torch.tensor(quantized.q_scale())
    return quantized.q_per_channel_scales()


@dataclass(frozen=True)
class _Entry:
    name: str
    tensor: Tensor
    role: Reached | None  # None for bookkeeping.
    key: str | None = None  # The name, within its model, of the tensor or of its parameter.
    model: str | None = None


def scan(saved: Saved) -> Diagnosis:
    """Which tensors hold NaN or Inf, and which are near overflow."""
    bad: list[tuple[Owner, TensorSummary]] = []
    near, excused, unread, checked = [], [], [], 0
    for entry in _entries(saved):
        saved.release_memory()
        entry = replace(entry, tensor=with_values(entry.tensor))
        try:
            measured = measure(entry.tensor)
        except Exception:  # Meta tensors have no values, and new dtypes have no kernels.
            log.debug("%s could not be read", entry.name, exc_info=True)
            unread.append(entry.name)
            continue
        checked += 1
        nonfinite = measured.nan or measured.inf
        if not nonfinite and not measured.near_overflow:
            continue
        if _is_excused(entry, measured):
            excused += [entry.name] if nonfinite else []
        elif nonfinite:
            bad.append((_owner(entry), _summary(entry, measured)))
        else:
            near.append(_summary(entry, measured))

    notes = list(saved.notes)
    if excused:
        notes.append(f"Non-finite, but taken for masks, sentinels or records: {listed(excused)}.")
    if unread:
        notes.append(f"Not checked, because their values cannot be read: {listed(unread)}.")
    if saved.inventory.too_deep:
        notes.append("Some objects are nested too deeply to be checked.")
    found = Scan(saved.layout, checked, tuple(summary for _, summary in bad), tuple(near))
    first = bad[0][0] if bad else None
    return of_scan(str(saved.path), found, first, saved.inventory.step, notes)


def _entries(saved: Saved) -> Iterator[_Entry]:
    """Every tensor in the file. The model's come first, so that its bad one is reported."""
    inventory = saved.inventory
    models = [found for found in inventory.weights if found.is_state_dict]
    for found in sorted(inventory.weights, key=lambda w: (not w.is_state_dict, is_copy(w.label))):
        model = found.label if found.path and models != [found] else None
        packed = roles.packed_among(found.items)
        for key, tensor in found.tensors.items():
            tensor = tensor.view(torch.uint8) if key in packed else tensor
            buffer = roles.is_buffer(key, tensor, from_module=found.from_module)
            role: Reached | None = "buffer" if buffer else "parameter"
            if not found.from_module and harm.is_bookkeeping(
                found.path, key, tensor, in_state_dict=found.is_state_dict
            ):
                role = None
            key = roles.unwrapped(key)
            yield _Entry(f"{model}.{key}" if model else key, tensor, role, key, model)
    yield from _optimizer_entries(saved)
    for path, tensor in inventory.others:
        logged = harm.is_bookkeeping(path, "0", tensor, in_state_dict=False)
        yield _Entry(".".join(path) or "tensor", tensor, None if logged else "parameter")
    for path, tensor in inventory.cached:
        yield _Entry(".".join(path), tensor, None)


def _optimizer_entries(saved: Saved) -> Iterator[_Entry]:
    inventory = saved.inventory
    for optimizer in inventory.optimizers:
        # Safetensors sorts the names, and shards split them.
        names = parameter_names(optimizer, inventory.weights, ordered=saved.container is None)
        which = f" in {optimizer.label}" if len(inventory.optimizers) > 1 else ""
        for slot in optimizer.slots:
            key = roles.unwrapped(names[slot.index]) if slot.index in names else None
            for name, tensor in _tensors_in(slot.state):
                owner = key or f"parameter {slot.index}"
                yield _Entry(f"{name} of {owner}{which}", tensor, "optimizer_state", key)


def _tensors_in(state: object) -> Iterator[tuple[str, Tensor]]:
    """The tensors of one parameter's state, which may nest: L-BFGS keeps lists of them."""
    inside = Inventory(state)
    for found in inside.weights:
        yield from ((".".join((*found.path, k)), tensor) for k, tensor in found.tensors.items())
    yield from ((".".join(path), tensor) for path, tensor in inside.others)


def _is_excused(entry: _Entry, measured: Measured) -> bool:
    if entry.role in (None, "optimizer_state"):
        return entry.role is None
    has_nan, is_mask = bool(measured.nan), measured.is_mask
    return harm.is_intended_in_file(entry.name, entry.tensor, has_nan=has_nan, is_mask=is_mask)


def _summary(entry: _Entry, measured: Measured) -> TensorSummary:
    shape = () if entry.tensor.is_nested else tuple(entry.tensor.shape)
    dtype = dtype_name(entry.tensor.dtype)
    return TensorSummary(entry.name, shape, dtype, measured.nan, measured.inf, measured.largest)


def _owner(entry: _Entry) -> Owner:
    assert entry.role is not None
    layer = None if entry.key is None else entry.key.rpartition(".")[0]
    return Owner(entry.role, layer, entry.model)
