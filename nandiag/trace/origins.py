"""Describe an origin from the op's real operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from nandiag import causes
from nandiag.compat import schemas
from nandiag.compat.tensors import unobserved
from nandiag.tape.operators import OpTraits
from nandiag.tensors import stats
from nandiag.tensors.stats import bad_elements, first_true
from nandiag.trace.record import LiveOrigin


def describe_on_the_spot(
    origin: LiveOrigin,
    traits: OpTraits,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    outputs: list[Tensor],
) -> None:
    site = origin.site
    with unobserved():
        index = next(i for i, output in enumerate(outputs) if stats.kind_of(output) == origin.kind)
        arguments = schemas.by_name(traits.op, args, kwargs)
        operation = causes.Operation(
            traits.name, arguments, tuple(outputs), site.phase, site.grad_fn
        )
        element = first_true(bad_elements(outputs[index], origin.kind))
        scene = causes.Scene(operation, index, element, origin.kind, optimizer=site.optimizer)
        origin.details.update(causes.describe(scene))
