"""Run one op: put it on the tape, and have its outputs checked."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from nandiag import causes, frames
from nandiag.compat import names, schemas
from nandiag.compat.modes import faking
from nandiag.compat.tensors import is_dense, unobserved
from nandiag.job.notes import Notes
from nandiag.job.position import Position, Site
from nandiag.tape import operators
from nandiag.tape.operators import OpTraits
from nandiag.tape.ops import Op
from nandiag.tensors import stats
from nandiag.tensors.rng import rng_state
from nandiag.tensors.stats import INEXACT, bad_elements, first_true
from nandiag.trace.asserts import AssertingOps
from nandiag.trace.constants import ConstantOps
from nandiag.trace.guards import GuardCounter
from nandiag.trace.kernels import Kernels
from nandiag.trace.op_buffer import COPY_BUDGET, OpBuffer
from nandiag.trace.op_checker import OpChecker, is_whole
from nandiag.trace.record import LiveOp, LiveOrigin, LiveRef
from nandiag.trace.storages import OddTensor, StorageTable

log = logging.getLogger(__name__)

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
        notes: Notes,
    ) -> None:
        self.failure: tuple[LiveOp, Exception, Sequence[Any], dict[str, Any]] | None = None
        # The latest ops of data preparation, which no tape holds, and what a test among them read.
        self.preparation: deque[LiveOp] = deque(maxlen=LOOK_BACK)
        self.constants = ConstantOps(storages)
        self._tested: list[UntypedStorage | None] = []
        self._node_site: tuple[FrameType, int, Site, str] | None = None
        self._position, self._storages = position, storages
        self._op_buffer, self._checker = op_buffer, checker
        self._kernels, self._asserting = kernels, asserting
        self._rotate, self._make_room, self._notes = rotate, make_room, notes
        self._on_origin = on_origin
        self._described: dict[object, int] = {}
        self.guards: GuardCounter | None = None  # It is shown each op.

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
        may_stay_off_tape = self._position.preparing or traits.gathers or written
        if may_stay_off_tape:
            if not self._belongs_on_tape(traits, site, args, reads, written):
                op = Op(traits, refs, named, reads, written, [], site)
                return self._run_off_tape(op, args, kwargs)
            is_updating = written and site.phase == "optimizer"
            if is_updating and op_buffer.current.copied > COPY_BUDGET:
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
        if self.guards:
            self.guards.count(op, args, kwargs)
        try:
            value = traits.run(*args, **kwargs)
        except Exception as error:
            self.note_failure(op, error, args, kwargs)
            raise
        try:
            outputs = self._outputs(op, value, args, kwargs, number)
            segment.entries.append(op)
            is_copy = traits.base == "_to_copy"
            is_blank = traits.blank or (is_copy and _is_unwritten(reads[0], args[0]))
            if is_blank:
                outputs[0][0].storage.nature = "blank"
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
        if made is not None:
            node_frame, offset, site, _ = made
            if node_frame is frame and offset == frame.f_lasti:
                return site
        return self._position.site(frame, lambda: _is_update(reads, args))

    def locate_node(self, frame: FrameType) -> tuple[Site, str]:
        """The site of the node that autograd is making in this frame, and a line for torch."""
        position = self._position
        is_outside_steps = position.preparing and not position.thread.loading
        if is_outside_steps and not frames.is_constructing(frame):
            position.on_new_step()
        made = self._node_site  # One op also makes a node for each new leaf.
        if made is None or made[0] is not frame or made[1] != frame.f_lasti:
            site = position.site(frame, _never)
            line = _line_for_torch(site.stack) or "  (no line of the script's own)\n"
            made = self._node_site = (frame, frame.f_lasti, site, line)
        return made[2:]

    def _complain(self, op: str, error: Exception) -> None:
        """Note that a check failed, which must never be the script's crash."""
        if not faking():
            log.debug("%s could not be checked", op, exc_info=error)
            self._notes.note(f"{op} could not be checked ({type(error).__name__})")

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
                target.storage.site, target.storage.written_by = site, op.serial
            if value is None or value is tensors[0]:
                return outputs
        for item in (value,) if type(value) is Tensor else operators.results(value):
            ref = self._storages.ref(item) if isinstance(item, Tensor) else None
            if ref is not None and ref.storage.segment != number:
                info = ref.storage
                info.made_in = info.segment = number
                info.site, info.written_by = site, op.serial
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
        """Whether to tape the op. A tape holds the batch, never the dataset or its making."""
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
        self, traits: OpTraits, args: Sequence[Any], kwargs: dict[str, Any], frame: FrameType
    ) -> Any:
        """Run an op that can't be run again. Its outputs are leaves to the ops that read them."""
        if faking():
            return traits.run(*args, **kwargs)
        try:
            if self._op_buffer.is_full:
                self._make_room()
            self._kernels.before_op(traits, args, kwargs)
            op = self._op_on_parts(traits, args, kwargs, frame)
        except Exception as error:
            self._complain(traits.name, error)
            return traits.run(*args, **kwargs)
        return self._run_off_tape(op, args, kwargs)

    def _run_off_tape(self, op: LiveOp, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        traits = op.traits
        if faking():
            return traits.run(*args, **kwargs)
        try:
            self._begin_off_tape(op)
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
        self, traits: OpTraits, args: Sequence[Any], kwargs: dict[str, Any], frame: FrameType
    ) -> LiveOp:
        """The record of an op that the caller is about to run, and that no tape will hold."""
        op = self._op_on_parts(traits, args, kwargs, frame)
        self._begin_off_tape(op)
        return op

    def _op_on_parts(
        self, traits: OpTraits, args: Sequence[Any], kwargs: dict[str, Any], frame: FrameType
    ) -> LiveOp:
        """An op whose tensors may be of any kind. Their dense parts stand for them."""
        values = operators.results([args, list(kwargs.values())])
        parts = {id(v): self._storages.parts([v]) for v in values if isinstance(v, Tensor)}
        reads = [ref for found in parts.values() for ref, _ in found]
        site = self.site(frame, reads, args)
        written = [ref for t in traits.written(args, kwargs) for ref, _ in parts.get(id(t), ())]
        named = {name: _with_parts(value, parts) for name, value in kwargs.items()}
        return Op(traits, _with_parts(args, parts), named, reads, written, [], site)

    def _begin_off_tape(self, op: LiveOp) -> None:
        self._checker.before_write(op.written)
        for ref in op.written:
            self._op_buffer.disown(ref.storage)
        op.serial = self._op_buffer.next_serial()

    def check_untaped(
        self,
        op: LiveOp,
        value: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        before: Sequence[Any] | None = None,
        describe: bool = True,
    ) -> None:
        """Check an untaped op's outputs. `before` is `args` with a copy of what it overwrote."""
        try:
            written = op.traits.written(args, kwargs)
            made = [] if written and value is written[0] else self._made_by(op, value)
            outputs = self._storages.parts(written) + made
            is_copy = op.traits.base == "_to_copy" and len(op.reads) == 1
            is_blank = op.traits.blank or (is_copy and _is_unwritten(op.reads[0], args[0]))
            for ref, _ in outputs:
                ref.storage.site, ref.storage.written_by = op.site, op.serial
                if is_blank:
                    ref.storage.nature = "blank"
            origin = None if is_blank else self._checker.check(op, outputs)
            if self._position.preparing:
                self._note_preparation(op, [ref for ref, _ in made])
                self.constants.note(op, args, kwargs, value)
            self._checker.keep_operands(op)
            self._kernels.op_ended(op.traits, outputs)
            if origin:
                self._on_origin()
                # A NaN that is only filled in needs no operand's old values to be explained.
                has_operands = before or not op.written or origin.nature == "written"
                if describe and has_operands:
                    self._describe(origin, op, before or args, kwargs, outputs, True)
        except Exception as error:
            self._complain(op.traits.name, error)

    def _made_by(self, op: LiveOp, value: Any) -> list[tuple[LiveRef, Tensor]]:
        """Those of an untaped op's results that share no memory with its operands."""
        read = {ref.storage for ref in op.reads}
        results = self._storages.parts(operators.results(value))
        return [result for result in results if result[0].storage not in read]

    def _note_preparation(self, op: LiveOp, results: list[LiveRef]) -> None:
        self.preparation.append(replace(op, results=[*results]))
        if not any(ref.dtype in INEXACT for ref in results):
            tainted = [ref.storage.untyped() for ref in op.reads if ref.storage.taints]
            self._tested = tainted or self._tested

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
            _describe_on_the_spot(origin, op.traits, args, kwargs, [t for _, t in outputs])

    def spare_copy_of_gradient(self, tensor: Tensor) -> None:
        """Have the tape start a gradient that is about to be zeroed from nothing, not a copy."""
        for ref, part in self._storages.parts([tensor]):
            info, number = ref.storage, self._op_buffer.current.number
            stale = info.segment != number and _is_update([ref], ()) and not part.requires_grad
            if stale and is_whole(ref, part.untyped_storage().nbytes()):
                self._op_buffer.preserve(info)
                info.made_in = info.segment = number

    @property
    def ops(self) -> int:
        return self._op_buffer.serial // 2

    @property
    def loading(self) -> bool:
        return bool(self._position.thread.loading)


def _with_parts(value: Any, parts: dict[int, list[tuple[LiveRef, Tensor]]]) -> Any:
    """An argument with each tensor replaced by the references to its dense parts."""
    if isinstance(value, Tensor):
        return [ref for ref, _ in parts[id(value)]]
    return [_with_parts(own, parts) for own in value] if isinstance(value, list | tuple) else value


def _is_unwritten(ref: LiveRef, tensor: Tensor) -> bool:
    """Whether it is as `torch.empty` left it. Then so is a cast or a move of it."""
    info = ref.storage
    return info.nature == "blank" and info.writer is None and names.version(tensor) <= 0


def _before_writing(traits: OpTraits, args: Sequence[Any]) -> list[Any] | None:
    """`args` with a copy of the `x` in an `x /= y` of data preparation, which no tape holds."""
    is_in_place = traits.pointwise and traits.writes == ((0, "self"),)
    if not is_in_place or traits.unread:
        return None
    target = args[0]
    is_cheap_to_copy = is_dense(target) and target.is_cpu and target.nbytes <= _LARGEST_COPIED
    return [target.clone(), *args[1:]] if is_cheap_to_copy else None


def _is_update(reads: list[LiveRef], args: Sequence[Any]) -> bool:
    """Whether an op touches a gradient, a parameter, or something computed from them."""
    for ref in reads:
        if ref.storage.site and ref.storage.site.phase in ("backward", "optimizer"):
            return True
    return not torch.is_grad_enabled() and any(map(_is_trained, operators.flatten(args)))


def _is_trained(value: Any) -> bool:
    if isinstance(value, nn.Parameter):
        return True
    return (
        isinstance(value, Tensor) and value.requires_grad and names.is_base(value) and value.is_leaf
    )


def _rng_state(args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.Generator):
            return value.get_state()
    device = kwargs.get("device") or next((v.device for v in args if isinstance(v, Tensor)), None)
    return rng_state(device or torch.device("cpu"))


def _never() -> bool:
    return False


def _describe_on_the_spot(
    origin: LiveOrigin,
    traits: OpTraits,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    outputs: list[Tensor],
) -> None:
    """Add to the origin's details what the op's real operands show."""
    site = origin.site
    with unobserved():
        index = next(i for i, output in enumerate(outputs) if stats.kind_of(output) == origin.kind)
        arguments = schemas.by_name(traits.op, args, kwargs)
        operation = causes.Operation(
            traits.name, arguments, tuple(outputs), site.phase, site.grad_fn
        )
        element = first_true(bad_elements(outputs[index], origin.kind))
        scene = causes.Scene(operation, index, element, origin.kind, optimizer=site.optimizer)
        origin.details.update(causes.describe(scene))


@frames.by_user_line
def _line_for_torch(code: CodeType, offset: int) -> str:
    """What torch prints as the forward call if a node raises."""
    (frame,) = frames.readable((code, offset))
    return f'  File "{frame.file}", line {frame.line}, in {frame.function}\n    {frame.code}\n'
