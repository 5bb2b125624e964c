"""One call in the log, and the modes in which it ran."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nandiag.compat import names
from nandiag.job.position import Site
from nandiag.rerun.attributes import (
    Table,
)
from nandiag.rerun.python_state import Kept
from nandiag.rerun.recurrent import Draw
from nandiag.rerun.strays import Stray
from nandiag.tensors.containers import rebuild
from nandiag.tensors.rng import RngState


class Output(NamedTuple):
    """Stands for a tensor that an earlier call returned."""

    call: int
    position: int


TENSORS_OR_STAND_INS = (Tensor, Output, Stray)
Modes = tuple[bool, bool, tuple[tuple[str, torch.dtype], ...]]  # Grad, inference, autocast.


@dataclass(slots=True)
class LoggedCall:
    """One outermost call, with all that it takes to make it again."""

    function: Callable[..., Any]
    args: Any
    kwargs: Any
    site: Site
    modes: Modes
    first_node: int
    rng: RngState | None = None
    tables: Sequence[Table] = ()  # For a model: the attributes of its modules and arguments,
    found: Sequence[Table] = ()  # and what it found in them.
    kept: Sequence[Kept] = ()  # What it found in the containers and generators that it may change.
    called: Sequence[nn.Module] = ()  # For a model: the modules that ran inside it, in order.
    hooks: range = range(0)  # For a model: the ids of the hooks that were registered meanwhile.
    compiled: bool = False
    has_raised: bool = False  # Or is still running.
    draws: tuple[Draw, ...] = ()  # Of dropout masks, by cuDNN's recurrent layers.

    @property
    def name(self) -> str:
        """That of its function. A model has none."""
        is_model = isinstance(self.function, nn.Module)
        return "" if is_model else str(getattr(self.function, "__name__", ""))

    @property
    def is_backward(self) -> bool:
        return self.name == "backward"

    @property
    def has_state(self) -> bool:
        """Whether it calls a module that has weights or buffers."""
        return isinstance(self.function, nn.Module) and names.holds_tensors(self.function)

    def given(self) -> list[Any]:
        """The tensors and stand-ins among its arguments."""
        found: list[Any] = []
        rebuild((self.args, self.kwargs), found.append, TENSORS_OR_STAND_INS)
        return found


def modes_now(device_types: tuple[str, ...]) -> Modes:
    autocast: tuple[tuple[str, torch.dtype], ...] = ()
    if names.any_autocast():
        enabled = (kind for kind in device_types if torch.is_autocast_enabled(kind))
        autocast = tuple((kind, torch.get_autocast_dtype(kind)) for kind in enabled)
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast


def enter_modes(call: LoggedCall, scope: ExitStack) -> None:
    """Set the modes and the random state that the call first had."""
    grad, inference, autocast = call.modes
    scope.enter_context(torch.inference_mode(inference))
    scope.enter_context(torch.set_grad_enabled(grad))
    wanted = dict(autocast)
    for kind in {"cpu", "cuda", *wanted}:
        scope.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
        scope.callback(torch.set_autocast_dtype, kind, torch.get_autocast_dtype(kind))
        torch.set_autocast_enabled(kind, kind in wanted)
        torch.set_autocast_dtype(kind, wanted.get(kind, torch.get_autocast_dtype(kind)))
    if not wanted:
        torch.clear_autocast_cache()
    if call.rng:
        call.rng.restore()
