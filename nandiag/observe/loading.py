"""DataLoaders: what runs inside one is phase `input`, and its batches are kept."""

from __future__ import annotations

from typing import Any

from nandiag.internals.loaders import Fetch
from nandiag.internals.tensors import unobserved
from nandiag.observe import probe
from nandiag.observe.journal import Batch
from nandiag.observe.supervisor import Supervisor


def next_batch(supervisor: Supervisor, fetch: Fetch) -> Any:
    thread = supervisor.position.thread
    if not supervisor.observing or thread.loading:
        return fetch.run()
    if not thread.layers:
        supervisor.relieve()
    thread.loading += 1
    supervisor.source.look_away()
    try:
        content = supervisor.stage.next_batch(fetch)
        with unobserved():
            supervisor.source.fetched(content)
            supervisor.page.bytes += sum(probe.size_of(t) for _, t in probe.tensors_in(content))
    finally:
        thread.loading -= 1
        supervisor.source.look_back()
    page = supervisor.page
    page.fetches, page.ahead = page.fetches + 1, page.ahead + 1
    page.batches.append(Batch(content, fetch.indices, fetch.again))
    return content
