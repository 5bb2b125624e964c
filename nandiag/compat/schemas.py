"""What an operator's schema and tags say about it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

_Key = torch._C.DispatchKey
_BACKEND_KEYS = (_Key.CPU, _Key.CUDA, _Key.CompositeExplicitAutograd)
# The commonest ops. These methods take the same arguments, and parse them in a third of the time.
_METHODS: dict[str, Callable[..., Any]] = {
    "aten.addmm.default": torch._C.TensorBase.addmm,
    "aten.bmm.default": torch._C.TensorBase.bmm,
    "aten.mm.default": torch._C.TensorBase.mm,
    "aten.relu.default": torch._C.TensorBase.relu,
    "aten.detach.default": torch._C.TensorBase.detach,
    "aten.t.default": torch._C.TensorBase.t,
    "aten.transpose.int": torch._C.TensorBase.transpose,
    "aten.view.default": torch._C.TensorBase.view,
}


@dataclass(frozen=True)
class Argument:
    name: str
    type: str
    written: bool
    is_out: bool
    default: Any


def arguments(op: Any) -> tuple[Argument, ...]:
    """The arguments in the op's schema. A higher-order operator has none."""
    if not isinstance(op, torch._ops.OpOverload):
        return ()
    return tuple(
        Argument(
            argument.name,
            str(argument.type),
            argument.alias_info is not None and argument.alias_info.is_write,
            argument.is_out,
            argument.default_value,
        )
        for argument in op._schema.arguments
    )


def by_name(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by their names in the schema, defaults included."""
    declared = arguments(op)
    defaults = {argument.name: argument.default for argument in declared}
    return defaults | {argument.name: value for argument, value in zip(declared, args)} | kwargs


def name(op: Any) -> str:
    return str(op) if isinstance(op, torch._ops.OpOverload) else f"higher_order.{op.name()}"


def lookup(full_name: str) -> Any:
    """The ATen operator of this name, or None. Python's own attributes are not operators."""
    namespace, _, rest = full_name.partition(".")
    base, _, overload = rest.partition(".")
    if namespace != "aten":
        return None
    found = getattr(getattr(torch.ops.aten, base, None), overload, None)
    return found if isinstance(found, torch._ops.OpOverload) else None


def has_kernel(op: Any) -> bool:
    """Whether the dispatcher itself knows the op; TorchScript's built-ins share its namespace."""
    return bool(torch._C._dispatch_has_kernel(op.name()))


def direct(op: Any) -> Callable[..., Any]:
    """The operator without its Python wrapper, which costs as much as a small kernel."""
    return _METHODS.get(str(op), op._op) if isinstance(op, torch._ops.OpOverload) else op


def is_composite(op: Any) -> bool:
    """Whether the op only calls other ops. Such ops reach a mode under `inference_mode` alone."""
    if not isinstance(op, torch._ops.OpOverload) or not has_kernel(op):
        return False
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    return has(op.name(), _Key.CompositeImplicitAutograd) and not any(
        has(op.name(), key) for key in _BACKEND_KEYS
    )


def decompose(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run the C++ definition; `op.decompose` prefers Python ones, whose rounding differs."""
    return op._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)
