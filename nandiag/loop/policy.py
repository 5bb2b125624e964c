"""What the loop asks of a command at the turning points of a run."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from nandiag.checks.incident import Alarm, Incident
from nandiag.checks.update import Update
from nandiag.compat.hooks.loaders import Fetch

BAD_GRADIENT, BAD_LOSS = "bad gradient", "bad loss"


class Policy:
    """Decides whether training stops, goes on, or goes on without an update.

    To end the run, a method does not return.
    """

    may_drop_updates = False

    @property
    def goes_on(self) -> bool:
        """Whether training may go on after this alarm, so that examining it must leave no trace."""
        return False

    @abstractmethod
    def on_harm(self, incident: Incident) -> None:
        """Harm is confirmed. If this returns, the incident is dropped and training goes on."""

    def on_limit(self) -> None:
        """The last step that was asked for is done. If this returns, training goes on."""

    def on_progress(self, steps: int) -> None:
        """This many steps are done."""

    def is_new(self, alarm: Alarm) -> bool:
        """False if it only follows from a fault that has been reported. Then nobody examines it."""
        return True

    def after_harm(self) -> None:
        """A reported incident has been dropped, and all is as the script left it."""

    def on_step_begin(self) -> None:
        """A step's first model call or backward pass is about to run."""

    def on_backward(self, roots: Sequence[Any], inputs: Sequence[Any]) -> None:
        """A backward pass is about to begin. If there are `inputs`, only they get gradients."""

    def on_clearing(self, owner: Optimizer | nn.Module) -> None:
        """The script is about to clear the gradients of this optimizer or model."""

    def reasons_to_drop(self, update: Update, alarm: Alarm | None) -> frozenset[str]:
        """This rank's own, before the alarm of the update's check is examined."""
        return frozenset()

    def drops(self, update: Update, reasons: frozenset[str], has_begun: bool) -> bool:
        """Whether to leave out this update. `has_begun`: it may have moved the weights already."""
        return False

    def on_update(self, optimizer: Optimizer, applied: bool) -> None:
        """An update is over. If it was not applied, we, GradScaler or the script dropped it."""


class StateRestorer:
    """Sets up the state that a step runs on. This one leaves the script as it is."""

    def before_work(self, model: bool) -> None:
        """A model call, a backward pass or an update is about to begin."""

    def before_update(self, optimizer: Optimizer) -> None:
        """An update is about to begin. Called after `before_work`."""

    def step_ended(self) -> None:
        """A step has ended, and the next one's data has yet to be drawn."""

    def needs_another_step(self) -> bool:
        """Whether to go on although the limit is reached. If so, it has raised the limit."""
        return False

    def next_batch(self, fetch: Fetch) -> Any:
        """The batch that the script gets from its DataLoader."""
        return fetch.run()
