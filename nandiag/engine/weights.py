"""Compare, at a fault, the weights and buffers with what they were at the first step."""

from __future__ import annotations

import math

from nandiag.compat.tensors import unobserved
from nandiag.loop.monitor import LoopMonitor
from nandiag.models.registry import floats_of
from nandiag.suspects.leaves import StateFacts
from nandiag.verdict.evidence import Growth


def compare_with_the_start(monitor: LoopMonitor) -> tuple[StateFacts, Growth | None]:
    """There is no growth to tell if a weight is too large to measure, or is ruined."""
    registry = monitor.job.registry
    with unobserved():
        state = floats_of(registry.parameters() + registry.buffers())
        reading = monitor.job.queue.norms([tensor for _, tensor in state])
        monitor.job.queue.read()
    never_initialised, constant, grown = set(), set(), []
    for (tracked, tensor), now in zip(state, reading.values):
        first = monitor.checks.harm_checker.first_norm(tracked)
        if first is None:
            continue
        # One that has changed may have been loaded since. One that is ruined has no norm to go by.
        is_as_it_came = math.isclose(first, now, rel_tol=0.01) or not math.isfinite(now)
        if tracked.name in monitor.checks.came_unwritten and is_as_it_came:
            never_initialised.add(tracked.name)
        if tracked.role == "buffer" and first == now:
            constant.add(tracked.name)
        if tensor.requires_grad and tensor.dim() > 1 and 0 < first < math.inf:
            grown.append(Growth(registry.label(tracked), first, now))
    facts = StateFacts(frozenset(never_initialised), frozenset(constant))
    if not all(math.isfinite(growth.now) for growth in grown):
        return facts, None
    return facts, max(grown, key=lambda growth: growth.factor, default=None)
