"""Check each op's outputs: at once on the CPU, and in batches on an accelerator."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Hashable

import torch
from torch import Tensor, UntypedStorage

from nandiag import harm
from nandiag.compat import accelerators
from nandiag.compat.tensors import unobserved
from nandiag.diagnosis import Kind
from nandiag.history.curves import HistoryRecorder
from nandiag.job.position import Position
from nandiag.tensors import stats
from nandiag.tensors.scalars import Reading, ScalarQueue
from nandiag.tensors.stats import INEXACT
from nandiag.trace.hidden_overflows import note_hidden
from nandiag.trace.op_buffer import COPY_BUDGET, OpBuffer
from nandiag.trace.record import LiveOp, LiveOrigin, LiveRef, StorageInfo
from nandiag.trace.taint import Look, Sight, TaintTracker

_MOST_UNREAD = 20_000
_MOST_IN_A_BATCH = 1024
_RANGED = stats.WIDE | stats.HALF

Outputs = list[tuple[LiveRef, Tensor]]
Kinds = list[tuple[LiveRef, Kind | None]]


class _Batch:
    """Outputs of ops on one stream, which are kept until one call measures them all."""

    def __init__(self, device: torch.device, stream_id: Hashable) -> None:
        self.device, self.stream_id = device, stream_id
        self.stream = accelerators.current_stream(device)
        self.tensors: list[Tensor] = []
        self.storages: set[StorageInfo] = set()
        self.bytes = 0
        self.peaks = Reading([])


class OpChecker:
    """Measures each op's outputs, for the taint tracker and for the history."""

    def __init__(
        self,
        tracker: TaintTracker,
        op_buffer: OpBuffer,
        queue: ScalarQueue,
        history: HistoryRecorder,
        position: Position,
    ) -> None:
        self._tracker, self._op_buffer, self._queue = tracker, op_buffer, queue
        self._history, self._position = history, position
        # In order: each op with its outputs' place in a batch, and what waits for its turn.
        self._unread: list[tuple[LiveOp, list[LiveRef], _Batch, int] | Callable[[], None]] = []
        self._batch: _Batch | None = None  # The one that is not measured yet.
        self._lock = threading.RLock()  # DataParallel's threads run ops at the same time.
        self._sources: list[UntypedStorage] = []
        self._source_bytes = 0

    def check(self, op: LiveOp, outputs: Outputs) -> LiveOrigin | None:
        """Check an op's outputs. Returns an origin only if known while the operands are at hand."""
        if not outputs:
            return None
        first, tensor = outputs[0]
        if op.traits.bounds:
            self.in_turn(functools.partial(note_hidden, op, self._tracker, self._history))
        if self._is_deferred(tensor):
            self._defer(op, outputs)
            return None
        site = op.site
        is_known_finite = op.traits.moves and not self._unread and _from_finite_values(op)
        if is_known_finite:
            kind = None
        elif site.phase == "forward" and site.layer is not None and first.dtype in _RANGED:
            peak = stats.peak_of(tensor)
            self._history.note_output(site.layer, first.dtype, peak)
            kind = stats.kind_of_number(peak)
        else:
            kind = stats.kind_of(tensor)
        is_one_new_tensor = len(outputs) == 1 and not op.written
        if is_one_new_tensor and not kind:  # By far the commonest case.
            first.storage.note_finite()
            return None
        kinds = [(first, kind)]
        for ref, other in outputs[1:]:
            kinds.append((ref, None if is_known_finite else stats.kind_of(other)))
        if self._unread and any(kind for _, kind in kinds):
            self.flush()
        return self._account(op, kinds, True)

    def check_again(self, op: LiveOp, ref: LiveRef, tensor: Tensor) -> None:
        """Blame `op` if a tensor that was found finite is so no longer."""

        def account(kind: Kind | None) -> None:
            if kind and ref.storage.clean:
                self._op_buffer.current.has_hidden_write = True
                self._account(op, [(ref, kind)], False)

        def account_once_read(batch: _Batch, index: int) -> None:
            if batch.peaks.values:
                account(stats.kind_of_number(batch.peaks.values[index]))

        if not self._is_deferred(tensor):
            self.in_turn(functools.partial(account, stats.kind_of(tensor)))
        elif ref.dtype in INEXACT and tensor.numel():
            with self._lock:
                place = self._add_to_batch([(ref, tensor)])
                self._unread.append(functools.partial(account_once_read, *place))

    def _is_deferred(self, tensor: Tensor) -> bool:
        """Whether its check can wait. In data preparation it can't, since no tape holds that."""
        return self._queue.is_remote(tensor) and not self._position.preparing

    def _defer(self, op: LiveOp, outputs: Outputs) -> None:
        outputs = [pair for pair in outputs if pair[0].dtype in INEXACT and pair[1].numel()]
        if not outputs:
            return
        with self._lock:
            batch, index = self._add_to_batch(outputs)
            self._unread.append((op, [ref for ref, _ in outputs], batch, index))
            if len(batch.tensors) >= _MOST_IN_A_BATCH or not self._op_buffer.has_room(
                batch.device, batch.bytes
            ):
                self.measure()
            if len(self._unread) > _MOST_UNREAD:
                self.flush()

    def _add_to_batch(self, outputs: Outputs) -> tuple[_Batch, int]:
        """Keep the outputs for measuring. Returns their batch, and the first one's place in it."""
        device, batch = outputs[0][0].storage.device, self._batch
        stream_id = accelerators.stream_id(device)
        if batch is None or batch.stream_id != stream_id:
            self.measure()
            batch = self._batch = _Batch(device, stream_id)
        index = len(batch.tensors)
        for ref, tensor in outputs:
            # An alias: autograd copies a gradient that anyone else holds, and a script may reshape.
            batch.tensors.append(tensor.detach())
            batch.storages.add(ref.storage)
            batch.bytes += tensor.nbytes
        return batch, index

    def keep_operands(self, op: LiveOp) -> None:
        """Keep alive the operands that no op made and no tape holds, until `op`'s check is read."""
        for ref in op.reads if self._unread else ():
            info = ref.storage
            is_unrecorded = info.site is None and info.leaf is None
            if is_unrecorded and (storage := info.untyped()) is not None:
                self._sources.append(storage)
                self._source_bytes += 0 if op.traits.gathers else storage.nbytes()
        if self._source_bytes > COPY_BUDGET:
            self.flush()

    def before_write(self, refs: list[LiveRef]) -> None:
        """Measure any of these that still wait for it, since they are about to change."""
        batch = self._batch
        if batch is not None and any(ref.storage in batch.storages for ref in refs):
            self.measure()

    def measure(self) -> None:
        """Start measuring the outputs that have been kept, and let go of them. It does not wait."""
        if self._batch is None:
            return
        with self._lock:
            batch, self._batch = self._batch, None
            if batch is None:
                return
            tensors, batch.tensors = batch.tensors, []
            here = accelerators.stream_id(batch.device) == batch.stream_id
            with unobserved(), accelerators.on_stream(batch.device, None if here else batch.stream):
                batch.peaks = self._queue.peaks(tensors)
            if not here and batch.stream:  # Or this stream could overwrite them too soon.
                accelerators.current_stream(batch.device).wait_stream(batch.stream)

    @property
    def behind(self) -> bool:
        return bool(self._unread)

    def in_turn(self, action: Callable[[], None]) -> None:
        """Run `action` once the taint tracker has caught up with the ops so far."""
        if self._unread:
            self._unread.append(action)
        else:
            action()

    def flush(self) -> None:
        """Wait for the device, and bring the taint tracker up to date."""
        if self._unread:
            with self._lock, unobserved():
                self._catch_up()

    def abandon(self) -> None:
        """Drop the unread checks, since the device can't be read any more."""
        self._unread, self._batch = [], None

    def _catch_up(self) -> None:
        self.measure()
        self._queue.read()
        unread, self._unread = self._unread, []
        for item in unread:
            if not isinstance(item, tuple):
                item()
                continue
            op, refs, batch, index = item
            peaks, site = batch.peaks.values[index : index + len(refs)], op.site
            if not peaks:  # Measuring ran out of memory, and the script caught that.
                continue
            if site.layer is not None and site.phase == "forward":
                self._history.note_output(site.layer, refs[0].dtype, peaks[0])
            if op.written or not math.isfinite(sum(peaks)):
                self._account(op, list(zip(refs, map(stats.kind_of_number, peaks))), False)
            else:  # New tensors that are finite: by far the commonest case.
                for ref in refs:
                    ref.storage.note_finite()
        self._sources, self._source_bytes = [], 0

    def _account(self, op: LiveOp, kinds: Kinds, now: bool) -> LiveOrigin | None:
        origin = None
        for ref, kind in kinds:
            if kind or ref.storage.taints:
                origin = self._tracker.note(op, kinds, self._looker(op, now))
                break
        for ref, kind in kinds:
            info = ref.storage
            if kind:
                self._op_buffer.current.nonfinite.add(op.serial)
            elif not info.clean and not info.taints:
                storage = info.untyped()
                # A new tensor is all of its storage; a written one may be only a part.
                fills_it = not op.written or storage is None or is_whole(ref, storage.nbytes())
                if fills_it:
                    info.note_finite()
        return origin

    def _looker(self, op: LiveOp, now: bool) -> Look:
        written = {ref.storage for ref in op.written}
        return lambda ref: self.look(ref, now and ref.storage not in written)

    def look(self, ref: LiveRef, intact: bool) -> Sight:
        """What an operand held. If it may have changed since, trust the record or ask the tape."""
        if ref.dtype not in INEXACT:
            return "finite"
        info = ref.storage
        storage = info.untyped()
        if not intact:
            if info.clean or info.taints:
                return "finite" if info.clean else "unknown"
            leaf = self._op_buffer.current.leaves.get((info, ref.generation))
            storage = leaf.storage if leaf else storage if info.site is None else None
        if storage is None or storage.nbytes() < ref.span[1]:
            return "unknown"
        tensor = ref.on(storage)
        kind = stats.kind_of(tensor)
        if not info.taints and harm.looks_written(tensor, kind):
            return "mask"
        return kind or "finite"


def is_whole(ref: LiveRef, nbytes: int) -> bool:
    return ref.numel * ref.dtype.itemsize >= nbytes


def _from_finite_values(op: LiveOp) -> bool:
    for ref in op.reads:
        if not ref.storage.clean and ref.dtype in INEXACT:
            return False
    return not op.traits.has_nonfinite_scalar(op.args, op.kwargs)
