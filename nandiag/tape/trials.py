"""Run one op again on patched copies of its operands, to see which of them make it bad."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from nandiag.tape.interpreter import Interpreter
from nandiag.tape.ops import Op
from nandiag.tape.owners import Owners
from nandiag.tape.provenance import Provenance
from nandiag.tape.refs import TensorRef
from nandiag.tensors.stats import BENIGN, INEXACT


class Trials:
    """Runs one op again with some of its non-finite operands made finite."""

    def __init__(
        self,
        interpreter: Interpreter,
        owners: Owners,
        op: Op,
        tainted: dict[TensorRef, Tensor],
        before: dict[TensorRef, Tensor],
        outputs: list[Tensor],
    ) -> None:
        self._interpreter, self._owners, self._op = interpreter, owners, op
        self._tainted, self._before, self._outputs = tainted, before, outputs
        self._done: dict[object, list[Tensor]] = {}

    def keeping(self, provenances: Iterable[Provenance]) -> list[Tensor]:
        """Run the op with the non-finite values of all other provenances made finite."""
        kept = tuple(provenances)

        def patch(view: TensorRef, tensor: Tensor) -> Tensor:
            owner = self._tainted.get(view)
            if owner is None:
                return tensor
            return tensor.masked_fill((owner != 0) & ~self._owners.among(owner, kept), BENIGN)

        return self._run(kept, patch)

    def only_bad(self, provenances: Iterable[Provenance]) -> list[Tensor]:
        """Run the op with every other number harmless, so what is bad then comes from these."""
        kept = tuple(provenances)

        def patch(view: TensorRef, tensor: Tensor) -> Tensor:
            if view.dtype not in INEXACT:
                return tensor
            owner = self._tainted.get(view)
            harmless = torch.full_like(tensor, BENIGN)
            if owner is None:
                return harmless
            return tensor.where(self._owners.among(owner, kept), harmless)

        return self._run(("only", kept), patch)

    def _run(self, key: object, patch: Callable[[TensorRef, Tensor], Tensor]) -> list[Tensor]:
        def operand(view: TensorRef) -> Tensor:
            if view in self._before:
                return patch(view, self._before[view].clone())
            return patch(view, self._interpreter.tensor(view))

        if key not in self._done:
            args, kwargs = self._interpreter.operands(self._op, operand)
            results = self._interpreter.call(self._op, args, kwargs)
            self._done[key] = [
                torch.zeros_like(real) if result is None else result.to(real.device)
                for result, real in zip(results, self._outputs)
            ]
        return self._done[key]
