"""Run one op: put it on the tape, and have its outputs checked."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from nandiag.compat import names
from nandiag.compat.modes import faking
from nandiag.compat.tensors import is_dense
from nandiag.job.position import Position, Site
from nandiag.tape import operators
from nandiag.tape.operators import OpTraits
from nandiag.tape.ops import Op
from nandiag.tensors.rng import rng_state
from nandiag.tensors.stats import INEXACT
from nandiag.trace.asserts import AssertingOps
from nandiag.trace.constants import ConstantOps
from nandiag.trace.guards import GuardCounter
from nandiag.trace.kernels import Kernels
from nandiag.trace.op_buffer import COPY_BUDGET, OpBuffer
from nandiag.trace.op_checker import OpChecker, is_whole
from nandiag.trace.origins import describe_on_the_spot
from nandiag.trace.record import LiveOp, LiveOrigin, LiveRef
from nandiag.trace.storages import OddTensor, StorageTable

_LARGE = 16 << 20  # Bytes. Writing into a larger storage must not cost a copy of it every step.
_LARGEST_DESCRIBED = 1 << 20  # Elements, for an origin that may well be harmless.
_LARGEST_COPIED = 256 << 20  # Bytes.
LOOK_BACK = 200  # Ops before a crash. Printing a tensor in an error message takes dozens.
_LONGEST_SEGMENT = 200_000


class Recorder:
    """Runs each op that the dispatch mode sees, and records it."""

    def __init__(
        self,
        position: Position,
        storages: StorageTable,
        op_buffer: OpBuffer,
        checker: OpChecker,
        kernels: Kernels,
        asserting: AssertingOps,
        rotate: Callable[[bool], None],
        make_room: Callable[[], None],
        on_origin: Callable[[], None],
        complain: Callable[[str, Exception], None],
    ) -> None:
        self.failure: tuple[LiveOp, Exception, Sequence[Any], dict[str, Any]] | None = None
        # The latest ops of data preparation, which no tape holds, and what a test among them read.
        self.preparation: deque[LiveOp] = deque(maxlen=LOOK_BACK)
        self.constants = ConstantOps(storages)
        self._tested: list[UntypedStorage | None] = []
        self._node_site: tuple[FrameType, int, Site] | None = None
        self._position, self._storages = position, storages
        self._op_buffer, self._checker = op_buffer, checker
        self._kernels, self._asserting = kernels, asserting
        self._rotate, self._make_room, self._complain = rotate, make_room, complain
        self._on_origin = on_origin
        self._described: dict[object, int] = {}
        self._guards: GuardCounter | None = None

    def count_guards(self, counter: GuardCounter | None) -> None:
        """Show it each op from now on."""
        self._guards = counter

    def run(self, traits: OpTraits, args: Sequence[Any], kwargs: dict[str, Any], frame: Any) -> Any:
        op_buffer = self._op_buffer
        if op_buffer.is_full:
            self._make_room()
        reads: list[LiveRef] = []
        try:
            refs = self._storages.with_refs(args, reads)
            named = (
                dict(zip(kwargs, self._storages.with_refs(kwargs.values(), reads)))
                if kwargs
                else {}
            )
        except OddTensor:
            return self.run_untaped(traits, args, kwargs, frame)
        for ref in () if traits.shape_only else reads:
            if ref.storage.writer is not None:
                self._kernels.before_op(traits, args, kwargs)
                return self.run(traits, args, kwargs, frame)
        site = self.site(frame, reads, args)
        written = traits.written(refs, named) if traits.writes else []
        if self._position.preparing or traits.gathers or written:
            if not self._belongs_on_tape(traits, site, args, reads, written):
                return self.run_untaped(traits, args, kwargs, frame, site)
            if (
                written
                and site.phase == "optimizer"
                and self._op_buffer.current.copied > COPY_BUDGET
            ):
                self._rotate(True)
        if len(op_buffer.current.entries) > _LONGEST_SEGMENT:
            self._rotate(False)
        segment = op_buffer.current
        number = segment.number
        for ref in reads:
            if ref.storage.segment != number:
                op_buffer.touch(ref.storage)
        if written:
            self._checker.before_write(written)
            for ref in written:
                if ref.storage.leaf is not None:
                    op_buffer.preserve(ref.storage)
        serial = op_buffer.next_serial()
        rng = _rng_state(args, kwargs) if traits.random else None
        results: list[LiveRef | None] = []
        op = Op(traits, refs, named, reads, written, results, site, rng, serial)
        if traits.can_assert:
            self._asserting.note(op)
        if self._guards:
            self._guards.count(op, args, kwargs)
        try:
            value = traits.run(*args, **kwargs)
        except Exception as error:
            self.note_failure(op, error, args, kwargs)
            raise
        try:
            outputs = self._outputs(op, value, args, kwargs, number)
            segment.entries.append(op)
            if traits.blank or (traits.base == "_to_copy" and _is_unwritten(reads[0], args[0])):
                outputs[0][0].storage.note_source("blank")
            elif origin := self._checker.check(op, outputs):
                self._on_origin()
                if not written:
                    self._describe(origin, op, args, kwargs, outputs, False)
            if self._kernels.functions_running:
                self._kernels.op_ended(traits, outputs)
        except OddTensor:
            self.check_untaped(op, value, args, kwargs)
        except Exception as error:
            self._complain(traits.name, error)
        return value

    def site(self, frame: FrameType, reads: list[LiveRef], args: Sequence[Any]) -> Site:
        # Autograd makes an op's node just before the op. One site for both ties them together.
        made, self._node_site = self._node_site, None
        if made is not None and made[0] is frame and made[1] == frame.f_lasti:
            return made[2]
        return self._position.site(frame, lambda: _is_update(reads, args))

    def site_of_new_node(self, frame: FrameType) -> Site:
        """Autograd is making a node in this frame. One op makes one for each new leaf too."""
        made = self._node_site
        if made is None or made[0] is not frame or made[1] != frame.f_lasti:
            made = self._node_site = (frame, frame.f_lasti, self._position.site(frame, _never))
        return made[2]

    def note_failure(
        self, op: LiveOp, error: Exception, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        """Keep an op that raised, in case the script dies of it."""
        self.failure = (op, error, args, kwargs)

    def _outputs(
        self, op: LiveOp, value: Any, args: Sequence[Any], kwargs: dict[str, Any], number: int
    ) -> list[tuple[LiveRef, Tensor]]:
        traits, site, results = op.traits, op.site, op.results
        outputs: list[tuple[LiveRef, Tensor]] = []
        if op.written:
            tensors = traits.written(args, kwargs)
            if traits.unread:  # An `out=` argument may have been resized.
                op.written[:] = map(self._storages.ref, tensors)
            outputs += zip(op.written, tensors)
            for target in op.written:
                target.storage.note_write(site, op.serial)
            if value is None or value is tensors[0]:
                return outputs
        for item in (value,) if type(value) is Tensor else operators.results(value):
            ref = self._storages.ref(item) if isinstance(item, Tensor) else None
            if ref is not None and ref.storage.segment != number:
                ref.storage.note_made(number)
                ref.storage.note_write(site, op.serial)
                outputs.append((ref, item))
                results.append(ref)
            else:
                results.append(None)
        if traits.main_results:
            side = traits.side_outputs(op.args, results)
            return [output for output in outputs if output[0] not in side]
        return outputs

    def _belongs_on_tape(
        self,
        traits: OpTraits,
        site: Site,
        args: Sequence[Any],
        reads: list[LiveRef],
        written: list[LiveRef],
    ) -> bool:
        """A tape holds the batch, never the dataset or what it took to build it."""
        if site.phase in ("backward", "optimizer"):
            return True
        position = self._position
        if position.preparing and not position.thread.loading:
            return False
        if traits.gathers:
            source = args[0]
            made_here = reads[0].storage.made_in >= self._op_buffer.segments[0].number
            return made_here or source.requires_grad or isinstance(source, nn.Parameter)
        for ref in written:
            info = ref.storage
            if info.leaf is None and info.segment != self._op_buffer.current.number:
                storage = info.untyped()
                if storage is not None and storage.nbytes() > _LARGE:
                    return False
        return True

    def run_untaped(
        self,
        traits: OpTraits,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        frame: FrameType,
        site: Site | None = None,
    ) -> Any:
        """For an op that can't be run again. Its outputs are leaves to the ops that read them."""
        if faking():
            return traits.run(*args, **kwargs)
        try:
            if self._op_buffer.is_full:
                self._make_room()
            self._kernels.before_op(traits, args, kwargs)
            op = self.untaped_op(traits, args, kwargs, frame, site)
            before = _before_writing(traits, args) if self._position.preparing else None
        except Exception as error:
            self._complain(traits.name, error)
            return traits.run(*args, **kwargs)
        if traits.can_assert:
            self._asserting.note(op)
        try:
            value = traits.run(*args, **kwargs)
        except Exception as error:
            self.note_failure(op, error, args, kwargs)
            raise
        self.check_untaped(op, value, args, kwargs, before)
        return value

    def untaped_op(
        self,
        traits: OpTraits,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        frame: FrameType,
        site: Site | None = None,
    ) -> LiveOp:
        values = operators.results([args, list(kwargs.values())])
        parts = {id(v): self._storages.parts([v]) for v in values if isinstance(v, Tensor)}
        reads = [ref for found in parts.values() for ref, _ in found]
        site = site or self.site(frame, reads, args)
        written = [ref for t in traits.written(args, kwargs) for ref, _ in parts.get(id(t), ())]
        self._checker.before_write(written)
        for ref in written:
            self._op_buffer.disown(ref.storage)
        serial = self._op_buffer.next_serial()

        def stand_in(value: Any) -> Any:
            if isinstance(value, Tensor):
                return [ref for ref, _ in parts[id(value)]]
            return [stand_in(item) for item in value] if isinstance(value, list | tuple) else value

        named = {name: stand_in(value) for name, value in kwargs.items()}
        return Op(traits, stand_in(args), named, reads, written, [], site, None, serial)

    def check_untaped(
        self,
        op: LiveOp,
        value: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        before: Sequence[Any] | None = None,
        describe: bool = True,
    ) -> None:
        """`before` is `args`, with a copy of what the op has since overwritten."""
        try:
            read = {ref.storage for ref in op.reads}
            made = [
                o
                for o in self._storages.parts(operators.results(value))
                if o[0].storage not in read
            ]
            outputs = self._storages.parts(op.traits.written(args, kwargs)) + made
            is_copy = op.traits.base == "_to_copy" and len(op.reads) == 1
            is_blank = op.traits.blank or (is_copy and _is_unwritten(op.reads[0], args[0]))
            for ref, _ in outputs:
                ref.storage.note_write(op.site, op.serial)
                if is_blank:
                    ref.storage.note_source("blank")
            origin = None if is_blank else self._checker.check(op, outputs)
            self._note_preparation(op, [ref for ref, _ in made])
            if self._position.preparing:
                self.constants.note(op, args, kwargs, value)
            self._checker.keep_operands(op)
            self._kernels.op_ended(op.traits, outputs)
            if origin:
                self._on_origin()
            # A NaN that is only filled in needs no operand's old values to be explained.
            if origin and describe and (before or not op.written or origin.nature == "written"):
                self._describe(origin, op, before or args, kwargs, outputs, True)
        except Exception as error:
            self._complain(op.traits.name, error)

    def _note_preparation(self, op: LiveOp, results: list[LiveRef]) -> None:
        if not self._position.preparing:
            return
        self.preparation.append(replace(op, results=[*results]))
        if not any(ref.dtype in INEXACT for ref in results):
            tainted = [ref.storage.untyped() for ref in op.reads if ref.storage.taints]
            self._tested = tainted or self._tested

    def inherit(self, earlier: Recorder) -> None:
        self.constants = earlier.constants

    def end_preparation(self) -> None:
        self.preparation.clear()
        self._tested = []

    def _describe(
        self,
        origin: LiveOrigin,
        op: LiveOp,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        outputs: list[tuple[LiveRef, Tensor]],
        untaped: bool,
    ) -> None:
        """Keep the operands' story, in case this op's tape is gone when its value does harm."""
        if origin.nature != "made" and origin.kind != "nan":
            return
        if not untaped and outputs[0][1].numel() > _LARGEST_DESCRIBED:
            return
        key = (origin.op, origin.kind, op.site.stack)
        count = self._described.get(key, 0)
        if count < (64 if untaped else 4) and len(self._described) < 1000:  # Some come every step.
            self._described[key] = count + 1
            describe_on_the_spot(origin, op.traits, args, kwargs, [t for _, t in outputs])

    def spare_copy_of_gradient(self, tensor: Tensor) -> None:
        """`tensor` is about to be zeroed. If it is a gradient, the tape starts it from nothing."""
        for ref, part in self._storages.parts([tensor]):
            info, number = ref.storage, self._op_buffer.current.number
            stale = info.segment != number and _is_update([ref], ()) and not part.requires_grad
            if stale and is_whole(ref, part.untyped_storage().nbytes()):
                self._op_buffer.preserve(info)
                info.note_made(number)

    @property
    def ops(self) -> int:
        return self._op_buffer.serial // 2

    @property
    def loading(self) -> bool:
        return bool(self._position.thread.loading)


def _is_unwritten(ref: LiveRef, tensor: Tensor) -> bool:
    """A cast or a move of such memory is as unwritten."""
    info = ref.storage
    return info.nature == "blank" and info.writer is None and names.version(tensor) <= 0


def _before_writing(traits: OpTraits, args: Sequence[Any]) -> list[Any] | None:
    """No tape holds data preparation, so the operand of its `x /= y` is copied for a moment."""
    if not (traits.pointwise and traits.writes == ((0, "self"),)) or traits.unread:
        return None
    target = args[0]
    if not (is_dense(target) and target.is_cpu and target.nbytes <= _LARGEST_COPIED):
        return None
    return [target.clone(), *args[1:]]


def _is_update(reads: list[LiveRef], args: Sequence[Any]) -> bool:
    """Whether an op touches a gradient, a parameter, or something computed from them."""
    if any(
        ref.storage.site and ref.storage.site.phase in ("backward", "optimizer") for ref in reads
    ):
        return True
    values = operators.flatten(args)
    return not torch.is_grad_enabled() and any(
        isinstance(v, nn.Parameter) or _is_trained(v) for v in values
    )


def _is_trained(value: Any) -> bool:
    return (
        isinstance(value, Tensor) and value.requires_grad and names.is_base(value) and value.is_leaf
    )


def _rng_state(args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    values = (*args, *kwargs.values())
    generator = next((v for v in values if isinstance(v, torch.Generator)), None)
    if generator is not None:
        return generator.get_state()
    device = kwargs.get("device") or next((v.device for v in args if isinstance(v, Tensor)), None)
    return rng_state(device or torch.device("cpu"))


def _never() -> bool:
    return False
