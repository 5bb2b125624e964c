"""The part of a large tensor that an indexed write changes, such as a row of a replay buffer."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

from torch import Tensor

from nandiag.compat.tensors import PLAIN_TYPES, is_dense
from nandiag.tensors.containers import rebuild

_LARGE = 1 << 16  # Elements. A smaller tensor is quicker to take whole.
_ALONG_A_DIMENSION = ("index_copy_", "index_add_", "index_fill_")


class Region(NamedTuple):
    tensor: Tensor
    where: Any = ...  # An index.

    def read(self) -> Tensor:
        return self.tensor if self.where is ... else self.tensor[self.where]


def index_written(name: str, args: Any) -> Any:
    """The index at which this in-place method writes its first argument. `...` for all of it."""
    target: Any = args[0] if args else None
    is_plain = type(target) in PLAIN_TYPES and is_dense(target)
    if not is_plain or target.numel() < _LARGE:
        return ...
    if name == "__setitem__":
        index = args[1]
    elif name == "index_put_" and len(args) > 1:
        index = tuple(args[1])
    elif name in _ALONG_A_DIMENSION and len(args) > 2:
        index = (*[slice(None)] * (args[1] % target.dim()), args[2])
    else:
        return ...
    return copy.deepcopy(rebuild(index, Tensor.detach))  # The script moves its pointer on.
