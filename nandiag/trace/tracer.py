"""The back end of `run`: hooks on every module, anomaly mode, and every op checked."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from nandiag.checks.harm_checker import HarmChecker
from nandiag.checks.incident import Alarm, Incident
from nandiag.checks.update import Update
from nandiag.compat import compiling
from nandiag.compat.hooks import anomaly, conversions, custom_kernels
from nandiag.compat.tensors import before_resizing, unobserved
from nandiag.history.curves import HistoryRecorder
from nandiag.job.context import StepContext
from nandiag.job.job import Job
from nandiag.job.position import Site
from nandiag.loop.backend import Backend
from nandiag.loop.forward import ModelCalls
from nandiag.tape.ops import Op
from nandiag.tensors.containers import tensors_in
from nandiag.trace.asserts import AssertingOps
from nandiag.trace.crash import CrashAttributor
from nandiag.trace.dispatch import Dispatcher
from nandiag.trace.fast_path import OptimizerFastPath
from nandiag.trace.harms import HarmRecorder
from nandiag.trace.kernels import Kernels
from nandiag.trace.layers import LayerHooks
from nandiag.trace.nodes import NodeHooks
from nandiag.trace.op_buffer import OpBuffer
from nandiag.trace.op_checker import OpChecker
from nandiag.trace.recorder import Recorder
from nandiag.trace.segments import Collector, SegmentKeeper
from nandiag.trace.storages import StorageTable
from nandiag.trace.taint import TaintTracker
from nandiag.trace.writes import TracedWrites


class Tracer(Backend):
    """Sees every op, and so knows where each non-finite value came from as soon as it exists."""

    checks_at_once = True
    writes: TracedWrites
    _calls: ModelCalls  # Once it is installed.

    def __init__(self, job: Job, harm_checker: HarmChecker, curves: HistoryRecorder) -> None:
        self._job, self._harm_checker = job, harm_checker
        queue = job.queue
        self.storages, self.tracker = StorageTable(), TaintTracker()
        self.op_buffer = OpBuffer(job.position.context, queue.defer_on_cpu)
        self.checker = OpChecker(self.tracker, self.op_buffer, queue, curves, job.position)
        core = job.position, self.storages, self.op_buffer, self.checker
        self._kernels, self.asserting = Kernels(*core), AssertingOps(queue)
        parts = self.storages, self.checker, self.tracker, self.op_buffer
        self._segments = SegmentKeeper(*parts)
        self._node_hooks = NodeHooks(job, self.storages, self.checker, self.tracker)
        callbacks = self._rotate, self._segments.make_room, self._origin_was_made
        self.recorder = Recorder(*core, self._kernels, self.asserting, *callbacks, job.notes)
        self.crashes = CrashAttributor(
            job, self.recorder, self.checker, self.tracker, self.op_buffer
        )
        self.dispatcher = Dispatcher(self.recorder, *parts, self.crashes, self._kernels, job)
        self.harms = HarmRecorder(self._kernels, *parts, job)
        self.writes = TracedWrites(*parts, self.harms, harm_checker, job)
        self._fast_path = OptimizerFastPath(self.storages, self.op_buffer, self.dispatcher, job)
        self._layer_hooks = LayerHooks(job, self.dispatcher, self._fast_path.resume)
        self._collector = Collector()
        self._forces_eager = False

    def install(self, undo: ExitStack, calls: ModelCalls) -> None:
        """Trace from now on, and tell `calls` of each model call."""
        self.listen(calls)
        anomaly.hold_on(undo, self.recorder.locate_node)
        self._layer_hooks.install(undo, calls)
        before_resizing(undo, self._segments.before_resizing)
        self._collector.install(undo)
        custom_kernels.tap(undo, self._kernels)
        conversions.tap(undo)
        conversions.before_reading(undo, self.crashes.values_are_read)
        self.dispatcher.install(undo)
        undo.callback(self.retire)
        undo.callback(self.resume)

    def listen(self, calls: ModelCalls) -> None:
        """Get ready to have the dispatch mode put on the stack, without any other hook."""
        self._calls = self.dispatcher.calls = calls

    def force_eager(self, undo: ExitStack) -> None:
        """Also trace what was compiled before the tracer came."""
        self._forces_eager = compiling.force_eager(undo)

    def retire(self) -> None:
        """Let everything pass from now on."""
        self.dispatcher.retire()
        self._kernels.retire()

    def inherit(self, earlier: Tracer) -> None:
        """Take over the origins whose values an earlier tracer left in memory."""
        self.op_buffer.serial = earlier.op_buffer.serial
        self.recorder.constants = earlier.recorder.constants
        with unobserved():
            for taint in earlier.tracker.taints():
                storage = taint.ref.storage.untyped()
                if storage is None or storage.nbytes() < taint.ref.span[1]:  # It has been freed.
                    continue
                if known := tuple(p for p in taint.provenances if p.origin.op):
                    self.tracker.mark(self.storages.ref(taint.ref.on(storage)), known)

    def _origin_was_made(self) -> None:
        self._node_hooks.hook_running_node()
        position = self._job.position
        is_in_a_pass = torch.is_grad_enabled() or position.in_node()
        is_outside_modules = not (position.thread.layers or position.preparing)
        if is_outside_modules and not is_in_a_pass:
            self._calls.follow_forward()

    def _rotate(self, midway: bool) -> None:
        """Begin a new segment, because this one has grown too long or holds too many copies."""
        self._calls.record_is_full()
        self._segments.cut(self._job.position.context, None, midway)

    # What the loop tells and asks of a back end.

    def begin(self, context: StepContext, same_step: bool) -> None:
        self.dispatcher.begin_step()
        self.recorder.end_preparation()
        self._segments.begin(context, same_step)
        self._collector.catch_up()

    def backward(self, run: Callable[[], Any], roots: Sequence[Any]) -> Any:
        self.dispatcher.join_thread()
        return self._node_hooks.run_backward(run, roots, self.dispatcher)

    def fetched(self, batch: Any) -> None:
        """Start the tape from the batch, unless loading it made the non-finite values."""
        for ref, part in self.storages.parts(tensors_in(batch)):
            if not self.writes.was_made(part):
                self.op_buffer.disown(ref.storage, changes=False)

    def capture_ended(self, graph: object) -> None:
        self._kernels.capture_ended(graph)

    def graph_replays(self, graph: object) -> None:
        with unobserved():
            self._kernels.graph_replays(graph, sys._getframe(1))

    def aside(self, run: Callable[[], Any]) -> Any:
        with self._layer_hooks.removed(), compiling.as_compiled(self._forces_eager):
            return self.dispatcher.without(run)

    def read_number(self, tensor: Tensor) -> float:
        with unobserved():
            return tensor.item()

    def check_gradients(self, update: Update) -> Alarm | None:
        with unobserved():
            update.measure_gradients()
            return self._check_written_state()

    def _check_written_state(self) -> Alarm | None:
        job = self._job
        if self.writes.changed():
            self.writes.measure_state(job.state_index.everything(), job.latest_writer(), False)
        return Alarm.of(self._harm_checker.rule())

    def before_applying(self, update: Update) -> None:
        self.checker.flush()
        self._fast_path.begin(update)

    def resume(self) -> None:
        self._fast_path.resume()

    def check_update(self, update: Update) -> Alarm | None:
        if self._fast_path.end(update):
            return None
        with unobserved():
            return self._check_written_state()

    def examine(self, alarm: Alarm, incident: Incident, goes_on: bool) -> bool:
        if not alarm.harms:  # Another rank has found them, perhaps in what this one sent.
            return bool(self.dispatcher.sent)
        with unobserved():
            for harm in alarm.harms:
                self.harms.examine(harm, incident)
            if incident.harms and not incident.has_nan:
                self.harms.follow_into_gradients(incident)
        if not incident.has_nan:  # After an Inf the step goes on, to show whether it turns to NaN.
            return False
        latest = incident.harms[-1]
        is_in_evaluation = latest.reached == "output" or latest.is_evaluation_loss
        return is_in_evaluation or not self._job.counter.unsettled

    def updated(self) -> None:
        self._fast_path.finish()

    def data_read(self) -> Iterator[tuple[Site, Tensor]]:
        segment = self.op_buffer.current
        for op in segment.entries:
            for ref in op.reads if isinstance(op, Op) and op.site.phase == "forward" else ():
                leaf = segment.leaves.get((ref.storage, ref.generation))
                storage = ref.storage.untyped()  # A leaf that was overwritten holds a copy.
                if leaf is None or leaf.storage is not storage:
                    continue
                if storage is not None and storage.nbytes() >= ref.span[1]:
                    yield op.site, ref.on(storage)
