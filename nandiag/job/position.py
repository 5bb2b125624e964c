"""Where the script is right now: step, phase, layer and call stack."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any, TypeVar

from nandiag import frames
from nandiag.compat.hooks.anomaly import place_of
from nandiag.compat.modes import current_node
from nandiag.compat.names import checkpointing_file
from nandiag.diagnosis import Phase
from nandiag.job.context import StepContext
from nandiag.job.counter import Moment, StepCounter
from nandiag.models.registry import Layer

T = TypeVar("T")


@dataclass(slots=True, eq=False)
class Site:
    """Where and when something ran."""

    moment: Moment
    phase: Phase
    layer: Layer | None
    stack: frames.Stack  # In backward: that of the forward call which made the node.
    grad_fn: str | None = None
    forward: Site | None = None  # In backward: the site of that call.
    inner: frames.Stack = ()  # In backward: a custom Function's or a hook's own frames.
    outputs: list[int] | None = None  # In backward: which outputs of the node were non-finite.
    optimizer: str | None = None
    in_setup: bool = False  # Before any model was called, and outside a DataLoader.


class _Thread(threading.local):
    def __init__(self) -> None:
        self.layers: list[Layer | None] = []
        self.loading = 0
        self.base: frames.Stack = ()
        self.pinned: Site | None = None  # While a call runs a second time: where it first ran.


def _anchor(run: Callable[[], T]) -> T:
    return run()


_ANCHOR = _anchor.__code__


class Position:
    """Knows which part of the training loop is running, and gives each op its site."""

    def __init__(self, counter: StepCounter) -> None:
        self.thread = _Thread()
        self.preparing = True  # No model has been called yet.
        self.update: Site | None = None  # The running `optimizer.step`, outside its closure.
        self.backward: Site | None = None  # The outermost running call of `backward`.
        self.context = StepContext(counter.now, None)
        self.on_new_step: Callable[[], None] = lambda: None  # Called for an op that may begin one.
        self._alarmed_node = current_node()  # A second run that starts in a node is no part of it.
        self._counter = counter
        # What follows this backward pass or update in the same turn of the loop is its step's.
        self.trailing: Site | None = None
        self._node: Any = None
        self._node_site: Site | None = None

    def script_ended(self) -> None:
        """Perhaps in the middle of something."""
        self.update = self.backward = None
        self.thread.layers.clear()

    @contextmanager
    def loading(self) -> Iterator[None]:
        """What runs in the block is a DataLoader's work."""
        self.thread.loading += 1
        try:
            yield
        finally:
            self.thread.loading -= 1

    def beneath(self, base: frames.Stack, run: Callable[[], T]) -> T:
        """Run with `base` standing for all frames outside, which are then not walked again."""
        thread = self.thread
        before, thread.base = thread.base, base
        try:
            return _anchor(run)
        finally:
            thread.base = before
            self._node = self._node_site = None

    def stack(self, frame: FrameType | None) -> frames.Stack:
        return frames.capture(frame, _ANCHOR) + self.thread.base

    def site(self, frame: FrameType, updates: Callable[[], bool] | None = None) -> Site:
        """`updates` tells whether the op touches gradients or parameters."""
        node = current_node()
        thread = self.thread
        if node is not None and self.update is None and node is not self._alarmed_node:
            return self._in_backward(node, frame)
        stack = frames.capture(frame, _ANCHOR) + thread.base
        pinned = thread.pinned
        moment = pinned.moment if pinned else self._counter.now
        if thread.loading:
            return Site(moment, "input", None, stack)
        if thread.layers:
            return Site(moment, "forward", thread.layers[-1], stack)
        if self.update is not None:
            return Site(moment, "optimizer", None, stack, optimizer=self.update.optimizer)
        if self.backward is not None:  # A callback at the end of the pass, such as DDP's.
            return self.backward
        if self.preparing:
            return Site(moment, "input", None, stack, in_setup=True)
        if pinned:
            trailing = pinned.phase == "optimizer"
        elif trailing := bool(self.trailing and frames.comes_after(stack, self.trailing.stack)):
            assert self.trailing
            moment = self.trailing.moment
        else:
            self.on_new_step()
        updating = trailing and (updates is None or updates())
        return Site(moment, "optimizer" if updating else "forward", None, stack)

    def _in_backward(self, node: Any, frame: FrameType) -> Site:
        caller = frame.f_back  # The frame that `_anchor` calls is the engine's entry.
        bare = caller is None or caller.f_code is _ANCHOR
        inner = () if bare else frames.capture(frame, _ANCHOR)[:-2]
        if node is not self._node or self._node_site is None:
            made: Site | None = place_of(node)
            call = self.backward or Site(self._counter.now, "backward", None, self.thread.base)
            where = made or call
            forward = made and (made.forward or made)
            name = node.name().rpartition("::")[2]
            self._node_site = Site(call.moment, "backward", where.layer, where.stack, name, forward)
            self._node_site.outputs = [0] if len(node.next_functions) == 1 else []
            self._node = node
        site = self._node_site
        if not inner:
            return site
        if _is_recomputing(inner):
            layer = self.thread.layers[-1] if self.thread.layers else site.layer
            return Site(site.moment, "forward", layer, inner + _up_to_checkpoint(site.stack))
        return Site(
            site.moment, "backward", site.layer, site.stack, site.grad_fn, None, inner, site.outputs
        )

    def in_node(self) -> bool:
        node = current_node()
        return node is not None and node is not self._alarmed_node

    def site_of_node(self) -> Site | None:
        """The site of the running autograd node, if it has run an op."""
        return self._node_site if current_node() is self._node else None


def _is_checkpoint(code: Any) -> bool:
    return bool(code.co_filename == checkpointing_file())


def _is_recomputing(inner: frames.Stack) -> bool:
    """Activation checkpointing runs forward code again during backward."""
    return any(_is_checkpoint(code) for code in inner[::2])


def _up_to_checkpoint(stack: frames.Stack) -> frames.Stack:
    found = [index for index in range(0, len(stack), 2) if _is_checkpoint(stack[index])]
    return stack[found[-1] + 2 :] if found else stack
