"""Open the checkpoint of `replay --script`, and choose how its state gets under the script."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from nandiag import saved
from nandiag.errors import UsageError
from nandiag.protocol import ScriptRequest
from nandiag.restore.restorer import Restorer
from nandiag.restore.resume import LoadSaved, Resume
from nandiag.tape import checkpoint


def restorer_for(
    request: ScriptRequest, refuse: Callable[[UsageError], NoReturn]
) -> tuple[ScriptRequest, Restorer | None]:
    """The request comes back without a limit if the restorer sets one at the recorded step."""
    restore = request.restore
    if restore is None:
        return request, None
    path = Path(restore.checkpoint)
    file = saved.open_saved(path, trust=restore.trust_pickle)
    if not checkpoint.is_ours(file.content):
        return request, LoadSaved(file, refuse)
    resume = Resume(checkpoint.read(file.content, path), restore.skip_ahead, refuse, request.steps)
    return replace(request, steps=None), resume
