"""Why a value became non-finite, and what to try."""

from __future__ import annotations

import logging
from dataclasses import asdict, replace
from typing import Any

import torch

from nandiag.causes import operands
from nandiag.causes.events import (
    CUSTOM_KERNEL,
    GRAPH_REPLAY,
    explain_arrival,
    explained,
    far_from_mask,
)
from nandiag.causes.failing_op import FailingOp
from nandiag.causes.rules import RULES
from nandiag.causes.scene import Explanation, Operation, Scene
from nandiag.causes.summary import summarise
from nandiag.debugging import swallowing

__all__ = [
    "CUSTOM_KERNEL",
    "GRAPH_REPLAY",
    "Explanation",
    "Operation",
    "Scene",
    "describe",
    "explain_arrival",
    "explained",
    "far_from_mask",
    "summarise",
]

log = logging.getLogger(__name__)

_COLLAPSE = (
    "GradScaler skipped every update until its scale fell below 1: no loss scale cures this."
)


def describe(scene: Scene) -> dict[str, Any]:
    """The fields of the scene's `Event` that come from its values. This never raises."""
    fields: dict[str, Any] = {"element": tuple(scene.element)}
    explanation = Explanation("unknown")
    with swallowing(log, "describing the op", expected=False), torch.no_grad():
        op = FailingOp(scene)
        explanation = _explain(op)
        fields["output"] = operands.output(op)
        fields["inputs"] = tuple(operands.inputs(op))
    return fields | asdict(_with_collapse(explanation) if scene.scale_collapsed else explanation)


def _explain(op: FailingOp) -> Explanation:
    for rule in RULES:
        # A rule that raises has not verified its claim. The culprit must not be lost over that.
        with swallowing(log, f"the rule for {rule.cause}", expected=False):
            if explanation := rule.apply(op):
                log.debug("%s: the rule for %s holds", op.name, rule.cause)
                return explanation
    return Explanation("unknown")


def _with_collapse(explanation: Explanation) -> Explanation:
    if explanation.why:
        return replace(explanation, why=f"{explanation.why} {_COLLAPSE}")
    remedy = "Fix or replace the op that makes the gradients non-finite; leave the scaler as it is."
    return Explanation("loss_scale_collapse", _COLLAPSE, remedy)
