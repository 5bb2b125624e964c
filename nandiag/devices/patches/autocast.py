"""Make autocast regions and GradScalers that name another device act on the target.

Left alone, torch switches both off, and the half-precision bug vanishes with them.
"""

from __future__ import annotations

import threading
from contextlib import ExitStack
from typing import Any

import torch
from torch.amp import autocast_mode

from nandiag.compat.patching import wrap
from nandiag.devices.patches import cuda_casting
from nandiag.devices.patches.target import Target

_State = list[tuple[str, bool, torch.dtype]]


def install(target: Target, undo: ExitStack) -> None:
    autocast = _Autocast(target, undo)
    wrap(undo, torch.autocast, "__init__", autocast.create)
    wrap(undo, torch.autocast, "__enter__", autocast.enter)
    wrap(undo, torch.autocast, "__exit__", autocast.exit)
    # `custom_fwd(cast_inputs=...)` casts only the tensors that are on the device it names.
    wrap(undo, autocast_mode, "_cast", autocast.cast_inputs)
    wrap(undo, torch.amp.GradScaler, "__init__", autocast.create_scaler)


class _Autocast:
    """Switches the target's autocast together with that of a device type that the script enables.

    Both are needed: the target's state casts the ops, and the named type's answers
    `torch.is_autocast_enabled()`. Until then nothing is linked, so a library's
    `autocast("cuda", enabled=False)` does not disturb a script's own CPU region.
    """

    def __init__(self, target: Target, undo: ExitStack) -> None:
        self._target = target
        self._linked: tuple[str, ...] = ()
        self._linking = threading.Lock()
        self._rules = undo.enter_context(ExitStack())

    def _meant(self, named: str) -> str:
        """The device type that the script means. In `x.device.type` it only gets the target."""
        kind = named.partition(":")[0]
        return (self._target.believed or kind) if kind == self._target.type else kind

    def create(
        self, init: Any, region: Any, device_type: Any, dtype: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if not isinstance(device_type, str) or not torch.amp.is_autocast_available(device_type):
            init(region, device_type, dtype, *args, **kwargs)
            return
        dtype = dtype or torch.get_autocast_dtype(self._meant(device_type))
        init(region, self._target.type, dtype, *args, **kwargs)
        region.device = device_type

    def enter(self, enter: Any, region: Any) -> Any:
        kind, target = self._meant(region.device), self._target
        if region._enabled and kind != target.type:
            self._link(kind)
            dtype = str(region.fast_dtype).removeprefix("torch.")
            rules = ", with CUDA's casting rules" if target.type == "cpu" else ""
            target.note(f'autocast("{kind}") ran in {dtype} on {target}{rules}')
        if kind not in self._linked:
            return enter(region)
        region.linked_before = _read(self._linked)
        entered = enter(region)
        _write([(linked, region._enabled, region.fast_dtype) for linked in self._linked])
        return entered

    def exit(self, leave: Any, region: Any, *args: Any, **kwargs: Any) -> Any:
        result = leave(region, *args, **kwargs)
        _write(vars(region).pop("linked_before", []))
        return result

    def _link(self, kind: str) -> None:
        with self._linking:
            if not self._linked and self._target.type == "cpu":
                cuda_casting.install(self._rules)
            self._linked = tuple({*self._linked, self._target.type, kind})

    def cast_inputs(self, cast: Any, value: Any, device_type: str, dtype: torch.dtype) -> Any:
        return cast(value, self._target.type if device_type in self._linked else device_type, dtype)

    def create_scaler(
        self, init: Any, scaler: Any, device: Any = "cuda", *args: Any, **kwargs: Any
    ) -> None:
        init(scaler, self._target.type, *args, **kwargs)
        kind = str(device).partition(":")[0]
        if kind != self._target.type and scaler.is_enabled():
            self._target.note(f'GradScaler("{kind}") scaled on {self._target}')


def _read(kinds: tuple[str, ...]) -> _State:
    return [(k, torch.is_autocast_enabled(k), torch.get_autocast_dtype(k)) for k in kinds]


def _write(state: _State) -> None:
    for kind, enabled, dtype in state:
        torch.set_autocast_enabled(kind, enabled)
        torch.set_autocast_dtype(kind, dtype)
