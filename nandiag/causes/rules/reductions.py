"""Statistics of too few values."""

from __future__ import annotations

from nandiag.causes.failing_op import FailingOp
from nandiag.causes.lineage import came_from, maker
from nandiag.causes.phrases import number
from nandiag.causes.registry import Family, Finding
from nandiag.causes.summary import is_finite
from nandiag.words import count

rule = Family()

_SPREADS = ("std", "var", "std_mean", "var_mean")
_MEAN_LOSSES = (
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "kl_div"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "multi_margin_loss"),
    *("nll_loss_forward", "nll_loss2d_forward", "cross_entropy_loss"),
)


@rule("empty_reduction", "mean", "nanmean", "median", "nanmedian", *_SPREADS, *_MEAN_LOSSES)
def empty_reduction(op: FailingOp) -> Finding:
    if op.first.numel():
        return None
    name = "mean loss" if op.name in _MEAN_LOSSES else op.name
    return (
        f"The {name} of an empty tensor, of shape {list(op.first.shape)}, is "
        f"{'undefined' if 'median' in name else '0 / 0'}{came_from(op, 'self', 'the tensor')}.",
        "Skip this term when the selection is empty (x.numel() == 0).",
    )


@rule("empty_reduction", "div")
def nanmean_of_nothing(op: FailingOp) -> Finding:
    total = maker(op, "self")
    if not (total and total.name == "nansum" and op.at("self") == op.at("other") == 0):
        return None
    if total.first.numel() and is_finite(total.first):
        return None
    return (
        f"The nanmean{op.where} has no value left once it skips the NaNs, so it is 0 / 0.",
        "Skip this term when every value is missing.",
    )


@rule("variance_of_one_element", *_SPREADS)
def variance_of_one_element(op: FailingOp) -> Finding:
    size = op.lane.numel()
    correction = op.get("correction", int(op.get("unbiased", True)))
    if size > correction:
        return None
    name = "standard deviation" if op.name.startswith("std") else "variance"
    return (
        f"The {name} of {'one element' if size == 1 else count(size, 'element')} divides by "
        f"n - {number(correction)} = {number(size - correction)}"
        f"{came_from(op, 'self', 'the input')}.",
        "Pass correction=0, or avoid groups of one, such as a last batch (drop_last=True).",
    )
