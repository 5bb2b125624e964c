"""Denominators of 0."""

from __future__ import annotations

import cmath

from nandiag.causes.formula import formula
from nandiag.causes.lineage import blame, maker
from nandiag.causes.phrases import epsilon
from nandiag.causes.registry import Family, Finding
from nandiag.causes.site import Site

rule = Family()

_QUOTIENTS = dict.fromkeys(("div", "floor_divide", "remainder", "fmod"), ("self", "other")) | {
    "addcdiv": ("tensor1", "tensor2")
}


@rule("zero_over_zero", *_QUOTIENTS)
def zero_over_zero(site: Site) -> Finding:
    top, bottom = _QUOTIENTS[site.name]
    return _by_zero(site, bottom) if site.at(top) == 0 == site.at(bottom) else None


@rule("division_by_zero", *_QUOTIENTS)
def division_by_zero(site: Site) -> Finding:
    top, bottom = _QUOTIENTS[site.name]
    return _by_zero(site, bottom) if cmath.isfinite(site.at(top)) and site.at(bottom) == 0 else None


@rule("division_by_zero", "reciprocal")
def reciprocal_of_zero(site: Site) -> Finding:
    return _by_zero(site, "self") if site.at("self") == 0 else None


@rule("division_by_zero", "rsqrt", "pow")
def negative_power_of_zero(site: Site) -> Finding:
    if site.at("self") != 0 or (site.name == "pow" and not site.at("exponent") < 0):
        return None
    remedy = f"Keep the base above 0: x.clamp(min={epsilon(site.dtype)})."
    return blame(site, "self", "the 0", f"{formula(site)}{site.where} divides by 0", remedy)


def _by_zero(site: Site, name: str) -> Finding:
    source, eps = maker(site, name), epsilon(site.dtype)
    made_by = source.name if source else None
    if name not in site.tensors or not (site[name].is_floating_point() or site[name].is_complex()):
        remedy = "Skip this term when the count is 0, or clamp the count to at least 1."
    elif made_by in ("linalg_vector_norm", "norm", "abs"):
        remedy = f"Clamp the magnitude, as F.normalize does: x / magnitude.clamp(min={eps})."
    elif made_by == "sqrt":  # An epsilon after the root would leave its slope at 0 infinite.
        remedy = f"Add an epsilon under the root, not after it: x / (s + {eps}).sqrt()."
    elif made_by == "std":
        remedy = f"Constant values have no spread: divide by (std + {eps})."
    else:
        remedy = f"Keep the denominator away from 0: x / (d + {eps})."
    return blame(site, name, "the denominator", f"{formula(site)}{site.where}", remedy)
