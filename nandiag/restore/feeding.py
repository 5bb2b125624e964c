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
from nandiag.job.job import Job
from nandiag.probe.feeding import replace_values
from nandiag.rerun.functions import function_traits
from nandiag.tape.witness import Witness
from nandiag.tensors import rng, stats
from nandiag.tensors.containers import tensors_in


class WitnessFeeder:
    """Replaces the witness's tensors: a DataLoader's batch by number, any other by its values."""

    def __init__(self, witness: Witness, job: Job) -> None:
        self._witness, self._job = witness, job
        self._fetches = 0
        self._awaits_batch = witness.fetch is not None
        self._awaits_draw = witness.skipped_draws > 0
        self._pending = dict(enumerate(witness.replaced))

    @property
    def has_fed_witness(self) -> bool:
        """Whether the script got the edit. One that skips the batch may see just one tensor."""
        has_met_none = 0 < len(self._pending) == len(self._witness.replaced)
        return not (self._awaits_batch or self._awaits_draw or has_met_none)

    def install(self, undo: ExitStack) -> None:
        if self._pending or self._awaits_draw:
            mode = _BeforeEachCall(self._before_call)
            mode.come_back(0)
            undo.callback(mode.leave)

    def _before_call(self, name: str, arguments: Any) -> None:
        """Replace a tensor as the script first hands it to torch, or asks for its size."""
        position, is_done = self._job.position, not (self._pending or self._awaits_draw)
        is_for_the_step = not (is_done or position.thread.loading) and self._is_due()
        if not is_for_the_step:
            return
        if function_traits(name).random and not position.preparing:
            self._skip_draws()
        with unobserved():
            for tensor in tensors_in(arguments, 3):
                self._replace_if_known(tensor)

    def _replace_if_known(self, tensor: Tensor) -> None:
        if isinstance(tensor, nn.Parameter) or tensor.is_nested:
            return
        for key, (old, new) in self._pending.items():
            if stats.same_values(tensor, old):
                replace_values(tensor, new)
                del self._pending[key]
                return

    def _skip_draws(self) -> None:
        if self._awaits_draw:
            self._awaits_draw = False
            with unobserved():
                rng.skip_draws(self._witness.skipped_draws, self._job.device)

    def _is_due(self) -> bool:
        counter, witness = self._job.counter, self._witness
        now = counter.now
        has_begun = now.updates >= witness.updates and now.backwards >= witness.backwards
        return has_begun and (not now.passes or counter.step(now) <= witness.step)

    def before_work(self, model: bool) -> None:
        if model and self._is_due():
            self._skip_draws()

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
                fetch.indices = None  # The rows are no longer the dataset's.
                for tensor, new in pairs:
                    replace_values(tensor, new)
        return batch


class _BeforeEachCall(FunctionMode):
    def __init__(self, action: Callable[[str, Any], None]) -> None:
        """`action` is given the function's name and its arguments."""
        super().__init__()
        self._action = action

    @uncompiled
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not inside_transform():
            self._action(function.__name__, (args, kwargs))
        return function(*args, **kwargs)


def _is_alike(tensor: Tensor, other: Tensor) -> bool:
    return (tensor.dtype, tensor.dim()) == (other.dtype, other.dim())
