"""The record of one step's outermost calls."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nandiag.compat import names
from nandiag.compat.modes import has_dispatch_modes
from nandiag.compat.tensors import dense_parts, is_dense, unobserved
from nandiag.job.context import StepContext
from nandiag.job.counter import Moment
from nandiag.rerun.attributes import (
    Attributes,
    Changes,
    Table,
    changes,
)
from nandiag.rerun.logged_call import TENSORS_OR_STAND_INS, LoggedCall, Output
from nandiag.rerun.python_state import PythonState
from nandiag.rerun.recurrent import DrawRecorder
from nandiag.rerun.strays import Stray, node_of
from nandiag.rerun.undo import UndoLog
from nandiag.tensors import graph, stats
from nandiag.tensors.containers import rebuild, tensors_in

_ONE_BATCH, _MICRO_BATCHES = 512 << 20, 32 << 20  # Bytes of a step that is kept for another.
_SMALL_OUTPUT = 1 << 14  # Elements.


class CallLog:
    """The outermost calls of one step, in order.

    It holds the tensors that came from outside the step, and no result of the step's own.
    """

    def __init__(
        self,
        context: StepContext | None = None,
        earlier: CallLog | None = None,
        after_update: bool = False,
    ) -> None:
        self.calls: list[LoggedCall] = []
        self.leaves: list[Tensor] = []
        self.undo_log, self.attributes = UndoLog(), Attributes()
        self.python_state = PythonState()
        self.draws = DrawRecorder()
        self.has_backward = False
        self.groups: set[str] = set()  # The process groups that its calls use, backward aside.
        self._received: list[weakref.ref[Any]] = []  # Storages that other ranks have written.
        # To compare a second run with: the latest `backward` call with its first autograd nodes,
        self.latest_backward: tuple[LoggedCall, list[Any]] | None = None
        self._latest_output: tuple[Output, Tensor] | None = None  # and a model's small output.
        self.previous: CallLog | None = None  # Of the step before, which may have left a bad value.
        self.flaw: str | None = None  # Why a second run would not start where this one did.
        self.earlier, self.after_update = earlier, after_update  # The same step's part before.
        self.context = context
        self.context_before: StepContext | None = None  # If its first calls belong to that one.
        self._outputs: dict[int, tuple[weakref.ref[Tensor], Output]] = {}
        self._leaf_storages: set[int] = set()
        self._leaves_indexed = 0

    def go_on_in(self, context: StepContext, after_update: bool) -> None:
        """The calls that follow belong to this context. So far it holds what trailed an update."""
        if after_update:
            self.context_before = self.context if self.undo_log.written else None
        self.context = context

    def follow(self, previous: CallLog) -> None:
        """Keep the step before, if it is light, but not its own past or its autograd graph."""
        while not previous._has_work and (before := previous.earlier or previous.previous):
            previous = before  # It lies between the updates of two optimizers.
        context = previous.context
        if context and context.bytes > (_ONE_BATCH if context.passes <= 1 else _MICRO_BATCHES):
            return
        self.previous, earliest = previous, previous
        while earliest.earlier:
            earliest = earliest.earlier
        earliest.previous = previous.latest_backward = previous._latest_output = None

    @property
    def _has_work(self) -> bool:
        return self.has_backward or any(call.tables for call in self.calls)

    def note_backward(self, roots: Sequence[Any]) -> None:
        self.has_backward = True
        call = self.calls[-1] if self.calls else None
        is_inner_pass = self.latest_backward and self.latest_backward[0] is call
        if call and call.is_backward and not is_inner_pass:
            call.kept = self.python_state.changed_since_last_call()
            self.latest_backward = call, graph.first_nodes(roots)

    def keep_if_small(self, index: int, output: Any) -> None:
        is_small = type(output) is Tensor and is_dense(output) and output.numel() <= _SMALL_OUTPUT
        with unobserved() if has_dispatch_modes() else nullcontext():  # The script's own.
            self._latest_output = (Output(index, 0), output.detach()) if is_small else None

    def living_outputs(self) -> Iterator[tuple[Output, Tensor]]:
        """The results of its calls that are still in memory."""
        yield from filter(None, [self._latest_output])
        for known, output in list(self._outputs.values()):
            if (tensor := names.revive(known())) is not None and output.call < len(self.calls):
                yield output, tensor

    def stand_in(self, tensor: Tensor) -> Any:
        known = self._outputs.get(id(tensor))
        if known is not None and known[0]() is tensor:
            return known[1]
        if tensor.requires_grad and torch.is_grad_enabled() and tensor.grad_fn is not None:
            found = self.made_before(len(self.calls), tensor)
            if found is not tensor:
                return found
        self.leaves.append(tensor)
        return tensor

    def made_before(self, end: int, tensor: Tensor) -> Any:
        """A stand-in if one of the calls before `end` made it, or else the tensor."""
        known = self._outputs.get(id(tensor))
        if known is not None and known[0]() is tensor and known[1].call < end:
            return known[1]
        if (node := node_of(tensor)) is not None:
            for index in reversed(range(end)):
                if self.calls[index].first_node <= node:
                    return Stray(index, node - self.calls[index].first_node, tensor.detach())
        return tensor

    def note_outputs(self, index: int, value: Any) -> bool:
        """Returns whether there were any."""
        position = -1
        for position, tensor in enumerate(
            (value,) if type(value) is Tensor else tensors_in(value, any_object=True)
        ):
            known = self._outputs.get(id(tensor))
            if known is None or known[0]() is not tensor:
                self._outputs[id(tensor)] = (weakref.ref(tensor), Output(index, position))
        return position >= 0

    def before_write(self, target: Any, where: Any, computes: bool) -> None:
        """Keep what an in-place call is about to overwrite, if it came from outside the step."""
        for leaf in self.leaves[self._leaves_indexed :]:
            self._leaf_storages.update(id(part.untyped_storage()) for part in dense_parts(leaf))
        self._leaves_indexed = len(self.leaves)
        for part in (
            part for tensor in tensors_in(target, any_object=True) for part in dense_parts(tensor)
        ):
            if id(part.untyped_storage()) in self._leaf_storages:
                self.undo_log.before_write(part, where, computes)

    def note_received(self, value: Any) -> None:
        """The script's own collective fills these tensors. It is not made again, so keep them."""
        for tensor in tensors_in(value):
            self._outputs.pop(id(tensor), None)
            self._received += [weakref.ref(part.untyped_storage()) for part in dense_parts(tensor)]

    def received_leaves(self) -> list[Tensor]:
        storages = {id(known()) for known in self._received}
        parts = (part for leaf in self.leaves for part in dense_parts(leaf)) if storages else ()
        return [part for part in parts if id(part.untyped_storage()) in storages]

    def let_go_of(self, tensor: Tensor) -> None:
        """It is about to be swapped, which torch refuses while there is a weak reference to it."""
        if self._outputs.pop(id(tensor), None) or any(leaf is tensor for leaf in self.leaves):
            self.flaw = "a tensor was swapped for another"
        for other in filter(None, (self.earlier, self.previous)):
            other.let_go_of(tensor)

    def let_go_if_large(self, call: LoggedCall) -> None:
        """Drop the tensors that a model's call has replaced, as in a cache, if they are too big."""
        with unobserved():
            replaced = (tensor for own in call.kept for tensor in own.replaced_tensors())
            if sum(stats.size_of(part) for t in replaced for part in dense_parts(t)) > _ONE_BATCH:
                call.kept, self.flaw = (), "a model replaced tensors that were too large to keep"

    def as_next_step(self, moment: Moment) -> CallLog | None:
        """The same calls at a later moment, on whatever this step leaves in its models.

        They set only what the script itself set after the step before. None if that is not known.
        """
        if self.previous is None:
            return None
        attributes = self.previous.attributes.copy()
        python_state = self.previous.python_state.copy()
        following = CallLog(self.context)
        for call in self.calls:
            found = [
                own if type(own) is Changes else attributes.since_last_call(table, own)
                for table, own in zip(call.tables, call.found)
            ]
            kept, site = python_state.since_last_call(call.kept), replace(call.site, moment=moment)
            following.calls.append(replace(call, site=site, found=found, kept=kept))
        return following

    def append(self, later: CallLog) -> None:
        """Take over the calls of the log that came next."""
        shift = len(self.calls)

        def moved(value: Any) -> Any:
            if isinstance(value, Tensor):
                return self.made_before(shift, value)
            return value._replace(call=value.call + shift)

        for call in later.calls:
            call.args, call.kwargs = rebuild((call.args, call.kwargs), moved, TENSORS_OR_STAND_INS)
            call.found = [
                found if type(found) is Changes else self.attributes.since_last_call(table, found)
                for table, found in zip(call.tables, call.found)
            ]
            call.kept = self.python_state.since_last_call(call.kept)
        self.attributes.extend(later.attributes)
        self.python_state.extend(later.python_state)
        self.latest_backward = later.latest_backward or self.latest_backward
        self._latest_output = None
        self.calls += later.calls
        self._outputs |= {key: (weak, moved(own)) for key, (weak, own) in later._outputs.items()}
        self.undo_log.extend(later.undo_log)
        self.leaves += later.leaves
        self.groups |= later.groups
        self._received += later._received
        self.flaw = self.flaw or later.flaw
        self.context_before = self.context_before or (self.context if later.after_update else None)

    def assignments(self, index: int) -> Iterator[tuple[Table, str, Any]]:
        """What must be set for this call to find its attributes as it did the first time."""
        for table, found in zip(self.calls[index].tables, self.calls[index].found):
            for key, value in (found if type(found) is Changes else changes(table, found)).items():
                tensor = isinstance(value, Tensor)
                yield table, key, self.made_before(index, value) if tensor else value
