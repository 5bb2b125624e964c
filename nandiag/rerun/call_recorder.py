"""Log the torch calls that the script makes outside its models."""

from __future__ import annotations

import functools
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, MutableSequence
from contextlib import contextmanager
from dataclasses import replace
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from nandiag import frames, harm
from nandiag.compat import names
from nandiag.compat.compiling import uncompiled
from nandiag.compat.modes import (
    FunctionMode,
    building_graph,
    current_node,
    past_scripts_patch,
)
from nandiag.compat.tensors import inside_transform, is_dense, unobserved
from nandiag.job.channel import Counts
from nandiag.job.job import Job
from nandiag.job.position import Site
from nandiag.loop.forward import ModelCalls
from nandiag.rerun.call_log import CallLog
from nandiag.rerun.functions import OPAQUE, OPAQUE_RANDOM, FunctionTraits, function_traits
from nandiag.rerun.logged_call import LoggedCall, modes_now
from nandiag.rerun.python_state import keep_generator
from nandiag.rerun.reads import Reads
from nandiag.rerun.regions import index_written
from nandiag.rerun.script_data import ScriptData
from nandiag.rerun.unwritten import UnwrittenTensors
from nandiag.rerun.weighing import LogWeigher
from nandiag.tensors import stats
from nandiag.tensors.containers import rebuild
from nandiag.tensors.rng import RngState

_SMALL_BUFFER, _LARGEST_BUFFER = 1 << 18, 1 << 24  # Elements.
# It is compared only with its own kind: the `==` of a torchmetrics metric is always true.
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu", "privateuseone")

NOWHERE: deque[nn.Module] = deque(maxlen=0)


class _Thread(threading.local):
    busy = False  # Inside a recorded call, whose own calls are not recorded.
    away = -1  # The mode's place on the stack while it has left.
    joined: object = None
    called: MutableSequence[nn.Module] = NOWHERE  # By the running call of a model.


class CallRecorder(FunctionMode):
    """Logs the script's outermost calls, and is off the stack while they run."""

    calls: ModelCalls  # Set before the mode is put on the stack.

    def __init__(self, job: Job, logs_reads: bool) -> None:
        """`logs_reads`: also log each size and value that the script reads out of a tensor."""
        super().__init__()
        self.call_log, self.data, self.reads = CallLog(), ScriptData(), Reads(job, logs_reads)
        self.wrote = False  # A recorded call has written in place after a backward pass.
        self.changed = False  # A call may have changed a model's state.
        self.thread = _Thread()
        self.unwritten = UnwrittenTensors()
        self.inner_compiled_calls = 0  # Of functions that the script compiled, inside another call.
        self._job, self._position, self._ranks = job, job.position, job.ranks
        self._weigher = LogWeigher(job)
        self._versions: dict[str, int] = {}
        self._device_types = tuple(filter(_has_autocast, _DEVICE_TYPES))

    @uncompiled
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if type(function) is FunctionType:
            function = past_scripts_patch(function)
        name = function.__name__
        traits = function_traits(name)
        if name == "__get__":  # Most attributes are not tensors, and reading one changes nothing.
            value = function(*args)
            if self.reads.are_logged and type(value) is torch.Size:
                traits = function_traits("size")
            elif not isinstance(value, Tensor):
                return value
            if self._job.active and not self.thread.busy:
                self.record(function, args, kwargs, sys._getframe(1), traits, lambda: value)
        elif self.thread.busy or not self._job.active:
            value = function(*args, **kwargs)
        elif traits.idle:
            value = function(*args, **kwargs)
            if self.reads.are_logged and traits.reads:
                self.record(function, args, kwargs, sys._getframe(1), traits, lambda: value)
            if traits.shows_values and self._job.is_computing_a_loss:
                self._log_if_bad(args[0], sys._getframe(1))
        elif name == "__deepcopy__":  # Its memo holds all that has been copied so far.
            run = functools.partial(function, *args, **kwargs)
            value = self.record(function, (args[0], {}), {}, sys._getframe(1), traits, run)
        else:
            value = self.record(function, args, kwargs, sys._getframe(1), traits)
        if traits.blank or self.unwritten:
            self.unwritten.note_call(traits, args, kwargs, value)
        is_evaluation_result = traits.is_result and self._job.forward_pass.evaluating
        if is_evaluation_result and self._job.active:
            self._note_result(function, args, value)
        return value

    def _log_if_bad(self, tensor: Tensor, frame: FrameType) -> None:
        """Log a read of these values as one of a number, which a tracer can see in a second run."""
        if stats.is_few_and_bad(tensor):
            total = self.record(Tensor.sum, (tensor,), {}, frame, function_traits("sum"))
            self.record(Tensor.item, (total,), {}, frame, function_traits("item"))

    def _note_result(self, function: Any, args: Any, value: Any) -> None:
        if function is harm.LOSS_FUNCTIONS.get(function.__name__):
            self.calls.loss_was_returned(value)
        elif not isinstance(value, str):
            self.calls.number_was_read(value)
        elif not args[0].dim() and is_dense(args[0]):  # It has been formatted.
            self.calls.number_was_read(args[0].item())

    def record(
        self,
        function: Any,
        args: Any,
        kwargs: dict[str, Any],
        frame: FrameType,
        traits: FunctionTraits,
        run: Callable[[], Any] | None = None,
    ) -> Any:
        thread = self.thread
        thread.busy = True
        try:
            is_outside_the_step = self._position.preparing or inside_transform() or building_graph()
            if is_outside_the_step:
                value = run() if run else function(*args, **kwargs)
                if traits.reads and self.reads.are_logged:
                    self.reads.early.append(frames.capture(frame))
                if not self._ends_preparation(value, frame):
                    return value
                run = lambda: value  # noqa: E731
            try:
                call_log, call = self.add_call(function, args, kwargs, frame, traits)
            except Exception as error:
                self.lose_call(error)
                return run() if run else function(*args, **kwargs)
            index = len(call_log.calls) - 1
            counts = self._ranks.counts() if self._ranks.are_several else None
            call.has_raised = True
            value = run() if run else function(*args, **kwargs)
            call.has_raised = False
            try:
                made = not (traits.writes or value is None) and call_log.note_outputs(index, value)
            except Exception as error:
                self.lose_call(error)
                return value
            is_wanted_read = traits.reads and self.reads.are_logged
            useful = made or traits.writes or traits.has_effect or is_wanted_read
            if not useful and call_log.calls[-1] is call:
                call_log.calls.pop()
            if counts is not None:
                self._note_collectives(call, traits, args, counts)
            if traits.tests:
                self.reads.note_test(function.__name__, args)
            elif traits.reads_number:
                self.reads.note_number(value, call.site, call_log)
            gives_the_moved_values = not traits.writes or function is Tensor.set_
            if traits.moves and gives_the_moved_values:
                self.data.pass_on(args[1:] if traits.writes else args[:1], value)
            return value
        finally:
            thread.busy = False

    def _note_collectives(
        self, call: LoggedCall, traits: FunctionTraits, args: Any, before: Counts
    ) -> None:
        """A backward pass that only shares its gradients can find their origin without others."""
        call_log = self.call_log
        is_logged = bool(call_log.calls) and call_log.calls[-1] is call
        if is_logged and not call.is_backward:
            call_log.groups |= self._ranks.used_since(before)
        elif traits.receives:
            call_log.note_received(args[:1])

    def lose_call(self, error: Exception) -> None:
        self._job.notes.step_aside("A call", error)
        self.call_log.flaw = "a call could not be recorded"

    def add_call(
        self,
        function: Any,
        args: Any,
        kwargs: dict[str, Any],
        frame: FrameType,
        traits: FunctionTraits,
    ) -> tuple[CallLog, LoggedCall]:
        """Log a call that is about to be made, and keep what it is going to overwrite."""
        site = self._position.site(frame)  # This may start a new step, and so a new call log.
        only_evaluates = not (traits.has_effect or torch.is_grad_enabled())
        if only_evaluates and _is_in_forward(site):
            self.calls.follow_forward()
        is_due = len(self.call_log.calls) >= self._weigher.due_at
        if is_due and self._weigher.is_too_large(self.call_log):
            self.calls.record_is_full()
            self.new_log()
        call_log = self.call_log
        modes = modes_now(self._device_types)
        kept = rebuild(args, call_log.stand_in)
        named = rebuild(kwargs, call_log.stand_in) if kwargs else kwargs
        rng = RngState.of_torch(self._job.device) if traits.random else None
        call = LoggedCall(function, kept, named, site, modes, names.next_node_number(), rng)
        if site.phase == "optimizer" and call.name in ("backward", "grad"):
            call.site = replace(site, moment=self._job.counter.now)  # It trails no earlier pass.
        if traits.random and kwargs:
            call.kept = keep_generator(kwargs)
        writes_by_keyword = kwargs and ("out" in kwargs or kwargs.get("inplace"))
        if traits.writes or writes_by_keyword:
            self.wrote |= site.phase == "optimizer"
            self.changed = True
            with unobserved():
                target = kwargs.get("out", args[0] if args else kwargs.get("tensor"))
                where = index_written(getattr(function, "__name__", ""), args)
                computes = not (traits.moves and self.data.holds_floats_of(args[1:]))
                call_log.before_write(target, where, computes)
        elif type(function) is type(_SET_DATA) and function == _SET_DATA:
            self.wrote = self.changed = True
            call_log.undo_log.before_rebinding(args[0])
        call_log.calls.append(call)
        return call_log, call

    def _ends_preparation(self, value: Any, frame: FrameType) -> bool:
        """A script without modules begins its first step with its first differentiable result."""
        if inside_transform() or building_graph():
            return False
        tracked = isinstance(value, Tensor) and torch.is_grad_enabled() and value.requires_grad
        is_for_training = tracked and not frames.is_constructing(frame)
        if is_for_training and value.grad_fn:
            self._position.on_new_step()
            return True
        self.data.add(value)
        return False

    def new_log(
        self, earlier: CallLog | None = None, after_update: bool = False, new_step: bool = False
    ) -> None:
        """Begin a new call log. What the old one computed into is no longer plain data."""
        before = self.call_log
        if before.undo_log.computed:
            self.data.remove(before.undo_log.computed)
        self.call_log = CallLog(self._position.context, earlier, after_update)
        if new_step and earlier is None:
            self.call_log.follow(before)
        self._weigher.begin()

    def pause(self) -> None:
        if self.thread.away < 0:
            self.thread.away = self.leave()

    def resume(self) -> None:
        self.come_back(self.thread.away)
        self.thread.away = -1

    def aside(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call `function` unrecorded. A model call in it would bring the mode back, unless busy."""
        thread = self.thread
        place, was_busy = self.leave(), thread.busy
        thread.busy = True
        try:
            return function(*args, **kwargs)
        finally:
            thread.busy = was_busy
            self.come_back(place)

    def load(self, run: Callable[[], Any]) -> Any:
        """What comes from a file is the script's data, and is not read again in a rerun."""
        value = self.aside(run)
        self.aside(self.data.add, value)
        return value

    def swapping(self, tensors: tuple[Tensor, Tensor]) -> None:
        earlier = (read.record for read in self._job.bad_reads.by_place.values())
        for call_log in (self.call_log, *(own for own in earlier if isinstance(own, CallLog))):
            for tensor in tensors:
                call_log.let_go_of(tensor)

    @property
    def is_in_a_model(self) -> bool:
        return self.thread.called is not NOWHERE

    def is_idle(self) -> bool:
        """Whether a call that begins now is an outermost one."""
        position = self._position
        is_inside_other_work = self.thread.busy or position.update or position.thread.loading
        if is_inside_other_work or not self._job.active:
            return False
        return current_node() is None  # On a GPU, backward has its own thread, which is not busy.

    def opaque(
        self, function: Any, args: Any, kwargs: dict[str, Any], compiled: bool = False
    ) -> Any:
        """Record a function as one call, with the mode out of its way."""
        if not self.is_idle():
            if not compiled:
                return function(*args, **kwargs)
            self.inner_compiled_calls += 1
            return self.aside(function, *args, **kwargs)
        place = self.leave()
        try:
            if compiled and not building_graph():
                self._position.on_new_step()
                self.keep_buffers()
            traits = OPAQUE_RANDOM if compiled else OPAQUE
            run = functools.partial(self._run_marked, function, args, kwargs) if compiled else None
            return self.record(function, args, kwargs, sys._getframe(1), traits, run)
        finally:
            self.come_back(place)

    def _run_marked(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.call_log.calls[-1].compiled = True
        return function(*args, **kwargs)

    @contextmanager
    def noting_inner_calls(self, called: list[nn.Module]) -> Iterator[None]:
        before, self.thread.called = self.thread.called, called
        try:
            yield
        finally:
            self.thread.called = before

    def keep_buffers(self) -> None:
        """Copy the models' buffers, once for each log."""
        undo_log = self.call_log.undo_log
        if undo_log.buffers is not None:
            return
        if not self._job.state_index.has_buffers:
            undo_log.keep_buffers(())
            return
        listed = [entry for model in self._job.registry.stateful for entry in model.buffers]
        with unobserved():
            undo_log.keep_buffers(
                (table, key, buffer)
                for name, _, table, key in listed
                if type(buffer := names.entry(table, key)) is Tensor
                if is_dense(buffer) and self._is_worth_a_copy(name, buffer)
            )

    def _is_worth_a_copy(self, name: str, buffer: Tensor) -> bool:
        """A large buffer is a table or a mask, unless the last step wrote it, as into a queue."""
        if buffer.numel() <= _SMALL_BUFFER:
            return True
        version = names.version(buffer)
        before, self._versions[name] = self._versions.get(name, version), version
        return before != version and buffer.numel() <= _LARGEST_BUFFER


def _is_in_forward(site: Site) -> bool:
    return any(code.co_name == "forward" for code in site.stack[::2])


def _has_autocast(device_type: str) -> bool:
    return bool(torch.amp.is_autocast_available(device_type))
