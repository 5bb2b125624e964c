"""Let one of torch's own optimizers update unseen, from a copy that it can be run again from.

On a small model most ops are the optimizer's. Their results all end in the weights and the state,
which are checked; only if those went bad is the update undone and made again, op by op.
An update that can't fail needs no check, and on a large model it gets no copy either.
"""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from nandiag.checks.update import Update
from nandiag.compat import names
from nandiag.compat.hooks import training
from nandiag.compat.hooks.custom_kernels import address_of
from nandiag.compat.tensors import PLAIN_TYPES, is_dense, unobserved
from nandiag.job.job import Job
from nandiag.job.position import Site
from nandiag.models.registry import by_optimizer, parameters_of
from nandiag.trace.dispatch import Dispatcher
from nandiag.trace.op_buffer import COPY_BUDGET, OpBuffer, Segment
from nandiag.trace.op_checker import is_whole
from nandiag.trace.record import StorageInfo
from nandiag.trace.storages import StorageTable

log = logging.getLogger(__name__)

# How an update runs: op by op, unseen and to be checked after, or unseen because it can't fail.
Passage = Literal["seen", "unseen", "safe"]

_taints_of, _site_of = attrgetter("taints"), attrgetter("site")


@dataclass
class _Backup:
    addresses: list[int]
    storages: list[StorageInfo]
    size: int
    copies: list[Tensor] = field(default_factory=list)
    lent_to: Callable[[], Segment | None] = lambda: None

    def is_of(self, addresses: list[int]) -> bool:
        """Whether its storages still live, and at these addresses."""
        return self.addresses == addresses and all(map(StorageInfo.is_alive, self.storages))


def is_repeatable(optimizer: Optimizer) -> bool:
    """Whether its update can be undone and made again.

    L-BFGS calls back into the script, and Nesterov and fused unscaling write the gradients.
    """
    return (
        type(optimizer).__module__.startswith("torch.optim.")
        and not isinstance(optimizer, torch.optim.LBFGS)
        and not any(group.get("nesterov") for group in optimizer.param_groups)
        and training.fused_scaling(optimizer)[1] is None
        and not training.has_own_hooks(optimizer)
    )


def _overwritten_by(optimizer: Optimizer) -> list[Tensor]:
    """The weights and state that its update writes. Empty if a copy of them could not undo it."""
    tensors = []
    for parameter in parameters_of(optimizer):
        if (gradient := parameter.grad) is None:
            continue
        if type(parameter) not in PLAIN_TYPES or gradient.layout is not torch.strided:
            return []
        tensors.append(parameter)
        if state := optimizer.state.get(parameter):
            tensors += [value for value in state.values() if isinstance(value, Tensor)]
        elif not _is_stateless(optimizer):  # The first update makes the state.
            return []
    return tensors


def _is_stateless(optimizer: Optimizer) -> bool:
    is_sgd = isinstance(optimizer, torch.optim.SGD)
    return is_sgd and not any(group["momentum"] for group in optimizer.param_groups)


class OptimizerFastPath:
    """Decides how each update runs, and keeps the copies from which one can be undone."""

    def __init__(
        self, storages: StorageTable, op_buffer: OpBuffer, dispatcher: Dispatcher, job: Job
    ) -> None:
        self._storages, self._op_buffer, self._dispatcher = storages, op_buffer, dispatcher
        self._job = job
        self._passage: Passage = "seen"  # Of the running update.
        self._backups: MutableMapping[Optimizer, _Backup] = by_optimizer()
        self._taken: tuple[list[Tensor], _Backup] | None = None

    def begin(self, update: Update) -> None:
        """Let the update run unseen if it can be made again, op by op, should it go wrong."""
        must_see_writes = self._dispatcher.before_write is not None  # To take them back.
        if must_see_writes or not self._dispatcher.pop_here():
            return
        self._passage = self._take(update.optimizer, update.site, update.is_bounded())
        if self._passage == "seen":
            self._dispatcher.push_here()

    def resume(self) -> None:
        """See ops again, if an update was running unseen."""
        if self._passage != "seen":
            self._passage = "seen"
            self._dispatcher.push_here()

    def end(self, update: Update) -> bool:
        """Returns whether the update is known to be sound. If not, its ops have been seen."""
        passage = self._passage
        self.resume()
        if passage == "unseen" and self._went_wrong(update):
            log.debug("the update went wrong, and is made again op by op")
            self._undo()
            self._job.position.beneath(update.site.stack, update.optimizer.step)
            return False
        return passage != "seen"

    def _take(self, optimizer: Optimizer, site: Site | None, bounded: bool) -> Passage:
        """Prepare for the update to run unseen, unless it has to be traced op by op."""
        self._taken = None
        if self._op_buffer.frozen or not is_repeatable(optimizer):
            return "seen"
        with unobserved():
            tensors = _overwritten_by(optimizer)
            backup = self._backup(optimizer, tensors) if tensors else None
            if backup is None or any(map(_taints_of, backup.storages)):
                return "seen"
            # State that the script has loaded or written may be anything, such as negative.
            writes = set(map(_site_of, backup.storages))
            safe = bounded and all(site and site.optimizer for site in writes)
            if backup.size <= COPY_BUDGET:
                self._copy(tensors, backup, site)
            elif safe:
                self._op_buffer.cut(self._op_buffer.current.context, None, midway=True)
                self._op_buffer.hand_over(backup.storages, None, 0, site)
            else:
                return "seen"
        return "safe" if safe else "unseen"

    def _copy(self, tensors: list[Tensor], backup: _Backup, site: Site | None) -> None:
        if not backup.copies or backup.lent_to() is not None:  # An earlier step's tape has them.
            backup.copies = [torch.empty_like(tensor) for tensor in tensors]
        names.copy_all(backup.copies, tensors)
        self._op_buffer.hand_over(backup.storages, backup.copies, backup.size, site)
        backup.lent_to = weakref.ref(self._op_buffer.current)
        self._taken = tensors, backup

    def _backup(self, optimizer: Optimizer, tensors: list[Tensor]) -> _Backup | None:
        addresses = list(map(address_of, tensors))
        backup = self._backups.get(optimizer)
        if backup and backup.is_of(addresses):
            return backup
        if not all(map(is_dense, tensors)):
            return None
        refs = [self._storages.ref(tensor) for tensor in tensors]
        if not all(is_whole(r, t.untyped_storage().nbytes()) for r, t in zip(refs, tensors)):
            return None
        size = sum(tensor.nbytes for tensor in tensors)
        backup = self._backups[optimizer] = _Backup(addresses, [ref.storage for ref in refs], size)
        return backup

    def _went_wrong(self, update: Update) -> bool:
        """Whether an update that ran unseen has left a non-finite weight or state."""
        with unobserved():
            reading = self._job.queue.norms([tensor for _, tensor in update.written_state()])
            self._job.queue.read()
        return not reading.finite

    def _undo(self) -> None:
        assert self._taken
        tensors, backup = self._taken
        with unobserved(), torch.no_grad():
            names.copy_all(tensors, backup.copies)

    def finish(self) -> None:
        self._taken = None
