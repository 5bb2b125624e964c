"""The back end of `run`: hooks on every module, anomaly mode, and every op checked."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from nandiag.checks.harm_checker import HarmChecker
from nandiag.checks.incident import Alarm, Incident
from nandiag.checks.update import Update
from nandiag.compat import compiling, names
from nandiag.compat.hooks import anomaly, conversions, custom_kernels
from nandiag.compat.tensors import before_resizing, unobserved
from nandiag.diagnosis import Kind
from nandiag.history.curves import HistoryRecorder
from nandiag.job.context import StepContext
from nandiag.job.job import Job
from nandiag.job.position import Site
from nandiag.loop.backend import Backend
from nandiag.loop.forward import ModelCalls
from nandiag.models.registry import StateTensor
from nandiag.tape.ops import Op
from nandiag.tensors.containers import tensors_in
from nandiag.trace.asserts import AssertingOps
from nandiag.trace.crash import CrashAttributor
from nandiag.trace.dispatch import Dispatcher
from nandiag.trace.fast_path import OptimizerFastPath, Passage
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

log = logging.getLogger(__name__)


class Tracer(Backend):
    """Sees every op, and so knows where each non-finite value came from as soon as it exists."""

    checks_at_once = True
    _calls: ModelCalls  # Once it is installed.

    def __init__(self, job: Job, harm_checker: HarmChecker, curves: HistoryRecorder) -> None:
        self._job, self._position, self._harm_checker = job, job.position, harm_checker
        queue = job.queue
        self.storages, self.tracker = StorageTable(), TaintTracker()
        self.op_buffer = OpBuffer(job.position.context, queue.defer_on_cpu)
        self.checker = OpChecker(self.tracker, self.op_buffer, queue, curves, self._position)
        core = self._position, self.storages, self.op_buffer, self.checker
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
        self._fast_path = OptimizerFastPath(self.storages, self.op_buffer, queue)
        self._layer_hooks = LayerHooks(job, self.dispatcher, self.resume)
        self._collector = Collector()
        self._passage: Passage = "seen"  # Of the running update.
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
        is_in_a_pass = torch.is_grad_enabled() or self._position.in_node()
        if not (is_in_a_pass or self._position.thread.layers or self._position.preparing):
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
            if not self.was_made(part):
                self.op_buffer.disown(ref.storage, changes=False)

    def capture_ended(self, graph: object) -> None:
        self._kernels.capture_ended(graph)

    def graph_replays(self, graph: object) -> None:
        with unobserved():
            self._kernels.graph_replays(graph, sys._getframe(1))

    def maker_of(self, tensor: Tensor) -> tuple[str, Site] | None:
        self.checker.flush()
        origins = (p.origin for p in self.tracker.provenances(self.storages.ref(tensor)))
        return next(((o.op, o.site) for o in origins if o.op and o.nature == "made"), None)

    def was_made(self, tensor: Tensor) -> bool:
        if self._job.queue.is_remote(tensor):
            self.checker.flush()
        return any(
            p.origin.nature == "made" for p in self.tracker.provenances(self.storages.ref(tensor))
        )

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
        with unobserved():
            if self.changed():
                self.measure_state(job.state_index.everything(), job.latest_writer(), False)
            return Alarm.of(self._harm_checker.rule())

    def before_applying(self, update: Update) -> None:
        """Let the update run unseen if it can be made again, op by op, should it go wrong."""
        must_see_writes = self.dispatcher.before_write is not None  # To take them back.
        if must_see_writes or not self.dispatcher.pop_here():
            return
        self.checker.flush()
        self._passage = self._fast_path.take(update.optimizer, update.site, update.is_bounded())
        if self._passage == "seen":
            self.dispatcher.push_here()

    def resume(self) -> None:
        if self._passage != "seen":
            self._passage = "seen"
            self.dispatcher.push_here()

    def check_update(self, update: Update) -> Alarm | None:
        passage = self._passage
        self.resume()
        if passage == "unseen" and self._fast_path.went_wrong(update):
            log.debug("the update went wrong, and is made again op by op")
            with unobserved():
                self._fast_path.undo()
            self._position.beneath(update.site.stack, update.optimizer.step)
        elif passage != "seen":
            return None
        return self._check_written_state()

    def measure_state(
        self, state: Sequence[tuple[StateTensor, Tensor]], site: Site, everything: bool
    ) -> None:
        if not everything:
            self.checker.flush()
            infos = (self.storages.find(tensor.untyped_storage()) for _, tensor in state)
            state = [entry for entry, info in zip(state, infos) if info and info.taints]
        if state:
            self._harm_checker.state(state, site, origin_known=True)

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

    def changed(self) -> bool:
        self.checker.flush()
        return self.tracker.take_dirty()

    def forget(self, tensors: list[Tensor]) -> None:
        for ref, _ in self.storages.parts(tensors):
            self.op_buffer.disown(ref.storage, changes=False)
            ref.storage.forget_values()

    def is_unwritten(self, tensor: Tensor) -> bool:
        with unobserved():
            infos = [ref.storage for ref, _ in self.storages.parts([tensor])]
            is_new = bool(infos) and names.version(tensor) <= 0
        return is_new and any(info.nature == "blank" and info.writer is None for info in infos)

    def was_never_initialised(self, weight: Tensor) -> bool:
        return self.is_unwritten(weight)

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

    def has_overflowed(self, output: Tensor) -> bool:
        return self.was_made(output)

    def wrote_parameters(self) -> bool:
        tensors = [tracked.tensor for tracked in self._job.registry.parameters()]
        with unobserved():
            sites = [ref.storage.site for ref, _ in self.storages.parts(tensors)]
        return any(site and site.phase == "optimizer" for site in sites)

    def found_in_state(self, tracked: StateTensor, tensor: Tensor, kind: Kind, site: Site) -> None:
        self.harms.found_in_state(tracked, tensor, kind, site)
