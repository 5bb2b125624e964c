"""Tell from a saved tensor's name whether it is a buffer, and what its model calls it."""

from __future__ import annotations

import re
from collections.abc import Iterable

from torch import Tensor, nn

WRAPPERS = ("module", "_orig_mod")  # What DistributedDataParallel and torch.compile add to names.

_BUFFER = re.compile(r"(^|\.)(running_\w+|num_batches_tracked|n_averaged|m(in|ax)_val|\w*mask)$")


def is_buffer(key: str, tensor: Tensor, *, from_module: bool) -> bool:
    if from_module or isinstance(tensor, nn.Parameter):
        return not isinstance(tensor, nn.Parameter)
    return bool(_BUFFER.search(key)) or not (tensor.is_floating_point() or tensor.is_complex())


def packed_among(keys: Iterable[str]) -> set[str]:
    """The weights that hold 4-bit codes, although their dtype may be one of floating point."""
    return {key.partition(".quant_state.")[0] for key in keys if ".quant_state." in key}


def unwrapped(key: str) -> str:
    *layers, name = key.split(".")
    return ".".join([*(layer for layer in layers if layer not in WRAPPERS), name])
