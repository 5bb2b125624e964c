"""What nandiag needs of torch.distributed and torch.multiprocessing."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from nandiag.compat.compiling import transparent
from nandiag.compat.patching import replace, wrap

_POINT_TO_POINT = ("isend", "irecv", "send", "recv", "__init__")  # The last is `P2POp`'s.


def without_collectives(module: nn.Module) -> Callable[..., Any]:
    """What to call for this module when a rank runs alone. DDP would wait for the others."""
    if not isinstance(module, DistributedDataParallel):
        return module
    return module._run_ddp_forward if module.device_ids else module.module


def are_several() -> bool:
    """Whether this process has real peers. Torch's "fake" back end only pretends."""
    if not (dist.is_available() and dist.is_initialized()):
        return False
    return dist.get_world_size() > 1 and "fake" not in dist.get_backend()


def collective_counts() -> dict[str, int]:
    """How many collectives this rank has begun in each group. Torch counts them, also in C++."""
    counts: dict[str, int] = {}
    for group, members in list(dist.distributed_c10d._world.pg_group_ranks.items()):
        if isinstance(group, dist.ProcessGroup) and len(members) > 1:
            with suppress(RuntimeError):  # A back end that does not count.
                backends: Any = map(group._get_backend, group._device_types)
                counts[group.group_name] = sum(b._get_sequence_number_for_group() for b in backends)
    return counts


def members_of(name: str) -> list[int]:
    """The ranks of the process group with this name. There are none if it has been destroyed."""
    for group, members in list(dist.distributed_c10d._world.pg_group_ranks.items()):
        if getattr(group, "group_name", None) == name:
            return sorted(members)
    return []


def _by_name(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((argument.name for argument in op._schema.arguments), args)) | kwargs


def filled_by(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that a collective only writes."""
    given = _by_name(op, args, kwargs).items()
    return [value for name, value in given if name.startswith("out") or "recv" in str(op)]


def group_of(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> str | None:
    """The name of the process group that an op talks to. None if it only waits for a result."""
    given = _by_name(op, args, kwargs)
    group: Any = given.get("process_group", given.get("group_name"))
    if isinstance(group, torch.ScriptObject):
        group = dist.ProcessGroup.unbox(group)
    return group if group is None or isinstance(group, str) else str(group.group_name)


def on_naming_a_rank(undo: ExitStack, named: Callable[[str, bool], None]) -> None:
    """Tell `named` of each broadcast, gather, send and the like: its group, and if it is a send.

    NCCL leaves sends and receives out of its count, and no count shows the calling thread.
    """

    @transparent
    def canonical_rank(original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(group, dist.ProcessGroup) and not torch.compiler.is_dynamo_compiling():
            with suppress(RuntimeError):  # A group that was made by hand has no name.
                named(group.group_name, sys._getframe(2).f_code.co_name in _POINT_TO_POINT)
        return original(group, *args, **kwargs)

    wrap(undo, dist.distributed_c10d, "_canonicalize_group_rank", canonical_rank)


def store_host() -> str | None:
    """The machine with the ranks' store, unless that is a file."""
    store = default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return getattr(store, "host", None)


def own_connection() -> Any:
    """One to the ranks' store that no wait of the script's can block. None if torch has none."""
    store = default_store()
    return store.clone() if store_host() and hasattr(store, "clone") else None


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


def before_leaving_the_job(undo: ExitStack, leaves: Callable[[], None]) -> None:
    """Call `leaves` as the script destroys its default process group."""

    def destroy(original: Any, group: Any = None) -> Any:
        if group is None or group is dist.group.WORLD:
            leaves()
        return original(group)

    if dist.is_available():
        wrap(undo, dist, "destroy_process_group", destroy)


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
