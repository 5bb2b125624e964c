"""The dispatch mode of a trial: it has what ops overwrite kept, and measures the risky ops."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

from torch import Tensor

from nandiag import frames
from nandiag.compat import names, schemas
from nandiag.compat.compiling import uncompiled
from nandiag.compat.modes import DispatchMode, current_node
from nandiag.compat.tensors import dense_parts, is_dense
from nandiag.diagnosis import Edge, Frame
from nandiag.job.position import Position
from nandiag.probe import margins
from nandiag.probe.margins import RiskyOp
from nandiag.rerun.undo import KeptWrites
from nandiag.tape import operators
from nandiag.tape.operators import OpTraits, traits_of
from nandiag.tensors import stats
from nandiag.trace.asserts import try_on_the_cpu

# These compare a prediction with its target, element by element.
_COMPARING = frozenset({"sub", "dist", "mse_loss", "smooth_l1_loss", "huber_loss"})
_MOST_PREDICTIONS = 16


class TrialMode(DispatchMode):
    """Sees the ops of one trial."""

    def __init__(
        self, position: Position, writes: KeptWrites, *, thorough: bool, has_other_indices: bool
    ) -> None:
        """`thorough`: also check every result, and keep the predictions that meet a target."""
        super().__init__()
        self.origins: set[str] = set()  # The places that made a NaN or an Inf.
        self.predictions: list[tuple[Tensor, Tensor]] = []  # Each after its target.
        self.random_ops: set[str] = set()
        self._position, self._thorough = position, thorough
        self._has_other_indices = has_other_indices
        self._writes = writes
        self._distances: dict[RiskyOp, list[Tensor]] = {}
        self._forward_calls: dict[int, Frame | None] = {}  # By the number of their autograd node.

    @uncompiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        traits, kwargs = traits_of(op), kwargs or {}
        if traits.silent:
            return op(*args, **kwargs)
        frame = sys._getframe()
        written = _parts(traits.written(args, kwargs))
        if written:
            self._writes.keep(written)
        may_assert = traits.asserts_on_nan or (traits.can_assert and self._has_other_indices)
        if may_assert:
            _spare_the_device(op, args, kwargs)
        is_risky = traits.base in margins.RISKY and not traits.per_tensor
        if is_risky and (found := margins.of_operand(traits.base, args)):
            self._note_distance(traits, frame, *found)
        given = _kinds([args, list(kwargs.values())]) if self._thorough else set()
        value = op(*args, **kwargs)
        for part in () if traits.writes else _parts(value):
            if not any(part.untyped_storage() is own.untyped_storage() for own in _parts(args)):
                self._writes.leave_alone(part.untyped_storage())
        if is_risky and (share := margins.of_result(traits.base, value)) is not None:
            self._note_distance(traits, frame, "overflow", share)
        if traits.random and schemas.by_name(op, args, kwargs).get("dropout_p") != 0:
            self.random_ops.add(traits.base)
        if self._thorough and not traits.blank:
            made = _kinds([*written, *operators.results(value)[: traits.main_results]])
            self._note_origin(traits, frame, made - given if "nan" not in given else set())
            self._note_prediction(traits, args)
        return value

    def _blamed(self, frame: FrameType) -> Frame | None:
        return frames.blamed(frames.readable(self._position.stack(frame)))

    def _note_distance(
        self, traits: OpTraits, frame: FrameType, edge: Edge, distance: Tensor
    ) -> None:
        if current_node() is None:
            place = self._forward_calls[names.next_node_number() - 1] = self._blamed(frame)
        elif frame.f_back and frames.is_user_file(frame.f_back.f_code.co_filename):
            place = self._blamed(frame)  # A custom Function's backward.
        else:
            return
        file, line = (place.file, place.line) if place else (None, None)
        risky = RiskyOp(traits.name, edge, file, line)
        self._distances.setdefault(risky, []).append(distance)

    def _note_origin(self, traits: OpTraits, frame: FrameType, kinds: set[str]) -> None:
        for kind in kinds:
            node = current_node()
            place = node and self._forward_calls.get(names.node_number(node))
            place = place or self._blamed(frame)
            where = f"{place.file}:{place.line}" if place else ""
            self.origins.add(f"{kind} {node.name() if node else traits.base} {where}")

    def _note_prediction(self, traits: OpTraits, args: Sequence[Any]) -> None:
        if traits.base not in _COMPARING or len(self.predictions) >= _MOST_PREDICTIONS:
            return
        pair = [value for value in args[:2] if isinstance(value, Tensor) and is_dense(value)]
        are_alike = len(pair) == 2 and pair[0].shape == pair[1].shape
        if are_alike and current_node() is None:
            target, prediction = sorted(pair, key=lambda tensor: tensor.requires_grad)
            if prediction.requires_grad and not target.requires_grad:
                self.predictions.append((target.clone(), prediction.detach().clone()))

    def distances(self) -> dict[RiskyOp, float]:
        """The least distance of each risky op to its edge."""
        known = self._distances.items()
        least = {risky: min(value.item() for value in values) for risky, values in known}
        return {risky: distance for risky, distance in least.items() if distance < math.inf}


def _parts(value: Any) -> list[Tensor]:
    tensors = (item for item in operators.results(value) if isinstance(item, Tensor))
    return [part for tensor in tensors for part in dense_parts(tensor)]


def _kinds(value: Any) -> set[str]:
    return {kind for part in _parts(value) if (kind := stats.kind_of(part))}


def _spare_the_device(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Try the op on the CPU first, since a device-side assert would end the script's run too."""
    if any(not part.is_cpu for part in _parts(args)):
        try_on_the_cpu(op, args, kwargs)
