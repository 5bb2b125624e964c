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
    position = monitor.position
    if not monitor.observing or position.thread.loading:
        return fetch.run()
    if not position.thread.layers:
        monitor.rotate_if_large()
    monitor.backend.pause()
    try:
        with position.loading():
            content = monitor.restorer.next_batch(fetch)
            try:
                with unobserved():
                    monitor.backend.fetched(content)
                    size = sum(map(stats.size_of, tensors_in(content)))
            except Exception as error:
                monitor.step_aside("A batch", error)
                return content
    finally:
        monitor.backend.resume()
    monitor.context.note_batch(Batch(content, fetch.indices, fetch.again, fetch.may_be_short), size)
    return content
