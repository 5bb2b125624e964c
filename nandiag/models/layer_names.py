"""Name the modules of a model as its author would: without what wrappers add."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from nandiag import frames, libraries
from nandiag.compat import names

_MOST_WRAPPERS = 16  # A module may hold itself.


def named_layers(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Like `named_modules`, in the same order."""
    seen: set[int] = set()

    def walk(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        if id(module) in seen:
            return
        seen.add(id(module))
        yield path, module
        for name, child in libraries.named_children(module):
            own = "" if _wraps(module, name, is_root=not path) else name
            yield from walk(".".join(filter(None, (path, str(own)))), child)

    return walk("", root)


def tensor_name(layer: str, name: str) -> str:
    return name if libraries.is_whole_path(name) or not layer else f"{layer}.{name}"


def class_name(module: nn.Module, is_root: bool) -> str:
    """That of the module inside any wrappers."""
    for _ in range(_MOST_WRAPPERS):
        inner = [child for name, child in names.children(module) if _wraps(module, name, is_root)]
        if not inner:
            break
        module = inner[0]
    return type(module).__name__


def _wraps(parent: nn.Module, name: str, is_root: bool) -> bool:
    """Anyone may call a submodule `module`. Libraries do so for the whole model that they wrap."""
    if name != "module":
        return name in names.WRAPPERS
    is_parallel = isinstance(parent, DataParallel | DistributedDataParallel)
    return is_parallel or (is_root and not frames.is_user_class(type(parent)))
