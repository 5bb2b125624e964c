"""Batch, layer, group, RMS and weight normalisation."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from nandiag.causes.failing_op import FailingOp
from nandiag.causes.lineage import came_from
from nandiag.causes.phrases import index, is_narrow, limit, number
from nandiag.causes.registry import Family, Finding
from nandiag.causes.summary import is_finite, largest, summarise, total
from nandiag.words import count

rule = Family()

_BATCH = (
    *("batch_norm", "native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"),
    *("native_batch_norm_legit", "native_batch_norm_legit_no_training", "batch_norm_with_update"),
)
_LAYER = ("layer_norm", "native_layer_norm", "rms_norm", "fused_rms_norm")
_ALL = (*_BATCH, *_LAYER, "group_norm", "native_group_norm")


def _group(op: FailingOp) -> tuple[str, Tensor]:
    """The values that share their statistics with the element, and what to call them."""
    values, element = op["input"], op.element
    whole = op.shape == values.shape  # If not, the output is one of the statistics.
    if op.name in _BATCH:
        channel = element[1 if whole else 0]
        return f"channel {channel}", values[:, channel]
    if op.name in _LAYER:
        row = element[: values.ndim - len(op["normalized_shape"])]
        return (f"row {index(row)}" if row else "the input"), values[row]
    width = values.shape[1] // op.get("group", op.get("num_groups"))
    group = element[1] // width if whole else element[1]
    channels = values[element[0]].narrow(0, group * width, width)
    return f"group {group} of sample {element[0]}", channels


def _uses_running_statistics(op: FailingOp) -> bool:
    return op.name in _BATCH and not op.get("training", "no_training" not in op.name)


def _eps(op: FailingOp) -> float | None:
    eps: float | None = op.get("eps", op.get("epsilon"))
    return eps


@rule("negative_running_variance", *_BATCH)
def negative_running_variance(op: FailingOp) -> Finding:
    if not _uses_running_statistics(op):
        return None
    variance = op["running_var"][op.element[1]].item()
    if not variance < 0 or variance + _eps(op) > 0:
        return None
    return (
        f"The running variance of channel {op.element[1]} is {number(variance)}, and evaluation "
        "takes its square root.",
        "Find out what wrote it; then call reset_running_stats() and estimate them again.",
    )


@rule("normalisation_over_inf", *_ALL)
def normalisation_over_inf(op: FailingOp) -> Finding:
    name, values = _group(op)
    infinite = summarise("", values).inf
    if _uses_running_statistics(op) or not infinite:
        return None
    result = "dividing by its RMS computes Inf / Inf" if "rms" in op.name else ""
    return (
        f"{name.capitalize()} holds {count(infinite, 'infinite value')}, so "
        f"{result or 'subtracting its mean computes Inf - Inf'}"
        f"{came_from(op, 'input', 'the input')}.",
        "Remove the Inf where it arises; apply masks after the normalisation.",
    )


@rule("normalisation_zero_variance", *_ALL)
def zero_variance(op: FailingOp) -> Finding:
    if _eps(op) != 0:
        return None
    name, values = _group(op)
    if _uses_running_statistics(op):
        flat = op["running_var"][op.element[1]] == 0
    else:
        flat = not values.any() if "rms" in op.name else values.min() == values.max()
    if not flat:
        return None
    return f"The variance of {name} is 0 and so is eps, which leaves 0 / 0.", "Set eps=1e-5."


@rule("normalisation_overflow", *_ALL)
def variance_overflow(op: FailingOp) -> Finding:
    name, values = _group(op)
    if _uses_running_statistics(op) or not is_finite(values):
        return None
    # Kernels sum in float32 at least, but a running statistic is stored in its own dtype.
    dtype = op.dtype
    if op.shape == op["input"].shape:
        dtype = torch.promote_types(dtype, torch.float32)
    size, squares = values.numel(), total(values, 2)
    variance = squares / size - (0 if "rms" in op.name else math.pow(total(values) / size, 2))
    if variance > torch.finfo(dtype).max:
        amount = f"their variance, {number(variance)},"
    elif squares > torch.finfo(dtype).max and not is_narrow(dtype):
        amount = f"the sum of their squares, {number(squares)},"
    else:
        return None
    return (
        f"The values of {name} reach {number(largest(values))}, and {amount} exceeds "
        f"{limit(dtype)}{came_from(op, 'input', 'the input')}.",
        "Keep the normalisation layer in float32."
        if is_narrow(dtype)
        else "Scale the inputs down, or lower the learning rate if they have been growing.",
    )


@rule("weight_norm_of_zero", "weight_norm_interface", "weight_norm")
def weight_norm_of_zero(op: FailingOp) -> Finding:
    position = op.element[op["dim"]]
    if op["v"].select(op["dim"], position).any():
        return None
    return (
        f"Slice {position} of the weight is all 0, and weight normalisation divides it by its "
        "norm: 0 / 0.",
        "Initialise the direction with non-zero values; to start at 0, zero the magnitude g.",
    )
