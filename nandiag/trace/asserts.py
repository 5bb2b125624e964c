"""Name the ops that may have failed a device-side assert, since the device will not say."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nandiag.job.position import Site
from nandiag.tensors.scalars import ScalarQueue
from nandiag.trace.record import LiveOp

_CPU = torch.device("cpu")


class AssertingOps:
    """The ops that can assert, among those that the device is not known to have got through."""

    def __init__(self, queue: ScalarQueue) -> None:
        self._queue = queue
        self._waits = queue.waits
        self._sites: dict[object, tuple[str, Site]] = {}

    def note(self, op: LiveOp) -> None:
        if {ref.storage.device for ref in op.reads} <= {_CPU} and not self._queue.defer_on_cpu:
            return
        if self._waits != self._queue.waits:
            self._waits, self._sites = self._queue.waits, {}
        self._sites.setdefault((op.traits.name, op.site.stack), (op.traits.name, op.site))

    def since_last_wait(self) -> list[tuple[str, Site]]:
        return list(self._sites.values()) if self._waits == self._queue.waits else []


def try_on_the_cpu(run: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Raise the error that the CPU gives where a device would assert."""
    copies = [value.cpu() if isinstance(value, Tensor) else value for value in args]
    named = {k: v.cpu() if isinstance(v, Tensor) else v for k, v in kwargs.items()}
    named.pop("generator", None)
    with torch.random.fork_rng(devices=[]):
        run(*copies, **named)
