"""Ask an accelerator about its streams, its memory, CUDA graphs, and whether it has failed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Protocol

import torch

from nandiag.compat.patching import wrap
from nandiag.compat.tensors import unobserved

_cuda = torch.cuda
_TORCHS_OWN_TEST = _cuda.is_current_stream_capturing


def capturing() -> bool:
    """Whether this thread is capturing a CUDA graph. Then no op runs, and any wait raises."""
    test = _cuda.is_current_stream_capturing
    # Torch's own would start the driver, or raise for want of one. An imitation does neither.
    return (_cuda._initialized or test is not _TORCHS_OWN_TEST) and test()


@functools.cache
def _backend(device: torch.device) -> Any:
    """The device's module, such as `torch.cuda`. Asking for its type costs a small op's time."""
    return getattr(torch, device.type, None)


def current_stream(device: torch.device) -> Any:
    """The stream that this thread's ops on `device` go to, or None if it has no streams."""
    getter = getattr(_backend(device), "current_stream", None)
    return getter(device) if getter else None


def stream_id(device: torch.device) -> Hashable:
    """Tells the current stream from all others, cheaply enough to be asked for every op."""
    if _backend(device) is _cuda:
        return device, torch._C._cuda_getCurrentRawStream(device.index)
    return device, current_stream(device)


def on_stream(device: torch.device, stream: Any) -> AbstractContextManager[Any]:
    return _backend(device).stream(stream) if stream else ExitStack()


def synchronize(device: torch.device) -> None:
    """Wait for all of the device's streams."""
    if current_stream(device) is not None:
        _backend(device).synchronize(device)


def spare_bytes(device: torch.device) -> int:
    """The memory that torch's allocator has not taken, and still could. 0 if that can't be told."""
    if device.type != "cuda":
        return 0
    free, total = _cuda.mem_get_info(device)
    try:
        allowed = total * _cuda.get_per_process_memory_fraction(device)
        return int(min(free, allowed - _cuda.memory_reserved(device)))
    except (AttributeError, RuntimeError):  # An older torch, or an allocator that was plugged in.
        return int(free)


class GraphListener(Protocol):
    def capture_ended(self, graph: object) -> None: ...
    def replay(self, run: Callable[[], Any], graph: object) -> Any: ...


def tap_graphs(undo: ExitStack, listener: GraphListener) -> None:
    """Tell the listener of CUDA graphs, whose replays run kernels past every hook and mode."""

    def capture_end(original: Any, graph: object) -> None:
        original(graph)
        listener.capture_ended(graph)

    def replay(original: Any, graph: object) -> Any:
        return listener.replay(functools.partial(original, graph), graph)

    wrap(undo, _cuda.CUDAGraph, "capture_end", capture_end)
    wrap(undo, _cuda.CUDAGraph, "replay", replay)


def error_of(devices: Iterable[torch.device], all_streams: bool = False) -> Exception | None:
    """Wait for the devices. After an assert or an illegal access, every such wait raises.

    Another stream may hold a receive that never ends, so `all_streams` needs a time limit.
    """
    try:
        with unobserved():
            for device in devices:
                if all_streams:
                    synchronize(device)
                torch.zeros((), device=device).tolist()
    except torch.OutOfMemoryError:
        return None
    except RuntimeError as error:
        return error.with_traceback(None)
    return None
