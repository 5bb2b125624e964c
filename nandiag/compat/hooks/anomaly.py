"""Anomaly mode, held on and made cheap: it ties each autograd node to its forward line."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
import torch.fx.traceback

from nandiag.compat.compiling import uncompiled
from nandiag.compat.patching import replace


class _Trace(list[str]):
    """The lines that torch prints if the node fails, carrying our own record of the place."""

    __slots__ = ("place",)
    place: Any


def hold_on(undo: ExitStack, locate: Callable[[FrameType], tuple[Any, str]]) -> None:
    """Keep anomaly mode on. `locate` gives the place of a new node, and a readable line for it."""
    full_trace = torch.fx.traceback.format_stack

    @uncompiled
    def format_stack() -> list[str]:
        if torch.fx.traceback.should_preserve_node_meta:
            return full_trace()
        place, line = locate(sys._getframe(1))
        trace = _Trace((line,))
        trace.place = place
        return trace

    # Formatting the whole stack for every node is most of what anomaly mode costs.
    replace(undo, torch.fx.traceback, "format_stack", format_stack)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # Its own check would raise at harmless NaNs.
        undo.enter_context(torch.autograd.detect_anomaly(check_nan=False))
    # Lightning switches the mode off, and scripts switch the check on.
    replace(undo, torch, "set_anomaly_enabled", _ignore_switch)


def _ignore_switch(enabled: bool, check_nan: bool = True) -> None:
    """Anomaly mode stays as nandiag set it."""


def place_of(node: Any) -> Any:
    return getattr(node.metadata.get("traceback_"), "place", None)
