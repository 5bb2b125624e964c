"""All that is known of the running script. It checks nothing, and decides nothing."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from nandiag.compat.accelerators import capturing
from nandiag.compat.tensors import unobserved
from nandiag.diagnosis import Phase
from nandiag.harm import Ignore
from nandiag.job.bad_reads import BadReads
from nandiag.job.carried import CarriedState
from nandiag.job.counter import StepCounter
from nandiag.job.forward_pass import ForwardPass
from nandiag.job.notes import Notes
from nandiag.job.position import Position, Site
from nandiag.job.ranks import Ranks
from nandiag.job.skips import Skips
from nandiag.job.threads import Threads
from nandiag.models.registry import ModelRegistry
from nandiag.models.state_index import StateIndex
from nandiag.tensors.rng import RngReader
from nandiag.tensors.scalars import ScalarQueue

_CAPTURED = (
    "The script captured work in a CUDA graph. Its ops, losses and outputs were not checked; the "
    "weights and buffers were, after each replay that updated them."
)


class Job:
    """Where the script is, which models and devices it has, and what to tell its owner."""

    def __init__(
        self, ignore: Ignore, defer_on_cpu: bool, say_at_once: Callable[[str], None]
    ) -> None:
        self.counter, self.registry = StepCounter(), ModelRegistry()
        self.position, self.forward_pass = Position(self.counter), ForwardPass()
        self.carried = CarriedState()
        self.state_index, self.threads = StateIndex(self.registry), Threads()
        self.ranks = Ranks(self.threads)
        self.scaler_skips, self.script_skips = Skips(), Skips()
        self.bad_reads, self.rng_reader = BadReads(), RngReader()
        self.ignore, self.queue = ignore, ScalarQueue(defer_on_cpu)
        self.notes = Notes(self.counter, self.accelerators, say_at_once)
        self.device: torch.device | None = None  # Of the latest loss or model.
        self.devices: dict[torch.device, None] = {}
        self.active = True  # False while it is suspended, and after the run's end.

    def for_second_run(self) -> Job:
        """The same models, with a count and a position of their own."""
        second = copy.copy(self)
        second.counter = self.counter.copy()
        second.position, second.forward_pass = Position(second.counter), ForwardPass()
        second.position.preparing, second.active = False, True
        second.scaler_skips, second.script_skips = Skips(), Skips()
        second.bad_reads, second.ranks = BadReads(), Ranks(self.threads)  # It makes no update.
        return second

    @property
    def observing(self) -> bool:
        """Whether it is active, and no CUDA graph is being captured, in which nothing computes."""
        if self.active and capturing():
            self.notes.note(_CAPTURED)
            return False
        return self.active

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """What runs in the block is neither checked nor counted."""
        was_active, self.active = self.active, False
        try:
            yield
        finally:
            self.active = was_active

    def here(self, phase: Phase, optimizer: str | None = None) -> Site:
        """The site of the script's running call."""
        pinned = self.position.thread.pinned
        moment = pinned.moment if pinned else self.counter.now
        return Site(moment, phase, None, self.position.stack(sys._getframe(2)), optimizer=optimizer)

    @property
    def is_computing_a_loss(self) -> bool:
        """Whether a forward pass of training has begun, and its backward pass has not."""
        has_no_models = not (self.registry.models or self.position.preparing)
        return self.forward_pass.trains or (has_no_models and self.position.trailing is None)

    def note_bad_read(self, site: Site, record: object) -> None:
        """The script has read a non-finite value there, or the result of a test of one."""
        batches = self.position.context.batches
        is_last_batch = bool(batches) and batches[-1].is_last()
        self.bad_reads.note(site, record, self.counter.calls, is_last_batch)

    def has_finite_gradients(self, weights: list[torch.Tensor] | None = None) -> bool:
        """Whether these weights have, or else all. This waits for the device."""
        if weights is None:
            weights = [tracked.tensor for tracked in self.registry.parameters()]
        with unobserved():
            named, _ = self.state_index.gradients(weights)
            reading = self.queue.norms([tensor for _, tensor in named])
            if reading.scalars:
                self.queue.read()
        return reading.finite

    def latest_writer(self) -> Site:
        """The site to which a change of the weights or buffers is put down."""
        return self.position.update or self.position.trailing or self.here("forward")

    def search(self) -> None:
        """Look for the script's models and optimizers."""
        self.registry.search()
        if self.registry.optimizers:
            self.counter.found_optimizer()

    def saw_device(self, device: torch.device) -> None:
        if device != self.device and device.type != "meta":
            self.device = device
            self.devices[device] = None

    def accelerators(self) -> list[torch.device]:
        return [d for d in self.devices if d.type != "cpu" or self.queue.defer_on_cpu]
