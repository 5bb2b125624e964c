"""Finite operands whose result does not fit its dtype."""

from __future__ import annotations

import cmath
import math

import torch

from nandiag.causes.formula import formula
from nandiag.causes.lineage import blame, came_from
from nandiag.causes.phrases import dtype_name, epsilon, is_narrow, limit, number, operand
from nandiag.causes.products import FACTORS, bias, row_and_column
from nandiag.causes.registry import Family, Finding
from nandiag.causes.rerun import rerun
from nandiag.causes.site import Site
from nandiag.causes.summary import is_finite, largest, total
from nandiag.words import count

rule = Family()

_CONVOLUTIONS = ("convolution", "convolution_backward", "conv1d", "conv2d", "conv3d")
# With finite operands, and no 0 to divide by, these have no other way to become infinite.
_ARITHMETIC = ("add", "sub", "rsub", "mul", "pow", "square", "addcmul", "addcdiv", "lerp", "hypot")


def _exceeds(site: Site, value: complex | None) -> bool:
    return value is not None and abs(value) > torch.finfo(site.dtype).max


def _remedy(site: Site) -> str:
    if not is_narrow(site.dtype):
        return "Scale the inputs down, or lower the learning rate if the values have been growing."
    if site.phase == "backward":
        return "Use bfloat16, or run this layer in float32."
    return "Use bfloat16, or run this op in float32."


@rule("cast_overflow", "to_copy", "to", "type_as", "copy")
def cast_overflow(site: Site) -> Finding:
    name = "src" if site.name == "copy" else "self"
    if not cmath.isfinite(value := site.at(name)) or not _exceeds(site, value):
        return None
    wider = "use bfloat16" if is_narrow(site.dtype) else f"stay in {dtype_name(site[name].dtype)}"
    return (
        f"{number(value)}{site.where} exceeds {limit(site.dtype)} in the cast from "
        f"{dtype_name(site[name].dtype)}{came_from(site, name, 'the value')}.",
        f"Scale or clamp the values before the cast, or {wider}.",
    )


@rule("exp_overflow", "exp", "expm1", "exp2", "sinh", "cosh")
def exp_overflow(site: Site) -> Finding:
    if not site.born_here:
        return None
    most = math.log(torch.finfo(site.dtype).max)
    most = {"exp2": most / math.log(2), "sinh": most + math.log(2), "cosh": most + math.log(2)}.get(
        site.name, most
    )
    # Room for the sums and products that follow, and for the squares that Adam takes of gradients.
    safe = round(0.225 * most) if not is_narrow(site.dtype) else int(0.9 * most)
    bounds = f"-{safe}, {safe}" if site.name.endswith("h") else f"max={safe}"
    stable = ", or use a stable form such as softplus, sigmoid or logsumexp"
    return (
        f"{formula(site)}{site.where} exceeds {limit(site.dtype)}, as {site.name} does beyond "
        f"{number(most)}{came_from(site, 'self', 'the argument')}.",
        f"Clamp the argument with x.clamp({bounds}){stable if site.name == 'exp' else ''}.",
    )


@rule("division_overflow", "div", "reciprocal")
def division_overflow(site: Site) -> Finding:
    name = "other" if site.name == "div" else "self"
    if not site.born_here or not _exceeds(site, value := rerun(site)):
        return None
    why = f"{formula(site)} = {number(value)}{site.where} exceeds {limit(site.dtype)}"
    remedy = f"Keep the denominator further from 0 with an epsilon of {epsilon(site.dtype)} or more"
    wider = ", or divide in float32" if is_narrow(site.dtype) else ""
    return blame(site, name, "the denominator", why, f"{remedy}{wider}.")


@rule("arithmetic_overflow", *_ARITHMETIC)
def arithmetic_overflow(site: Site) -> Finding:
    if not site.born_here or not _exceeds(site, value := rerun(site)):
        return None
    biggest = max(site.tensors, key=lambda name: abs(site.at(name)))
    result = f" = {number(value)}" if cmath.isfinite(value) else ""
    return (
        f"{formula(site)}{result}{site.where} exceeds {limit(site.dtype)}"
        f"{came_from(site, biggest, number(site.at(biggest)))}.",
        _remedy(site),
    )


@rule("matmul_overflow", *FACTORS)
def matmul_overflow(site: Site) -> Finding:
    row, column = row_and_column(site)
    if not (is_finite(row) and is_finite(column) and math.isfinite(bias(site))):
        return None
    terms = site.get("alpha", 1) * row * column
    value = float(terms.sum()) + bias(site)
    if _exceeds(site, value):
        result = f"sum to {number(value)}, which exceeds"
    elif _exceeds(site, float(terms.abs().sum())):
        result = "have partial sums that exceed"
    else:
        return None
    k = int(terms.abs().argmax())
    # A product of two activations, as of queries and keys, is usually scaled down afterwards.
    scores = site.name in ("bmm", "matmul") and site.phase == "forward" and is_narrow(site.dtype)
    return (
        f"The {count(len(terms), 'product')}{site.where} {result} {limit(site.dtype)}; the "
        f"largest is {number(float(row[k]))} × {operand(float(column[k]))}.",
        "Scale an operand down before the product, not after it, or use bfloat16."
        if scores
        else _remedy(site),
    )


@rule("matmul_overflow", *_CONVOLUTIONS)
def convolution_overflow(site: Site) -> Finding:
    return overflow(site)


@rule("reduction_overflow", "sum", "nansum", "mean", "cumsum")
def sum_overflow(site: Site) -> Finding:
    values = site.lane[: site.element[site["dim"]] + 1] if site.name == "cumsum" else site.lane
    if not is_finite(values) or not _exceeds(site, value := total(values)):
        return None
    return (
        f"{count(values.numel(), 'value')} of up to {number(largest(values))} sum to "
        f"{number(value)}{site.where}, which exceeds {limit(site.dtype)}"
        f"{came_from(site, 'self', 'they')}.",
        "Reduce in float32: pass dtype=torch.float32." if is_narrow(site.dtype) else _remedy(site),
    )


@rule("reduction_overflow", "linalg_vector_norm", "norm", "var", "std", "var_mean", "std_mean")
def squares_overflow(site: Site) -> Finding:
    values, power = site.lane, site.get("ord", site.get("p", 2))
    if not 1 <= power < math.inf or not is_finite(values):
        return None
    size, powers = values.numel(), total(values.abs() if power == 1 else values, power)
    if "norm" in site.name:
        name, result = "norm", powers ** (1 / power)
    else:
        name = site.name.removesuffix("_mean")
        result = (powers - total(values) ** 2 / size) / (size - site.get("correction", 1))
        result = math.sqrt(result) if name == "std" else result
    subject = f"{count(size, 'value')} of up to {number(largest(values))}"
    summed_in = torch.promote_types(site.dtype, torch.float32)
    if _exceeds(site, result):
        why = f"The {name} of {subject} is {number(result)}{site.where}, which exceeds"
        summed_in = site.dtype
    elif powers > torch.finfo(summed_in).max:
        noun = "squares" if power == 2 else "powers"
        why = f"The {noun} of {subject} sum to {number(powers)}{site.where}, which exceeds"
    else:
        return None
    return (
        f"{why} {limit(summed_in)}{came_from(site, 'self', 'the values')}.",
        "Reduce in float32: call .float() first." if is_narrow(site.dtype) else _remedy(site),
    )


@rule("reduction_overflow", "prod", "cumprod")
def product_overflow(site: Site) -> Finding:
    values = site.lane[: site.element[site["dim"]] + 1] if site.name == "cumprod" else site.lane
    peak = float(values.cpu().double().abs().log10().flatten().cumsum(0).max())
    if not math.log10(torch.finfo(site.dtype).max) < peak < math.inf:
        return None
    return (
        f"The product of {count(values.numel(), 'value')}{site.where} reaches about "
        f"1e+{round(peak):02}, which exceeds {limit(site.dtype)}.",
        "Sum logarithms instead of multiplying.",
    )


@rule("loss_overflow", "mse_loss")
def squared_error_overflow(site: Site) -> Finding:
    prediction, target = torch.broadcast_tensors(site["self"], site["target"])
    if not site.born_here:
        return None
    if site.element:
        prediction, target = prediction[site.element], target[site.element]
    errors = prediction / 2 - target / 2  # Halved, so that the difference itself fits.
    if not _exceeds(site, value := 4 * total(errors, 2)):
        return None
    return (
        f"Errors of up to {number(2 * largest(errors))}{site.where} have squares that sum to "
        f"{number(value)}, which exceeds {limit(site.dtype)}"
        f"{came_from(site, 'self', 'the predictions')}.",
        "Compute the loss in float32: call .float() on its arguments."
        if is_narrow(site.dtype)
        else "Standardise the features and targets, and lower the learning rate.",
    )


@rule("overflow")
def overflow(site: Site) -> Finding:
    if not site.born_here or not _exceeds(site, value := rerun(site)) or cmath.isinf(value):
        return None
    reach = max(
        largest(t) for t in site.tensors.values() if t.is_floating_point() or t.is_complex()
    )
    return (
        f"In float64, {site.name} gives {number(value)}{site.where}, which exceeds "
        f"{limit(site.dtype)}; its operands reach {number(reach)}.",
        _remedy(site),
    )


@rule("insufficient_precision")
def insufficient_precision(site: Site) -> Finding:
    value = rerun(site) if site.born_here else None
    if value is None or not cmath.isfinite(value):
        return None
    wider = "float64" if torch.finfo(site.dtype).bits >= 32 else "float32"
    return (
        f"In float64, {formula(site) if site.elementwise else site.name} gives {number(value)}"
        f"{site.where}, so a value inside the op leaves the range or the precision of "
        f"{dtype_name(site.dtype)}.",
        f"Run this op in {wider}.",
    )
