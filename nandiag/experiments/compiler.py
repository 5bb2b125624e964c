"""Find the stage and the call at which a step fails that is finite without torch.compile.

A tape holds no compiled code. So these experiments run the step's own calls, which `watch` has.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from nandiag.diagnosis import Blame, Cure, Experiment
from nandiag.experiments.bench import LEAST_SECONDS
from nandiag.verdict.evidence import Tried

# How to make each of the step's compiled calls, by its number among them.
Stance = Callable[[int], AbstractContextManager[Any]]
# Runs the step that way. Returns whether it failed, or None if it could not run.
Fails = Callable[[Stance], bool | None]

_TESTED = "the compiled calls' results and the gradients stayed finite"


def as_it_was(number: int) -> AbstractContextManager[Any]:
    return nullcontext()


def conduct(fails: Fails, names: Sequence[str], may_compile: bool) -> tuple[Tried, int]:
    """Narrow down a failure of the compiled calls `names`. Also returns the call to blame.

    Unless it `may_compile`, nothing is added to the compiler's caches, which the job goes on with.
    """
    made = [Experiment("compiler", "eager", True), Experiment("compiler", "as compiled", False)]
    deadline = time.monotonic() + LEAST_SECONDS

    def is_finite(change: str, stance: Stance) -> bool | None:
        failed = fails(stance) if time.monotonic() < deadline else None
        if failed is None:
            return None
        made.append(Experiment("compiler", change, not failed))
        return not failed

    blamed, what = 0, ", ".join(dict.fromkeys(names))
    for name in dict.fromkeys(names) if len(set(names)) > 1 else ():
        if is_finite(f"only {name} eager", _eager_for(name, names)):
            blamed, what = names.index(name), name
            break
    traces_well = is_finite("aot_eager", _with_aot_eager) if may_compile else None
    why = {
        None: f"The step is finite with {what} uncompiled.",
        True: f"The backend's code for {what} fails, and aot_eager's does not.",
        False: f"Tracing {what} goes wrong: it fails with aot_eager too, and not uncompiled.",
    }[traces_well]
    cure = Cure(
        "compiler", f"Leave {what} uncompiled", "torch.compile(..., disable=True)", tested=_TESTED
    )
    return Tried(tuple(made), cure, Blame("compiler", why)), blamed


def _eager_for(name: str, names: Sequence[str]) -> Stance:
    def stance(number: int) -> AbstractContextManager[Any]:
        return torch.compiler.set_stance("force_eager") if names[number] == name else nullcontext()

    return stance


def _with_aot_eager(number: int) -> AbstractContextManager[Any]:
    stance: AbstractContextManager[Any] = torch.compiler.set_stance(force_backend="aot_eager")
    return stance
