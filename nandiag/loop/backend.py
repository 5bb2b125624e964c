"""What the loop tells and asks of a back end. A back end never acts on what it finds."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from nandiag.checks.incident import Alarm, Incident
from nandiag.checks.state import WriteRecord
from nandiag.checks.update import Update
from nandiag.job.context import StepContext
from nandiag.job.position import Site


class Backend:
    """Records what a step does, and decides how closely to look at it.

    There are two: the tracer behind `run`, and the watcher behind `watch`.
    """

    # Whether each loss, output and write is ruled on at once, and not with the next update.
    checks_at_once: bool
    writes: WriteRecord

    # Looking for harm.

    @abstractmethod
    def check_gradients(self, update: Update) -> Alarm | None:
        """Check the gradients that an update is about to apply."""

    @abstractmethod
    def check_update(self, update: Update) -> Alarm | None:
        """Check the weights and the state that an update has just written."""

    @abstractmethod
    def examine(self, alarm: Alarm, incident: Incident, goes_on: bool) -> bool:
        """Add the alarm's values to the incident, unless they are intended.

        Returns whether it is time to report. If training `goes_on`, this must leave no trace once
        the incident has been cleaned up.
        """

    # Events. A back end overrides those that concern it.

    def begin(self, context: StepContext, same_step: bool) -> None:
        """A new context begins. With `same_step`, the work before it is still needed."""

    def backward(self, run: Callable[[], Any], roots: Sequence[Any]) -> Any:
        """Run a backward pass."""
        return run()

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

    def capture_ended(self, graph: object) -> None:
        """The ops since the last such event went into this CUDA graph."""

    def graph_replays(self, graph: object) -> None:
        """This CUDA graph is about to be replayed."""

    # Questions.

    @abstractmethod
    def read_number(self, tensor: Tensor) -> float:
        """The value of a scalar on the CPU, read without a trace on the record."""

    @abstractmethod
    def data_read(self) -> Iterator[tuple[Site, Tensor]]:
        """The tensors that the step's forward pass has read from outside, each with its reader."""

    def holds_too_much(self, context: StepContext) -> bool:
        """Whether to let go of the step's micro-batches so far."""
        return False

    def groups_in_record(self) -> set[str]:
        """The process groups whose ranks would all have to run the step again, to examine it."""
        return set()
