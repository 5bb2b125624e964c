"""Open the checkpoint of `replay --script`, and choose how its state gets under the script."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from nandiag import saved
from nandiag.errors import UsageError
from nandiag.loop.monitor import StateRestorer
from nandiag.protocol import ScriptRequest
from nandiag.restore.feeding import WitnessFeeder
from nandiag.restore.resume import LoadSaved, Resume
from nandiag.tape import checkpoint
from nandiag.tape.witness import Witness


def restorer_for(
    request: ScriptRequest, refuse: Callable[[UsageError], NoReturn]
) -> tuple[ScriptRequest, StateRestorer | None]:
    """The request comes back without a limit if the restorer sets one at the recorded step."""
    restore = request.restore
    if request.witness:
        return request, WitnessFeeder(Witness.load(Path(request.witness)))
    if restore is None:
        return request, None
    path = Path(restore.checkpoint)
    file = saved.open_saved(path, trust=restore.trust_pickle)
    if not checkpoint.is_ours(file.content):
        return request, LoadSaved(file, refuse)
    resume = Resume(checkpoint.read(file.content, path), restore.skip_ahead, refuse, request.steps)
    return replace(request, steps=None), resume
