"""Notice when data streams through a log's calls, all of which the log would keep alive."""

from __future__ import annotations

import weakref
from typing import Any

from nandiag.compat import names
from nandiag.compat.tensors import dense_parts, unobserved
from nandiag.job.job import Job
from nandiag.rerun.call_log import CallLog

_MOST_CALLS, _WEIGH_EVERY = 50_000, 32
# How many new tensors a log may hold whatever their size, and how many bytes after those.
_STREAM, _STREAM_IN_TRAINING = (8, 16 << 20), (64, 512 << 20)


class LogWeigher:
    """Adds up the tensors that only the present log has held."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()  # What outlasts a log is the script's.
        self.begin()

    def begin(self) -> None:
        """Start over, for a new log."""
        self.due_at = _WEIGH_EVERY  # The number of calls at which to ask next.
        self._leaves_weighed = 0
        self._sizes: list[tuple[int, int]] = []  # Of the new storages, each after its id.

    def is_too_large(self, call_log: CallLog) -> bool:
        self.due_at = len(call_log.calls) + _WEIGH_EVERY
        with unobserved():
            return len(call_log.calls) > _MOST_CALLS or self._holds_too_much(call_log)

    def _holds_too_much(self, call_log: CallLog) -> bool:
        for leaf in call_log.leaves[self._leaves_weighed :]:
            for part in () if leaf.requires_grad else dense_parts(leaf):
                if (storage := part.untyped_storage()) not in self._seen:
                    self._seen.add(storage)
                    self._sizes.append((id(storage), storage.nbytes()))
        self._leaves_weighed = len(call_log.leaves)
        has_graph = names.next_node_number() != call_log.calls[0].first_node
        few, most = _STREAM_IN_TRAINING if has_graph else _STREAM
        if sum(size for _, size in self._sizes[few:]) <= most:
            return False
        held = self._gradients()
        self._sizes = [(key, size) for key, size in self._sizes if key not in held]
        return sum(size for _, size in self._sizes[few:]) > most

    def _gradients(self) -> set[int]:
        """The ids of their storages. They are new in each step, but the script holds them too."""
        weights = [tracked.tensor for tracked in self._job.registry.parameters()]
        named, _ = self._job.state_index.gradients(weights)
        return {id(gradient.untyped_storage()) for _, gradient in named}
