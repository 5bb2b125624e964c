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

from nandiag.compat.patching import replace, wrap


def without_collectives(module: nn.Module) -> Callable[..., Any]:
    """A rank runs a step again alone, so it must go around DDP, which would wait for the others."""
    if not isinstance(module, DistributedDataParallel):
        return module
    return module._run_ddp_forward if module.device_ids else module.module


def summed_over_ranks(value: torch.Tensor) -> torch.Tensor:
    total = value.float().reshape(1).clone()
    dist.all_reduce(total)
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


def around_spawned(undo: ExitStack, around: Callable[[Callable[[], Any]], Any]) -> None:
    """`mp.spawn` catches its function's exception, and ends without running `atexit` if forked."""

    def run(original: Any, function: Any, *rest: Any) -> Any:
        return original(lambda *args: around(lambda: function(*args)), *rest)

    wrap(undo, sys.modules["torch.multiprocessing.spawn"], "_wrap", run)
