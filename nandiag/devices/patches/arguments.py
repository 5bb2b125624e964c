"""Rewrite the device wherever a script can name one.

These are patches, not a TorchFunctionMode: a mode would slow down every op and switch off the
encoder's fast path, also in the many scripts that name no device at all.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils import _device

from nandiag.compat.patching import replace, wrap
from nandiag.compat.stand_ins import replace_callable, replace_class, wrap_callable
from nandiag.devices.patches.target import Target

_LIKE = ("empty", "zeros", "ones", "full", "rand", "randn", "randint")
_NEW = ("new", "new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full", "new_tensor")
_LEGACY = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")


def hide_accelerators(undo: ExitStack) -> None:
    """Make MPS and XPU look absent. Only the environment can hide CUDA, from C++ too."""
    for module in (torch.backends.mps, torch.mps, torch.xpu):
        if module.is_available():
            replace(undo, module, "is_available", lambda: False)
            if hasattr(module, "device_count"):
                replace(undo, module, "device_count", lambda: 0)


def install(target: Target, undo: ExitStack) -> None:
    _factories(target, undo)
    _conversions(target, undo)
    _legacy_types(target, undo)
    _generators(target, undo)
    # Behind both `with torch.device(...)` and `set_default_device`.
    _redirect(target, undo, _device.DeviceContext, "__init__", "device", "default device {}")
    # Sees each storage's saved device, after `map_location` has had its say.
    wrap(undo, torch.serialization, "default_restore_location", functools.partial(_load, target))
    if hasattr(torch.jit, "load"):  # Gone in torch 2.16.
        _redirect(target, undo, torch.jit, "load", "map_location", "loading to {}")


def _redirect(
    target: Target, undo: ExitStack, owner: Any, name: str, keyword: str, spelling: str
) -> None:
    """Rewrite the device that `owner.name` takes as its second argument, or as `keyword`."""
    original = getattr(owner, name)

    def redirected(*args: Any, **kwargs: Any) -> Any:
        if keyword in kwargs:
            kwargs[keyword] = target.instead_of(kwargs[keyword], spelling)
        elif len(args) > 1 and target.overrules(args[1]):
            args = (args[0], target.instead_of(args[1], spelling), *args[2:])
        return original(*args, **kwargs)

    replace_callable(undo, owner, name, redirected)


def _load(target: Target, restore: Callable[..., Any], storage: Any, location: str) -> Any:
    return restore(storage, str(target.instead_of(location, "loading to {}")))


def _factories(target: Target, undo: ExitStack) -> None:
    def redirected(original: Callable[..., Any]) -> Callable[..., Any]:
        def factory(*args: Any, **kwargs: Any) -> Any:
            if kwargs:
                if "device" in kwargs:
                    kwargs["device"] = target.instead_of(kwargs["device"], 'device="{}"')
                if kwargs.get("pin_memory") and target.type != "cuda":
                    target.note("pinning memory was skipped")
                    kwargs["pin_memory"] = False
            return original(*args, **kwargs)

        return factory

    # torch's own list, which leaves out those that take their default device from a tensor.
    listed = [f.__name__ for f in _device._device_constructors()]
    for name in {*listed, "normal", *(f"{name}_like" for name in _LIKE)}:
        if hasattr(torch, name):
            replace_callable(undo, torch, name, redirected(getattr(torch, name)))
    for name in ("fftfreq", "rfftfreq"):
        replace_callable(undo, torch.fft, name, redirected(getattr(torch.fft, name)))
    for name in _NEW:
        replace_callable(undo, torch.Tensor, name, redirected(getattr(torch.Tensor, name)))


def _conversions(target: Target, undo: ExitStack) -> None:
    def shorthand(kind: str) -> Callable[..., Any]:
        def convert(original: Any, self: Any, device: Any = None, *args: Any, **kwargs: Any) -> Any:
            # `x.cuda(y.device)` passes the CPU, when that is where `y` was kept.
            named = torch.device(kind, max(device, 0)) if isinstance(device, int) else device
            if named is None or torch.device(named).type != kind:
                named = kind
            if not target.overrules(named):
                return original(self, device, *args, **kwargs)
            device = target.instead_of(named, ".{}()")
            if isinstance(self, torch.Tensor):
                return self.to(device, memory_format=kwargs.get("memory_format"))
            return self if getattr(self, "device", None) == device else self.to(device=device)

        return convert

    def pin(original: Any, self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if target.type == "cuda" and self.is_cpu:
            return original(self, *args, **kwargs)
        target.note("pinning memory was skipped")
        return self

    for owner in (torch.Tensor, torch.nn.Module):
        _redirect(target, undo, owner, "to", "device", '.to("{}")')
        wrap_callable(undo, owner, "cuda", shorthand("cuda"))
        wrap_callable(undo, owner, "xpu", shorthand("xpu"))
    wrap(undo, torch.UntypedStorage, "cuda", shorthand("cuda"))  # In a callable `map_location`.
    wrap_callable(undo, torch.Tensor, "pin_memory", pin)


def _legacy_types(target: Target, undo: ExitStack) -> None:
    """Redirect `torch.cuda.FloatTensor` and its kin, as constructors and as arguments."""
    if target.type == "cuda":
        return
    on_cpu: dict[Any, Any] = {}

    def device() -> Any:
        return target.instead_of("cuda", "torch.cuda.*Tensor")

    def build(kind: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs.pop("device", None)
        return kind(*(a.cpu() if torch.is_tensor(a) else a for a in args), **kwargs).to(device())

    def convert(original: Any, self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        kind = on_cpu.get(args[0] if args else kwargs.get("dtype"))
        return self.to(device(), kind.dtype) if kind else original(self, *args, **kwargs)

    def set_default(original: Any, t: Any) -> None:
        if t in on_cpu:
            device()
        original(on_cpu.get(t, t))

    for name in (f"{prefix}Tensor" for prefix in _LEGACY):
        kind = getattr(torch, name)
        on_cpu[getattr(torch.cuda, name)] = on_cpu[f"torch.cuda.{name}"] = kind
        replace_class(undo, torch.cuda, name, functools.partial(build, kind))
    wrap_callable(undo, torch.Tensor, "type", convert)
    wrap(undo, torch, "set_default_tensor_type", set_default)


def _generators(target: Target, undo: ExitStack) -> None:
    generator = torch.Generator

    def build(device: Any = "cpu") -> torch.Generator:
        if not target.overrules(device):
            return generator(device)
        # Not every backend has generators, and a CPU one serves them all.
        target.note("a Generator for another device draws on the cpu")
        return generator()

    replace_class(undo, torch, "Generator", build, base=True)
