"""Count what one step asks of the device: kernel launches, copies of a tensor, and waits."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

_MEASURING = ("_foreach_norm", "_foreach_copy_", "stack", "cat", "sum", "aminmax", "clone")
_WAITING = ("item", "tolist", "cpu")


def count(step: Callable[[], None], device: str) -> tuple[int, int, int]:
    return _on_cuda(step) if device.startswith("cuda") else _own_calls(step)


def _on_cuda(step: Callable[[], None]) -> tuple[int, int, int]:
    """From the profiler's record of the calls into the driver."""
    with profile(activities=[ProfilerActivity.CUDA]) as record:
        step()
    calls = Counter(event.name for event in record.events() if event.name.startswith("cu"))

    def total(word: str) -> int:
        return sum(number for name, number in calls.items() if word in name)

    return total("LaunchKernel"), total("Memcpy"), total("Synchronize")


def _own_calls(step: Callable[[], None]) -> tuple[int, int, int]:
    """Without a device, nandiag's own calls of torch. One call on a list counts as one launch."""
    package = sys.modules.get("nandiag")
    own = str(Path(package.__file__).parent) if package else None
    calls: Counter[str] = Counter()

    def note(frame: Any, event: str, function: Any) -> None:
        if event == "c_call" and own and frame.f_code.co_filename.startswith(own):
            owner = getattr(function, "__self__", None)
            if isinstance(owner, torch.Tensor) or function.__module__ == "torch":
                calls[function.__name__] += 1

    sys.setprofile(note)
    try:
        step()
    finally:
        sys.setprofile(None)
    launches, waits = (sum(calls[name] for name in names) for names in (_MEASURING, _WAITING))
    return launches, calls["clone"] + calls["_foreach_copy_"], waits
