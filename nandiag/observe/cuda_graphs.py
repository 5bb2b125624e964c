"""Follow CUDA graphs: count the updates that a replay makes, and check the state after it."""

from __future__ import annotations

import weakref
from typing import Any

from torch.optim import Optimizer

from nandiag.internals.loop import Run
from nandiag.observe.supervisor import Supervisor
from nandiag.observe.updates import Updates


class CudaGraphs:
    def __init__(self, supervisor: Supervisor, updates: Updates) -> None:
        self._supervisor, self._updates = supervisor, updates
        self._optimizers: weakref.WeakKeyDictionary[Any, list[weakref.ref[Optimizer]]] = (
            weakref.WeakKeyDictionary()
        )

    def capture_ended(self, graph: object) -> None:
        self._optimizers[graph] = self._updates.take_captured()
        self._supervisor.source.capture_ended(graph)

    def replay(self, run: Run, graph: object) -> Any:
        supervisor = self._supervisor
        if not supervisor.observing:
            return run()

        def replay() -> Any:
            supervisor.source.graph_replays(graph)
            return run()

        known = self._optimizers.get(graph, ())
        optimizers = [optimizer for own in known if (optimizer := own()) is not None]
        if optimizers and not supervisor.rewinding:
            return self._updates.replayed_updates(replay, optimizers)
        return replay()
