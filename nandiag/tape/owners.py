"""Which provenance each non-finite element belongs to."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from nandiag.tape.provenance import Provenance
from nandiag.tape.refs import TensorRef
from nandiag.tensors.stats import COMPLEX, INEXACT


class Owners:
    """A shadow of each storage that holds bad values, so that any view of it is a view of this."""

    def __init__(self) -> None:
        self._shadows: dict[int, Tensor] = {}  # Each element's provenance, by number; 0 is none.
        self._numbers: dict[Provenance, int] = {}
        self._provenances: list[Provenance] = []

    def has(self, storage: int) -> bool:
        return storage in self._shadows

    def release(self, storage: int) -> None:
        self._shadows.pop(storage, None)

    def _window(self, view: TensorRef, tensor: Tensor) -> Tensor:
        """The view's part of the shadow, with a last dimension for a number's one or two parts."""
        parts = 2 if view.dtype in COMPLEX else 1
        shadow = self._shadows.get(view.storage)
        if shadow is None or len(shadow) < view.end * parts:
            length = max(tensor.untyped_storage().nbytes() // tensor.element_size(), view.end)
            grown = torch.zeros(length * parts, dtype=torch.int32, device=tensor.device)
            if shadow is not None:
                grown[: len(shadow)] = shadow
            shadow = self._shadows[view.storage] = grown
        strides = (*(step * parts for step in view.stride), 1)
        return shadow.as_strided(
            (*view.size, parts), strides, view.offset * parts if view.end else 0
        )

    def of(self, view: TensorRef, tensor: Tensor) -> Tensor:
        window = self._window(view, tensor)
        return window.amax(-1) if view.dtype in COMPLEX else window[..., 0]

    def clear(self, view: TensorRef, tensor: Tensor) -> None:
        if self.has(view.storage) and view.dtype in INEXACT:
            view.once(self._window(view, tensor)).zero_()

    def assign(
        self, view: TensorRef, tensor: Tensor, mask: Tensor | None, provenance: Provenance
    ) -> None:
        """Give the masked elements to this provenance, or without a mask every element."""
        if provenance not in self._numbers:
            self._provenances.append(provenance)
            self._numbers[provenance] = len(self._provenances)
        window = view.once(self._window(view, tensor))
        if mask is None:
            window.fill_(self._numbers[provenance])
            return
        window.masked_fill_(view.once(mask).unsqueeze(-1), self._numbers[provenance])

    def provenances(self, owner: Tensor) -> list[Provenance]:
        low, high = (int(end) for end in torch.aminmax(owner)) if owner.numel() else (0, 0)
        numbers = [low] if low == high else owner.flatten().bincount().nonzero().flatten().tolist()
        return [self._provenances[number - 1] for number in numbers if number]

    def among(self, owner: Tensor, provenances: Iterable[Provenance]) -> Tensor:
        found = torch.zeros_like(owner, dtype=torch.bool)
        for provenance in set(provenances):
            found |= owner == self._numbers[provenance]
        return found

    def owned(self, view: TensorRef, tensor: Tensor, provenances: Iterable[Provenance]) -> Tensor:
        return self.among(self.of(view, tensor), provenances)
