"""Keep a thread that saves beside the training from writing what a fault has ruined."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from torch import nn

from nandiag import harm
from nandiag.agent.in_flight import park
from nandiag.compat.tensors import unobserved
from nandiag.loop.monitor import LoopMonitor
from nandiag.models.registry import floats_of
from nandiag.tensors import stats
from nandiag.tensors.containers import named_floats

_HEAD_START = 5.0  # Seconds by which a save may see bad weights before the training thread does.


def hold_if_ruined(content: Any, monitor: LoopMonitor, is_stopping: Callable[[], bool]) -> None:
    """Block until the content may be saved, which is never if the run stops with it ruined."""
    if isinstance(content, nn.Module):
        content = [*content.parameters(), *content.buffers()]
    deadline = time.monotonic() + _HEAD_START
    with unobserved():
        try:
            tensors = [tensor for _, tensor in named_floats(content, depth=8)]
        except Exception:  # A container of the script's own. What `torch.save` makes of it stands.
            return
        state = monitor.job.registry.parameters() + monitor.job.registry.buffers()
        harmed = {bad.name for own in monitor.alarms.incident.harms for bad in own.bad_tensors}
        watched = [
            tracked
            for tracked in state
            if monitor.job.registry.label(tracked) in harmed
            or not monitor.checks.harm_checker.is_tolerated(tracked)
        ]
        storages = {tensor.untyped_storage() for _, tensor in floats_of(watched)}
        live = [tensor for tensor in tensors if tensor.untyped_storage() in storages]
        while not is_stopping():
            # While an alarm is examined, the state may be that of a step being run again.
            is_open = monitor.alarms.incident.seen or not monitor.job.active
            is_early = time.monotonic() < deadline and any(map(stats.kind_of, live))
            must_wait = live and (is_open or is_early)
            if not must_wait:
                return
            time.sleep(0.01)
        if any(map(stats.kind_of, live)) or any(map(harm.spoils_a_save, tensors)):
            park()
