"""DataLoaders: what runs inside one is phase `input`, and its batches are kept."""

from __future__ import annotations

from typing import Any

from nandiag.compat.hooks.loaders import Fetch
from nandiag.compat.tensors import unobserved
from nandiag.job.context import Batch
from nandiag.job.job import Job
from nandiag.loop.backend import Backend
from nandiag.loop.policy import StateRestorer
from nandiag.loop.steps import Steps
from nandiag.tensors import stats
from nandiag.tensors.containers import tensors_in


class Loading:
    """Listens to every DataLoader."""

    def __init__(self, job: Job, steps: Steps, backend: Backend, restorer: StateRestorer) -> None:
        self._job, self._steps, self._backend, self._restorer = job, steps, backend, restorer

    def next_batch(self, fetch: Fetch) -> Any:
        """Fetch a batch for the script, and keep it with the step."""
        job, position = self._job, self._job.position
        if not job.observing or position.thread.loading:
            return fetch.run()
        if not position.thread.layers:
            self._steps.rotate_if_large()
        self._backend.pause()
        try:
            with position.loading():
                content = self._restorer.next_batch(fetch)
                try:
                    with unobserved():
                        self._backend.fetched(content)
                        size = sum(map(stats.size_of, tensors_in(content)))
                except Exception as error:
                    job.notes.step_aside("A batch", error)
                    return content
        finally:
            self._backend.resume()
        batch = Batch(
            content,
            fetch.indices,
            fetch.again,
            fetch.may_end_in_one,
            fetch.is_last,
            fetch.workers_again,
        )
        position.context.note_batch(batch, size)
        return content
