"""Running the offending op again on copies in float64, to test a claim about it."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nandiag.causes.failing_op import FailingOp
from nandiag.compat.tensors import with_python_warnings
from nandiag.debugging import swallowing

log = logging.getLogger(__name__)

_MOST_ELEMENTS = 1 << 26  # Half a gigabyte in float64.


def rerun(op: FailingOp, *, without_inf: bool = False) -> Any:
    """The element's value in float64; None if the op cannot be run that way.

    With `without_inf`, each infinite operand value is replaced by 1 first. That test needs no
    precision, so kernels that lack float64 get it in their own dtype.
    """
    run = _one_element if op.elementwise else _whole_op
    for wide in (True, False) if without_inf else (True,):
        with swallowing(log, f"running {op.name} again"):
            copy = partial(_copy, wide=wide, without_inf=without_inf)
            return with_python_warnings(partial(run, op, copy))
    return None


def _one_element(op: FailingOp, copy: Callable[[Any], Any]) -> Any:
    arguments = dict(op.arguments)
    for name, tensor in op.tensors.items():
        arguments[name] = torch.tensor(op.at(name), dtype=tensor.dtype, device="cpu")
    operator = getattr(torch.ops.aten, op.name)
    return operator(**{name: copy(value) for name, value in arguments.items()}).item()


def _whole_op(op: FailingOp, copy: Callable[[Any], Any]) -> Any:
    namespace, name, overload = op.operation.op.split(".")
    if namespace != "aten" or op.listed:
        return None
    operator = getattr(getattr(torch.ops.aten, name), overload)
    dropout = op.get("dropout_p", op.get("dropout"))
    random = torch.Tag.nondeterministic_seeded in operator.tags and dropout != 0
    if random or sum(map(torch.numel, op.tensors.values())) > _MOST_ELEMENTS:
        return None
    result = operator(**{name: copy(value) for name, value in op.operation.arguments.items()})
    items = result if isinstance(result, list | tuple) else [result]
    made = [item for item in items if _is_inexact(item)]
    # `outputs` also holds the arguments that it wrote, and any workspace for a backward pass.
    shapes = [output.shape for output in op.operation.outputs if _is_inexact(output)]
    position = sum(map(_is_inexact, op.operation.outputs[: op.scene.output_index]))
    for skipped in (len(shapes) - len(made), 0):
        fits = [output.shape for output in made] == shapes[skipped : skipped + len(made)]
        if fits and position >= skipped:
            return made[position - skipped][op.element].item()
    return None


def _is_inexact(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _copy(value: Any, *, wide: bool, without_inf: bool) -> Any:
    if isinstance(value, list | tuple):
        return [_copy(item, wide=wide, without_inf=without_inf) for item in value]
    if isinstance(value, torch.dtype) and wide:
        return _wide(value)
    if not isinstance(value, Tensor):
        return value
    value = value.cpu() if value.is_mps else value  # MPS has no float64.
    copy = value.detach().to(_wide(value.dtype) if wide else value.dtype, copy=True)
    return copy.masked_fill_(copy.isinf(), 1) if without_inf else copy


def _wide(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype
