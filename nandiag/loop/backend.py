"""What the loop monitor tells and asks of a back end."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from nandiag.diagnosis import Kind
from nandiag.loop.context import StepContext
from nandiag.loop.incident import Alarm
from nandiag.loop.position import Site
from nandiag.loop.registry import StateTensor
from nandiag.loop.update import Update


class Backend:
    """Records what a step does, and decides how closely to look at it.

    There are two: the tracer behind `run`, and the watcher behind `watch`.
    """

    # Looking for harm.

    @abstractmethod
    def check_values(self, measure: Callable[[bool], object], can_wait: bool) -> None:
        """Check a loss or an output. `measure` is told whether the ruling comes later."""

    @abstractmethod
    def read_number(self, tensor: Tensor) -> float:
        """The value of a scalar on the CPU, read without a trace on the record."""

    @abstractmethod
    def check_gradients(self, update: Update) -> None:
        """Check the gradients that an update is about to apply."""

    @abstractmethod
    def check_update(self, update: Update) -> None:
        """Check the weights and the state that an update has just written."""

    @abstractmethod
    def measure_state(
        self, state: Sequence[tuple[StateTensor, Tensor]], site: Site, everything: bool
    ) -> None:
        """Measure those of these tensors that may have been harmed, or else `everything`."""

    @abstractmethod
    def examine(self, alarm: Alarm) -> None:
        """Find out whether the values are intended. If not, add them to the incident."""

    # Events. A back end overrides those that concern it.

    def before_new_step(self) -> None:
        """The last step's trailing work is done."""

    def begin(self, context: StepContext, same_step: bool) -> None:
        """A new context begins. With `same_step`, the work before it is still needed."""

    def backward(self, run: Callable[[], Any], roots: Sequence[Any]) -> Any:
        return run()

    def aside(self, run: Callable[[], Any]) -> Any:
        """Run something that fails if it is observed, such as an export."""
        return run()

    def before_model(self) -> None:
        """An outermost model call is about to begin."""

    def fetched(self, batch: Any) -> None:
        """A DataLoader has given this batch."""

    def pause(self) -> None:
        """An optimizer or a DataLoader is about to run."""

    def resume(self) -> None:
        """The script's own code goes on."""

    def closure_ended(self) -> None:
        """An optimizer's closure has returned, with finite gradients."""

    def before_applying(self, update: Update) -> None:
        """The gradients are checked, and the optimizer's own arithmetic comes next."""

    def updated(self) -> None:
        """An update is done, or was skipped."""

    def expect_harm(self) -> None:
        """The gradients are non-finite, and the script may apply them by hand."""

    def found_in_state(self, tracked: StateTensor, tensor: Tensor, kind: Kind, site: Site) -> None:
        """This tensor was non-finite when it was first seen."""

    def forget(self, tensors: list[Tensor]) -> None:
        """These tensors were replaced where the back end could not see it."""

    def capture_ended(self, graph: object) -> None:
        """The ops since the last such event went into this CUDA graph."""

    def graph_replays(self, graph: object) -> None:
        """This CUDA graph is about to be replayed."""

    def abandon_device(self) -> None:
        """The device can't be read any more."""

    # Questions.

    @abstractmethod
    def changed(self) -> bool:
        """Whether state may have been harmed since this was last asked."""

    @abstractmethod
    def wrote_parameters(self) -> bool:
        """Whether the script has updated its weights by hand."""

    @abstractmethod
    def is_unwritten(self, tensor: Tensor) -> bool:
        """Whether it is still as `torch.empty` left it."""

    def was_never_initialised(self, weight: Tensor) -> bool:
        """Asked when a weight is first seen."""
        return self.is_unwritten(weight)

    @abstractmethod
    def data_read(self) -> Iterator[tuple[Site, Tensor]]:
        """The tensors that the step's forward pass has read from outside, each with its reader."""

    @abstractmethod
    def has_overflowed(self, output: Tensor) -> bool:
        """Whether the infinities in a model's output were computed, unlike a mask's."""

    @abstractmethod
    def ops_that_can_assert(self) -> list[tuple[str, Site]]:
        """By name, those that ran on an accelerator after the last wait for it that succeeded."""

    def holds_too_much(self, context: StepContext) -> bool:
        """Whether to let go of the step's micro-batches so far."""
        return False

    def value_before_step(self, tensor: Tensor) -> Tensor | None:
        """What it held then, if that is known."""
        return None
