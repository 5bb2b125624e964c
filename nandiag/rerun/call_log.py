"""The record of one step's outermost calls, and how to run it again."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, dropwhile
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nandiag.compat import names
from nandiag.compat.hooks import conversions
from nandiag.compat.modes import has_dispatch_modes
from nandiag.compat.tensors import dense_parts, is_dense, is_freed, unobserved
from nandiag.job.context import StepContext
from nandiag.job.counter import Moment
from nandiag.job.position import Site
from nandiag.rerun.attributes import (
    ABSENT,
    Attributes,
    Changes,
    Table,
    changes,
    remove_hooks,
)
from nandiag.rerun.functions import function_traits
from nandiag.rerun.python_state import Kept, PythonState, as_they_are_now
from nandiag.rerun.recurrent import Draw, DrawRecorder
from nandiag.rerun.regions import Region
from nandiag.rerun.stand_ins import CannotBeCopied
from nandiag.rerun.strays import Stray, StrayFinder, node_of
from nandiag.rerun.undo import UndoLog
from nandiag.tensors import graph, stats
from nandiag.tensors.containers import rebuild, tensors_in
from nandiag.tensors.rng import RngState


class Output(NamedTuple):
    """Stands for a tensor that an earlier call returned."""

    call: int
    position: int


_TENSORS_OR_STAND_INS = (Tensor, Output, Stray)
_ONE_BATCH, _MICRO_BATCHES = 512 << 20, 32 << 20  # Bytes of a step that is kept for another.
_ACT_ON_TRAINING = ("backward", "grad", "__set__")
_SMALL_OUTPUT = 1 << 14  # Elements.
# How many new tensors a log may hold whatever their size, and how many bytes after those.
_STREAM, _STREAM_IN_TRAINING = (8, 16 << 20), (64, 512 << 20)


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
        return "" if self.tables else str(getattr(self.function, "__name__", ""))

    @property
    def is_backward(self) -> bool:
        return self.name == "backward"

    @property
    def has_state(self) -> bool:
        """Whether it calls a module that has weights or buffers."""
        model = self.function
        return isinstance(model, nn.Module) and any(
            True for _ in chain(model.parameters(), model.buffers())
        )

    def given(self) -> list[Any]:
        """The tensors and stand-ins among its arguments."""
        found: list[Any] = []
        rebuild((self.args, self.kwargs), found.append, _TENSORS_OR_STAND_INS)
        return found


def is_plain_object(value: Any) -> bool:
    """Whether a model that is given it may set attributes on it, which `rebuild` won't copy."""
    other = isinstance(value, nn.Module | Mapping) or dataclasses.is_dataclass(value)
    return not other and type(getattr(value, "__dict__", None)) is dict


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
        self.written: dict[object, Region] = {}  # What in-place calls wrote outside the step.
        self.computed: list[Tensor] = []  # Those of them that no longer hold the script's data.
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
        self._leaves_indexed = self._leaves_weighed = 0
        self._new_sizes: list[tuple[int, int]] = []  # By id: storages that no earlier log has held.

    def go_on_in(self, context: StepContext, after_update: bool) -> None:
        """The calls that follow belong to this context. So far it holds what trailed an update."""
        if after_update:
            self.context_before = self.context if self.written else None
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

    def holds_too_much(self, seen: weakref.WeakSet[Any], gradients: Callable[[], set[int]]) -> bool:
        """Whether data streams through its calls, all of which it would keep alive.

        `seen` has the storages that logs have held. One that outlasts a log is the script's own.
        """
        for leaf in self.leaves[self._leaves_weighed :]:
            for part in () if leaf.requires_grad else dense_parts(leaf):
                if (storage := part.untyped_storage()) not in seen:
                    seen.add(storage)
                    self._new_sizes.append((id(storage), storage.nbytes()))
        self._leaves_weighed = len(self.leaves)
        has_graph = names.next_node_number() != self.calls[0].first_node
        few, most = _STREAM_IN_TRAINING if has_graph else _STREAM
        if sum(size for _, size in self._new_sizes[few:]) <= most:
            return False
        held = gradients()
        self._new_sizes = [(key, size) for key, size in self._new_sizes if key not in held]
        return sum(size for _, size in self._new_sizes[few:]) > most

    def stand_in(self, tensor: Tensor) -> Any:
        known = self._outputs.get(id(tensor))
        if known is not None and known[0]() is tensor:
            return known[1]
        if tensor.requires_grad and torch.is_grad_enabled() and tensor.grad_fn is not None:
            found = self._made_before(len(self.calls), tensor)
            if found is not tensor:
                return found
        self.leaves.append(tensor)
        return tensor

    def _made_before(self, end: int, tensor: Tensor) -> Any:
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
                self.undo_log.keep(part, where)
                may_be_state = part.dim() or part.requires_grad  # Unlike a running total.
                if may_be_state and part.is_floating_point():
                    self.written[part.data_ptr(), part.shape, id(where)] = Region(part, where)
                    self.computed += [part] if computes else []

    def before_rebinding(self, tensor: Tensor) -> None:
        if tensor.is_floating_point():
            self.written[id(tensor)] = Region(tensor)
        self.undo_log.keep_data(tensor)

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

    def whole(self, needs_backward: bool) -> CallLog:
        """With as many of the step's earlier parts as a second run depends on."""
        earlier = self.earlier
        if earlier is None:
            return self
        end, trained_on = len(earlier.calls), self._leaves_trained_on()
        theirs = (leaf for leaf in self.leaves if earlier._made_before(end, leaf) is not leaf)
        needs_backward &= not self.has_backward
        if not needs_backward and not any(id(t) in trained_on or _is_bad(t) for t in theirs):
            return self
        earlier = earlier.whole(needs_backward)
        earlier._append(self)
        return earlier

    def _leaves_trained_on(self) -> set[int]:
        """The ids of those that a backward pass may reach, unlike a loss that is only logged."""
        found: set[int] = set()
        needed: set[int] = set()  # Calls whose results lead to a model or a backward pass.
        for index, call in reversed(list(enumerate(self.calls))):
            given = call.given()
            changes_a_result = function_traits(call.name).writes and not _starts_with_tensor(given)
            trains = call.tables or call.name in ("backward", "grad")
            is_used = index in needed or changes_a_result
            if trains or is_used:
                needed |= {value.call for value in given if not isinstance(value, Tensor)}
                found |= {id(t) for t in given if isinstance(t, Tensor) and t.requires_grad}
        return found

    def after_backward(self) -> set[int]:
        """The ids of the calls that lie between a backward pass and the next forward pass."""
        later = dropwhile(lambda call: not call.is_backward, self.calls)
        return {id(c) for c in later if c.site.phase == "optimizer" and not c.is_backward}

    def models_unused_after(self, updates: int) -> set[int]:
        """The ids of earlier model calls that nothing after this update uses, and of their users.

        Their weights may have moved since, so they can fail now where they did not at first.
        """
        needed = self._leading_to(lambda call: call.site.moment.updates >= updates)
        unused: set[int] = set()
        for index, call in enumerate(self.calls):
            if index not in needed and (call.has_state or self._sources_of(index) & unused):
                unused.add(index)
        return {id(self.calls[index]) for index in unused}

    def only_logging(self) -> set[int]:
        """The ids of the calls that lead to no model and no backward pass, such as a metric's."""
        needed = self._leading_to(
            lambda call: call.has_state or call.compiled or call.name in _ACT_ON_TRAINING
        )
        modules = {id(self.calls[index].function) for index in needed if self.calls[index].tables}
        rest = (call for index, call in enumerate(self.calls) if index not in needed)
        return {id(call) for call in rest if id(call.function) not in modules}

    def _leading_to(self, is_wanted: Callable[[LoggedCall], bool]) -> set[int]:
        """The indices of the wanted calls, of those that write, and of all that these use."""
        needed: set[int] = set()
        for index, call in reversed(list(enumerate(self.calls))):
            if index in needed or is_wanted(call) or function_traits(call.name).writes:
                needed |= {index, *self._sources_of(index)}
        return needed

    def _sources_of(self, index: int) -> set[int]:
        """The indices of the calls whose results this one is given, or finds in its model."""
        call = self.calls[index]
        found = [*call.given(), *(value for *_, value in self._assignments(index))]
        found += (self._made_before(index, t) for own in call.kept for t in own.tensors())
        return {value.call for value in found if type(value) in (Output, Stray)}

    def with_previous(self, is_data: Callable[[Tensor], bool], left_out: set[int]) -> CallLog:
        """With the step before, if that left a non-finite value which this one started from.

        Ask once this step's own writes have been undone. The calls that are `left_out` don't count.
        """
        previous = self.previous
        if previous is None or previous.flaw:
            return self
        older = set(map(id, previous._starting_tensors()))
        older -= {id(region.tensor) for region in previous.written.values()}
        left = (tensor for tensor in self._starting_tensors(left_out) if id(tensor) not in older)
        if not any(_is_bad(tensor) and not is_data(tensor) for tensor in left):
            return self
        return self.joined_with_previous()

    def joined_with_previous(self) -> CallLog:
        assert self.previous
        previous = self.previous.whole(needs_backward=False)
        self.previous = None
        previous._append(self)
        return previous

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

    def _starting_tensors(self, left_out: Container[int] = ()) -> Iterator[Tensor]:
        """Those that its calls were given, or found in their models, other than weights."""
        calls = [call for call in self.calls if id(call) not in left_out]
        given = [value for call in calls for value in call.given() if isinstance(value, Tensor)]
        found = [list(table.values()) for call in calls for table in call.found if len(table) > 0]
        values = (value for own in found for value in own if isinstance(value, Tensor | tuple))
        kept = (tensor for call in calls for own in call.kept for tensor in own.tensors())
        tensors = (*given, *tensors_in(list(values), 2), *kept)
        return (tensor for tensor in tensors if not isinstance(tensor, nn.Parameter))

    def _append(self, later: CallLog) -> None:
        shift = len(self.calls)

        def moved(value: Any) -> Any:
            if isinstance(value, Tensor):
                return self._made_before(shift, value)
            return value._replace(call=value.call + shift)

        for call in later.calls:
            call.args, call.kwargs = rebuild((call.args, call.kwargs), moved, _TENSORS_OR_STAND_INS)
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
        self.written |= later.written
        self.groups |= later.groups
        self._received += later._received
        self.flaw = self.flaw or later.flaw
        self.context_before = self.context_before or (self.context if later.after_update else None)

    def _assignments(self, index: int) -> Iterator[tuple[Table, str, Any]]:
        """What must be set for this call to find its attributes as it did the first time."""
        for table, found in zip(self.calls[index].tables, self.calls[index].found):
            for key, value in (found if type(found) is Changes else changes(table, found)).items():
                tensor = isinstance(value, Tensor)
                yield table, key, self._made_before(index, value) if tensor else value

    def run_again(
        self,
        run: Callable[[LoggedCall, partial[Any]], Any],
        eagerly: bool,
        left_out: Container[int] = (),
    ) -> None:
        """Make the calls again, inside a `Rewind`.

        `run` is given each call and a function that makes it. `eagerly`: nothing is compiled.
        """
        assignments = [list(self._assignments(index)) for index in range(len(self.calls))]
        kept = [
            [own.changed(partial(self._made_before, index)) for own in call.kept]
            for index, call in enumerate(self.calls)
        ]
        needed: dict[Output, int] = {}  # The last call that uses each.
        strays = StrayFinder()
        for index, call in enumerate(self.calls):
            used = [v for *_, v in assignments[index] if type(v) in (Output, Stray)]
            used += call.given()
            for own in kept[index]:
                own.changed(used.append, (Output, Stray))
            needed |= {value: index for value in used if type(value) is Output}
            strays.expect(value for value in used if type(value) is Stray)
        results: dict[Output, Tensor] = {}

        def real(value: Any) -> Any:
            if type(value) is Stray:
                return strays.find(value)
            return results[value] if type(value) is Output else value

        present = as_they_are_now(own for call in self.calls for own in call.kept)
        for index, call in enumerate(self.calls):
            if id(call) in left_out:
                continue
            for table, key, value in assignments[index]:
                table[key] = real(value)
                if value is ABSENT:
                    del table[key]
            for own in kept[index]:
                own.changed(real, (Output, Stray)).put_back()
            if call.hooks:
                remove_hooks(call.tables, call.hooks)
            args, kwargs = rebuild((call.args, call.kwargs), real, _TENSORS_OR_STAND_INS)
            if _holds_freed_memory((args, kwargs)):
                raise CannotBeCopied("it uses a tensor whose memory has been freed")
            can_see_ops = eagerly or not call.compiled
            with ExitStack() as scope:
                _enter(call, scope)
                scope.enter_context(strays.during(index, call.tables, can_see_ops))
                function = conversions.as_tapped(call.function)
                value = run(call, partial(function, *args, **kwargs))
            for own in present if call.is_backward else ():
                own.take_new_values()
            for position, tensor in enumerate(tensors_in(value, any_object=True)):
                results[Output(index, position)] = tensor
            results = {key: t for key, t in results.items() if needed.get(key, 0) > index}


def _starts_with_tensor(values: list[Any]) -> bool:
    return any(isinstance(value, Tensor) for value in values[:1])


def _holds_freed_memory(value: Any) -> bool:
    with unobserved():
        return any(is_freed(part) for tensor in tensors_in(value) for part in dense_parts(tensor))


def _is_bad(tensor: Tensor) -> bool:
    return bool(stats.kinds_in(tensor))


def modes_now(device_types: tuple[str, ...]) -> Modes:
    autocast: tuple[tuple[str, torch.dtype], ...] = ()
    if names.any_autocast():
        enabled = (kind for kind in device_types if torch.is_autocast_enabled(kind))
        autocast = tuple((kind, torch.get_autocast_dtype(kind)) for kind in enabled)
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast


def _enter(call: LoggedCall, scope: ExitStack) -> None:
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
