"""Collect measurements on a device, and read them all with one wait."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from nandiag.compat import accelerators, names
from nandiag.tensors.stats import INEXACT, REAL, WIDE, real


def read_together(scalars: Sequence[Tensor], defer_on_cpu: bool) -> list[float]:
    """The values of 0-dimensional tensors, for one wait per device."""
    on_cpu = [scalar.item() for scalar in scalars if scalar.is_cpu] if not defer_on_cpu else []
    if len(on_cpu) == len(scalars):
        return on_cpu
    values = [0.0] * len(scalars)
    by_device: dict[torch.device, tuple[list[Tensor], list[int]]] = {}
    for (alike,), places in names.grouped([scalars]):
        stacks, order = by_device.setdefault(alike[0].device, ([], []))
        stacks.append(torch.stack(alike))
        order += places
    for stacks, order in by_device.values():
        joined = stacks[0] if len(stacks) == 1 else torch.cat(stacks)
        for place, value in zip(order, joined.tolist()):
            values[place] = value
    return values


class Reading:
    """Numbers that are still on the device. `values` is filled by the next `ScalarQueue.read`."""

    __slots__ = ("scalars", "values")

    def __init__(self, scalars: list[Tensor]) -> None:
        self.scalars = scalars
        self.values: list[float] = []

    @property
    def finite(self) -> bool:
        return math.isfinite(sum(self.values))


@functools.cache
def _peak_keeps_nan(device: torch.device) -> bool:
    """Whether the infinity norm is NaN if one element is. MPS's leaves such elements out."""
    sample = torch.tensor([1.0, math.nan, 2.0], device=device)
    return bool(names.norms([sample], math.inf)[0].isnan())


def _zero_beside(tensor: Tensor) -> Tensor:
    """Stands for a tensor of integers, which has no norm and can't be non-finite."""
    return torch.zeros((), dtype=torch.float32, device=tensor.device)


class ScalarQueue:
    """Collects measurements, to read them all at once."""

    def __init__(self, defer_on_cpu: bool = False) -> None:
        self.defer_on_cpu = defer_on_cpu  # Takes the accelerators' path, to test it without one.
        self.waits = 0  # For an accelerator, and that succeeded: all work before them did too.
        self._unread: list[Reading] = []
        self._streams: dict[Hashable, tuple[torch.device, Any]] = {}  # Those that they come from.

    def is_remote(self, tensor: Tensor) -> bool:
        return self.defer_on_cpu or not tensor.is_cpu

    def scalars(self, scalars: list[Tensor]) -> Reading:
        """They must come from the current stream, and nobody may write them until they are read."""
        reading = Reading(scalars)
        self._unread.append(reading)
        if scalars and self.is_remote(scalars[0]):
            device = scalars[0].device
            if (key := accelerators.stream_id(device)) not in self._streams:
                self._streams[key] = device, accelerators.current_stream(device)
        return reading

    def peaks(self, tensors: list[Tensor]) -> Reading:
        """Each tensor's largest magnitude, NaN if it holds one."""
        if not {tensor.dtype for tensor in tensors} <= REAL:
            tensors = list(map(real, tensors))
        peaks, device = names.norms(tensors, math.inf), tensors[0].device
        if device.type not in ("cpu", "cuda") and not _peak_keeps_nan(device):
            sums = names.norms(tensors, 1)
            peaks = [total.where(total.isnan(), peak) for total, peak in zip(sums, peaks)]
        return self.scalars(peaks)

    def norms(self, tensors: list[Tensor]) -> Reading:
        """A norm is NaN exactly if its tensor holds one, and Inf if it holds one or is huge."""
        if not tensors:
            return Reading([])
        dtypes = {tensor.dtype for tensor in tensors}
        if dtypes <= WIDE:
            return self.scalars(names.norms(tensors, 2))
        widest = torch.float64 if dtypes & {torch.float64, torch.complex128} else torch.float32
        if not dtypes <= REAL:
            tensors = [real(t) if t.dtype in INEXACT else _zero_beside(t) for t in tensors]
        return self.scalars(names.norms(tensors, 2, widest))

    def read(self) -> None:
        """Fill in every reading. This waits for the devices that they are on."""
        unread, self._unread = self._unread, []
        streams, self._streams = self._streams, {}
        for key, (device, stream) in streams.items():
            if key != accelerators.stream_id(device):
                accelerators.current_stream(device).wait_stream(stream)
        scalars = [scalar for reading in unread for scalar in reading.scalars]
        values = read_together(scalars, self.defer_on_cpu) if scalars else []
        self.waits += bool(streams)
        start = 0
        for reading in unread:
            end = start + len(reading.scalars)
            reading.values, reading.scalars, start = values[start:end], [], end

    def script_waited_for(self, tensor: Tensor) -> None:
        self.waits += self.is_remote(tensor)

    def abandon(self) -> None:
        """The device can't be read any more, so the open readings stay empty."""
        self._unread, self._streams = [], {}
