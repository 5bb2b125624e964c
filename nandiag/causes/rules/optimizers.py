"""Faults of the update: learning rate, epsilon, moments and clipping."""

from __future__ import annotations

import math

import torch

from nandiag.causes.lineage import ancestors
from nandiag.causes.phrases import dtype_name, epsilon, is_narrow, limit, number, operand
from nandiag.causes.registry import Family, Finding
from nandiag.causes.site import Site

rule = Family()

_ADAPTIVE = ("fused_adam", "fused_adamw", "fused_adagrad")
_FUSED = (*_ADAPTIVE, "fused_sgd")
_STEP_SIZES = {"add": "alpha", "addcdiv": "value", "mul": "other", "div": "other"}
_STEP_SIZES |= dict.fromkeys(_FUSED, "lr")
# Others, such as L-BFGS and Adafactor, also derive Python numbers from tensors.
_STEP_BY_LEARNING_RATE = (
    *("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "SparseAdam"),
    *("Adagrad", "Adadelta", "RMSprop", "Muon"),
)


@rule("nonfinite_learning_rate", *_STEP_SIZES)
def nonfinite_learning_rate(site: Site) -> Finding:
    name = _STEP_SIZES[site.name]
    weight_decay = site.name == "add" and "add_." not in site.operation.op  # It is not in place.
    if site.scene.optimizer not in _STEP_BY_LEARNING_RATE or weight_decay:
        return None
    if (name in site.tensors and name != "lr") or math.isfinite(size := site.at(name)):
        return None
    return (
        f"{site.scene.optimizer} scaled its update by {number(abs(size))}, a number that comes "
        "from the learning rate and not from the gradients.",
        "Keep the schedule within its range, above all past its last step: print "
        "scheduler.get_last_lr().",
    )


@rule("optimizer_epsilon_underflow", "addcdiv", "div")
def epsilon_underflow(site: Site) -> Finding:
    top, bottom = ("tensor1", "tensor2") if site.name == "addcdiv" else ("self", "other")
    if site.scene.optimizer is None or bottom not in site.tensors or site.at(bottom) != 0:
        return None
    added = (call.get("other") for call in ancestors(site, bottom) if call.name == "add")
    eps = next((value for value in added if isinstance(value, int | float)), None)
    if not any(call.name == "sqrt" for call in ancestors(site, bottom)):
        return None  # A norm, perhaps, but no second moment.
    if eps is None and not is_narrow(site.dtype):
        return None
    if eps is not None and torch.tensor(eps, dtype=site.dtype, device="cpu") != 0:
        return None
    return _no_epsilon(site, site.at(top), eps)


@rule("optimizer_epsilon_underflow", *_ADAPTIVE)
def fused_without_epsilon(site: Site) -> Finding:
    moment = site.at("state_sums" if site.name == "fused_adagrad" else "exp_avg_sqs")
    if site["eps"] == 0 and moment == 0 and site.at("grads") == 0:
        return _no_epsilon(site, site.numbers.get("exp_avgs", 0), 0)
    return None


def _no_epsilon(site: Site, numerator: float, eps: float | None) -> Finding:
    dtype = dtype_name(site.dtype)
    if eps is None:
        reason = f"a small eps rounds to 0 in {dtype}"
    else:
        reason = f"eps = {number(eps)} rounds to 0 in {dtype}" if eps else "eps is 0"
    wider = "Keep the weights in float32 and use autocast, or set" if is_narrow(site.dtype) else ""
    return (
        f"{site.scene.optimizer or 'The optimizer'} computes {number(numerator)} / 0{site.where}: "
        f"the second moment there is 0, and {reason}.",
        f"{wider or 'Set'} eps={epsilon(site.dtype)}.",
    )


@rule("optimizer_moment_overflow", "addcmul", "mul", "pow", *_ADAPTIVE)
def moment_overflow(site: Site) -> Finding:
    if site.scene.optimizer is None or site.kind != "inf" or not site.born_here:
        return None
    if site.name in _ADAPTIVE:
        gradient = site.at("grads") / site.numbers.get("grad_scale", 1)
        squared = gradient * gradient > torch.finfo(site.dtype).max
    elif site.name == "pow":
        gradient, squared = site.at("self"), site.at("exponent") == 2
    else:
        left, right = ("tensor1", "tensor2") if site.name == "addcmul" else ("self", "other")
        gradient, squared = site.at(left), site.at(left) == site.at(right)
    if not squared:
        return None
    wider = "Keep the weights in float32 and use autocast, or clip" if is_narrow(site.dtype) else ""
    return (
        f"The gradient{site.where} is {number(gradient)}, and its square takes "
        f"{site.scene.optimizer}'s second moment past {limit(site.dtype)}.",
        f"{wider or 'Look for an outlier in the batch, and clip'} the gradients with "
        "clip_grad_value_.",
    )


@rule("optimizer_update_overflow", "add", "sub", "addcdiv", *_FUSED)
def update_overflow(site: Site) -> Finding:
    if site.phase != "optimizer" or site.kind != "inf" or not site.born_here:
        return None
    if site.name in _FUSED:
        step = f"a gradient of {number(site.at('grads'))} at learning rate {number(site.at('lr'))}"
    elif site.name == "addcdiv":
        if site.at("tensor2") == 0:
            return None
        step = f"a step of {number(site.at('value') * site.at('tensor1') / site.at('tensor2'))}"
    elif site.scene.optimizer and site.get("alpha", 1) == 1:
        return None  # A sum into the momentum.
    else:
        step = f"a step of {number(site.get('alpha', 1))} × {operand(site.at('other'))}"
    return (
        f"From {number(site.at('self'))}{site.where}, {step} goes past {limit(site.dtype)}.",
        "Lower the learning rate, or clip the gradients.",
    )


@rule("clipping_infinite_norm", "mul")
def clipping_infinite_norm(site: Site) -> Finding:
    if not any("clip_grad" in function for function in site.scene.functions):
        return None
    if not math.isinf(gradient := site.at("self")) or site.at("other") != 0:
        return None
    return (
        f"The gradient{site.where} is {number(gradient)}, so the total norm is Inf, the clipping "
        f"factor is 0, and {number(gradient)} × 0 is NaN.",
        "Clipping cannot repair an Inf: skip the update when the norm that clip_grad_norm_ "
        "returns is not finite.",
    )


@rule("inf_over_inf", *_ADAPTIVE)
def fused_infinite_gradient(site: Site) -> Finding:
    if site.kind != "nan" or not math.isinf(gradient := site.at("grads")):
        return None
    return (
        f"The gradient{site.where} is {number(gradient)}, so the update divides an infinite "
        "moment by another.",
        "Remove the Inf where it arises.",
    )
