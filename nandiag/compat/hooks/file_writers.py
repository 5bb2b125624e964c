"""Hear of the files that libraries write from C++ and Rust, with no audit event."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from nandiag.compat.importing import after_import
from nandiag.compat.patching import replace, wrap

# Gets the argument that names the file, which may also be a buffer.
Listener = Callable[[Any], None]


def install(undo: ExitStack, before_write: Listener) -> None:
    """Patch each library when the script imports it. This imports none."""
    undo.callback(after_import("torch", lambda: _patch_torch(undo, before_write)))
    undo.callback(after_import("safetensors", lambda: _patch_safetensors(undo, before_write)))
    undo.callback(after_import("tokenizers", lambda: _patch_tokenizers(undo, before_write)))


def _announcing(before_write: Listener) -> Callable[..., Any]:
    """A wrapper for a function whose second argument names the file."""

    def around(original: Any, *args: Any, **kwargs: Any) -> Any:
        by_keyword = kwargs.get("filename", kwargs.get("path"))
        before_write(args[1] if len(args) > 1 else by_keyword)
        return original(*args, **kwargs)

    return around


def _patch_safetensors(undo: ExitStack, before_write: Listener) -> None:
    """Patch its writer, also in its modules for torch and NumPy, which may have taken it."""
    for name in ("safetensors", "safetensors.torch", "safetensors.numpy"):
        if hasattr(sys.modules.get(name), "serialize_file"):
            wrap(undo, sys.modules[name], "serialize_file", _announcing(before_write))


def _patch_tokenizers(undo: ExitStack, before_write: Listener) -> None:
    """Patch `Tokenizer.save`, which Trainer calls for each checkpoint."""
    wrap(undo, sys.modules["tokenizers"].Tokenizer, "save", _announcing(before_write))


def _patch_torch(undo: ExitStack, before_write: Listener) -> None:
    torch = sys.modules["torch"]
    writers = (
        (torch._C.PyTorchFileWriter, "__init__"),  # torch.save, torch.export and torch.package.
        (torch._C.ScriptModule, "save"),
        (torch._C.ScriptModule, "_save_for_mobile"),
        (torch._C.ScriptFunction, "save"),
        (torch._C, "_save_jit_module"),
        (torch.autograd.profiler.profile, "export_chrome_trace"),
    )
    for owner, name in writers:
        if hasattr(owner, name):
            wrap(undo, owner, name, _announcing(before_write))

    def from_file(original: Any, *args: Any, **kwargs: Any) -> Any:
        is_shared = args[1] if len(args) > 1 else kwargs.get("shared")
        if is_shared:  # Then a write to the tensor is one to the file.
            before_write(args[0] if args else kwargs.get("filename"))
        return original(*args, **kwargs)

    wrap(undo, torch, "from_file", from_file)
    storage_from_file = partial(from_file, torch.UntypedStorage.from_file)
    replace(undo, torch.UntypedStorage, "from_file", staticmethod(storage_from_file))
