"""Running the offending op again on copies in float64, to test a claim about it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nandiag.causes.site import Site

_MOST_ELEMENTS = 1 << 26  # Half a gigabyte in float64.


def rerun(site: Site, *, without_inf: bool = False) -> Any:
    """The element's value in float64; None if the op cannot be run that way.

    With `without_inf`, each infinite operand value is replaced by 1 first.
    """
    try:
        return (_one_element if site.elementwise else _whole_op)(site, without_inf)
    except Exception:
        return None


def _one_element(site: Site, without_inf: bool) -> Any:
    arguments = dict(site.arguments)
    for name, tensor in site.tensors.items():
        arguments[name] = torch.tensor(site.at(name), dtype=tensor.dtype, device="cpu")
    return getattr(torch.ops.aten, site.name)(**_widened(arguments, without_inf)).item()


def _whole_op(site: Site, without_inf: bool) -> Any:
    namespace, name, overload = site.operation.op.split(".")
    op = getattr(getattr(torch.ops.aten, name), overload)
    random = torch.Tag.nondeterministic_seeded in op.tags and site.get("dropout_p") != 0
    if namespace != "aten" or random or sum(map(torch.numel, site.all_tensors())) > _MOST_ELEMENTS:
        return None
    result = op(**_widened(site.operation.arguments, without_inf))
    items = result if isinstance(result, list | tuple) else [result]
    made = [item for item in items if isinstance(item, Tensor)]
    # The arguments that it wrote come first in `outputs`, so count from the end.
    output = made[site.scene.output_index - len(site.operation.outputs)]
    return output[site.element].item() if output.shape == site.shape else None


def _widened(value: Any, without_inf: bool) -> Any:
    if isinstance(value, dict):
        return {name: _widened(item, without_inf) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_widened(item, without_inf) for item in value]
    if isinstance(value, torch.dtype):
        if value.is_complex:
            return torch.complex128
        return torch.float64 if value.is_floating_point else value
    if not isinstance(value, Tensor):
        return value
    value = value.cpu() if value.is_mps else value  # MPS has no float64.
    copy = value.detach().to(_widened(value.dtype, without_inf), copy=True)
    return copy.masked_fill_(copy.isinf(), 1) if without_inf else copy
