"""What becomes of an Inf that an op is given."""

from __future__ import annotations

import cmath
import math

import torch

from nandiag.causes.formula import formula
from nandiag.causes.lineage import came_from, mask_behind, on_line
from nandiag.causes.phrases import mask_value, number
from nandiag.causes.products import FACTORS, bias, row_and_column
from nandiag.causes.registry import Family, Finding
from nandiag.causes.rerun import rerun
from nandiag.causes.site import Site
from nandiag.causes.summary import summarise
from nandiag.tally import pieces
from nandiag.words import count

rule = Family()


def _finding(site: Site, name: str, why: str) -> Finding:
    """Say where the Inf in an argument came from, and how to do without it."""
    finite = mask_value(site.dtype)
    if name not in site.tensors:
        return (
            f"{why}; the Inf is a Python number.",
            f"Apply a mask with masked_fill, or use a finite number such as {finite}.",
        )
    if mask := mask_behind(site, name):
        return (
            f"{why}; an infinite constant was filled in{on_line(mask)}.",
            f"Fill with a finite number such as {finite}, or leave the masked elements out.",
        )
    mask_hint = f"; if it is a mask, use {finite} instead" if site.phase == "forward" else ""
    return (
        f"{why}{came_from(site, name, 'the Inf')}.",
        f"Remove the Inf where it arises{mask_hint}.",
    )


def _infinite(site: Site) -> str | None:
    """The first argument with an Inf that can have reached the element."""
    if site.elementwise:
        return next((name for name, v in site.numbers.items() if cmath.isinf(v)), None)
    return next((name for name, t in site.tensors.items() if summarise("", t).inf), None)


@rule("zero_times_inf", "mul", "addcmul", "add", "sub")
def zero_times_inf(site: Site) -> Finding:
    factors = {"mul": ("self", "other"), "addcmul": ("tensor1", "tensor2")}
    pair = factors.get(site.name, ("alpha", "other"))
    for zero, other in (pair, pair[::-1]):
        if zero in site.arguments and site.at(zero) == 0 and cmath.isinf(site.at(other)):
            return _finding(site, other, f"{formula(site)}{site.where} is NaN")
    return None


@rule("zero_times_inf", *FACTORS)
def zero_times_inf_in_product(site: Site) -> Finding:
    row, column = row_and_column(site)
    for name, infinite, zero in zip(FACTORS[site.name], (row, column), (column, row)):
        terms = (infinite.isinf() & (zero == 0)).nonzero()
        if len(terms):
            k = int(terms[0])
            why = f"Term {k} of the dot product{site.where} is 0 × {number(float(infinite[k]))}"
            return _finding(site, name, why)
    return None


@rule("inf_minus_inf", "add", "sub", "rsub", "addcmul")
def inf_minus_inf(site: Site) -> Finding:
    name = _infinite(site)
    if site.kind != "nan" or name is None or any(map(cmath.isnan, site.numbers.values())):
        return None
    return _finding(site, name, f"{formula(site)}{site.where} subtracts one Inf from another")


@rule("inf_minus_inf", "sum", "mean", "nansum", "cumsum")
def sum_of_opposite_infinities(site: Site) -> Finding:
    above, below = (
        sum(int((piece == infinity).sum()) for piece in pieces(site.lane))
        for infinity in (math.inf, -math.inf)
    )
    if site.kind != "nan" or not (above and below):
        return None
    why = f"The {site.name}{site.where} adds up {above:,} Inf and {below:,} -Inf"
    return _finding(site, "self", why)


@rule("inf_minus_inf", *FACTORS)
def product_of_opposite_infinities(site: Site) -> Finding:
    row, column = row_and_column(site)
    terms = torch.cat([row * column, row.new_tensor([bias(site)])])
    above, below = int((terms == math.inf).sum()), int((terms == -math.inf).sum())
    if site.kind != "nan" or not (above and below):
        return None
    why = f"The dot product{site.where} adds up {above:,} Inf and {below:,} -Inf"
    return _finding(site, FACTORS[site.name][0 if row.isinf().any() else 1], why)


@rule("inf_minus_inf", "var", "std", "var_mean", "std_mean")
def spread_of_inf(site: Site) -> Finding:
    if site.kind != "nan" or not (infinite := summarise("", site.lane).inf):
        return None
    why = (
        f"The {site.name}{site.where} takes in {count(infinite, 'infinite value')}, so "
        "subtracting the mean computes Inf - Inf"
    )
    return _finding(site, "self", why)


@rule("inf_over_inf", "div", "addcdiv")
def inf_over_inf(site: Site) -> Finding:
    top, bottom = ("self", "other") if site.name == "div" else ("tensor1", "tensor2")
    if not (cmath.isinf(site.at(top)) and cmath.isinf(site.at(bottom))):
        return None
    return _finding(site, top, f"{formula(site)}{site.where} is NaN")


@rule("nan_from_inf")
def nan_from_inf(site: Site) -> Finding:
    if site.kind != "nan" or (name := _infinite(site)) is None:
        return None
    value = rerun(site, without_inf=True)
    if value is None or not cmath.isfinite(value):
        return None
    if site.elementwise:
        return _finding(site, name, f"{formula(site)}{site.where} has no value")
    held = count(summarise("", site[name]).inf, "infinite value")
    return _finding(site, name, f"{site.name} turns the {held} in {name} into NaN{site.where}")


@rule("infinite_operand")
def infinite_operand(site: Site) -> Finding:
    if site.kind != "inf" or (name := _infinite(site)) is None:
        return None
    if site.elementwise:
        return _finding(site, name, f"{formula(site)}{site.where} passes on the Inf it was given")
    value = rerun(site, without_inf=True)
    if value is not None and not abs(value) <= torch.finfo(site.dtype).max:
        return None  # It would be infinite anyway.
    held = count(summarise("", site[name]).inf, "infinite value")
    return _finding(site, name, f"{site.name} was given {held} in {name}, and passes Inf on")
