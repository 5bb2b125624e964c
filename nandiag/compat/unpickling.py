"""The private torch names that `torch.save` writes into a file, and what each stands for.

`weights_only=True` refuses a whole file over one Namespace, and torch's own rebuilders believe
the sizes that a file declares. So we rebuild tensors ourselves, and have to know these names.
`tests/saved/test_open.py` compares the result with `torch.load`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

_STORAGE_DTYPES = {
    "UntypedStorage": "uint8",
    "ByteStorage": "uint8",
    "CharStorage": "int8",
    "ShortStorage": "int16",
    "IntStorage": "int32",
    "LongStorage": "int64",
    "BoolStorage": "bool",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
    "ComplexFloatStorage": "complex64",
    "ComplexDoubleStorage": "complex128",
    # The quantizer's parameters come separately, so these are plain integers until then.
    "QUInt8Storage": "uint8",
    "QInt8Storage": "int8",
    "QInt32Storage": "int32",
    "QUInt4x2Storage": "uint8",
    "QUInt2x4Storage": "uint8",
}
# `expand` makes elements that take no room in the file, but would take time and memory later.
_MAX_REPEATED_ELEMENTS = 2**30


def torch_constant(name: str) -> object | None:
    """A dtype or the like, by its name in `torch`. A storage class stands for its dtype."""
    value = vars(torch).get(_STORAGE_DTYPES.get(name, name.removeprefix("torch.")))
    kinds = (torch.dtype, torch.layout, torch.qscheme, torch.memory_format)
    return value if isinstance(value, kinds) else None


class TensorBuilders:
    """Replaces torch's rebuild functions for one file. A storage arrives as a flat tensor."""

    def __init__(self) -> None:
        self._repeated = 0

    def by_name(self) -> dict[str, Callable[..., Any]]:
        return {
            "torch._utils._rebuild_tensor": self._view,
            "torch._utils._rebuild_tensor_v2": self._tensor,
            "torch._utils._rebuild_tensor_v3": self._untyped,
            "torch._utils._rebuild_qtensor": self._quantized,
            "torch._utils._rebuild_sparse_tensor": _sparse,
            "torch._utils._rebuild_meta_tensor_no_storage": _meta,
            "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda data, *_: data,
            "torch._utils._rebuild_parameter": _parameter,
            "torch._utils._rebuild_parameter_with_state": _parameter,
            "torch._tensor._rebuild_from_type_v2": _subclass,
            "torch.serialization._get_layout": torch_constant,
            "torch.Size": torch.Size,
            "torch.device": torch.device,
        }

    def _view(self, flat: torch.Tensor, offset: int, size: Any, stride: Any) -> torch.Tensor:
        last = offset + sum((length - 1) * step for length, step in zip(size, stride))
        if all(size) and last >= flat.numel():
            raise ValueError("a tensor reaches beyond its data")
        tensor = flat.as_strided(size, stride, offset).detach()
        self._repeated += max(0, tensor.numel() - flat.numel())
        if self._repeated > _MAX_REPEATED_ELEMENTS:
            raise ValueError(f"it declares {self._repeated:,} more elements than it stores")
        return tensor

    def _tensor(self, *args: Any) -> torch.Tensor:
        flat, offset, size, stride, requires_grad, _hooks, *rest = args
        tensor = self._view(flat, offset, size, stride)
        lazy = (rest[0] if rest else None) or {}
        if lazy.get("conj"):
            tensor = tensor.conj()
        if lazy.get("neg"):
            tensor = torch._neg_view(tensor)
        return tensor.detach().requires_grad_(requires_grad)

    def _untyped(self, flat: torch.Tensor, *args: Any) -> torch.Tensor:
        return self._tensor(flat.view(args[5]), *args[:5], *args[6:])

    def _quantized(self, *args: Any) -> Any:
        flat, offset, size, stride, (scheme, *quantizer), *_ = args
        try:
            integers = self._view(flat, offset, size, stride)
        except ValueError:
            return flat  # Several values are packed in a byte. None of them can be NaN.
        if scheme == torch.per_tensor_affine:
            return torch._make_per_tensor_quantized_tensor(integers, *quantizer)
        return torch._make_per_channel_quantized_tensor(integers, *quantizer)


def _sparse(layout: torch.layout, data: Any) -> torch.Tensor:
    if layout == torch.sparse_coo:
        coalesced = data[3] if len(data) > 3 else None
        return torch.sparse_coo_tensor(*data[:3], is_coalesced=coalesced, check_invariants=True)
    return torch.sparse_compressed_tensor(*data, layout=layout, check_invariants=True)


def _meta(dtype: torch.dtype, size: Any, stride: Any, _requires_grad: bool) -> torch.Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device="meta")


def _parameter(data: Any, requires_grad: bool, *_: Any) -> Any:
    return torch.nn.Parameter(data, requires_grad) if isinstance(data, torch.Tensor) else data


def _subclass(rebuild: Callable[..., Any], _type: Any, args: Any, state: Any) -> Any:
    built = rebuild(*args)
    if not isinstance(built, torch.Tensor):
        built.__setstate__(state)  # A wrapper, such as DTensor, keeps its data in attributes.
    return built


def module_members(attributes: Mapping[Any, Any]) -> tuple[dict[Any, Any], ...] | None:
    """The parameters, persistent buffers and children in a pickled module's `__dict__`."""
    parameters, buffers, children = map(attributes.get, ("_parameters", "_buffers", "_modules"))
    if isinstance(parameters, dict) and isinstance(buffers, dict) and isinstance(children, dict):
        transient = attributes.get("_non_persistent_buffers_set")
        if isinstance(transient, set):
            buffers = {name: value for name, value in buffers.items() if name not in transient}
        return parameters, buffers, children
    return None
