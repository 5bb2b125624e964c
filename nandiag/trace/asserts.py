"""Device-side asserts. After one, the device answers nothing, and does not say which op it was."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nandiag.observe.position import Site
from nandiag.observe.probe import Gauge
from nandiag.trace.record import Call

_CPU = torch.device("cpu")


class AssertingOps:
    """The ops that can assert, among those that the device is not known to have got through."""

    def __init__(self, gauge: Gauge) -> None:
        self._gauge = gauge
        self._waits = gauge.waits
        self._sites: dict[object, tuple[str, Site]] = {}

    def note(self, call: Call) -> None:
        if all(ref.slot.device == _CPU for ref in call.reads) and not self._gauge.defer_on_cpu:
            return
        if self._waits != self._gauge.waits:
            self._waits, self._sites = self._gauge.waits, {}
        self._sites.setdefault((call.facts.name, call.site.stack), (call.facts.name, call.site))

    def since_last_wait(self) -> list[tuple[str, Site]]:
        return list(self._sites.values()) if self._waits == self._gauge.waits else []


def try_on_the_cpu(run: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Raise the error that the CPU gives where a device would assert."""
    copies = [value.cpu() if isinstance(value, Tensor) else value for value in args]
    named = {k: v.cpu() if isinstance(v, Tensor) else v for k, v in kwargs.items()}
    named.pop("generator", None)
    with torch.random.fork_rng(devices=[]):
        run(*copies, **named)
