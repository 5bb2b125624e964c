"""Give a running script the edited batch of a witness, in place of its own."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from nandiag.compat.compiling import uncompiled
from nandiag.compat.hooks.loaders import Fetch
from nandiag.compat.modes import FunctionMode
from nandiag.compat.tensors import inside_transform, unobserved
from nandiag.loop.monitor import LoopMonitor, StateRestorer
from nandiag.tape.witness import Witness
from nandiag.tensors import rng, stats
from nandiag.tensors.containers import tensors_in


class WitnessFeeder(StateRestorer):
    """A DataLoader's batch is known by its number, and any other tensor by its values."""

    def __init__(self, witness: Witness) -> None:
        self._witness = witness
        self._fetches = 0
        self._awaits_batch = witness.fetch is not None
        self._awaits_model = witness.skipped_draws > 0
        self._replacer: _Replacer | None = None

    @property
    def witness(self) -> Witness:
        return self._witness

    @property
    def has_fed_witness(self) -> bool:
        is_waiting = self._replacer is not None and self._replacer.pending
        return not (self._awaits_batch or self._awaits_model or is_waiting)

    def install(self, monitor: LoopMonitor, undo: ExitStack) -> None:
        def is_due() -> bool:
            return self._is_due(monitor) and not monitor.position.thread.loading

        if self._witness.replaced:
            self._replacer = _Replacer(self._witness.replaced, is_due)
            self._replacer.come_back(0)
            undo.callback(self._replacer.leave)

    def _is_due(self, monitor: LoopMonitor) -> bool:
        counter, witness = monitor.counter, self._witness
        now = counter.now
        has_begun = now.updates >= witness.updates and now.backwards >= witness.backwards
        return has_begun and counter.step(now) <= witness.step

    def before_work(self, monitor: LoopMonitor, model: bool) -> None:
        if model and self._awaits_model and self._is_due(monitor):
            self._awaits_model = False
            with unobserved():
                rng.skip_draws(self._witness.skipped_draws, monitor.device)

    def next_batch(self, fetch: Fetch) -> Any:
        batch = fetch.run()
        number, self._fetches = self._fetches, self._fetches + 1
        if number != self._witness.fetch:
            return batch
        live, stored = list(tensors_in(batch, any_object=True)), self._witness.batch
        with unobserved():
            pairs = [(tensor, new) for tensor, new in zip(live, stored) if new is not None]
            if len(live) == len(stored) and all(_is_alike(*pair) for pair in pairs):
                self._awaits_batch = False
                fetch.override_indices(None)
                for tensor, new in pairs:
                    _replace(tensor, new)
        return batch


class _Replacer(FunctionMode):
    """Replaces a tensor's values as the script first hands it to torch, or asks for its size."""

    def __init__(self, pairs: list[list[Tensor]], is_due: Callable[[], bool]) -> None:
        super().__init__()
        self.pending, self._is_due = dict(enumerate(pairs)), is_due

    @uncompiled
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.pending and self._is_due() and not inside_transform():
            with unobserved():
                for tensor in tensors_in((args, kwargs), 3):
                    self._replace_if_known(tensor)
        return function(*args, **kwargs)

    def _replace_if_known(self, tensor: Tensor) -> None:
        if isinstance(tensor, nn.Parameter) or tensor.is_nested:
            return
        for key, (old, new) in self.pending.items():
            if stats.same_values(tensor, old):
                _replace(tensor, new)
                del self.pending[key]
                return


def _is_alike(tensor: Tensor, other: Tensor) -> bool:
    return (tensor.dtype, tensor.dim()) == (other.dtype, other.dim())


def _replace(tensor: Tensor, values: Tensor) -> None:
    """The tensor gets other memory. What it is a view of, such as the dataset, stays as it is."""
    tensor.data = values.to(tensor.device, copy=True)
