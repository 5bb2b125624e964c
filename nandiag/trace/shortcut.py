"""Let one of torch's own optimizers update unseen, from a copy that it can be run again from.

On a small model most ops are the optimizer's. Their results all end in the weights and the state,
which are checked; only if those went bad is the update undone and made again, op by op.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from nandiag.internals import loop, names
from nandiag.internals.tensors import PLAIN_TYPES, is_dense, unobserved
from nandiag.observe.census import parameters_of
from nandiag.observe.position import Site
from nandiag.trace.checker import is_whole
from nandiag.trace.record import Segment, Slot
from nandiag.trace.reel import COPY_BUDGET, Reel
from nandiag.trace.slots import Slots


@dataclass
class _Backup:
    addresses: list[int]
    slots: list[Slot]
    copies: list[Tensor]
    size: int
    lent_to: Callable[[], Segment | None] = lambda: None


def is_repeatable(optimizer: Optimizer) -> bool:
    """L-BFGS calls back into the script, and Nesterov and fused unscaling write the gradients."""
    return (
        type(optimizer).__module__.startswith("torch.optim.")
        and not isinstance(optimizer, torch.optim.LBFGS)
        and not any(group.get("nesterov") for group in optimizer.param_groups)
        and loop.fused_scaling(optimizer)[1] is None
        and not loop.has_own_hooks(optimizer)
    )


class Shortcut:
    def __init__(self, slots: Slots, reel: Reel) -> None:
        self._slots, self._reel = slots, reel
        self._backups: weakref.WeakKeyDictionary[Optimizer, _Backup] = weakref.WeakKeyDictionary()
        self._taken: tuple[list[Tensor], _Backup] | None = None

    def take(self, optimizer: Optimizer, site: Site | None) -> bool:
        """Copy what the update will overwrite. False if it has to be traced op by op."""
        self._taken = None
        if self._reel.held or not is_repeatable(optimizer):
            return False
        tensors = []
        for parameter in parameters_of(optimizer):
            if (gradient := parameter.grad) is not None:
                if type(parameter) not in PLAIN_TYPES or gradient.layout is not torch.strided:
                    return False
                state = optimizer.state.get(parameter)
                if not state and not isinstance(optimizer, torch.optim.SGD):
                    return False  # The first update makes the state, which can't be undone.
                if not state and any(group["momentum"] for group in optimizer.param_groups):
                    return False
                tensors.append(parameter)
                tensors += [v for v in state.values() if isinstance(v, Tensor)] if state else ()
        backup = self._backup(optimizer, tensors)
        if backup is None or any(slot.taints for slot in backup.slots):
            return False
        with unobserved():
            names.copy_all(backup.copies, tensors)
        self._reel.hand_over(backup.slots, backup.copies, backup.size, site)
        backup.lent_to = weakref.ref(self._reel.current)
        self._taken = tensors, backup
        return True

    def _backup(self, optimizer: Optimizer, tensors: list[Tensor]) -> _Backup | None:
        addresses = [tensor.data_ptr() for tensor in tensors]
        backup = self._backups.get(optimizer)
        if (
            backup
            and backup.addresses == addresses
            and all(slot.is_alive() for slot in backup.slots)
        ):
            if backup.lent_to() is not None:  # An earlier step's tape still has them.
                backup.copies = [torch.empty_like(tensor) for tensor in tensors]
            return backup
        size = sum(tensor.nbytes for tensor in tensors)
        if not tensors or size > COPY_BUDGET or not all(map(is_dense, tensors)):
            return None
        refs = [self._slots.ref(tensor) for tensor in tensors]
        if not all(is_whole(r, t.untyped_storage().nbytes()) for r, t in zip(refs, tensors)):
            return None
        copies = [torch.empty_like(tensor) for tensor in tensors]
        backup = self._backups[optimizer] = _Backup(addresses, [r.slot for r in refs], copies, size)
        return backup

    def undo(self) -> None:
        assert self._taken
        tensors, backup = self._taken
        with torch.no_grad():
            names.copy_all(tensors, backup.copies)

    def finish(self) -> None:
        self._taken = None
