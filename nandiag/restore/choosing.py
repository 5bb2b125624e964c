"""Open the checkpoint of `replay --script`, and choose how its state gets under the script."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from nandiag import saved
from nandiag.errors import UsageError
from nandiag.loop.monitor import StateRestorer
from nandiag.protocol import Job
from nandiag.restore.resume import LoadSaved, Resume
from nandiag.tape import checkpoint


def restorer_for(
    job: Job, refuse: Callable[[UsageError], NoReturn]
) -> tuple[Job, StateRestorer | None]:
    """The job comes back with the number of steps that the checkpoint calls for."""
    if job.checkpoint is None:
        return job, None
    path = Path(job.checkpoint)
    file = saved.open_saved(path, trust=job.trust_pickle)
    if not checkpoint.is_ours(file.content):
        return job, LoadSaved(file, refuse)
    resume = Resume(checkpoint.read(file.content, path), job.skip_ahead, refuse)
    return replace(job, steps=resume.limit(job.steps)), resume
