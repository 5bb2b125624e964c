"""What nandiag needs of torch.distributed and torch.multiprocessing."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from nandiag.compat.compiling import transparent
from nandiag.compat.patching import replace, wrap
from nandiag.compat.tensors import is_sharded


def without_collectives(module: nn.Module) -> Callable[..., Any]:
    """What to call for this module when a rank runs alone. DDP would wait for the others."""
    if not isinstance(module, DistributedDataParallel):
        return module
    return module._run_ddp_forward if module.device_ids else module.module


def are_several() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def groups_that_train(weights: list[torch.Tensor], models: list[nn.Module]) -> list[Any]:
    """The process groups all of whose ranks update these weights together, under DDP or FSDP.

    There are none under DDP's `join`, where a rank that has run out of data makes no update.
    """
    for weight in weights:
        if is_sharded(weight):
            return list(weight.device_mesh.get_all_groups())  # type: ignore[attr-defined]
    for model in models:
        if isinstance(model, DistributedDataParallel) and not model._join_config.enable:
            own = set(map(id, weights))
            if any(id(weight) in own for weight in model.parameters()):
                return [model.process_group]
    return []


def summed_over_ranks(value: torch.Tensor, group: Any = None) -> torch.Tensor:
    total = value.float().reshape(1).clone()
    dist.all_reduce(total, group=group)
    return total[0]


def default_store() -> Any:
    """The key-value store through which the ranks found each other. Using it is no collective."""
    return dist.distributed_c10d._get_default_store()


def on_process_group(undo: ExitStack, joined: Callable[[], None]) -> None:
    if not dist.is_available():
        return

    def init(original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        joined()
        return result

    wrap(undo, dist, "init_process_group", init)
    for holder in (dist.distributed_c10d, dist.device_mesh):  # They hold it under their own names.
        if hasattr(holder, "init_process_group"):
            replace(undo, holder, "init_process_group", dist.init_process_group)


def on_optimizer(undo: ExitStack, made: Callable[[], None]) -> None:
    def init(original: Any, *args: Any, **kwargs: Any) -> None:
        made()
        original(*args, **kwargs)

    wrap(undo, torch.optim.Optimizer, "__init__", init)


def on_training(undo: ExitStack, begins: Callable[[bool], None]) -> None:
    """Call `begins` at the first sign of training.

    It must close `undo`. It is told whether a backward pass has already gone by.
    """

    def is_loader_worker() -> bool:
        return torch.utils.data.get_worker_info() is not None

    @transparent
    def call(original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        is_plain_call = not (torch.compiler.is_compiling() or is_loader_worker())
        trains = is_plain_call and torch.is_grad_enabled() and module.training
        if trains and any(weight.requires_grad for weight in module.parameters()):
            begins(False)
            return nn.Module.__call__(module, *args, **kwargs)
        return original(module, *args, **kwargs)

    def backward(original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if not is_loader_worker():
            begins(True)
        return result

    wrap(undo, nn.Module, "__call__", call)
    wrap(undo, torch.autograd, "_engine_run_backward", backward)


def around_spawned(undo: ExitStack, around: Callable[[Callable[[], Any]], Any]) -> None:
    """Send the function of each `mp.spawn` worker through `around`.

    `mp.spawn` catches its function's exception, and ends without running `atexit` if forked.
    """

    def run(original: Any, function: Any, *rest: Any) -> Any:
        return original(lambda *args: around(lambda: function(*args)), *rest)

    wrap(undo, sys.modules["torch.multiprocessing.spawn"], "_wrap", run)
