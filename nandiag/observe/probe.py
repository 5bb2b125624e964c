"""Measure tensors, waiting for an accelerator as seldom as possible."""

from __future__ import annotations

import functools
import math
from argparse import Namespace
from collections.abc import Hashable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from nandiag.diagnosis import Kind
from nandiag.internals import accelerators, names
from nandiag.internals.tensors import dense_parts, is_dense

WIDE = frozenset({torch.float32, torch.float64})
HALF = frozenset({torch.float16, torch.bfloat16})
COMPLEX = frozenset({torch.complex32, torch.complex64, torch.complex128})
_FLOAT8 = frozenset(getattr(torch, name) for name in dir(torch) if name.startswith("float8_"))
INEXACT = WIDE | HALF | COMPLEX | _FLOAT8  # The types that can hold a NaN.
_ORDINARY = WIDE | HALF
BENIGN = 0.37  # Stands in for a bad value: in every function's domain, and no root of a divisor.
_RECORDS = (torch.distributions.Distribution, SimpleNamespace, Namespace)


def real(tensor: Tensor) -> Tensor:
    """The same numbers in a type that reductions accept; a complex number becomes two."""
    if tensor.dtype in COMPLEX:
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.float() if tensor.dtype in _FLOAT8 else tensor


def kind_of_number(number: float) -> Kind | None:
    return None if math.isfinite(number) else "nan" if math.isnan(number) else "inf"


def kind_of(tensor: Tensor) -> Kind | None:
    """The worst that a dense tensor holds."""
    dtype = tensor.dtype
    # A finite sum proves every term finite. Half types overflow too soon for that to help.
    if dtype not in INEXACT or (dtype in WIDE and math.isfinite(tensor.sum().item())):
        return None
    return kind_of_number(peak_of(real(tensor)))


def peak_of(tensor: Tensor) -> float:
    """The largest magnitude, or NaN if there is one."""
    if not tensor.is_contiguous():  # `aminmax` would copy it, though the order does not matter.
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    if not tensor.numel():
        return 0.0
    low, high = torch.aminmax(tensor)
    return max(-low.item(), high.item())


def is_sentinel(tensor: Tensor) -> bool:
    """Whether its infinities look written on purpose: nothing but 0 and -inf, or only +inf."""
    values = real(tensor)
    return bool(((values == 0) | (values == -math.inf)).all() or (values == math.inf).all())


def same_values(one: Tensor, other: Tensor) -> bool:
    alike = one.shape == other.shape and one.dtype == other.dtype
    if not (alike and is_dense(one) and is_dense(other)):
        return False
    one, other = real(one), real(other)
    if one.device != other.device:
        one, other = one.cpu(), other.cpu()
    return bool(((one == other) | ((one != one) & (other != other))).all())


def size_of(tensor: Tensor) -> int:
    """In bytes. `nbytes` refuses sparse tensors."""
    return tensor.numel() * tensor.element_size()


def floats_in(value: Any, prefix: str = "", depth: int = 4) -> Iterator[tuple[str, Tensor]]:
    """The dense floating-point tensors in a batch or a model's output, each with its path."""
    for name, tensor in tensors_in(value, prefix, depth):
        yield from ((name, part) for part in dense_parts(tensor) if part.dtype in INEXACT)


def tensors_in(value: Any, prefix: str = "", depth: int = 4) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield prefix, value
    elif depth and isinstance(value, (list, tuple)):
        for index, item in enumerate(value):
            yield from tensors_in(item, f"{prefix}[{index}]", depth - 1)
    elif depth and isinstance(value, Mapping):
        for key, item in value.items():
            yield from tensors_in(item, f"{prefix}[{key!r}]", depth - 1)
    elif depth and (isinstance(value, _RECORDS) or hasattr(type(value), "__dataclass_fields__")):
        for key, item in getattr(value, "__dict__", {}).items():
            yield from tensors_in(item, f"{prefix}.{key}", depth - 1)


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
    """Numbers that are still on the device. `values` is filled by the next `Gauge.read`."""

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


class Gauge:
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
        if not {tensor.dtype for tensor in tensors} <= _ORDINARY:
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
        tensors = tensors if dtypes <= _ORDINARY else list(map(real, tensors))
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
