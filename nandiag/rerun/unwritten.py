"""Know the tensors that `torch.empty` has made, for as long as nothing can have written them."""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor

from nandiag.rerun.functions import FunctionTraits
from nandiag.tensors.containers import tensors_in

_MOST = 8


class UnwrittenTensors(list[weakref.ref[Tensor]]):
    """Those since the last model call. It is nearly always empty, which is cheap to ask a list."""

    def holds(self, tensor: Tensor) -> bool:
        return bool(self) and any(known() is tensor for known in self)

    def note_call(self, traits: FunctionTraits, args: Any, kwargs: Any, value: Any) -> None:
        is_copy = traits.casts and bool(args) and self.holds(args[0])
        if isinstance(value, Tensor) and (traits.blank or is_copy):
            self[:] = [*self[1 - _MOST :], weakref.ref(value)]
        elif isinstance(value, Tensor) or not traits.idle or traits.hands_out_memory:
            used = set(map(id, tensors_in((args, kwargs))))
            self[:] = [own for own in self if own() is not None and id(own()) not in used]
