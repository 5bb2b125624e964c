"""DataLoaders: what runs inside one is phase `input`, and its batches are kept."""

from __future__ import annotations

from typing import Any

from nandiag.compat.hooks.loaders import Fetch
from nandiag.compat.tensors import unobserved
from nandiag.loop.context import Batch
from nandiag.loop.monitor import LoopMonitor
from nandiag.tensors import stats
from nandiag.tensors.containers import tensors_in


def next_batch(monitor: LoopMonitor, fetch: Fetch) -> Any:
    thread = monitor.position.thread
    if not monitor.observing or thread.loading:
        return fetch.run()
    if not thread.layers:
        monitor.relieve()
    thread.loading += 1
    monitor.backend.pause()
    try:
        content = monitor.restorer.next_batch(fetch)
        with unobserved():
            monitor.backend.fetched(content)
            monitor.context.bytes += sum(stats.size_of(t) for t in tensors_in(content))
    finally:
        thread.loading -= 1
        monitor.backend.resume()
    context = monitor.context
    context.fetches, context.ahead = context.fetches + 1, context.ahead + 1
    context.batches.append(Batch(content, fetch.indices, fetch.again))
    return content
