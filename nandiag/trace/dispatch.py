"""The dispatch mode: sorts each op into the way that it has to be handled."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from nandiag.internals import schemas
from nandiag.internals.accelerators import capturing
from nandiag.internals.compiling import uncompiled
from nandiag.internals.modes import DispatchMode, faking
from nandiag.internals.tensors import intercepts, is_dense, is_fake, unobserved
from nandiag.observe.probe import Gauge
from nandiag.trace import ops
from nandiag.trace.asserts import try_on_the_cpu
from nandiag.trace.chains import earliest
from nandiag.trace.checker import Checker
from nandiag.trace.crash import Coroner
from nandiag.trace.kernels import Kernels
from nandiag.trace.ledger import Ledger
from nandiag.trace.ops import Facts, facts_of
from nandiag.trace.record import Call, Check
from nandiag.trace.recording import Recorder
from nandiag.trace.reel import COPY_BUDGET, Reel
from nandiag.trace.slots import Slots

_ONLY_TENSOR = (Tensor,)
_NODE = facts_of(torch.ops.aten.mul.Tensor)  # What the observer-sensitive nodes come down to.


class Dispatcher(DispatchMode):
    def __init__(
        self,
        recorder: Recorder,
        slots: Slots,
        checker: Checker,
        ledger: Ledger,
        reel: Reel,
        coroner: Coroner,
        kernels: Kernels,
        gauge: Gauge,
    ) -> None:
        super().__init__()
        self.sent: list[Check] = []  # Non-finite values that this step gave to other ranks.
        self._recorder, self._slots, self._checker = recorder, slots, checker
        self._ledger, self._reel, self._coroner = ledger, reel, coroner
        self._kernels, self._gauge = kernels, gauge
        self._facts: dict[int, Facts] = {}  # By id: an operator's hash is computed in Python.
        self._seen: set[str] = set()
        self._retired = False
        self._outside: Call | None = None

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
        facts = self._facts.get(id(op))
        if facts is None:
            facts = self._facts[id(op)] = facts_of(op)
            self._seen.add(facts.base)
            self._slots.negations |= facts.base == "_neg_view"
        if kwargs is None:
            kwargs = {}
        foreign = types and types != _ONLY_TENSOR and any(map(intercepts, types))
        if foreign and not facts.name.startswith("higher_order"):
            if any(map(is_fake, types)):
                return op(*args, **kwargs)
            return NotImplemented  # The subclass runs it, and we see the plain ops that it calls.
        if facts.silent or self._retired:
            return facts.run(*args, **kwargs)
        if capturing():
            return self._capture(facts, args, kwargs)
        try:
            frame = sys._getframe(1)
        except ValueError:  # One of autograd's own threads.
            frame = sys._getframe()
        if facts.special:
            return self._special(facts, args, kwargs, frame)
        return self._recorder.run(facts, args, kwargs, frame)

    def _capture(self, facts: Facts, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """An op that goes into a CUDA graph computes nothing yet."""
        value = facts.run(*args, **kwargs)
        outputs = [*facts.written(args, kwargs), *ops.results(value)]
        self._kernels.captured(ops.results([args, list(kwargs.values())]), outputs)
        return value

    def _special(
        self, facts: Facts, args: Sequence[Any], kwargs: dict[str, Any], frame: FrameType
    ) -> Any:
        recorder = self._recorder
        if facts.collective:
            return self._collective(facts, args, kwargs, frame)
        if facts.name == "fsdp.chunk_cat.default":  # It only calls this, which a tape can hold.
            recorder.run(facts_of(torch.ops.aten._chunk_cat.out), args, kwargs, frame)
            return None
        if facts.base == "lift_fresh":
            if is_dense(args[0]) and not recorder.loading:
                self._slots.ref(args[0]).slot.nature = "given" if args[0].dim() else "literal"
            return facts.run(*args)
        tensors = [value for value in ops.results(args) if isinstance(value, Tensor)]
        if facts.composite and all(is_dense(t) and not t.is_conj() for t in tensors):
            with self.again():
                return schemas.decompose(facts.op, args, kwargs)
        if not facts.replayable:
            return recorder.run_untaped(facts, args, kwargs, frame)
        if facts.base == "_local_scalar_dense":
            number = recorder.run(facts, args, kwargs, frame)
            self._gauge.script_waited_for(tensors[0])
            self._coroner.number_was_read()
            return number
        if facts.base == "zero":
            for tensor in tensors:
                recorder.spare_copy_of_gradient(tensor)
        elif facts.asserts_on_nan and not tensors[0].is_cpu:
            self._fail_on_the_host(facts, args, kwargs, frame, tensors)
        elif facts.per_tensor and len(shares := _shares(facts, args, kwargs)) > 1:
            for share in shares:
                recorder.run(facts, [_part(a, share, len(args[0])) for a in args], kwargs, frame)
            return None
        return recorder.run(facts, args, kwargs, frame)

    def _fail_on_the_host(
        self,
        facts: Facts,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        frame: FrameType,
        tensors: list[Tensor],
    ) -> None:
        """A device-side assert would take the evidence with it, so raise the CPU's error first."""
        self._kernels.check_written(tensors)
        self._checker.flush()
        if any(self._ledger.chains(ref) for ref, _ in self._slots.parts(tensors)):
            try:
                try_on_the_cpu(facts.run, args, kwargs)
            except RuntimeError as error:
                call = self._recorder.untaped_call(facts, args, kwargs, frame)
                copies = ops.substitute(list(args), Tensor, Tensor.cpu)
                self._recorder.failure = (call, error, copies, kwargs)
                raise

    def _collective(
        self, facts: Facts, args: Sequence[Any], kwargs: dict[str, Any], frame: FrameType
    ) -> Any:
        """The result may still be on its way, so it is marked and not read."""
        if faking():
            return facts.run(*args, **kwargs)
        if "wait" not in facts.name:
            self._kernels.check_written(ops.results(args))
        parts = self._slots.parts(ops.results(args))
        self._checker.before_write([ref for ref, _ in parts])
        site = self._recorder.site(frame, [ref for ref, _ in parts], args)
        check = Check("gradient", [("a tensor sent to other ranks", r) for r, _ in parts], site)
        if "wait" not in facts.name:
            self._checker.in_turn(lambda: self._note_sent(check))
            # A buffer that no op of this segment wrote would be copied for nothing.
            number = self._reel.current.number
            check.refs[:] = [
                (n, r) for n, r in check.refs if r.slot.segment == number or r.slot.taints
            ]
            self._reel.add_check(check)
        if (
            facts.base == "c10d.send.default"
        ):  # Nothing can be read behind a send that nobody takes.
            self._checker.flush()
        for ref, _ in parts:
            self._reel.disown(ref.slot)
        value = facts.run(*args, **kwargs)
        for ref, _ in parts + self._slots.parts(ops.results(value)):
            self._checker.in_turn(lambda slot=ref.slot: _received(slot))  # type: ignore[misc]
        return value

    def _note_sent(self, check: Check) -> None:
        chains = [c for _, ref in check.refs for c in self._ledger.chains(ref)]
        own = [c for c in chains if not c.intended and c.origin.nature not in ("received", "blank")]
        if own:
            check.chains = tuple(earliest(own))
            self.sent.append(check)

    def step_out(self, gradients: Sequence[Tensor | None]) -> None:
        """Let one autograd node run as it would without a mode."""
        with unobserved():
            call = self._recorder.untaped_call(_NODE, [list(gradients)], {}, sys._getframe(1))
        self._outside = call if self.pop_here() else None

    def step_in(self, results: Sequence[Tensor | None], _: Any) -> None:
        call, self._outside = self._outside, None
        if call is not None:
            self.push_here()
            with unobserved():
                self._recorder.check_untaped(call, list(results), (), {}, describe=False)


def _received(slot: Any) -> None:
    slot.nature, slot.clean = "received", False


def _shares(facts: Facts, args: Sequence[Any], kwargs: dict[str, Any]) -> list[slice]:
    """Split an op on a whole model's tensors, to keep the copies of what it overwrites small."""
    if any(isinstance(a, Tensor) and a.dim() for a in args) or any(
        isinstance(value, list) for value in kwargs.values()
    ):
        return []
    lists = [args[index] for index, _ in facts.writes if index < len(args) and args[index]]
    shares, first, size = [], 0, 0
    for index, tensors in enumerate(zip(*lists)):
        size += sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        if size > COPY_BUDGET:
            shares.append(slice(first, index + 1))
            first, size = index + 1, 0
    return [*shares, slice(first, None)] if size else shares


def _part(value: Any, share: slice, length: int) -> Any:
    return value[share] if isinstance(value, list) and len(value) == length else value
