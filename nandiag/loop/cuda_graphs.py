"""Follow CUDA graphs: count the updates that a replay makes, and check the state after it."""

from __future__ import annotations

import weakref
from typing import Any

from torch.optim import Optimizer

from nandiag.compat.hooks.training import Run
from nandiag.loop.monitor import LoopMonitor
from nandiag.loop.updates import Updates


class CudaGraphs:
    def __init__(self, monitor: LoopMonitor, updates: Updates) -> None:
        self._monitor, self._updates = monitor, updates
        self._optimizers: weakref.WeakKeyDictionary[Any, list[weakref.ref[Optimizer]]] = (
            weakref.WeakKeyDictionary()
        )

    def capture_ended(self, graph: object) -> None:
        self._optimizers[graph] = self._updates.take_captured()
        self._monitor.backend.capture_ended(graph)

    def replay(self, run: Run, graph: object) -> Any:
        monitor = self._monitor
        if not monitor.observing:
            return run()

        def replay() -> Any:
            monitor.backend.graph_replays(graph)
            return run()

        known = self._optimizers.get(graph, ())
        optimizers = [optimizer for own in known if (optimizer := own()) is not None]
        if optimizers and not monitor.rerunning:
            return self._updates.replayed_updates(replay, optimizers)
        return replay()
