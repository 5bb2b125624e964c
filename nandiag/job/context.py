"""What each step started from, beyond the tensors on its tape: random state and batches."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from nandiag.job.counter import Moment
from nandiag.tensors.rng import RngState
from nandiag.tensors.stats import size_of

_MOST_BATCHES = 256
_MOST_INPUTS = 64
_CONTEXT_BYTES = 512 << 20


@dataclass(frozen=True, eq=False)
class Batch:
    """What one `next()` on a DataLoader gave."""

    content: Any
    indices: Any
    reload: Callable[[], Any] | None = None
    # Whether the last batch of its loader's epoch can have a single row.
    may_end_in_one: Callable[[], bool] = lambda: False
    is_last: Callable[[], bool] = lambda: False  # Of its loader's epoch.
    reload_workers: Callable[[], Any] | None = None  # Only for a job that has stopped.

    @property
    def dataset_indices(self) -> tuple[int, ...]:
        """Empty unless the sampler gave a list of numbers."""
        indices = self.indices
        if isinstance(indices, list | tuple) and all(hasattr(i, "__index__") for i in indices):
            return tuple(map(int, indices))
        return ()


@dataclass(eq=False, slots=True)
class StepContext:
    """What is kept of one step, or of the part of it that leads to one optimizer's update."""

    moment: Moment
    rng_before_data: RngState | None  # As the step before ended.
    rng: RngState | None = None  # At the first model call.
    # A framework may fetch a batch ahead, so the context also holds the last ones before it.
    batches: deque[Batch] = field(default_factory=lambda: deque(maxlen=_MOST_BATCHES))
    inputs: list[tuple[str, Tensor]] = field(default_factory=list)  # Of the outermost model calls.
    replaced: dict[int, Tensor] = field(default_factory=dict)  # A new buffer's id: the old buffer.
    models: dict[int, object] = field(default_factory=dict)  # Kept alive to the step's end.
    weights: object = None  # Likewise, where there is no model to hold them.
    first_call: int = 0  # Its first model call's number in the run,
    calls_before: int = 0  # and in its step.
    calls: int = 0
    fetches: int = 0
    passes: int = 0  # Backward passes.
    ahead: int = 0  # Fetches since the latest model call. Trainer takes a step's all first.
    bytes: int = 0  # Of the batches and the models' inputs.
    trains: bool = False  # A model was called with gradients on.

    @property
    def is_heavy(self) -> bool:
        return self.bytes > _CONTEXT_BYTES

    def note_first_work(self, rng: RngState, first_call: int, calls_before: int) -> None:
        self.rng, self.first_call, self.calls_before = rng, first_call, calls_before

    def note_model_call(self, key: int, model: object, trains: bool) -> None:
        self.calls, self.ahead = self.calls + 1, 0
        self.trains |= trains
        self.models[key] = model

    def note_input(self, name: str, tensor: Tensor) -> None:
        self.bytes += size_of(tensor)
        if len(self.inputs) < _MOST_INPUTS:
            self.inputs.append((name, tensor))

    def note_backward(self) -> None:
        self.trains, self.passes = True, self.passes + 1

    def note_batch(self, batch: Batch, size: int) -> None:
        self.fetches, self.ahead = self.fetches + 1, self.ahead + 1
        self.bytes += size
        self.batches.append(batch)

    def for_second_run(self) -> StepContext:
        """A copy without the calls that are going to be made again."""
        batches = deque(self.batches, maxlen=_MOST_BATCHES)
        return replace(
            self, batches=batches, inputs=[], replaced={}, models={}, calls=0, fetches=0, bytes=0
        )

    def following(self, moment: Moment, rng_before_data: RngState | None) -> StepContext:
        context = StepContext(moment, rng_before_data)
        if self.batches:
            context.batches.extend(list(self.batches)[-2 - self.ahead :])
        return context
