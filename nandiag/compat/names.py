"""Small functions around single private names of torch."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage, nn

T = TypeVar("T")

# The attributes in which torch.compile, FSDP, Opacus and their like keep the model that they wrap.
WRAPPERS = frozenset(
    {
        "_module",
        "_orig_mod",
        "_forward_module",
        "_fsdp_wrapped_module",
        "_checkpoint_wrapped_module",
    }
)

HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")
ALL_HOOK_TABLES = (*HOOK_TABLES, "_backward_hooks")

_BOOKKEEPING = vars(nn.Module()).keys() - set(HOOK_TABLES)
_NEEDS_REVIVAL = hasattr(UntypedStorage, "_fix_weakref")
any_autocast = torch._C._is_any_autocast_enabled
next_node_number = torch.autograd._get_sequence_nr  # Autograd numbers a thread's nodes.


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The live table, so that a tensor which replaces another is found without a new search."""
    return module._parameters


def entry(table: dict[str, Any], key: str) -> Any:
    """Like `table.get`, which TorchScript's tables lack."""
    return table[key] if key in table else None  # noqa: SIM401


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Like `named_children`, which hashes them, and so raises for a dataclass."""
    pairs = module._modules.items()
    return [(name, child) for name, child in pairs if child is not None and is_built(child)]


def modules_in(root: nn.Module) -> Iterator[nn.Module]:
    """Like `root.modules()`, but it runs no code of the modules' own."""
    seen, todo = set(), [root]
    while todo:
        if id(module := todo.pop()) not in seen:
            seen.add(id(module))
            yield module
            todo += [child for _, child in reversed(children(module))]


def weights_in(root: nn.Module) -> Iterator[Tensor]:
    """Likewise for `root.parameters()`. A tied weight comes more than once."""
    for module in modules_in(root):
        yield from (weight for _, weight in module._parameters.items() if weight is not None)


def holds_tensors(root: nn.Module) -> bool:
    """Whether it has a weight or a buffer. A loss may have only an empty place for one."""
    tables = (table for own in modules_in(root) for table in (own._parameters, own._buffers))
    return any(tensor is not None for table in tables for _, tensor in table.items())


def own_attributes(module: nn.Module) -> list[tuple[str, Any]]:
    """Its forward hooks, and the attributes that not every module has."""
    return [(name, value) for name, value in vars(module).items() if name not in _BOOKKEEPING]


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks)


def tensor_hooks(tensor: Tensor) -> list[Any]:
    """Its tables of gradient hooks. Each is None until a hook has been registered."""
    return [tensor._backward_hooks, tensor._post_accumulate_grad_hooks]


def global_module_hooks() -> list[Any]:
    """The tables of the hooks that every module runs."""
    scope = vars(nn.modules.module)
    return [table for name, table in scope.items() if name.endswith("hooks") and "global" in name]


def custom_op_functions() -> list[Any]:
    """The Python functions behind the ops that `torch.library.custom_op` has made."""
    ops = list(torch._library.custom_ops.OPDEFS.values())
    return [function for op in ops for function in (op._init_fn, op._backward_fn)]


def module_tables(modules: list[weakref.ref[nn.Module]]) -> list[dict[str, Any]]:
    """The modules' tables of attributes, and of parameters, which `functional_call` swaps.

    TorchScript's tables of parameters are no dicts, and are left out.
    """
    attributes, parameters = [], []
    for known in modules:
        if (module := known()) is not None:
            attributes.append(module.__dict__)
            table = module.__dict__.get("_parameters")
            if type(table) is dict and table:
                parameters.append(table)
    return attributes + parameters


def is_built(module: nn.Module) -> bool:
    """Whether the module's `__init__` has run. Until then every method raises."""
    return "_modules" in vars(module)


def revive(thing: T) -> T:
    """Make a tensor or storage from a weak reference or `gc` safe. Older torches free it."""
    if _NEEDS_REVIVAL and thing is not None:
        thing._fix_weakref()  # type: ignore[attr-defined]
    return thing


def free(storage: UntypedStorage) -> None:
    """Give its memory back, unseen by the tracer's tap on resizing."""
    if storage.resizable():
        torch._C.StorageBase.resize_(storage, 0)  # type: ignore[attr-defined]


def is_base(tensor: Tensor) -> bool:
    """Whether it is no view. Asking a view for its node can raise, if its base was written."""
    return tensor._base is None


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that it is a view of."""
    return tensor._base


def version(tensor: Tensor) -> int:
    """A count of in-place writes. Inference tensors keep none."""
    return -1 if tensor.is_inference() else tensor._version


def node_number(node: Any) -> int:
    return node._sequence_nr()  # type: ignore[no-any-return]


def factor_of(loss: Tensor) -> Any:
    """The number or tensor that it was last multiplied by, or None. Ask before `backward`."""
    node: Any = loss.grad_fn
    return getattr(node, "_saved_other", None) if node and "Mul" in node.name() else None


def norms(tensors: list[Tensor], order: float, dtype: torch.dtype | None = None) -> list[Tensor]:
    """Each tensor's norm, in a few launches for each dtype, however long the list is."""
    if tensors[0].is_cpu and tensors[-1].is_cpu:
        return list(torch._foreach_norm(tensors, order, dtype=dtype))
    found = list(tensors)
    for (alike,), places in grouped([tensors]):
        for place, norm in zip(places, torch._foreach_norm(alike, order, dtype=dtype)):
            found[place] = norm
    return found


def plain_copy(tensor: Tensor) -> Tensor:
    """A copy that can be written to later, even if it is made under inference mode."""
    with torch.inference_mode(False):
        return tensor.detach().clone()


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets[0].is_cpu:
        torch._foreach_copy_(targets, sources)
        return
    for alike, _ in grouped([targets, sources]):
        torch._foreach_copy_(*alike)


def grouped(lists: Any) -> Iterable[tuple[Any, list[int]]]:
    """The lists split by device and dtype, with each part's places. A mixed list is slow."""
    return torch._C._group_tensors_by_device_and_dtype(lists, True).values()


def replica_key(module: nn.Module) -> int:
    """A key that a module shares with its DataParallel replicas, as they share its hooks."""
    return id(module._forward_hooks)


def is_replica(module: nn.Module) -> bool:
    return "_is_replica" in vars(module)


def scaler_tensors(scaler: torch.amp.GradScaler) -> dict[str, Tensor]:
    """The scaler's state, empty before its first use. `state_dict` would wait for the device."""
    scale, tracker = scaler._scale, scaler._growth_tracker
    return {} if scale is None or tracker is None else {"scale": scale, "growth_tracker": tracker}


def restore_scaler(scaler: torch.amp.GradScaler, saved: dict[str, Tensor]) -> None:
    """Load the scaler's state. Unlike `load_state_dict`, leave its hyperparameters alone."""
    state = {"scale": float(saved["scale"]), "_growth_tracker": int(saved["growth_tracker"])}
    scaler.load_state_dict({**scaler.state_dict(), **state})


def private_backend() -> str:
    """The device type of an out-of-tree backend, which has no public getter."""
    return torch._C._get_privateuse1_backend_name()


def checkpointing_file() -> str | None:
    """The source file of activation checkpointing, if the script has imported it."""
    module = sys.modules.get("torch.utils.checkpoint")
    return module.CheckpointFunction.forward.__code__.co_filename if module else None
