"""A tap on every DataLoader, which also learns each batch's dataset indices."""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable, Sized
from contextlib import ExitStack
from typing import Any

from torch.utils.data import BatchSampler, IterableDataset
from torch.utils.data._utils.fetch import _MapDatasetFetcher
from torch.utils.data.dataloader import _BaseDataLoaderIter

from nandiag.compat.hooks.training import Run
from nandiag.compat.patching import wrap


class Fetch:
    """One `next()` on a DataLoader."""

    def __init__(self, iterator: Any, run: Run, indices: collections.deque[Any]) -> None:
        self._iterator, self._run, self._indices = iterator, run, indices
        self.dataset_id = id(iterator._dataset)
        self.is_first = iterator._num_yielded == 0
        self.may_end_in_one = functools.partial(_ends_in_one, iterator._index_sampler)
        self.is_last = functools.partial(_is_last, iterator._index_sampler, iterator._num_yielded)
        self.indices: Any = None  # The sampler's keys for this batch, where they are known.
        self.again: Run | None = None  # Loads the same samples once more, in this process.
        self.workers_again: Run | None = None  # The same, for samples that a worker loaded.

    def run(self) -> Any:
        try:
            return self._run()
        finally:
            iterator = self._iterator
            dataset = iterator._dataset
            ordered = getattr(iterator, "_in_order", True)
            knows_indices = self._indices and ordered and not isinstance(dataset, IterableDataset)
            if knows_indices:
                self.indices = self._indices.popleft()
                fetcher = getattr(iterator, "_dataset_fetcher", None)
                self.again = fetcher and functools.partial(fetcher.fetch, self.indices)
                if fetcher is None:
                    parts = dataset, iterator._auto_collation, iterator._collate_fn, False
                    self.workers_again = functools.partial(
                        _MapDatasetFetcher(*parts).fetch, self.indices
                    )


def _ends_in_one(batch_sampler: Any) -> bool:
    """Whether it is known that an epoch's last batch has a single row, or its length is open."""
    if getattr(batch_sampler, "drop_last", True) or not isinstance(batch_sampler, BatchSampler):
        return False
    samples = batch_sampler.sampler
    return not isinstance(samples, Sized) or len(samples) % batch_sampler.batch_size == 1


def _is_last(batch_sampler: Any, batches_before: int) -> bool:
    try:
        return batches_before + 1 >= len(batch_sampler)
    except TypeError:  # It is a stream.
        return False


def tap(undo: ExitStack, fetch: Callable[[Fetch], Any]) -> None:
    """Send each `next()` on a DataLoader through `fetch`.

    Workers are sent their indices ahead of time, and their batches come back in that order.
    """
    queues: weakref.WeakKeyDictionary[Any, collections.deque[Any]] = weakref.WeakKeyDictionary()

    def queue(iterator: Any) -> collections.deque[Any]:
        return queues.setdefault(iterator, collections.deque(maxlen=4096))

    def next_index(original: Any, iterator: Any) -> Any:
        index = original(iterator)
        queue(iterator).append(index)
        return index

    def reset(original: Any, iterator: Any, *args: Any, **kwargs: Any) -> Any:
        queue(iterator).clear()
        return original(iterator, *args, **kwargs)

    def next_batch(original: Any, iterator: Any) -> Any:
        run = functools.partial(original, iterator)
        return fetch(Fetch(iterator, run, queue(iterator)))

    wrap(undo, _BaseDataLoaderIter, "_next_index", next_index)
    wrap(undo, _BaseDataLoaderIter, "_reset", reset)
    wrap(undo, _BaseDataLoaderIter, "__next__", next_batch)
