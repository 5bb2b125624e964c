"""The source behind `run`: hooks on every module, anomaly mode, and every op checked."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from nandiag import frames
from nandiag.diagnosis import Kind
from nandiag.internals import anomaly, functions
from nandiag.internals.compiling import uncompiled
from nandiag.internals.garbage import Collector
from nandiag.internals.modes import AtThreadExit, current_node, faking
from nandiag.internals.tensors import before_resizing, unobserved
from nandiag.observe import graph, probe
from nandiag.observe.census import Held
from nandiag.observe.harm import Harm
from nandiag.observe.journal import Page
from nandiag.observe.position import Site
from nandiag.observe.source import Passage, Source
from nandiag.observe.supervisor import Supervisor
from nandiag.trace import layers
from nandiag.trace.asserts import AssertingOps
from nandiag.trace.checker import Checker
from nandiag.trace.crash import Coroner
from nandiag.trace.dispatch import Dispatcher
from nandiag.trace.harms import Harms
from nandiag.trace.kernels import Kernels
from nandiag.trace.ledger import Ledger
from nandiag.trace.record import Ref
from nandiag.trace.recording import Recorder
from nandiag.trace.reel import Reel, value_before
from nandiag.trace.shortcut import Shortcut
from nandiag.trace.slots import Slots


class Tracer(Source):
    traces = True

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._position = supervisor.position
        gauge = supervisor.gauge
        self.slots, self.ledger = Slots(), Ledger()
        self.reel = Reel(supervisor.page, gauge.defer_on_cpu)
        self.checker = Checker(self.ledger, self.reel, gauge, supervisor.history, self._position)
        core = self._position, self.slots, self.reel, self.checker
        self._kernels, self._asserting = Kernels(*core), AssertingOps(gauge)
        callbacks = self._relieve, self._make_room, self._hook_running_node, self._complain
        self.recorder = Recorder(*core, self._kernels, self._asserting, *callbacks)
        parts = self.slots, self.checker, self.ledger, self.reel
        self.coroner = Coroner(self.recorder, self.checker, self.ledger, self.reel)
        self.dispatcher = Dispatcher(self.recorder, *parts, self.coroner, self._kernels, gauge)
        self.harms = Harms(self._kernels, *parts, supervisor.ignore)
        self._shortcut = Shortcut(self.slots, self.reel)
        self._collector = Collector()
        self._node_hooks: ExitStack | None = None  # Of the running backward pass.
        self._walked = False
        self._stepped_out = False
        self._line = ""
        self._threads = threading.local()
        self._step_began = 0  # The serial of the present step's first op.

    def install(self, undo: ExitStack) -> None:
        anomaly.hold_on(undo, self._locate)
        layers.follow(undo, self._supervisor, self._before_model, self._join_thread)
        before_resizing(undo, self._resizing)
        self._collector.install(undo)
        functions.tap(undo, self._kernels)
        self.dispatcher.install(undo)
        undo.callback(self.retire)
        undo.callback(self.step_back_in)
        self._threads.joined = True

    def retire(self) -> None:
        """Let everything pass from now on."""
        self.dispatcher.retire()
        self._kernels.retire()

    def inherit(self, earlier: Tracer) -> None:
        """Take over the births whose values an earlier tracer left in memory."""
        self.reel.serial = earlier.reel.serial
        with unobserved():
            for taint in earlier.ledger.taints():
                storage = taint.ref.slot.storage()
                known = tuple(chain for chain in taint.chains if chain.origin.op)
                if known and storage is not None and storage.nbytes() >= taint.ref.span[1]:
                    self.ledger.mark(self.slots.ref(taint.ref.on(storage)), known)

    def _before_model(self) -> None:
        self._join_thread()
        self.step_back_in()  # In case a `step` raised.

    def _join_thread(self) -> None:
        """Threads don't inherit the mode. One that calls a model is training, so it gets it."""
        if not getattr(self._threads, "joined", False):
            self.dispatcher.pop_here()  # Autograd's own threads already have it.
            self.dispatcher.push_here()
            self._threads.joined = AtThreadExit(self.dispatcher.pop_here)

    def _resizing(self, storage: torch.UntypedStorage) -> None:
        if slot := self.slots.find(storage):
            with unobserved():
                self.checker.measure()
                if self.reel.is_full:
                    self._make_room()
                self.reel.disown(slot)
            slot.clean, slot.writer, slot.written_by = False, None, self.reel.next_serial()

    def _locate(self, frame: FrameType) -> tuple[Site, str]:
        position = self._position
        if position.preparing and not position.thread.loading and not frames.is_constructing(frame):
            self._supervisor.work_begins()
        made = self.recorder.node_site  # One op makes a node for each new leaf too.
        if made is None or made[0] is not frame or made[1] != frame.f_lasti:
            site = position.site(frame, _never)
            self.recorder.node_site = made = (frame, frame.f_lasti, site)
            self._line = _line_for_torch(site.stack) or "  (no line of the script's own)\n"
        return made[2], self._line

    def _complain(self, op: str, error: Exception) -> None:
        """A check that fails must never be the script's crash."""
        if not faking():
            self._supervisor.note(f"{op} could not be checked ({type(error).__name__})")

    def _relieve(self, midway: bool) -> None:
        self._supervisor.sweep()
        self._cut(self._supervisor.page, None, midway)

    def _make_room(self) -> None:
        self.checker.flush()
        chains = (chain for taint in self.ledger.taints() for chain in taint.chains)
        births = (birth for chain in chains for birth in (chain.origin, chain.first_nan) if birth)
        with unobserved():
            self.reel.release(birth.serial for birth in births if birth.nature == "made")

    def _cut(self, page: Page, keep_from: int | None, midway: bool = False) -> None:
        self.checker.flush()
        oldest = self.reel.segments[0].first_serial
        births = (chain.origin for taint in self.ledger.taints() for chain in taint.chains)
        living = [b.serial for b in births if b.nature == "made" and b.serial > oldest]
        wanted = living if keep_from is None else [*living, keep_from]
        first = None if midway else min(wanted, default=None)
        self.reel.cut(page, first, midway)

    # What the supervisor asks of a source.

    def begin(self, page: Page, same_step: bool) -> None:
        if not same_step:
            self._step_began = self.reel.serial
        self.dispatcher.sent.clear()
        self._cut(page, self._step_began if same_step else None)
        self._collector.catch_up()

    def backward(self, run: Callable[[], Any], roots: Sequence[Any]) -> Any:
        self._join_thread()
        self.coroner.training_goes_on()
        with ExitStack() as hooks:
            outer, self._node_hooks = self._node_hooks, hooks
            hooks.callback(setattr, self, "_node_hooks", outer)
            if self._must_walk_graph():
                self._hook_nodes(roots, hooks)
            return run()

    def _must_walk_graph(self) -> bool:
        """On the CPU a node gets its hook at a birth. On an accelerator that is known too late."""
        first_pass, self._walked = not self._walked, True  # Its ops may have run before we came.
        sensitive = self.dispatcher.has_seen(graph.OBSERVER_SENSITIVE_OPS)
        return first_pass or sensitive or self._supervisor.gauge.waits > 0

    def _hook_nodes(self, roots: Sequence[Any], hooks: ExitStack) -> None:
        for node, outputs in graph.nodes(roots):
            if outputs > 1:
                hooks.callback(node.register_hook(self._node_ended).remove)
            elif node.name() in graph.OBSERVER_SENSITIVE:
                hooks.callback(node.register_prehook(self.dispatcher.step_out).remove)
                hooks.callback(node.register_hook(self.dispatcher.step_in).remove)

    def _hook_running_node(self) -> None:
        node = current_node()
        if node is not None and self._node_hooks and len(node.next_functions) > 1:
            self._node_hooks.callback(node.register_hook(self._node_ended).remove)

    @uncompiled
    def _node_ended(self, gradients: Sequence[Tensor | None], _: Any) -> None:
        """Note which of a node's outputs were bad, as anomaly mode would say."""
        if not (self.ledger.dirty or self.checker.behind):
            return
        site = self._position.site_of_node()
        if site is None or site.outputs is None:
            return
        refs = [self.slots.refs_of(gradient) for gradient in gradients]
        self.checker.in_turn(functools.partial(self._note_outputs, site.outputs, refs))

    def _note_outputs(self, outputs: list[int], refs: list[list[Ref]]) -> None:
        outputs[:] = [i for i, own in enumerate(refs) if any(map(self.ledger.chains, own))]

    def fetched(self, batch: Any) -> None:
        """The tape starts from the batch, unless loading it made the non-finite values."""
        for ref, part in self.slots.parts(tensor for _, tensor in probe.tensors_in(batch)):
            if not self.was_made(part):
                self.reel.disown(ref.slot, changes=False)

    def capture_ended(self, graph: object) -> None:
        self._kernels.capture_ended(graph)

    def graph_replays(self, graph: object) -> None:
        with unobserved():
            self._kernels.graph_replays(graph, sys._getframe(1))

    def abandon_device(self) -> None:
        self.checker.abandon()

    def ops_that_can_assert(self) -> list[tuple[str, Site]]:
        return self._asserting.since_last_wait()

    def was_made(self, tensor: Tensor) -> bool:
        if self._supervisor.gauge.is_remote(tensor):
            self.checker.flush()
        return any(c.origin.nature == "made" for c in self.ledger.chains(self.slots.ref(tensor)))

    def lets_update_pass(self, optimizer: Optimizer, bounded: Callable[[], bool]) -> Passage:
        if self._supervisor.rewinding or not self.dispatcher.pop_here():
            return "seen"
        self.checker.flush()
        passage = self._shortcut.take(optimizer, self._position.update, bounded())
        self._stepped_out = passage != "seen"
        if not self._stepped_out:
            self.dispatcher.push_here()
        return passage

    def step_back_in(self) -> None:
        if self._stepped_out:
            self._stepped_out = False
            self.dispatcher.push_here()

    def undo_update(self) -> None:
        with unobserved():
            self._shortcut.undo()

    def updated(self) -> None:
        self.coroner.training_goes_on()
        self._shortcut.finish()

    def changed(self) -> bool:
        self.checker.flush()
        dirty, self.ledger.dirty = self.ledger.dirty, False
        return dirty

    def forget(self, tensors: list[Tensor]) -> None:
        for ref, _ in self.slots.parts(tensors):
            self.reel.disown(ref.slot, changes=False)
            ref.slot.clean, ref.slot.taints = False, ()

    def as_page_began(self, tensor: Tensor) -> Tensor | None:
        return value_before(self.slots.ref(tensor), [self.reel.current])

    def wrote_parameters(self) -> bool:
        tensors = [held.tensor for held in self._supervisor.census.parameters()]
        with unobserved():
            sites = [ref.slot.site for ref, _ in self.slots.parts(tensors)]
        return any(site and site.phase == "optimizer" for site in sites)

    def may_be_bad(self, tensor: Tensor) -> bool:
        self.checker.flush()
        slot = self.slots.find(tensor.untyped_storage())
        return slot is not None and bool(slot.taints)

    def found_in_state(self, held: Held, tensor: Tensor, kind: Kind, site: Site) -> None:
        self.harms.found_in_state(held, tensor, kind, site)

    def confirm(self, harm: Harm) -> bool:
        return self.harms.confirm(harm)


def _never() -> bool:
    return False


@frames.by_user_line
def _line_for_torch(code: CodeType, offset: int) -> str:
    """What torch prints as the forward call if a node raises."""
    (frame,) = frames.readable((code, offset))
    return f'  File "{frame.file}", line {frame.line}, in {frame.function}\n    {frame.code}\n'
