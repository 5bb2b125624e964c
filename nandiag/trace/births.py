"""Describe a birth from the op's real operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nandiag import causes
from nandiag.diagnosis import Kind
from nandiag.internals import schemas
from nandiag.internals.tensors import unobserved
from nandiag.observe import probe
from nandiag.trace.chains import Birth
from nandiag.trace.ops import Facts


def bad_elements(tensor: Tensor, kind: Kind | None = None) -> Tensor:
    values = tensor if tensor.is_complex() else probe.real(tensor)
    return values.isnan() if kind == "nan" else ~values.isfinite()


def first_true(mask: Tensor) -> tuple[int, ...]:
    flat = int(mask.reshape(-1).to(torch.uint8).argmax())
    index = []
    for count in reversed(mask.shape):
        flat, rest = divmod(flat, count)
        index.append(rest)
    return tuple(reversed(index))


def describe_on_the_spot(
    birth: Birth, facts: Facts, args: Sequence[Any], kwargs: dict[str, Any], outputs: list[Tensor]
) -> None:
    site = birth.site
    with unobserved():
        index = next(i for i, output in enumerate(outputs) if probe.kind_of(output) == birth.kind)
        arguments = schemas.by_name(facts.op, args, kwargs)
        operation = causes.Operation(
            facts.name, arguments, tuple(outputs), site.phase, site.grad_fn
        )
        element = first_true(bad_elements(outputs[index], birth.kind))
        scene = causes.Scene(operation, index, element, birth.kind, optimizer=site.optimizer)
        birth.details = causes.describe(scene)
