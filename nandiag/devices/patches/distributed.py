"""Keep process groups, DistributedDataParallel and device meshes on the target."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist

from nandiag.compat.patching import wrap
from nandiag.devices.patches.target import Target

_Edit = Callable[[dict[str, Any]], None]


def install(target: Target, undo: ExitStack) -> None:
    if not dist.is_available():
        return

    def group(arguments: dict[str, Any]) -> None:
        named = str(arguments.get("backend")).lower()
        own = dist.Backend.default_device_backend_map.get(target.type, "gloo")
        if any(backend in named and backend != own for backend in ("nccl", "xccl")):
            target.note(f"the {named} backend became {own}")
            arguments["backend"] = own
            arguments.pop("pg_options", None)
        if target.overrules(arguments.get("device_id")):
            del arguments["device_id"]

    def barrier(arguments: dict[str, Any]) -> None:
        if any(map(target.overrules, arguments.get("device_ids") or ())):
            del arguments["device_ids"]

    def data_parallel(arguments: dict[str, Any]) -> None:
        # Without them, DDP works wherever the module is.
        if any(map(target.overrules, arguments.get("device_ids") or ())):
            target.note("DistributedDataParallel's device_ids were dropped")
            arguments["device_ids"] = arguments["output_device"] = None

    def mesh(arguments: dict[str, Any]) -> None:
        named = arguments["device_type"]
        if named not in (target.type, "meta"):
            target.note(f"a {named} device mesh was built on {target.type}")
            arguments["device_type"] = target.type

    for module in (dist, dist.distributed_c10d):
        _edit_arguments(undo, module, "init_process_group", group)
        _edit_arguments(undo, module, "new_group", group)
        _edit_arguments(undo, module, "barrier", barrier)
    _edit_arguments(undo, torch.nn.parallel.DistributedDataParallel, "__init__", data_parallel)
    _edit_arguments(undo, dist.device_mesh.DeviceMesh, "__init__", mesh)


def _edit_arguments(undo: ExitStack, owner: Any, name: str, edit: _Edit) -> None:
    signature = inspect.signature(getattr(owner, name))

    def around(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        edit(bound.arguments)
        return original(*bound.args, **bound.kwargs)

    wrap(undo, owner, name, around)
