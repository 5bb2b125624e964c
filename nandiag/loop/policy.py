"""What the loop monitor asks of a command at the turning points of a run."""

from __future__ import annotations

from abc import abstractmethod

from torch.optim import Optimizer

from nandiag.loop.incident import Alarm, Incident
from nandiag.loop.update import Update


class Policy:
    """Decides whether training stops, goes on, or goes on without an update.

    To end the run, a method does not return.
    """

    @property
    def goes_on(self) -> bool:
        """Whether training may go on after this alarm, so that examining it must leave no trace."""
        return False

    @abstractmethod
    def on_harm(self, incident: Incident) -> None:
        """Harm is confirmed. If this returns, the incident is dropped and training goes on."""

    @abstractmethod
    def on_limit(self) -> None:
        """The last step that was asked for is done. If this returns, the limit is lifted."""

    @abstractmethod
    def on_progress(self, steps: int) -> None:
        """This many steps are done."""

    def is_new(self, alarm: Alarm) -> bool:
        """False if it only follows from a fault that has been reported. Then nobody examines it."""
        return True

    def after_harm(self) -> None:
        """A reported incident has been dropped, and all is as the script left it."""

    def on_step_begin(self) -> None:
        """A step's first model call or backward pass is about to run."""

    def drops(self, update: Update, has_begun: bool) -> bool:
        """Whether to leave out this update. `has_begun`: it may have moved the weights already."""
        return False

    def on_update(self, optimizer: Optimizer, applied: bool) -> None:
        """An update is over. If it was not applied, we, GradScaler or the script dropped it."""
