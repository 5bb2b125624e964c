"""Keras on its torch back end, which names layers and weights in its own way."""

from __future__ import annotations

import itertools
import sys
from typing import Any

from torch import nn

from nandiag.tensors.containers import tensors_in


def is_layer(module: nn.Module) -> bool:
    layer = getattr(sys.modules.get("keras.layers"), "Layer", None)
    return layer is not None and isinstance(module, layer)


def named_children(layer: nn.Module) -> list[tuple[str, nn.Module]]:
    """Its inner layers by their own names. Most are in lists that torch can't see."""
    inner = [*vars(layer).get("_layers", ()), *layer.children()]
    return [(str(child.name) if is_layer(child) else "", child) for child in inner]


def is_whole_path(weight_name: str) -> bool:
    """Whether the name says the layer too, as `net/dense/bias` does."""
    return "/" in weight_name and "keras" in sys.modules


def only_infers_shapes(output: Any) -> bool:
    """Whether this came from a call on the meta device, by which Keras builds a model."""
    return any(tensor.is_meta for tensor in itertools.islice(tensors_in(output), 1))
