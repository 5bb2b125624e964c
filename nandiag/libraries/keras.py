"""Keras on its torch back end, which names layers and weights in its own way."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable
from typing import Any

from torch import nn

from nandiag.compat import names
from nandiag.tensors.containers import tensors_in


def _is_layer(module: nn.Module) -> bool:
    layer = getattr(sys.modules.get("keras.layers"), "Layer", None)
    return layer is not None and isinstance(module, layer)


def named_children(module: nn.Module) -> Iterable[tuple[str, nn.Module]]:
    """Its inner modules. Keras has its own names, and keeps most in lists that torch can't see."""
    if not _is_layer(module):
        return names.children(module)
    inner = [*vars(module).get("_layers", ()), *module.children()]
    return [(str(child.name) if _is_layer(child) else "", child) for child in inner]


def is_whole_path(weight_name: str) -> bool:
    """Whether the name says the layer too, as `net/dense/bias` does."""
    return "/" in weight_name and "keras" in sys.modules


def only_infers_shapes(output: Any) -> bool:
    """Whether this came from a call on the meta device, by which Keras builds a model."""
    return any(tensor.is_meta for tensor in itertools.islice(tensors_in(output), 1))
