"""Hooks on the autograd nodes of a backward pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from nandiag.compat.compiling import uncompiled
from nandiag.compat.modes import current_node
from nandiag.job.job import Job
from nandiag.tensors import graph
from nandiag.trace.dispatch import Dispatcher
from nandiag.trace.op_checker import OpChecker
from nandiag.trace.record import LiveRef
from nandiag.trace.storages import StorageTable
from nandiag.trace.taint import TaintTracker


class NodeHooks:
    """Notes which outputs of a node were bad, and lets a few nodes run without the mode."""

    def __init__(
        self, job: Job, storages: StorageTable, checker: OpChecker, tracker: TaintTracker
    ) -> None:
        self._job, self._storages, self._checker, self._tracker = job, storages, checker, tracker
        self._hooks: ExitStack | None = None  # Of the running backward pass.
        self._has_walked = False

    def run_backward(
        self, run: Callable[[], Any], roots: Sequence[Any], dispatcher: Dispatcher
    ) -> Any:
        with ExitStack() as hooks:
            outer, self._hooks = self._hooks, hooks
            hooks.callback(setattr, self, "_hooks", outer)
            for node, outputs in graph.nodes(roots) if self._must_walk_graph(dispatcher) else ():
                if outputs > 1:
                    hooks.callback(node.register_hook(self._node_ended).remove)
                elif node.name() in graph.OBSERVER_SENSITIVE:
                    hooks.callback(node.register_prehook(dispatcher.step_out).remove)
                    hooks.callback(node.register_hook(dispatcher.step_in).remove)
            return run()

    def _must_walk_graph(self, dispatcher: Dispatcher) -> bool:
        """Whether to hook the nodes in advance.

        On the CPU a node is hooked when it makes a bad value. An accelerator tells too late.
        """
        is_first, self._has_walked = not self._has_walked, True  # Its ops may have gone unseen.
        is_sensitive = dispatcher.has_seen(graph.OBSERVER_SENSITIVE_OPS)
        return is_first or is_sensitive or self._job.queue.waits > 0

    def hook_running_node(self) -> None:
        """Hook the node, if any, in which an op has just made a bad value."""
        node = current_node()
        if node is None or not self._hooks:
            return
        if len(node.next_functions) > 1:
            self._hooks.callback(node.register_hook(self._node_ended).remove)

    @uncompiled
    def _node_ended(self, gradients: Sequence[Tensor | None], _: Any) -> None:
        """Note which of a node's outputs were bad, as anomaly mode would say."""
        if not (self._tracker.dirty or self._checker.behind):
            return
        site = self._job.position.site_of_node()
        if site is None or site.outputs is None:
            return
        refs = [self._storages.refs_of(gradient) for gradient in gradients]
        self._checker.in_turn(functools.partial(self._note_outputs, site.outputs, refs))

    def _note_outputs(self, outputs: list[int], refs: list[list[LiveRef]]) -> None:
        outputs[:] = [i for i, own in enumerate(refs) if any(map(self._tracker.provenances, own))]
