"""Answer the `torch.cuda` calls that raise without a GPU: streams, events, memory and the like."""

from __future__ import annotations

import contextlib
import functools
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType, SimpleNamespace
from typing import Any

import torch

from nandiag.compat.patching import replace, wrap
from nandiag.devices.patches.target import Target
from nandiag.frames import is_own_file, is_user_file

_DO_NOTHING = """init set_device synchronize set_stream set_rng_state ipc_collect
    reset_peak_memory_stats reset_accumulated_memory_stats reset_max_memory_allocated
    reset_max_memory_cached set_per_process_memory_fraction set_sync_debug_mode"""
# Scripts choose their dtype by what the card can do, so describe one that has bfloat16.
_CAPABILITY = (8, 0)
_MEMORY = 16 << 30


class _Ordered:
    """A stream or an event, where all work already runs in order."""

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True


class _Event(_Ordered):
    _recorded = 0.0

    def record(self, stream: Any = None) -> None:
        self._recorded = time.perf_counter()

    def wait(self, stream: Any = None) -> None:
        pass

    def elapsed_time(self, end_event: _Event) -> float:
        return 1000 * (end_event._recorded - self._recorded)


class _Stream(_Ordered, contextlib.nullcontext[None]):
    def wait_stream(self, stream: Any) -> None:
        pass

    def wait_event(self, event: Any) -> None:
        pass

    def record_event(self, event: _Event | None = None) -> _Event:
        event = event or _Event()
        event.record()
        return event


def _answers(name: str) -> dict[str, Callable[[], Any]]:
    major, minor = _CAPABILITY
    return {
        **dict.fromkeys(_DO_NOTHING.split(), lambda: None),
        **dict.fromkeys(("current_device", "utilization"), lambda: 0),
        **dict.fromkeys(("current_stream", "default_stream", "stream"), _Stream),
        "memory_stats": lambda: defaultdict(int),
        "memory_summary": lambda: "",
        "mem_get_info": lambda: (_MEMORY, _MEMORY),
        "get_rng_state": torch.get_rng_state,
        "get_device_name": lambda: name,
        "get_device_capability": lambda: _CAPABILITY,
        "get_device_properties": lambda: SimpleNamespace(
            name=name, major=major, minor=minor, total_memory=_MEMORY, multi_processor_count=1
        ),
        "is_bf16_supported": lambda: True,
    }


def _called_by_user() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and is_own_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None and is_user_file(frame.f_code.co_filename)


def install(target: Target, undo: ExitStack) -> None:
    def emulated(name: str) -> bool:
        """Whether to fake this call. A library hears the truth until the script asks for a GPU."""
        if name == "set_device":
            target.believed = "cuda"
        if _called_by_user():
            target.note(f"torch.cuda.{name}() was emulated")
            return True
        return target.believed == "cuda"

    def answer(name: str, result: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        return result() if emulated(name) else original(*args, **kwargs)

    def select(original: Any, self: Any, device: Any) -> None:
        original(self, -1 if emulated("device") else device)  # A negative index selects nothing.

    def record_stream(original: Any, self: torch.Tensor, stream: Any) -> None:
        if not isinstance(stream, _Stream):
            original(self, stream)

    for name, result in _answers(str(target)).items():
        if hasattr(torch.cuda, name):
            wrap(undo, torch.cuda, name, functools.partial(answer, name, result))
    for name in ("range_push", "range_pop", "mark"):
        wrap(undo, torch.cuda.nvtx, name, functools.partial(answer, f"nvtx.{name}", int))
    # The classes stay, because torch checks their ancestry. Only their instances are stand-ins.
    for cls, stand_in in ((torch.cuda.Stream, _Stream), (torch.cuda.Event, _Event)):
        new = functools.partial(answer, cls.__name__, stand_in, cls.__new__)
        replace(undo, cls, "__new__", staticmethod(new))
    wrap(undo, torch.cuda.device, "__init__", select)
    wrap(undo, torch.Tensor, "record_stream", record_stream)
