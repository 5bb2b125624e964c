"""Measure tensors, waiting for an accelerator as seldom as possible."""

from __future__ import annotations

import math
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from nandiag.diagnosis import Kind
from nandiag.internals import names
from nandiag.internals.tensors import dense_parts, is_dense

WIDE = frozenset({torch.float32, torch.float64})
HALF = frozenset({torch.float16, torch.bfloat16})
COMPLEX = frozenset({torch.complex32, torch.complex64, torch.complex128})
_FLOAT8 = frozenset(getattr(torch, name) for name in dir(torch) if name.startswith("float8_"))
INEXACT = WIDE | HALF | COMPLEX | _FLOAT8  # The types that can hold a NaN.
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
    elif depth and isinstance(value, Mapping):
        for key, item in value.items():
            yield from tensors_in(item, f"{prefix}[{key!r}]", depth - 1)
    elif depth and isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from tensors_in(item, f"{prefix}[{index}]", depth - 1)
    elif depth and (isinstance(value, _RECORDS) or hasattr(type(value), "__dataclass_fields__")):
        for key, item in getattr(value, "__dict__", {}).items():
            yield from tensors_in(item, f"{prefix}.{key}", depth - 1)


def read_together(scalars: Sequence[Tensor], defer_on_cpu: bool) -> list[float]:
    """The values of 0-dimensional tensors, for one wait per device."""
    on_cpu = [scalar.item() for scalar in scalars if scalar.is_cpu] if not defer_on_cpu else []
    if len(on_cpu) == len(scalars):
        return on_cpu
    groups: dict[torch.device, dict[torch.dtype, list[int]]] = {}
    for index, scalar in enumerate(scalars):
        groups.setdefault(scalar.device, {}).setdefault(scalar.dtype, []).append(index)
    values = [0.0] * len(scalars)
    for by_dtype in groups.values():
        joined = torch.cat([torch.stack([scalars[i] for i in own]) for own in by_dtype.values()])
        for index, value in zip((i for own in by_dtype.values() for i in own), joined.tolist()):
            values[index] = value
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


class Gauge:
    """Collects measurements, to read them all at once."""

    def __init__(self, defer_on_cpu: bool = False) -> None:
        self.defer_on_cpu = defer_on_cpu  # Takes the accelerators' path, to test it without one.
        self._unread: list[Reading] = []

    def is_remote(self, tensor: Tensor) -> bool:
        return self.defer_on_cpu or not tensor.is_cpu

    def scalars(self, scalars: list[Tensor]) -> Reading:
        reading = Reading(scalars)
        self._unread.append(reading)
        return reading

    def peaks(self, tensors: Sequence[Tensor]) -> Reading:
        return self.scalars(list(names.peaks([real(tensor) for tensor in tensors])))

    def norms(self, tensors: list[Tensor]) -> Reading:
        """A norm is NaN exactly if its tensor holds one, and Inf if it holds one or is huge."""
        if not tensors:
            return Reading([])
        dtypes = {tensor.dtype for tensor in tensors}
        if dtypes <= WIDE:
            return self.scalars(list(names.norms(tensors, None)))
        widest = torch.float64 if dtypes & {torch.float64, torch.complex128} else torch.float32
        return self.scalars(list(names.norms([real(tensor) for tensor in tensors], widest)))

    def read(self) -> None:
        unread, self._unread = self._unread, []
        scalars = [scalar for reading in unread for scalar in reading.scalars]
        values = read_together(scalars, self.defer_on_cpu) if scalars else []
        start = 0
        for reading in unread:
            end = start + len(reading.scalars)
            reading.values, reading.scalars, start = values[start:end], [], end
