"""Give a bad tensor of the first run an origin, by copying its twin from the second run into it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from nandiag.checks.harm_checker import Harm
from nandiag.compat.tensors import unobserved
from nandiag.job.position import Position
from nandiag.rerun.saved_state import SavedState
from nandiag.rerun.stand_ins import CannotBeCopied
from nandiag.tensors import stats
from nandiag.tensors.containers import named_floats
from nandiag.trace.tracer import Tracer


def pass_origin_on(result: Tensor, harms: Iterable[Harm], tracer: Tracer) -> None:
    """Write a call's result into the harmed tensor that is its twin from the first run.

    No logged call leads to a new `nn.Parameter`, to what a direct `forward` returns, or to a
    gradient that the script has moved to another attribute.
    """
    harms = (h for h in harms if h.reached == "gradient" or not h.in_training)
    for bad in (bad for harm in harms for bad in harm.bad_tensors):
        with unobserved():
            is_twin = bad.tensor.shape == result.shape and stats.same_values(bad.tensor, result)
            is_twin = is_twin and not tracer.writes.was_made(bad.tensor)
            is_twin = is_twin and tracer.writes.was_made(result)
        if is_twin:
            with torch.inference_mode(bad.tensor.is_inference()):
                bad.tensor.data.copy_(result.detach())


def reload_bad_batches(position: Position, tracer: Tracer, goes_on: bool) -> None:
    """Load a bad batch again under the tracer, to see whether a torch op made its values."""
    for batch in list(position.context.batches)[-4:]:
        with unobserved():
            old = [tensor for _, tensor in named_floats(batch.content)]
            if batch.reload is None or not any(map(stats.kind_of, old)):
                continue
        if rng := position.context.rng_before_data:
            rng.restore()
        with position.loading():
            for target, source in zip(old, _reloaded(batch.reload, position, goes_on)):
                with unobserved():
                    is_same = stats.same_values(*map(stats.bad_elements, (target, source)))
                    was_made = tracer.writes.was_made(source)
                if is_same and was_made:
                    target.copy_(source)


def _reloaded(reload: Callable[[], Any], position: Position, goes_on: bool) -> list[Tensor]:
    """The tensors of a batch. There are none if loading it would change its dataset."""
    dataset = SavedState(strict=goes_on)
    try:
        dataset.add([reload])
        return [tensor for _, tensor in named_floats(position.beneath((), reload))]
    except CannotBeCopied:
        return []
    finally:
        dataset.put_back()
