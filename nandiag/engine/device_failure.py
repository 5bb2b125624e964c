"""Find out whether the devices can still be read, and say what to do if they can't."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence

import torch

from nandiag import words
from nandiag.compat import accelerators
from nandiag.diagnosis import Event

_MOST_OPS = 12


def answer_within(devices: Iterable[torch.device], seconds: float) -> bool:
    """False if a device has failed, or is stuck in a collective that another rank has left."""
    errors: list[Exception | None] = []
    waiter = threading.Thread(
        target=lambda: errors.append(accelerators.error_of(devices, all_streams=True)), daemon=True
    )
    waiter.start()
    waiter.join(seconds)
    return errors == [None]


def notes(suspects: Sequence[Event]) -> list[str]:
    """`suspects` are the ops that can assert, and that ran after the last wait that succeeded."""
    places = (f"{e.op} ({e.file}:{e.line})" if e.file else str(e.op) for e in suspects)
    listed = words.listing(list(dict.fromkeys(places)), _MOST_OPS)
    return [
        "A device reports a failure late, so the line above may be innocent. "
        + (
            f"These ran since it last answered, and can assert: {listed}."
            if suspects
            else "No op that is known to assert ran since it last answered."
        ),
        "An assert usually means a label or an index out of range. For the exact line, run with "
        "--device cpu, or with CUDA_LAUNCH_BLOCKING=1 in the environment.",
    ]
