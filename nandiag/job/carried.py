"""Know the inputs that a model has made itself, such as a hidden state. They are no data."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor, UntypedStorage

from nandiag.compat.tensors import is_dense, unobserved
from nandiag.tensors.containers import tensors_in

_MOST_OUTPUTS = 16


class CarriedState:
    """Remembers the memory of a model's outputs for as long as the script keeps it."""

    def __init__(self) -> None:
        self._outputs: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._takes_state = False  # The running call has floats beside its first input.

    def call_begins(self, inputs: Sequence[Tensor]) -> None:
        self._takes_state = len(inputs) > 1 and _has_floats(inputs[1:])

    def call_ended(self, output: Any) -> None:
        if self._takes_state:
            with unobserved():
                tensors = itertools.islice(tensors_in(output), _MOST_OUTPUTS)
                made = (own for own in tensors if own.grad_fn is not None and is_dense(own))
                self._outputs.update(own.untyped_storage() for own in made)

    def holds(self, storage: UntypedStorage | None) -> bool:
        return storage is not None and storage in self._outputs


def _has_floats(tensors: Sequence[Tensor]) -> bool:
    with unobserved():
        return any(tensor.is_floating_point() for tensor in tensors)
