"""Faults of the update: learning rate, epsilon, moments and clipping."""

from __future__ import annotations

import math

import torch

from nandiag.causes.failing_op import FailingOp
from nandiag.causes.lineage import ancestors
from nandiag.causes.phrases import dtype_name, epsilon, is_narrow, limit, number, operand
from nandiag.causes.registry import Family, Finding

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
def nonfinite_learning_rate(op: FailingOp) -> Finding:
    name = _STEP_SIZES[op.name]
    weight_decay = op.name == "add" and "add_." not in op.operation.op  # It is not in place.
    if op.scene.optimizer not in _STEP_BY_LEARNING_RATE or weight_decay:
        return None
    is_step_size = name not in op.tensors or name == "lr"
    if not is_step_size or math.isfinite(size := op.at(name)):
        return None
    return (
        f"{op.scene.optimizer} scaled its update by {number(abs(size))}, a number that comes "
        "from the learning rate and not from the gradients.",
        "Keep the schedule within its range, above all past its last step: print "
        "scheduler.get_last_lr().",
    )


@rule("optimizer_epsilon_underflow", "addcdiv", "div")
def epsilon_underflow(op: FailingOp) -> Finding:
    top, bottom = ("tensor1", "tensor2") if op.name == "addcdiv" else ("self", "other")
    if op.scene.optimizer is None or bottom not in op.tensors or op.at(bottom) != 0:
        return None
    added = (call.get("other") for call in ancestors(op, bottom) if call.name == "add")
    eps = next((value for value in added if isinstance(value, int | float)), None)
    if not any(call.name == "sqrt" for call in ancestors(op, bottom)):
        return None  # A norm, perhaps, but no second moment.
    if eps is None and not is_narrow(op.dtype):
        return None
    if eps is not None and torch.tensor(eps, dtype=op.dtype, device="cpu") != 0:
        return None
    return _no_epsilon(op, op.at(top), eps)


@rule("optimizer_epsilon_underflow", *_ADAPTIVE)
def fused_without_epsilon(op: FailingOp) -> Finding:
    moment = op.at("state_sums" if op.name == "fused_adagrad" else "exp_avg_sqs")
    divides_by_zero = op["eps"] == 0 and moment == 0
    if divides_by_zero and op.at("grads") == 0:
        return _no_epsilon(op, op.numbers.get("exp_avgs", 0), 0)
    return None


def _no_epsilon(op: FailingOp, numerator: float, eps: float | None) -> Finding:
    dtype = dtype_name(op.dtype)
    if eps is None:
        reason = f"a small eps rounds to 0 in {dtype}"
    else:
        reason = f"eps = {number(eps)} rounds to 0 in {dtype}" if eps else "eps is 0"
    wider = "Keep the weights in float32 and use autocast, or set" if is_narrow(op.dtype) else ""
    return (
        f"{op.scene.optimizer or 'The optimizer'} computes {number(numerator)} / 0{op.where}: "
        f"the second moment there is 0, and {reason}.",
        f"{wider or 'Set'} eps={epsilon(op.dtype)}.",
    )


@rule("optimizer_moment_overflow", "addcmul", "mul", "pow", *_ADAPTIVE)
def moment_overflow(op: FailingOp) -> Finding:
    if op.scene.optimizer is None or not op.is_new_inf:
        return None
    if op.name in _ADAPTIVE:
        gradient = op.at("grads") / op.numbers.get("grad_scale", 1)
        squared = gradient * gradient > torch.finfo(op.dtype).max
    elif op.name == "pow":
        gradient, squared = op.at("self"), op.at("exponent") == 2
    else:
        left, right = ("tensor1", "tensor2") if op.name == "addcmul" else ("self", "other")
        gradient, squared = op.at(left), op.at(left) == op.at(right)
    if not squared:
        return None
    wider = "Keep the weights in float32 and use autocast, or clip" if is_narrow(op.dtype) else ""
    return (
        f"The gradient{op.where} is {number(gradient)}, and its square takes "
        f"{op.scene.optimizer}'s second moment past {limit(op.dtype)}.",
        f"{wider or 'Look for an outlier in the batch, and clip'} the gradients with "
        "clip_grad_value_.",
    )


@rule("optimizer_update_overflow", "add", "sub", "addcdiv", *_FUSED)
def update_overflow(op: FailingOp) -> Finding:
    if op.phase != "optimizer" or not op.is_new_inf:
        return None
    if op.name in _FUSED:
        step = f"a gradient of {number(op.at('grads'))} at learning rate {number(op.at('lr'))}"
    elif op.name == "addcdiv":
        if op.at("tensor2") == 0:
            return None
        step = f"a step of {number(op.at('value') * op.at('tensor1') / op.at('tensor2'))}"
    elif op.scene.optimizer and op.get("alpha", 1) == 1:
        return None  # A sum into the momentum.
    else:
        step = f"a step of {number(op.get('alpha', 1))} × {operand(op.at('other'))}"
    return (
        f"From {number(op.at('self'))}{op.where}, {step} goes past {limit(op.dtype)}.",
        "Lower the learning rate, or clip the gradients.",
    )


@rule("clipping_infinite_norm", "mul")
def clipping_infinite_norm(op: FailingOp) -> Finding:
    if not any("clip_grad" in function for function in op.scene.functions):
        return None
    if not math.isinf(gradient := op.at("self")) or op.at("other") != 0:
        return None
    return (
        f"The gradient{op.where} is {number(gradient)}, so the total norm is Inf, the clipping "
        f"factor is 0, and {number(gradient)} × 0 is NaN.",
        "Clipping cannot repair an Inf: skip the update when the norm that clip_grad_norm_ "
        "returns is not finite.",
    )


@rule("inf_over_inf", *_ADAPTIVE)
def fused_infinite_gradient(op: FailingOp) -> Finding:
    if op.kind != "nan" or not math.isinf(gradient := op.at("grads")):
        return None
    return (
        f"The gradient{op.where} is {number(gradient)}, so the update divides an infinite "
        "moment by another.",
        "Remove the Inf where it arises.",
    )
