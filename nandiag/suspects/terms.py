"""Which elements of its operands went into one element of an op's result, and by how much."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from nandiag.causes import Operation
from nandiag.causes.failing_op import OpArguments
from nandiag.compat import schemas
from nandiag.compat.tensors import with_python_warnings
from nandiag.suspects.values import Index, Values, Written
from nandiag.tape.operators import results, substitute
from nandiag.tape.refs import TensorRef
from nandiag.tensors.stats import BENIGN, REAL

_LARGEST_IN_FLOAT64 = 1 << 20  # Elements of all operands.


@dataclass(frozen=True)
class Operand:
    """One element of a tensor that an op reads."""

    name: str
    view: TensorRef
    tensor: Tensor
    at: Index

    @cached_property
    def value(self) -> float:
        return float(self.tensor[self.at])


@dataclass(frozen=True)
class Terms:
    """The elements of one operand that went into the result's element."""

    name: str
    view: TensorRef
    tensor: Tensor
    positions: Tensor  # One row of indices for each.
    values: Tensor
    shares: Tensor  # Each value times its slope. For a sum or a product, they add up to the result.

    def operand(self, which: Tensor | int = 0) -> Operand:
        return Operand(self.name, self.view, self.tensor, tuple(self.positions[which].tolist()))

    @property
    def largest(self) -> Operand:
        """The element that adds most to the result."""
        return self.operand(self.shares.abs().nan_to_num(0).argmax())


class Step:
    """One op, seen at one element of its result."""

    def __init__(self, values: Values, written: Written) -> None:
        self.written, self.op = written, values.op(written.entry)
        self._call = call = values.call(written.entry)
        self.result = call.outputs[written.output]
        given = substitute([self.op.args, self.op.kwargs], TensorRef, call.operands.__getitem__)
        arguments = schemas.by_name(self.op.traits.op, *given)
        operation = Operation(self.op.name, arguments, tuple(call.outputs), self.op.site.phase)
        self.arguments = OpArguments(operation, written.output, self.result.shape, written.at)
        self.name = self.arguments.name
        views = {id(tensor): view for view, tensor in call.operands.items()}
        self._floats = {
            name: views[id(tensor)]
            for name, tensor in self.arguments.tensors.items()
            if tensor.dtype in REAL and tensor.numel() and name not in self.op.traits.unread
            if not self.op.traits.shape_only
        }

    @property
    def value(self) -> float:
        return float(self.result[self.written.at])

    def operand(self, name: str, at: Index) -> Operand:
        return Operand(name, self._floats[name], self.arguments[name], at)

    @cached_property
    def terms(self) -> list[Terms]:
        """The operands' elements with a slope. None are known for an op with no derivative."""
        return self._terms(at_real_values=True)

    @cached_property
    def all_terms(self) -> list[Terms]:
        """`terms`, and those whose slope is 0 only at these values, as in a product with 0."""
        return self._terms(at_real_values=False)

    def _terms(self, at_real_values: bool) -> list[Terms]:
        found = []
        for name, view in self._floats.items():
            tensor = self.arguments[name]
            if self.arguments.elementwise:
                pairs = zip(tensor.shape[::-1], self.written.at[::-1])
                at = [i if size > 1 else 0 for size, i in pairs][::-1]
                positions = torch.tensor([at], dtype=torch.long)
                value = tensor[tuple(at)].reshape(1)
                found.append(Terms(name, view, tensor, positions, value, value))
            elif (slopes := self._slopes(view, at_real_values)) is not None:
                used = slopes != 0
                if used.any():
                    values = tensor[used].to(slopes.dtype)
                    shares = values * slopes[used]
                    found.append(Terms(name, view, tensor, used.nonzero(), values, shares))
        return found

    def _slopes(self, wanted: TensorRef, at_real_values: bool) -> Tensor | None:
        """The element's gradient for one operand. Autograd knows that for every op."""
        operands, traits = self._call.operands, self.op.traits
        is_small = sum(view.numel for view in operands) <= _LARGEST_IN_FLOAT64
        wide = torch.float64 if is_small and self.result.is_cpu else torch.float32

        def widened(view: TensorRef) -> Tensor:
            tensor = operands[view]
            if view.dtype not in REAL:
                return tensor.clone()
            if at_real_values:
                return tensor.to(wide, copy=True)
            return torch.full_like(tensor, BENIGN, dtype=wide)

        def argument(view: TensorRef) -> Tensor:
            return variable.clone() if view == wanted else widened(view)

        def dtype(kind: torch.dtype) -> torch.dtype:
            return wide if kind in REAL else kind

        with suppress(RuntimeError, IndexError), torch.inference_mode(False), torch.enable_grad():
            variable = widened(wanted).requires_grad_()
            given = substitute([self.op.args, self.op.kwargs], torch.dtype, dtype)
            args, kwargs = substitute(given, TensorRef, argument)
            returned: list[Any] = results(with_python_warnings(lambda: traits.op(*args, **kwargs)))
            new = [item for item, view in zip(returned, self.op.results) if view is not None]
            result = [*traits.written(args, kwargs), *new][self.written.output]
            return torch.autograd.grad(result[self.written.at], variable)[0]
        return None
