"""Find the op that made a bad value in a DataLoader's worker, by loading that batch again here."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from nandiag.checks.harm_checker import HarmChecker
from nandiag.checks.incident import Incident
from nandiag.compat.tensors import unobserved
from nandiag.debugging import swallowing
from nandiag.history.run_history import RunHistory
from nandiag.job.job import Job
from nandiag.rerun import isolation
from nandiag.rerun.saved_state import SavedState
from nandiag.tape.provenance import culprit
from nandiag.tensors import stats
from nandiag.tensors.containers import named_floats
from nandiag.tensors.rng import RngState
from nandiag.trace.record import LiveOrigin
from nandiag.trace.tracer import Tracer

log = logging.getLogger(__name__)

_NOT_AGAIN = (
    "A DataLoader's worker gave this batch, and loading it again did not give the same values. "
    "With num_workers=0, nandiag sees the ops that make it."
)


def origins_in_workers(
    job: Job, tracer: Tracer, incident: Incident
) -> dict[LiveOrigin, LiveOrigin]:
    """For a culprit that arrived in a worker's batch: the origin that loading it again shows."""
    provenance = culprit([check.provenances for check in incident.checks])
    arrival = provenance.origin if provenance else None
    if arrival is None or arrival.op or arrival.ref is None:
        return {}
    batches = (batch for segment in tracer.op_buffer.segments for batch in segment.context.batches)
    for batch in (batch for batch in batches if batch.reload_workers):
        with unobserved():
            fields = [tensor for _, tensor in named_floats(batch.content)]
            storages = [[ref.storage for ref, _ in tracer.storages.parts([t])] for t in fields]
        for place in (n for n, own in enumerate(storages) if arrival.ref.storage in own):
            assert batch.reload_workers
            with swallowing(log, "loading a worker's batch again"):
                is_same, made = _load_again(job, batch.reload_workers, place, fields[place])
                if is_same:
                    return {arrival: made} if made else {}
            job.notes.note(_NOT_AGAIN)
            return {}
    return {}


def _load_again(
    job: Job, reload: Callable[[], Any], place: int, original: Tensor
) -> tuple[bool, LiveOrigin | None]:
    """Whether the same elements of that field are bad again, and the op that made them, if any."""
    own = job.for_second_run()
    own.position.preparing = True  # So each origin is explained on the spot.
    tracer = Tracer(own, HarmChecker(own), RunHistory(own).curves)
    with ExitStack() as scope:
        dataset = SavedState(strict=False)
        dataset.add([reload])
        scope.callback(dataset.put_back)
        scope.callback(RngState.now(None).restore)
        isolation.isolate(scope)
        tracer.dispatcher.push_here()
        scope.callback(tracer.dispatcher.pop_here)
        again = [tensor for _, tensor in named_floats(own.position.beneath((), reload))][place]
    with unobserved():
        tracer.checker.flush()
        is_same = stats.same_values(stats.bad_elements(again), stats.bad_elements(original))
        provenance = culprit([tracer.tracker.provenances(tracer.storages.ref(again))])
    return is_same, provenance.origin if provenance and provenance.origin.op else None
