"""Finite operands whose result does not fit its dtype."""

from __future__ import annotations

import cmath
import math

import torch

from nandiag.causes.failing_op import FailingOp
from nandiag.causes.formula import formula
from nandiag.causes.lineage import ancestors, blame, came_from, maker, on_line
from nandiag.causes.phrases import dtype_name, epsilon, is_narrow, limit, number, operand
from nandiag.causes.products import FACTORS, bias, row_and_column
from nandiag.causes.registry import Family, Finding
from nandiag.causes.rerun import rerun
from nandiag.causes.summary import is_finite, largest, total
from nandiag.words import count

rule = Family()

_PEAKS = ("amax", "max", "aminmax", "linalg_vector_norm")
_CONVOLUTIONS = ("convolution", "convolution_backward", "conv1d", "conv2d", "conv3d")
# With finite operands, and no 0 to divide by, these have no other way to become infinite.
_ARITHMETIC = ("add", "sub", "rsub", "mul", "pow", "square", "addcmul", "addcdiv", "lerp", "hypot")


def _exceeds(op: FailingOp, value: complex | None) -> bool:
    return value is not None and abs(value) > torch.finfo(op.dtype).max


def _remedy(op: FailingOp) -> str:
    if not is_narrow(op.dtype):
        return "Scale the inputs down, or lower the learning rate if the values have been growing."
    if op.phase == "backward":
        return "Use bfloat16, or run this layer in float32."
    return "Use bfloat16, or run this op in float32."


@rule("stale_float8_scale", "to_copy", "to", "type_as")
def stale_float8_scale(op: FailingOp) -> Finding:
    scaling = maker(op, "self")
    if op.dtype.itemsize != 1 or scaling is None or scaling.name not in ("mul", "div"):
        return None
    is_fresh = any(call.name in _PEAKS for call in ancestors(scaling))
    if is_fresh or not cmath.isfinite(value := op.at("self")) or not _exceeds(op, value):
        return None
    excess = largest(op["self"]) / torch.finfo(op.dtype).max
    return (
        f"{number(value)}{op.where} exceeds {limit(op.dtype)}. The scale{on_line(scaling)} does "
        f"not fit this tensor, whose largest value it leaves {number(excess)} times too large.",
        "Take the scale from this tensor's own amax, and not from earlier steps or a constant.",
    )


@rule("cast_overflow", "to_copy", "to", "type_as", "copy")
def cast_overflow(op: FailingOp) -> Finding:
    name = "src" if op.name == "copy" else "self"
    if not cmath.isfinite(value := op.at(name)) or not _exceeds(op, value):
        return None
    wider = "use bfloat16" if is_narrow(op.dtype) else f"stay in {dtype_name(op[name].dtype)}"
    return (
        f"{number(value)}{op.where} exceeds {limit(op.dtype)} in the cast from "
        f"{dtype_name(op[name].dtype)}{came_from(op, name, 'the value')}.",
        f"Scale the values down before the cast, or {wider}.",
    )


@rule("exp_overflow", "exp", "expm1", "exp2", "sinh", "cosh")
def exp_overflow(op: FailingOp) -> Finding:
    if not op.born_here:
        return None
    most = math.log(torch.finfo(op.dtype).max)
    others = {"exp2": most / math.log(2), "sinh": most + math.log(2), "cosh": most + math.log(2)}
    most = others.get(op.name, most)
    # Room for the sums and products that follow, and for the squares that Adam takes of gradients.
    safe = round(0.225 * most) if not is_narrow(op.dtype) else int(0.9 * most)
    bounds = f"-{safe}, {safe}" if op.name.endswith("h") else f"max={safe}"
    remedy = "Keep the argument small"
    if op.name == "exp":
        remedy = (
            "Use a stable form such as softplus, sigmoid or logsumexp, or keep the argument small"
        )
    return (
        f"{formula(op)}{op.where} exceeds {limit(op.dtype)}, as {op.name} does beyond "
        f"{number(most)}{came_from(op, 'self', 'the argument')}.",
        f"{remedy}; x.clamp({bounds}) only hides a large one.",
    )


@rule("division_overflow", "div", "reciprocal")
def division_overflow(op: FailingOp) -> Finding:
    name = "other" if op.name == "div" else "self"
    if not op.born_here or not _exceeds(op, value := rerun(op)):
        return None
    why = f"{formula(op)} = {number(value)}{op.where} exceeds {limit(op.dtype)}"
    remedy = f"Keep the denominator further from 0 with an epsilon of {epsilon(op.dtype)} or more"
    wider = ", or divide in float32" if is_narrow(op.dtype) else ""
    return blame(op, name, "the denominator", why, f"{remedy}{wider}.")


@rule("arithmetic_overflow", *_ARITHMETIC)
def arithmetic_overflow(op: FailingOp) -> Finding:
    if not op.born_here or not _exceeds(op, value := rerun(op)):
        return None
    biggest = max(op.tensors, key=lambda name: abs(op.at(name)))
    result = f" = {number(value)}" if cmath.isfinite(value) else ""
    return (
        f"{formula(op)}{result}{op.where} exceeds {limit(op.dtype)}"
        f"{came_from(op, biggest, number(op.at(biggest)))}.",
        _remedy(op),
    )


@rule("matmul_overflow", *FACTORS)
def matmul_overflow(op: FailingOp) -> Finding:
    row, column = row_and_column(op)
    has_finite_operands = is_finite(row) and is_finite(column) and math.isfinite(bias(op))
    if not has_finite_operands:
        return None
    terms = op.get("alpha", 1) * row * column
    value = float(terms.sum()) + bias(op)
    if _exceeds(op, value):
        result = f"sum to {number(value)}, which exceeds"
    elif _exceeds(op, float(terms.abs().sum())):
        result = "have partial sums that exceed"
    else:
        return None
    k = int(terms.abs().argmax())
    # A product of two activations, as of queries and keys, is usually scaled down afterwards.
    scores = op.name in ("bmm", "matmul") and op.phase == "forward" and is_narrow(op.dtype)
    return (
        f"The {count(len(terms), 'product')}{op.where} {result} {limit(op.dtype)}; the "
        f"largest is {number(float(row[k]))} × {operand(float(column[k]))}.",
        "Scale an operand down before the product, not after it, or use bfloat16."
        if scores
        else _remedy(op),
    )


@rule("matmul_overflow", *_CONVOLUTIONS)
def convolution_overflow(op: FailingOp) -> Finding:
    return overflow(op)


@rule("reduction_overflow", "sum", "nansum", "mean", "cumsum")
def sum_overflow(op: FailingOp) -> Finding:
    values = op.lane[: op.element[op["dim"]] + 1] if op.name == "cumsum" else op.lane
    if not is_finite(values) or not _exceeds(op, value := total(values)):
        return None
    return (
        f"{count(values.numel(), 'value')} of up to {number(largest(values))} sum to "
        f"{number(value)}{op.where}, which exceeds {limit(op.dtype)}"
        f"{came_from(op, 'self', 'they')}.",
        "Reduce in float32: pass dtype=torch.float32." if is_narrow(op.dtype) else _remedy(op),
    )


@rule("reduction_overflow", "linalg_vector_norm", "norm", "var", "std", "var_mean", "std_mean")
def squares_overflow(op: FailingOp) -> Finding:
    values, power = op.lane, op.get("ord", op.get("p", 2))
    if not 1 <= power < math.inf or not is_finite(values):
        return None
    size, powers = values.numel(), total(values.abs() if power == 1 else values, power)
    if "norm" in op.name:
        name, result = "norm", powers ** (1 / power)
    else:
        name = op.name.removesuffix("_mean")
        result = (powers - total(values) ** 2 / size) / (size - op.get("correction", 1))
        result = math.sqrt(result) if name == "std" else result
    subject = f"{count(size, 'value')} of up to {number(largest(values))}"
    summed_in = torch.promote_types(op.dtype, torch.float32)
    if _exceeds(op, result):
        why = f"The {name} of {subject} is {number(result)}{op.where}, which exceeds"
        summed_in = op.dtype
    elif powers > torch.finfo(summed_in).max:
        noun = "squares" if power == 2 else "powers"
        why = f"The {noun} of {subject} sum to {number(powers)}{op.where}, which exceeds"
    else:
        return None
    return (
        f"{why} {limit(summed_in)}{came_from(op, 'self', 'the values')}.",
        "Reduce in float32: call .float() first." if is_narrow(op.dtype) else _remedy(op),
    )


@rule("reduction_overflow", "prod", "cumprod")
def product_overflow(op: FailingOp) -> Finding:
    values = op.lane[: op.element[op["dim"]] + 1] if op.name == "cumprod" else op.lane
    peak = float(values.cpu().double().abs().log10().flatten().cumsum(0).max())
    if not math.log10(torch.finfo(op.dtype).max) < peak < math.inf:
        return None
    return (
        f"The product of {count(values.numel(), 'value')}{op.where} reaches about "
        f"1e+{round(peak):02}, which exceeds {limit(op.dtype)}.",
        "Sum logarithms instead of multiplying.",
    )


@rule("loss_overflow", "mse_loss")
def squared_error_overflow(op: FailingOp) -> Finding:
    prediction, target = torch.broadcast_tensors(op["self"], op["target"])
    if not op.born_here:
        return None
    if op.element:
        prediction, target = prediction[op.element], target[op.element]
    errors = prediction / 2 - target / 2  # Halved, so that the difference itself fits.
    if not _exceeds(op, value := 4 * total(errors, 2)):
        return None
    return (
        f"Errors of up to {number(2 * largest(errors))}{op.where} have squares that sum to "
        f"{number(value)}, which exceeds {limit(op.dtype)}"
        f"{came_from(op, 'self', 'the predictions')}.",
        "Compute the loss in float32: call .float() on its arguments."
        if is_narrow(op.dtype)
        else "Standardise the features and targets, and lower the learning rate.",
    )


@rule("overflow")
def overflow(op: FailingOp) -> Finding:
    if not op.born_here or not _exceeds(op, value := rerun(op)) or cmath.isinf(value):
        return None
    reach = max(largest(t) for t in op.tensors.values() if t.is_floating_point() or t.is_complex())
    return (
        f"In float64, {op.name} gives {number(value)}{op.where}, which exceeds "
        f"{limit(op.dtype)}; its operands reach {number(reach)}.",
        _remedy(op),
    )


def _rounds_only_once(op: FailingOp) -> bool:
    """Whether it is plain arithmetic on one real dtype, with no inner value to overflow."""
    alike = [tensor for tensor in op.tensors.values() if tensor.dtype == op.dtype]
    return op.name in ("mul", "div") and len(alike) == 2 and not op.dtype.is_complex


@rule("insufficient_precision")
def insufficient_precision(op: FailingOp) -> Finding:
    value = rerun(op) if op.born_here else None
    if value is None or not cmath.isfinite(value) or _rounds_only_once(op):
        return None
    wider = "float64" if torch.finfo(op.dtype).bits >= 32 else "float32"
    return (
        f"In float64, {formula(op) if op.elementwise else op.name} gives {number(value)}"
        f"{op.where}, so a value inside the op leaves the range or the precision of "
        f"{dtype_name(op.dtype)}.",
        f"Run this op in {wider}.",
    )
