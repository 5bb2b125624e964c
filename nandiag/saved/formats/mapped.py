"""Tensors that read straight from a memory-mapped file."""

from __future__ import annotations

import torch


def flat_tensor(data: memoryview, start: int, count: int, dtype: torch.dtype) -> torch.Tensor:
    """The `count` elements at byte `start`, as a tensor with a storage of its own."""
    size = count * dtype.itemsize
    is_inside = start >= 0 and count >= 0 and start + size <= len(data)
    if not is_inside:
        raise ValueError("a tensor's data is cut short")
    if count == 0:
        return torch.empty(0, dtype=dtype, device="cpu")
    raw = torch.frombuffer(data, dtype=torch.uint8, count=size, offset=start)
    # Kernels assume aligned elements, which not every writer provides.
    return (raw.clone() if raw.data_ptr() % dtype.itemsize else raw).view(dtype)
