"""Account for memory that is written where no op shows it: by Triton, a C extension or a graph.

Such a write can't be run again. So its result goes on the tape as a stored value, and is checked
as if it came from one op, named after the custom Function or the CUDA graph that it happened in.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor

from nandiag import causes
from nandiag.compat.modes import building_graph
from nandiag.compat.tensors import inside_transform, unobserved
from nandiag.job.position import Position, Site
from nandiag.tape import operators
from nandiag.tape.ops import Op
from nandiag.trace.op_buffer import OpBuffer
from nandiag.trace.op_checker import OpChecker, is_whole
from nandiag.trace.record import Kernel, LiveOp, LiveRef, StorageInfo
from nandiag.trace.storages import StorageTable

_UNNAMED = "custom kernel"
_MOST_OPERANDS = 64


@dataclass(frozen=True)
class _Function:
    """A custom Function's forward or backward that is running."""

    kernel: Kernel
    depth: int  # Modules that were running as it began. One that it calls is no part of it.
    began: int  # The serial of the last op before it.
    handed_out: set[StorageInfo]


class _Thread(threading.local):
    function: _Function | None = None
    launch: tuple[int, list[LiveRef]] = (-1, [])  # Pointers taken since the op with this serial.


class Kernels:
    """Notes which storages a kernel may have written, and checks each before it is next used."""

    def __init__(
        self, position: Position, storages: StorageTable, op_buffer: OpBuffer, checker: OpChecker
    ) -> None:
        self._position, self._storages = position, storages
        self._op_buffer, self._checker = op_buffer, checker
        self._thread = _Thread()
        # What the graph that is being captured reads, and what it writes.
        self._captured: tuple[dict[StorageInfo, LiveRef], set[StorageInfo]] = {}, set()
        self._graphs: weakref.WeakKeyDictionary[Any, tuple[list[LiveRef], list[StorageInfo]]] = (
            weakref.WeakKeyDictionary()
        )
        self._retired = False
        self.functions_running = 0  # On any thread.

    def retire(self) -> None:
        self._retired = True

    def _stands_aside(self) -> bool:
        return bool(self._retired or inside_transform() or building_graph())

    def _running_function(self) -> _Function | None:
        function = self._thread.function
        inside = function and function.depth == len(self._position.thread.layers)
        return function if inside else None

    # What may be a kernel's work.

    def function(self, name: str, run: Callable[[], Any], args: Any, frame: FrameType) -> Any:
        """Run a custom Function's forward or backward, and check what it returns."""
        if self._stands_aside():
            return run()
        with unobserved():
            reads = [ref for ref, _ in self.check_written(operators.results(args))]
            self._checker.before_write(reads)
        kernel = Kernel(name, self._site(frame), reads)
        function = _Function(
            kernel, len(self._position.thread.layers), self._op_buffer.serial, set()
        )
        outer, self._thread.function = self._thread.function, function
        self.functions_running += 1
        try:
            value = run()
        finally:
            self.functions_running -= 1
            self._thread.function = outer
        with unobserved():
            for ref, tensor in self._storages.parts(operators.results(value)):
                if ref.storage.writer or ref.storage in function.handed_out:
                    self._check(ref.storage.writer or kernel, ref, tensor)
                elif ref.span[1] <= tensor.untyped_storage().nbytes():
                    # A C extension is given tensors, and can write them without asking for more.
                    self._checker.check_again(self._as_op(kernel, ref), ref, tensor)
        return value

    def op_ended(self, traits: operators.OpTraits, outputs: list[tuple[LiveRef, Tensor]]) -> None:
        """Inside a custom Function, measure an op's results now, as a kernel may write them."""
        if function := self._running_function():
            self._checker.measure()
            for ref, _ in outputs if traits.blank else ():
                ref.storage.writer = function.kernel

    def memory_handed_out(self, tensor: Tensor, frame: FrameType) -> None:
        """Note that code outside torch is about to get at this tensor's memory."""
        if self._stands_aside() or self._position.preparing:
            return
        with unobserved():
            refs = [ref for ref, _ in self._storages.parts([tensor])]
            self._checker.before_write(refs)
        if self._position.thread.loading:  # Memory that a Dataset fills holds data.
            for info in (ref.storage for ref in refs if ref.storage.nature == "blank"):
                self._op_buffer.disown(info, changes=False)
                info.nature = info.site = None
            return
        function = self._running_function()
        reads = function.kernel.reads if function else self._operands_of_launch()
        reads += [ref for ref in refs if ref not in reads]
        for info in (ref.storage for ref in refs):
            if function:
                function.handed_out.add(info)
                if info.nature == "blank" or info.written_by > function.began:
                    info.writer = function.kernel
            elif info.nature == "blank":
                info.writer = Kernel(_UNNAMED, self._site(frame), reads)

    def _operands_of_launch(self) -> list[LiveRef]:
        """The pointers taken since the last op, which outside a Function are one kernel's."""
        serial, reads = self._thread.launch
        if serial != self._op_buffer.serial or len(reads) > _MOST_OPERANDS:
            self._thread.launch = self._op_buffer.serial, []
        return self._thread.launch[1]

    def _site(self, frame: FrameType) -> Site:
        return self._position.site(frame, lambda: False)

    def captured(self, operands: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Note what an op that went into a CUDA graph will read and write at each replay."""
        reads, written = self._captured
        for ref, _ in self._storages.parts(operands):
            if ref.storage not in written:
                reads.setdefault(ref.storage, ref)
        written.update(ref.storage for ref, _ in self._storages.parts(outputs))

    def capture_ended(self, graph: object) -> None:
        (reads, written), self._captured = self._captured, ({}, set())
        self._graphs[graph] = list(reads.values()), [info for info in written if info.is_alive()]

    def graph_replays(self, graph: object, frame: FrameType) -> None:
        """Mark what a CUDA graph writes, just before it is replayed."""
        reads, written = self._graphs.get(graph, ([], []))
        self._checker.measure()
        kernel = Kernel(causes.GRAPH_REPLAY, self._site(frame), reads)
        for info in written:
            self._op_buffer.disown(info)
            info.writer = kernel

    # Checking it.

    def before_op(
        self, traits: operators.OpTraits, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        """Check the operands that a kernel may have written, before an op uses them."""
        if traits.shape_only:
            return
        if traits.unread:  # It is the op that fills this memory.
            self.before_filling(traits.written(args, kwargs))
        self.check_written(operators.results([args, list(kwargs.values())]))

    def before_filling(self, tensors: Iterable[Any]) -> None:
        """What these hold is about to be overwritten unread, so no kernel is to blame for it."""
        for ref, _ in self._storages.parts(tensors):
            ref.storage.writer = None

    def check_written(self, values: Iterable[Any]) -> list[tuple[LiveRef, Tensor]]:
        """Check the tensors among `values` that a kernel may have written. Returns them all."""
        parts = self._storages.parts(values)
        for ref, tensor in parts:
            if ref.storage.writer:
                self._check(ref.storage.writer, ref, tensor)
        return parts

    def _check(self, kernel: Kernel, ref: LiveRef, tensor: Tensor) -> None:
        info, storage = ref.storage, tensor.untyped_storage()
        if storage.nbytes() < ref.span[1]:  # The script has freed its memory.
            info.writer = None
            return
        if not is_whole(ref, storage.nbytes()):  # Its other views won't be checked by themselves.
            tensor = tensor.new_empty(0).set_(storage)
        self._op_buffer.disown(info, changes=False)
        op = self._as_op(kernel, self._storages.ref(tensor))
        info.writer = info.nature = None
        info.site, info.written_by = kernel.site, op.serial
        self._checker.check(op, [(op.written[0], tensor)])

    def _as_op(self, kernel: Kernel, written: LiveRef) -> LiveOp:
        reads = [ref for ref in kernel.reads if ref.storage.nature != "blank"]
        traits, serial = operators.traits_of_kernel(kernel.name), self._op_buffer.next_serial()
        return Op(traits, [], {}, reads, [written], [], kernel.site, None, serial)
