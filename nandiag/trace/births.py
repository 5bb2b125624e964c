"""Describe a birth from the op's real operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from nandiag import causes
from nandiag.compat import schemas
from nandiag.compat.tensors import unobserved
from nandiag.tape.operators import OpTraits
from nandiag.tape.provenance import Origin
from nandiag.tensors import stats
from nandiag.tensors.stats import bad_elements, first_true


def describe_on_the_spot(
    birth: Origin,
    traits: OpTraits,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    outputs: list[Tensor],
) -> None:
    site = birth.site
    with unobserved():
        index = next(i for i, output in enumerate(outputs) if stats.kind_of(output) == birth.kind)
        arguments = schemas.by_name(traits.op, args, kwargs)
        operation = causes.Operation(
            traits.name, arguments, tuple(outputs), site.phase, site.grad_fn
        )
        element = first_true(bad_elements(outputs[index], birth.kind))
        scene = causes.Scene(operation, index, element, birth.kind, optimizer=site.optimizer)
        birth.details = causes.describe(scene)
