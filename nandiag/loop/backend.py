"""What the supervisor tells and asks of whatever makes the record."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

from torch import Tensor
from torch.optim import Optimizer

from nandiag.diagnosis import Kind
from nandiag.loop.context import StepContext
from nandiag.loop.harm_checker import Harm
from nandiag.loop.position import Site
from nandiag.loop.registry import StateTensor

# How an update runs: op by op, unseen and to be checked after, or unseen because it can't fail.
Passage = Literal["seen", "unseen", "safe"]


class Backend:
    """The tracer, or the watcher that can rewind under one. Each overrides what concerns it."""

    traces = False

    # Events.

    def begin(self, context: StepContext, same_step: bool) -> None:
        """A new page begins. With `same_step`, the work before it is still needed."""

    def backward(self, run: Callable[[], Any], roots: Sequence[Any]) -> Any:
        return run()

    def fetched(self, batch: Any) -> None:
        """A DataLoader has given this batch."""

    def pause(self) -> None:
        """An optimizer or a DataLoader is about to run."""

    def resume(self) -> None:
        """The script's own code goes on."""

    def closure_ended(self) -> None:
        """An optimizer's closure has returned, with finite gradients."""

    def update_checked(self, checked: bool) -> None:
        """Whether the update's results were looked at, or only known to be bounded."""

    def updated(self) -> None:
        """An update is done, or was skipped."""

    def expect_harm(self) -> None:
        """The gradients are non-finite, and the script may apply them by hand."""

    def found_in_state(self, tracked: StateTensor, tensor: Tensor, kind: Kind, site: Site) -> None:
        """This tensor was non-finite when it was first seen."""

    def forget(self, tensors: list[Tensor]) -> None:
        """These tensors were replaced behind the source's back."""

    def capture_ended(self, graph: object) -> None:
        """The ops since the last such event went into this CUDA graph."""

    def graph_replays(self, graph: object) -> None:
        """This CUDA graph is about to be replayed."""

    def abandon_device(self) -> None:
        """The device can't be read any more."""

    # An update that a tracer lets pass unseen.

    def lets_update_pass(self, optimizer: Optimizer, bounded: Callable[[], bool]) -> Passage:
        """`bounded` tells whether it stays finite if its state is as the last update left it."""
        return "seen"

    def step_back_in(self) -> None:
        """The update is over."""

    def undo_update(self) -> None:
        """It went wrong, and is going to be made again."""

    # Questions.

    def changed(self) -> bool:
        """Whether state may have been harmed since this was last asked."""
        return True

    def may_be_bad(self, tensor: Tensor) -> bool:
        return True

    def written(self) -> list[Tensor]:
        """The older tensors that the script has written unchecked, such as averaged weights."""
        return []

    def value_before_step(self, tensor: Tensor) -> Tensor | None:
        """What it held then, if that is known."""
        return None

    def wrote_parameters(self) -> bool:
        return True

    def ops_that_can_assert(self) -> list[tuple[str, Site]]:
        """By name, those that ran on an accelerator after the last wait for it that succeeded."""
        return []

    def confirm(self, harm: Harm) -> bool:
        """Put the harm on the record. False if the values turn out to be intended."""
        return True
