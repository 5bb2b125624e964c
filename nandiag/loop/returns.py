"""Learn what a running function returns, where no hook of torch's tells."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any


def _trace_nothing(frame: FrameType, event: str, value: Any) -> None:
    """Python calls a frame's own trace function only while the thread has one."""


def on_return(frame: FrameType, returned: Callable[[Any], None]) -> bool:
    """Have `returned` called with its result. Returns False if a debugger is in the way."""
    if sys.gettrace() not in (None, _trace_nothing):
        return False

    def trace(frame: FrameType, event: str, value: Any) -> Any:
        if event == "return":
            sys.settrace(None)
            returned(value)
        return trace

    frame.f_trace, frame.f_trace_lines = trace, False
    sys.settrace(_trace_nothing)
    return True
