"""The dispatch mode: sorts each op into the way that it has to be handled."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from nandiag import harm
from nandiag.compat import ranks, schemas
from nandiag.compat.accelerators import capturing
from nandiag.compat.compiling import uncompiled
from nandiag.compat.modes import AtThreadExit, DispatchMode, faking, past_function_modes
from nandiag.compat.tensors import intercepts, is_dense, is_fake, unobserved
from nandiag.job.job import Job
from nandiag.loop.forward import ModelCalls
from nandiag.tape import operators
from nandiag.tape.operators import OpTraits, traits_of
from nandiag.tape.ops import Check
from nandiag.tape.provenance import earliest
from nandiag.trace.asserts import try_on_the_cpu
from nandiag.trace.crash import CrashAttributor
from nandiag.trace.kernels import Kernels
from nandiag.trace.op_buffer import COPY_BUDGET, OpBuffer
from nandiag.trace.op_checker import OpChecker
from nandiag.trace.record import LiveCheck, LiveOp
from nandiag.trace.recorder import Recorder
from nandiag.trace.storages import StorageTable
from nandiag.trace.taint import TaintTracker

_ONLY_TENSOR = (Tensor,)
_LOSS_CODE = {id(function.__code__) for function in harm.LOSS_FUNCTIONS.values()}
_NODE = traits_of(torch.ops.aten.mul.Tensor)  # What the observer-sensitive nodes come down to.


class Dispatcher(DispatchMode):
    """Sees every op, and sends it to the recorder unless it needs special handling."""

    calls: ModelCalls  # Set before the mode is put on the stack.

    def __init__(
        self,
        recorder: Recorder,
        storages: StorageTable,
        checker: OpChecker,
        tracker: TaintTracker,
        op_buffer: OpBuffer,
        crashes: CrashAttributor,
        kernels: Kernels,
        job: Job,
    ) -> None:
        super().__init__()
        self.sent: list[LiveCheck] = []  # Non-finite values that this step gave to other ranks.
        self.sent_before: list[LiveCheck] = []  # Their receiver may be a step behind.
        self._recorder, self._storages, self._checker = recorder, storages, checker
        self._tracker, self._op_buffer, self._crashes = tracker, op_buffer, crashes
        self._kernels, self._forward_pass, self._queue = kernels, job.forward_pass, job.queue
        # In a second run, this is given the tensors from before it that an op is about to write.
        self.before_write: Callable[[list[Tensor]], None] | None = None
        self.before_collective: Callable[[Any, Sequence[Any], dict[str, Any]], None] | None = None
        self._traits: dict[int, OpTraits] = {}  # By id: an operator's hash is computed in Python.
        self._seen: set[str] = set()
        self._retired, self._threads = False, threading.local()
        self._outside: LiveOp | None = None

    def install(self, undo: ExitStack) -> None:
        super().install(undo)
        self._threads.joined = True

    def join_thread(self) -> None:
        """Put the mode on the calling thread's stack, which does not inherit it."""
        if not getattr(self._threads, "joined", False):
            self.pop_here()  # Autograd's own threads already have it.
            self.push_here()
            self._threads.joined = AtThreadExit(self.pop_here)

    def leave_thread(self) -> None:
        self.pop_here()
        self._threads.joined = False

    def begin_step(self) -> None:
        self.sent_before, self.sent = self.sent, []

    def has_seen(self, names: frozenset[str]) -> bool:
        """Whether any op with one of these base names has run."""
        return not self._seen.isdisjoint(names)

    def retire(self) -> None:
        """Let ops pass from now on, for threads and forked children that still have the mode."""
        self._retired = True

    @uncompiled
    def __torch_dispatch__(
        self, op: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        traits = self._traits.get(id(op))
        if traits is None:
            traits = self._traits[id(op)] = traits_of(op)
            self._seen.add(traits.base)
            if traits.base == "_neg_view":
                self._storages.negations = True
        if kwargs is None:
            kwargs = {}
        foreign = types and types != _ONLY_TENSOR and any(map(intercepts, types))
        if foreign and not traits.name.startswith("higher_order"):
            if any(map(is_fake, types)):
                return op(*args, **kwargs)
            return NotImplemented  # The subclass runs it, and we see the plain ops that it calls.
        # The op is past `__torch_function__`, or comes from C++. Our call must not go there again.
        with past_function_modes() if traits.is_aten else nullcontext():
            if traits.silent or self._retired:
                return traits.run(*args, **kwargs)
            try:
                frame = sys._getframe(1)
            except ValueError:  # One of autograd's own threads.
                frame = sys._getframe()
            return self._trace(traits, args, kwargs, frame)

    def _trace(
        self, traits: OpTraits, args: Sequence[Any], kwargs: dict[str, Any], frame: FrameType
    ) -> Any:
        if capturing():
            return self._capture(traits, args, kwargs)
        if self.before_write and (written := _written_by(traits, args, kwargs)):
            parts = self._storages.parts(written)
            self.before_write([part for ref, part in parts if ref.storage.made_in < 0])
        if traits.special:
            value = self._special(traits, args, kwargs, frame)
        else:
            value = self._recorder.run(traits, args, kwargs, frame)
        if id(frame.f_code) in _LOSS_CODE and self._forward_pass.evaluating:
            self.calls.loss_was_returned(operators.results(value)[0])
        return value

    def _capture(self, traits: OpTraits, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Note the tensors of an op that goes into a CUDA graph, and so computes nothing yet."""
        value = traits.run(*args, **kwargs)
        outputs = [*traits.written(args, kwargs), *operators.results(value)]
        self._kernels.captured(operators.results([args, list(kwargs.values())]), outputs)
        return value

    def _special(
        self, traits: OpTraits, args: Sequence[Any], kwargs: dict[str, Any], frame: FrameType
    ) -> Any:
        recorder = self._recorder
        if traits.collective:
            return self._collective(traits, args, kwargs, frame)
        if traits.name == "fsdp.chunk_cat.default":  # It only calls this, which a tape can hold.
            recorder.run(traits_of(torch.ops.aten._chunk_cat.out), args, kwargs, frame)
            return None
        if traits.base == "lift_fresh":
            if is_dense(args[0]) and not recorder.loading:
                info = self._storages.ref(args[0]).storage
                info.nature = "given" if args[0].dim() else "literal"
            return traits.run(*args)
        tensors = [value for value in operators.results(args) if isinstance(value, Tensor)]
        if traits.composite and all(is_dense(t) and not t.is_conj() for t in tensors):
            with self.again():
                return schemas.decompose(traits.op, args, kwargs)
        if not traits.replayable:
            return recorder.run_untaped(traits, args, kwargs, frame)
        if traits.base == "_local_scalar_dense":
            number = recorder.run(traits, args, kwargs, frame)
            self._queue.script_waited_for(tensors[0])
            if self._forward_pass.evaluating:
                self.calls.number_was_read(number)
            self._crashes.number_was_read(number)
            return number
        if traits.base == "zero":
            for tensor in tensors:
                recorder.spare_copy_of_gradient(tensor)
        elif traits.asserts_on_nan and not tensors[0].is_cpu:
            self._fail_on_the_host(traits, args, kwargs, frame, tensors)
        elif traits.per_tensor and len(shares := _shares(traits, args, kwargs)) > 1:
            for share in shares:
                recorder.run(traits, [_part(a, share, len(args[0])) for a in args], kwargs, frame)
            return None
        return recorder.run(traits, args, kwargs, frame)

    def _fail_on_the_host(
        self,
        traits: OpTraits,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        frame: FrameType,
        tensors: list[Tensor],
    ) -> None:
        """Raise the CPU's error first, since a device-side assert would destroy the evidence."""
        self._kernels.check_written(tensors)
        self._checker.flush()
        if any(self._tracker.provenances(ref) for ref, _ in self._storages.parts(tensors)):
            try:
                try_on_the_cpu(traits.run, args, kwargs)
            except RuntimeError as error:
                failed = self._recorder.untaped_op(traits, args, kwargs, frame)
                copies = operators.substitute(list(args), Tensor, Tensor.cpu)
                self._recorder.note_failure(failed, error, copies, kwargs)
                raise

    def _collective(
        self, traits: OpTraits, args: Sequence[Any], kwargs: dict[str, Any], frame: FrameType
    ) -> Any:
        """Run a collective. Its result may still be on its way, so it is marked and not read."""
        if faking():
            return traits.run(*args, **kwargs)
        if self.before_collective:  # In a second run.
            self.before_collective(traits.op, args, kwargs)
        if "wait" not in traits.name:
            filled = operators.results(ranks.filled_by(traits.op, args, kwargs))
            self._kernels.before_filling(filled)
            self._kernels.check_written(operators.results(args))
        parts = self._storages.parts(operators.results(args))
        self._checker.before_write([ref for ref, _ in parts])
        site = self._recorder.site(frame, [ref for ref, _ in parts], args)
        check = Check("gradient", [("a tensor sent to other ranks", r) for r, _ in parts], site)
        if "wait" not in traits.name:
            self._checker.in_turn(lambda: self._note_sent(check))
            # A buffer that no op of this segment wrote would be copied for nothing.
            number = self._op_buffer.current.number
            check.tensors[:] = [
                (n, r) for n, r in check.tensors if r.storage.segment == number or r.storage.taints
            ]
            self._op_buffer.add_check(check)
        if traits.base == "c10d.send.default":  # Nothing can be read behind an untaken send.
            self._checker.flush()
        for ref, _ in parts:
            self._op_buffer.disown(ref.storage)
        value = traits.run(*args, **kwargs)
        for ref, _ in parts + self._storages.parts(operators.results(value)):
            self._checker.in_turn(ref.storage.note_received)
        return value

    def _note_sent(self, check: LiveCheck) -> None:
        provenances = [p for _, ref in check.tensors for p in self._tracker.provenances(ref)]
        unintended = (p for p in provenances if not p.intended)
        own = [p for p in unintended if p.origin.nature not in ("received", "blank")]
        if own:
            check.provenances.extend(earliest(own))
            self.sent.append(check)

    def step_out(self, gradients: Sequence[Tensor | None]) -> None:
        """Let one autograd node run as it would without a mode."""
        with unobserved():
            call = self._recorder.untaped_op(_NODE, [list(gradients)], {}, sys._getframe(1))
        self._outside = call if self.pop_here() else None

    def step_in(self, results: Sequence[Tensor | None], _: Any) -> None:
        call, self._outside = self._outside, None
        if call is not None:
            self.push_here()
            with unobserved():
                self._recorder.check_untaped(call, list(results), (), {}, describe=False)


def _written_by(traits: OpTraits, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """What the op may write. A collective's schema does not say."""
    return operators.results(args) if traits.collective else traits.written(args, kwargs)


def _shares(traits: OpTraits, args: Sequence[Any], kwargs: dict[str, Any]) -> list[slice]:
    """Split an op on a whole model's tensors, to keep the copies of what it overwrites small."""
    if any(isinstance(a, Tensor) and a.dim() for a in args):
        return []
    if any(isinstance(value, list) for value in kwargs.values()):
        return []
    lists = [args[index] for index, _ in traits.writes if index < len(args) and args[index]]
    shares, first, size = [], 0, 0
    for index, tensors in enumerate(zip(*lists)):
        size += sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        if size > COPY_BUDGET:
            shares.append(slice(first, index + 1))
            first, size = index + 1, 0
    return [*shares, slice(first, None)] if size else shares


def _part(value: Any, share: slice, length: int) -> Any:
    return value[share] if isinstance(value, list) and len(value) == length else value
