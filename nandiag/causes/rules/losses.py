"""Losses whose labels leave nothing to compute, or ask for the impossible."""

from __future__ import annotations

import math

import torch

from nandiag.causes.failing_op import FailingOp, OpArguments
from nandiag.causes.formula import formula
from nandiag.causes.lineage import maker, mask_behind, on_line
from nandiag.causes.phrases import index
from nandiag.causes.registry import Family, Finding
from nandiag.words import count

rule = Family()

_NLL = ("nll_loss_forward", "nll_loss2d_forward", "nll_loss", "nll_loss_nd", "cross_entropy_loss")
_CTC = ("ctc_loss", "cudnn_ctc_loss", "miopen_ctc_loss", "ctc_loss_backward")
_MEAN = 1  # ATen's code for reduction="mean".
_NEEDS_LABELS = (
    'Drop samples without labels, or divide the loss with reduction="sum" by the number of '
    "labels clamped to at least 1."
)


def _all_ignored(loss: OpArguments) -> str | None:
    target, ignored = loss["target"], loss["ignore_index"]
    if not target.numel() or not (target == ignored).all():
        return None
    return f"Every label ({target.numel():,} in all) is the ignore_index {ignored}"


@rule("all_labels_ignored", *_NLL)
def mean_over_ignored_labels(op: FailingOp) -> Finding:
    if op["reduction"] != _MEAN or not (ignored := _all_ignored(op)):
        return None
    return f"{ignored}, so the mean loss is 0 / 0.", _NEEDS_LABELS


@rule("all_labels_ignored", "div")
def sum_over_ignored_labels(op: FailingOp) -> Finding:
    loss = maker(op, "self")
    if not loss or loss.name not in _NLL or op.at("other") != 0:
        return None
    if not (ignored := _all_ignored(loss)):
        return None
    return (
        f"{ignored}, so the summed loss is divided by a count of 0: {formula(op)}.",
        _NEEDS_LABELS,
    )


@rule("zero_class_weights", *_NLL)
def zero_class_weights(op: FailingOp) -> Finding:
    if op["reduction"] != _MEAN or op.get("weight") is None:
        return None
    labels = op["target"][op["target"] != op["ignore_index"]].unique()
    if not len(labels) or op["weight"][labels].sum() != 0:
        return None
    return (
        f"The weights of the batch's classes {index(labels[:8].tolist())} sum to 0, so the "
        "weighted mean is 0 / 0.",
        "Give every class a weight above 0.",
    )


@rule("masked_target", *_NLL)
def masked_target(op: FailingOp) -> Finding:
    target, scores = op["target"], op["self"]
    kept = target != op["ignore_index"]
    axis = min(1, scores.ndim - 1)
    chosen = scores.gather(axis, (target * kept).long().unsqueeze(axis)).squeeze(axis)
    impossible = ((chosen == -math.inf) & kept).nonzero()
    if op.kind != "inf" or not len(impossible):
        return None
    place = op.element or tuple(impossible[0].tolist())
    mask = mask_behind(op, "self")
    return (
        f"The label{f' at {index(place)}' if place else ''} is class {int(target[place])}, whose "
        f"log-probability is -Inf{f': the mask{on_line(mask)} rules it out' if mask else ''}.",
        "Keep the label's class out of the mask, or set that label to the ignore_index.",
    )


@rule("ctc_impossible_target", *_CTC)
def ctc_impossible_target(op: FailingOp) -> Finding:
    frames, lengths = (
        torch.as_tensor(op[name]).reshape(-1).tolist()
        for name in ("input_lengths", "target_lengths")
    )
    targets, backward = op["targets"], op.name == "ctc_loss_backward"
    # The loss and its gradient name the sample. The forward's table is full of harmless -Inf.
    named = op.element[1:2] if backward else op.element if len(op.element) == 1 else ()
    for sample in named or range(len(frames)):
        row = targets[sample] if targets.ndim == 2 else targets[sum(lengths[:sample]) :]
        symbols = row[: lengths[sample]]
        # A blank has to separate equal neighbours.
        needed = len(symbols) + int((symbols[1:] == symbols[:-1]).sum())
        if needed > frames[sample]:
            return (
                f"Sample {sample} has {count(frames[sample], 'frame')}, but its target of "
                f"{count(len(symbols), 'symbol')} needs {needed}: no alignment exists, so its "
                f"{'gradient is NaN' if backward else 'loss is Inf'}.",
                "Drop samples that are too short after subsampling, or pass zero_infinity=True.",
            )
    return None
