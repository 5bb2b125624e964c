"""Run a tape with one change, and see whether the step stays finite."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from nandiag.compat import schemas
from nandiag.tape.interpreter import is_out_of_memory
from nandiag.tape.loose import LooseInterpreter
from nandiag.tape.operators import substitute
from nandiag.tape.ops import Check, Op, Tape
from nandiag.tape.refs import TensorRef
from nandiag.tensors import stats

Results = list[Tensor | None]  # One for each of an op's outputs.

_LARGEST_GRADIENT = math.sqrt(torch.finfo(torch.float32).max)  # Adam squares it.


@dataclass(frozen=True)
class Call:
    """One op of the tape with its operands, about to run."""

    interpreter: LooseInterpreter
    entry: int
    op: Op
    args: list[Any]
    kwargs: dict[str, Any]

    @cached_property
    def named(self) -> dict[str, Any]:
        return schemas.by_name(self.op.traits.op, self.args, self.kwargs)

    def run(self) -> Results:
        return self.interpreter.call(self.op, self.args, dict(self.kwargs))

    def given(self, name: str, value: Any) -> Call:
        """The same call with another value for one argument."""
        position = list(self.named).index(name)
        if position >= len(self.args):
            return replace(self, kwargs=self.kwargs | {name: value})
        return replace(self, args=[*self.args[:position], value, *self.args[position + 1 :]])

    def reading(self, change: Callable[[TensorRef, Tensor], Tensor]) -> Call:
        """The same call, with each tensor operand passed through `change`."""
        tensor = self.interpreter.tensor
        args, kwargs = self.interpreter.operands(self.op, lambda view: change(view, tensor(view)))
        return replace(self, args=args, kwargs=kwargs)

    def converted(self, dtypes: dict[torch.dtype, torch.dtype]) -> Call:
        """The same call in other dtypes. Random numbers are drawn as they were, and then cast."""
        if self.op.traits.draws_by_dtype:
            return self.as_recorded()
        call = self.reading(lambda view, tensor: tensor.to(dtypes.get(view.dtype, tensor.dtype)))
        args, kwargs = substitute([call.args, call.kwargs], torch.dtype, lambda t: dtypes.get(t, t))
        is_factory = not self.op.reads and self.op.outputs
        if is_factory and "dtype" in self.named:
            recorded = self.op.outputs[0].dtype
            kwargs["dtype"] = dtypes.get(recorded, recorded)
        return replace(self, args=args, kwargs=kwargs)

    def as_recorded(self) -> Call:
        """The same call, with each operand cast to the dtype that it had when it was recorded."""
        return self.reading(lambda view, tensor: tensor.to(view.dtype))

    def on(self, device: str) -> Call:
        return self.reading(lambda _, tensor: tensor.to(device))


Change = Callable[[Call], Results]  # Runs an op in its own way. `Call.run` changes nothing.


@dataclass
class Run:
    """What one run of the tape gave."""

    passed_checks: bool = True  # The tape's own.
    has_sound_gradients: bool = True  # If autograd went on from the loss.
    # What each check saw, and then the gradients if autograd went on from the loss.
    results: list[list[Tensor]] = field(default_factory=list)
    has_gradients: bool = False  # Autograd did go on.

    @property
    def is_finite(self) -> bool:
        return self.passed_checks and self.has_sound_gradients

    def agrees_with(self, exact: Run, tolerance: float) -> bool:
        """Whether each group of results is near the exact one, wherever that is finite."""
        for own, others in zip(self.results, exact.results):
            error = size = 0.0
            for tensor, other in zip(own, others):
                other = stats.real(other).cpu()
                known = other.isfinite()
                gap = (stats.real(tensor).cpu() - other).where(known, 0)
                error = math.hypot(error, float(gap.double().norm()))
                size = math.hypot(size, float(other.where(known, 0).double().norm()))
            if not error <= tolerance * size:
                return False
        return True


def run_tape(
    tape: Tape,
    device: torch.device | None,
    change: Change,
    before_op: Callable[[int], None],
    goes_on: bool,
) -> Run:
    """Run the tape with a change. `before_op` is told the bytes in use, and may raise.

    A tape that ends at a training loss has no backward pass, so autograd supplies one if it
    `goes_on`.
    """
    differentiates = goes_on and ends_at_a_training_loss(tape)
    interpreter, run = LooseInterpreter(tape, device, differentiates), Run()
    held: dict[int, int] = {}
    in_use, loss, scale = 0, None, 1.0
    for index, entry in enumerate(tape.entries):
        before_op(in_use)
        if isinstance(entry, Check):
            tensors = [interpreter.tensor(view) for _, view in entry.tensors]
            run.passed_checks &= all(_passes(entry, tensor.detach()) for tensor in tensors)
            run.results.append([tensor.detach().clone() for tensor in tensors])
            loss = tensors[0]
        else:
            call = Call(interpreter, index, entry, *interpreter.operands(entry))
            scale = _loss_scale(call) if index == len(tape.entries) - 2 else 1.0
            for view, value in zip(entry.outputs, change(call)):
                interpreter.store(entry, view, value)
                if value is not None and view.storage not in held:
                    held[view.storage] = stats.size_of(value)
                    in_use += held[view.storage]
        for storage in interpreter.release(index):
            in_use -= 0 if differentiates else held.pop(storage, 0)
    if differentiates and run.is_finite and loss is not None:
        _add_gradients(run, loss, scale, list(interpreter.weights.values()))
    return run


def _passes(check: Check, tensor: Tensor) -> bool:
    kind = stats.kind_of(tensor)
    return kind is None or check.only not in (None, kind)


def ends_at_a_training_loss(tape: Tape) -> bool:
    last = tape.entries[-1]
    is_loss = isinstance(last, Check) and (last.reached, last.site.phase) == ("loss", "backward")
    return is_loss and any(leaf.trained for leaf in tape.leaves.values())


def _loss_scale(call: Call) -> float:
    """The power of two by which this op multiplies a loss, as GradScaler does; otherwise 1."""
    factor = call.named.get("other") if call.op.traits.base == "mul" else None
    is_number = isinstance(factor, int | float) or (
        isinstance(factor, Tensor) and factor.numel() == 1 and not factor.is_complex()
    )
    value = float(factor) if is_number and factor is not None else 1.0
    return value if value > 1 and math.frexp(value)[0] == 0.5 else 1.0


def _add_gradients(run: Run, loss: Tensor, scale: float, weights: list[Tensor]) -> None:
    """Go on through the backward pass, without the loss scale: a scaler finds one that fits."""
    try:
        seed = torch.full_like(loss, 1 / scale)
        gradients = torch.autograd.grad(loss, weights, seed, materialize_grads=True)
    except RuntimeError as error:  # Such as an op without a derivative, which ran under no_grad.
        if is_out_of_memory(error):
            raise
        # The script's own anomaly mode raises at a NaN.
        checks_nan = torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()
        run.has_sound_gradients = not checks_nan
        return
    run.has_gradients = True
    peaks = (stats.peak_of(stats.real(gradient)) for gradient in gradients)
    run.has_sound_gradients = all(peak < _LARGEST_GRADIENT for peak in peaks)
    run.results.append(list(gradients))
