"""Follow CUDA graphs: count the updates that a replay makes, and check the state after it."""

from __future__ import annotations

import weakref
from typing import Any

from torch.optim import Optimizer

from nandiag.compat.hooks.training import Run
from nandiag.job.job import Job
from nandiag.loop.backend import Backend
from nandiag.loop.updates import Updates


class CudaGraphs:
    """Listens to the capture and the replays of each graph."""

    def __init__(self, job: Job, backend: Backend, updates: Updates) -> None:
        self._job, self._backend, self._updates = job, backend, updates
        self._optimizers: weakref.WeakKeyDictionary[Any, list[weakref.ref[Optimizer]]] = (
            weakref.WeakKeyDictionary()
        )

    def capture_ended(self, graph: object) -> None:
        self._optimizers[graph] = self._updates.take_captured()
        self._backend.capture_ended(graph)

    def replay(self, run: Run, graph: object) -> Any:
        job = self._job
        if not job.observing:
            return run()

        def replay() -> Any:
            self._backend.graph_replays(graph)
            return run()

        known = self._optimizers.get(graph, ())
        optimizers = [optimizer for own in known if (optimizer := own()) is not None]
        if optimizers:
            return self._updates.replayed_updates(replay, optimizers)
        return replay()
