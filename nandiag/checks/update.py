"""One optimizer update: its gradients, and the state that it writes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from nandiag.checks.harm_checker import HarmChecker
from nandiag.compat.hooks import training
from nandiag.compat.tensors import unobserved
from nandiag.history.curves import Row
from nandiag.job.position import Site
from nandiag.models.registry import StateTensor, parameters_of
from nandiag.models.state_index import StateIndex
from nandiag.tensors import stats
from nandiag.tensors.scalars import Reading

FULL_CHECK_EVERY = 64  # Updates, for the state that is not looked at every time.
_COMPARED_WEIGHTS = 8
_SAFE_GRADIENT = 1e15  # Below this norm, no float32 moment of torch's optimizers can overflow.


class Update:
    """A call of `optimizer.step`, and what has been measured of it."""

    def __init__(
        self,
        optimizer: Optimizer,
        site: Site,
        row: Row,
        state_index: StateIndex,
        harm_checker: HarmChecker,
        is_skipped: bool = False,
    ) -> None:
        """`is_skipped`: GradScaler has left it out, so the optimizer's own guard plays no part."""
        self.optimizer, self.site, self.is_skipped = optimizer, site, is_skipped
        self.parameters = parameters_of(optimizer)
        self.new_parameters = state_index.new_parameters(optimizer, self.parameters)
        self.traits = state_index.traits(optimizer)
        self._row, self._state_index, self._harm_checker = row, state_index, harm_checker
        self._gradients = Reading([])
        self._skipped: Reading | None = None  # A fused optimizer's own word that it skips.
        self._weights: list[tuple[Tensor, Tensor]] = []  # A few, each with a copy from before.

    def measure_gradients(self) -> None:
        """They are no harm if a fused kernel skips them, or if the optimizer guards itself."""
        harm_checker, queue = self._harm_checker, self._harm_checker.queue
        named, layers = self._state_index.gradients(self.parameters)
        found_inf, scale = training.fused_scaling(self.optimizer)
        unscale = None if scale is None else queue.scalars([scale.reshape(())])
        skipped = None if found_inf is None else queue.scalars([found_inf.reshape(())])
        if self.traits.guards_itself and not self.is_skipped:
            self._gradients = queue.norms([tensor for _, tensor in named])
            harm_checker.await_reading(self._gradients)
        else:
            self._gradients = harm_checker.values("gradient", named, self.site, unless=skipped)
        self._skipped = skipped
        self._row.note_gradients(layers, self._gradients, unscale)

    @property
    def has_gradients(self) -> bool:
        return bool(self._gradients.values)

    def note_weights_if_in_doubt(self) -> None:
        """Copy a few weights, if only they can show whether the optimizer makes this update.

        One that guards itself may leave out bad gradients, and another may keep its own.
        """
        may_skip = self.traits.guards_itself and not self._gradients.finite
        may_have_its_own = not (self.traits.stock or self.has_gradients)
        if may_skip or may_have_its_own:
            with unobserved():
                weights = [tensor for _, tensor in self._state_index.parameters(self.optimizer)]
                trained = [weight for weight in weights if weight.grad is not None] or weights
                smallest = sorted(trained, key=Tensor.numel)[:_COMPARED_WEIGHTS]
                self._weights = [(weight, weight.clone()) for weight in smallest]

    @property
    def has_moved_weights(self) -> bool:
        """Whether any of those that were copied has changed."""
        if not self._weights:
            return False
        with unobserved():
            return not all(stats.same_values(now, before) for now, before in self._weights)

    @property
    def has_guarded_itself(self) -> bool:
        return bool(self._weights) and self.has_gradients and not self.has_moved_weights

    @property
    def skipped_itself(self) -> bool:
        return bool(self._skipped and any(self._skipped.values))

    @property
    def is_due_for_full_check(self) -> bool:
        return self.site.moment.updates % FULL_CHECK_EVERY == 0

    @property
    def has_calm_gradients(self) -> bool:
        return sum(self._gradients.values) < _SAFE_GRADIENT

    def is_bounded(self) -> bool:
        """Whether this is Adam with ordinary settings: from calm gradients it stays finite."""
        return (
            type(self.optimizer) in (torch.optim.Adam, torch.optim.AdamW)
            and not self._harm_checker.tolerates_more_than_buffers
            and self.has_calm_gradients
            and all(map(_is_ordinary, self.optimizer.param_groups))
            and self.traits.stock
        )

    def written_state(self) -> list[tuple[StateTensor, Tensor]]:
        """Bad state shows in the weights at once, except for a second moment that overflows."""
        weights = self._state_index.parameters(self.optimizer)
        if self.has_calm_gradients and self.traits.stock:
            return weights
        return weights + self._state_index.optimizer_state()


def _is_ordinary(group: dict[str, Any]) -> bool:
    for number in (group["lr"], group["weight_decay"], group["eps"], *group["betas"]):
        if type(number) not in (float, int) or not 0 <= number < 1:
            return False
    return bool(group["eps"] >= 1e-20)
