"""Softmax and fused attention over rows that hold no finite maximum."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from nandiag.causes.failing_op import FailingOp
from nandiag.causes.lineage import came_from
from nandiag.causes.phrases import index, limit, mask_value, number
from nandiag.causes.registry import Family, Finding
from nandiag.words import count

rule = Family()

_SOFTMAX = ("softmax", "log_softmax", "safe_softmax")
_LAYERS = ("native_multi_head_attention", "transformer_encoder_layer_fwd")
_KEY_PADDING = 1  # The `mask_type` of a mask with one row per sample.


def _keep_one(op: FailingOp) -> str:
    return (
        "Leave one position of every row unmasked, or mask with "
        f"{mask_value(op.dtype)} instead of -inf."
    )


def _is_fused_forward(op: FailingOp) -> bool:
    return "scaled_dot_product" in op.name and "backward" not in op.name


def _hidden(mask: Tensor) -> Tensor:
    return mask if mask.dtype == torch.bool else mask == -math.inf


@rule("softmax_fully_masked", *_SOFTMAX)
def softmax_fully_masked(op: FailingOp) -> Finding:
    if op.lane.max() != -math.inf:
        return None
    return (
        f"Row {index(op.lane_index())} of the softmax is all -Inf: each of its "
        f"{count(op.lane.numel(), 'position')} is masked, which leaves 0 / 0"
        f"{came_from(op, 'self', 'the scores')}.",
        _keep_one(op),
    )


@rule("softmax_fully_masked", *_LAYERS)
def fast_path_fully_masked(op: FailingOp) -> Finding:
    if op.get("mask") is None:
        return None
    sample, rows = op.element[0], _hidden(op["mask"]).all(-1)
    if op.get("mask_type") == _KEY_PADDING:
        if not rows[sample]:
            return None
        blind = f"Every key of sample {sample}"
    else:
        rows = rows[sample].any(0) if rows.ndim == 3 else rows
        if not rows.any():
            return None
        blind = f"For query {int(rows.nonzero()[0, -1])} of sample {sample}, every key"
    return (
        f"{blind} is masked, so its softmax is 0 / 0.",
        "Leave one key of every query unmasked.",
    )


@rule("softmax_over_inf", *_SOFTMAX)
def softmax_over_inf(op: FailingOp) -> Finding:
    if op.lane.max() != math.inf:
        return None
    return (
        f"Row {index(op.lane_index())} of the softmax holds Inf, so subtracting its maximum "
        f"computes Inf - Inf{came_from(op, 'self', 'the scores')}.",
        "Remove the Inf where it arises; if it is a mask, its sign should be negative.",
    )


@rule("softmax_fully_masked")
def fused_fully_masked(op: FailingOp) -> Finding:
    mask = op.get("attn_mask", op.get("attn_bias"))
    if not _is_fused_forward(op) or mask is None:
        return None
    # Unlike in the layers, True means visible here.
    row = mask.expand(*op["query"].shape[:-1], -1)[op.element[: op["query"].ndim - 1]]
    if row.any() if row.dtype == torch.bool else row.max() != -math.inf:
        return None
    return (
        f"Every key of the query at {index(op.element[:-1])} is masked, so its softmax is 0 / 0.",
        _keep_one(op),
    )


@rule("attention_overflow")
def fused_scores_overflow(op: FailingOp) -> Finding:
    if not _is_fused_forward(op):
        return None
    query, key = op["query"], op["key"]
    *batch, row = op.element[: query.ndim - 1]
    # With grouped queries, several heads share one head's keys.
    keys = key[tuple(i * k // q for i, k, q in zip(batch, key.shape, query.shape))]
    score = float((keys.cpu().double() @ query[(*batch, row)].cpu().double()).abs().max())
    summed_in = torch.promote_types(query.dtype, torch.float32)
    if not torch.finfo(summed_in).max < score < math.inf:
        return None
    return (
        f"A score of the query at {index((*batch, row))} reaches {number(score)}, which exceeds "
        f"{limit(summed_in)}.",
        "Normalise the queries and keys, or lower the learning rate if they have been growing.",
    )
