"""An edit of one line, and the numbers to try in it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from nandiag.causes.phrases import epsilon, margin
from nandiag.experiments.running import Change
from nandiag.tape.ops import Op
from nandiag.tensors.stats import INEXACT


@dataclass(frozen=True)
class Edit:
    """A change to the script, in words, as code, and as it acts on the tape."""

    change: str
    code: str
    apply: Change
    # Once it has run: whether it made up values, where it should have moved them by a hair.
    hides: Callable[[], bool] = lambda: False


Ladder = list[Edit]  # One edit with several numbers, the gentlest first.


def dtype_of(op: Op) -> torch.dtype:
    """The real dtype that the op computes in."""
    dtypes = (view.dtype for view in op.outputs + op.reads if view.dtype in INEXACT)
    return next(dtypes, torch.float32).to_real()


def epsilons(dtype: torch.dtype) -> list[str]:
    """Guards against 0, as they are written."""
    least = int(epsilon(dtype).removeprefix("1e"))
    return [f"1e{power}" for power in (least, least * 3 // 4, least // 2)]


def margins(dtype: torch.dtype) -> list[str]:
    """Guards against 1, as they are written."""
    least = int(margin(dtype).removeprefix("1e"))
    return [f"1e{power}" for power in range(least, min(least + 3, 0))]
