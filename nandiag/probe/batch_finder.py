"""Find the batch among the tensors that a logged step has read and made.

An edit goes into the earliest tensors that have a row for each sample. What the script computes
from those, such as a mask or a noisy copy, then follows by itself.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from itertools import islice, takewhile
from typing import Literal, get_args

from torch import Tensor, nn

from nandiag import frames
from nandiag.compat import names
from nandiag.compat.tensors import is_dense
from nandiag.job.context import Batch
from nandiag.probe.edit import Field, StepBatch
from nandiag.rerun.call_log import CallLog
from nandiag.rerun.functions import function_traits
from nandiag.rerun.logged_call import LoggedCall, Output
from nandiag.tensors.containers import named_tensors, tensors_in

Key = int | Output  # A tensor from outside the step goes by its id.
# Where a batch may come from, the likeliest first. Training has "computed" such things as a hidden
# state, and "kept" data is the same in every step, as in full-batch training.
Source = Literal["stored", "random", "computed", "kept"]

_MOST_NAMED = 32
_GATHERS = frozenset(
    {"__getitem__", "index_select", "narrow", "select", "split", "chunk", "tensor_split", "unbind"}
)


class BatchFinder:
    """Reads one step's calls, up to its first backward pass."""

    def __init__(
        self,
        call_log: CallLog,
        results: dict[Output, Tensor],
        state: Container[int],
        is_data: Callable[[Tensor], bool],
    ) -> None:
        """`results` are those of a trial without an edit. `state` has the ids of the weights."""
        self._calls = list(takewhile(lambda call: not call.is_backward, call_log.calls))
        self._living = dict(call_log.living_outputs())
        self._state, self._is_data = state, is_data
        self._tensors: dict[Key, Tensor] = dict(results.items())
        self._given = [list(self._keys_given(call)) for call in self._calls]
        self._uses: dict[Key, list[int]] = {}  # By the calls that lead to a model or to the loss.
        needed: set[int] = set()
        for backward in call_log.calls[len(self._calls) :][:1]:
            needed |= {own.call for own in backward.given() if not isinstance(own, Tensor)}
        for index, call in reversed(list(enumerate(self._calls))):
            if index in needed or _has_effects(call):
                needed |= {own.call for own in call.given() if not isinstance(own, Tensor)}
                for key in self._given[index]:
                    self._uses.setdefault(key, []).insert(0, index)

    def _keys_given(self, call: LoggedCall) -> Iterator[Key]:
        given = call.given()
        if call.tables:  # A model may be given any object, such as a graph.
            given += tensors_in((call.args, call.kwargs), 6, any_object=True)
        for value in given:
            if isinstance(value, Tensor):
                self._tensors[id(value)] = value
                yield id(value)
            elif isinstance(value, Output) and value in self._tensors:
                yield value

    def _is_weight(self, key: Key) -> bool:
        """Whether it is a weight or a buffer, perhaps detached as for `functional_call`."""
        if isinstance(key, Output) and self._calls[key.call].name == "detach":
            return all(map(self._is_weight, self._given[key.call]))
        return key in self._state

    def _is_plain(self, key: Key) -> bool:
        """Whether it may be data: it is no weight, and no model has computed it."""
        tensor = self._tensors[key]
        is_state = self._is_weight(key) or isinstance(tensor, nn.Parameter)
        if is_state or not is_dense(tensor):
            return False
        return tensor.dim() > 0 and tensor.numel() > 0 and tensor.grad_fn is None

    def _batch_size(self) -> int | None:
        """The length of the first tensor that meets the weights."""
        for call, keys in zip(self._calls, self._given):
            meets_weights = call.modes[0] and (call.has_state or any(map(self._is_weight, keys)))
            if meets_weights:
                for key in keys:
                    if not self._is_weight(key) and self._tensors[key].dim():
                        return len(self._tensors[key])
        return None

    def from_loaders(self, fetched: Sequence[tuple[int, Batch]]) -> list[StepBatch]:
        """The DataLoaders' batches that the step used, of the latest ones with their numbers."""
        found = []
        for number, batch in fetched:
            named = list(named_tensors(batch.content, "batch", opens=lambda kind: True))
            self._tensors |= {id(tensor): tensor for _, tensor in named}
            plain = {id(t): (name, t) for name, t in reversed(named) if self._is_plain(id(t))}
            if not any(key in self._uses for key in plain):
                continue
            fields = [Field(name, t, _copy(t)) for name, t in reversed(plain.values())]
            lengths = [len(own.values) for own in fields]
            sizes = (len(batch.dataset_indices), self._batch_size(), lengths[0])
            size = next(size for size in sizes if size in lengths)
            assert size
            content = tuple(tensor for _, tensor in named)
            rows = [own for own in fields if len(own.values) == size]
            cuttable = tuple(rows) if batch.may_end_in_one() else ()
            found.append(StepBatch(tuple(fields), size, cuttable, number, content))
        return found

    def reads_only(self, batches: Sequence[StepBatch]) -> bool:
        """Whether no other tensor from outside the step has as many rows as these batches."""
        own = {id(tensor) for batch in batches for tensor in batch.content}
        others = (k for k in self._uses if isinstance(k, int) and k not in own)
        sizes = {len(self._tensors[key]) for key in others if self._is_plain(key)}
        return sizes.isdisjoint(batch.size for batch in batches)

    def from_tensors(self, read_before: Callable[[Tensor], bool]) -> StepBatch | None:
        """The batch of a script that keeps its data in memory, or makes it up."""
        size = self._batch_size()
        if size is None:
            return None
        found = self._earliest_with_rows(size, read_before)
        for wanted in get_args(Source):
            keys = [key for key, source in found.items() if source == wanted]
            if any(len(self._tensors[key]) == size for key in keys):
                keys.sort(key=lambda key: (self._uses[key][0], self._place_in_first_use(key)))
                pieces = [self._piece(key) for key in keys if len(self._tensors[key]) == size]
                cut = list(dict.fromkeys(filter(None, pieces))) if all(pieces) else []
                cuttable = tuple(self._fields(cut)) if wanted == "stored" else ()
                return StepBatch(tuple(self._fields(keys)), size, cuttable)
        return None

    def _place_in_first_use(self, key: Key) -> int:
        return self._given[self._uses[key][0]].index(key)

    def _earliest_with_rows(
        self, size: int, read_before: Callable[[Tensor], bool]
    ) -> dict[Key, Source]:
        found: dict[Key, Source] = {}
        upstream: dict[Key, Source | None] = {}  # What a batch may yet be made from.
        first_model = next((i for i, call in enumerate(self._calls) if call.has_state), 0)

        def is_constant(key: Key) -> bool:
            """The first step's log lacks what came before its first model call."""
            return read_before(self._tensors[key]) or self._uses[key][0] < first_model

        for key in (key for key in self._uses if isinstance(key, int) and self._is_plain(key)):
            tensor = self._tensors[key]
            if self._is_dataset(key, size):
                upstream[key] = "stored"
            elif self._is_index(key) or (len(tensor) != size and is_constant(key)):
                upstream[key] = None
            elif read_before(tensor):
                found[key] = "kept"
            else:
                found[key] = "stored" if self._is_data(tensor) else "computed"
        for made in sorted(made for made in self._uses if isinstance(made, Output)):
            call, tensor = self._calls[made.call], self._tensors[made]
            parents = [own for own in self._given[made.call] if self._tensors[own].dim()]
            if tensor.is_meta or not all(own in upstream for own in parents):
                continue
            traits, sources = function_traits(call.name), {upstream[own] for own in parents}
            source: Source | None = None
            wraps_data = traits.moves and not parents
            if "stored" in sources or wraps_data:
                source = "stored"
            elif "random" in sources or traits.random:
                source = "random"
            if source and self._holds_samples(made, size):
                found[made] = source
            else:
                upstream[made] = source
        return found

    def _holds_samples(self, key: Key, size: int) -> bool:
        return self._is_plain(key) and len(self._tensors[key]) == size and not self._is_index(key)

    def _is_dataset(self, key: Key, size: int) -> bool:
        """Whether the step only takes parts out of it."""
        tensor, uses = self._tensors[key], self._uses[key]
        if not self._is_gathered_from(key):
            return False
        parts = (self._tensors.get(Output(index, 0), tensor) for index in uses)
        return len(tensor) != size or all(2 * part.numel() <= tensor.numel() for part in parts)

    def _is_index(self, key: Key) -> bool:
        """Whether it only picks the samples."""
        sources = [self._gathers_from(index) for index in self._uses[key]]
        return all(isinstance(own, int) and own != key and self._is_plain(own) for own in sources)

    def _gathers_from(self, index: int) -> Key | None:
        is_gather = self._calls[index].name in _GATHERS and self._given[index]
        return self._given[index][0] if is_gather else None

    def _piece(self, key: Key) -> Key | None:
        """The piece of a split dataset, or of its split indices, that it is or comes from.

        None unless the last piece of that split has a single row.
        """
        tensor = self._tensors[key]
        if isinstance(key, int):
            base = names.base_of(tensor)
            is_piece = base is not None and base.dim() == tensor.dim() and _leaves_one(base, tensor)
            return key if is_piece and not self._is_gathered_from(key) else None
        if self._calls[key.call].name in ("split", "chunk", "tensor_split"):
            return key if _leaves_one(self._tensors[self._given[key.call][0]], tensor) else None
        return next(filter(None, map(self._piece, self._given[key.call])), None)

    def _is_gathered_from(self, key: Key) -> bool:
        return all(self._gathers_from(index) == key for index in self._uses[key])

    def _fields(self, keys: list[Key]) -> Iterator[Field]:
        variables = _names_in_the_script()
        taken: list[str] = []
        for key in keys:
            tensor = self._tensors[key]
            source = key if isinstance(key, Output) else tensor
            own = self._living.get(key, tensor) if isinstance(key, Output) else tensor
            name = variables.get(id(own)) or self._described(key, variables)
            taken.append(name)
            again = f" (no. {taken.count(name)})" * (taken.count(name) > 1)
            yield Field(f"{name}{again}", source, _copy(tensor), tensor.detach())

    def _described(self, key: Key, variables: dict[int, str]) -> str:
        index = key.call if isinstance(key, Output) else self._uses[key][0]
        dataset = self._gathers_from(index) if isinstance(key, Output) else None
        if isinstance(dataset, int) and dataset in variables:
            return f"{variables[dataset]}[...]"
        place = frames.place(self._calls[index].site.stack)
        where = f" at {place}" if place else ""
        return f"the tensor {'made' if isinstance(key, Output) else 'read'}{where}"


def _has_effects(call: LoggedCall) -> bool:
    """Whether it may matter even if its results are not used: it runs a model, or writes."""
    return bool(call.tables or call.compiled or function_traits(call.name).writes)


def _names_in_the_script() -> dict[int, str]:
    """By id, the shortest name of each tensor in the user's variables, such as `batch['x']`."""
    named = (
        entry
        for variable, value in frames.user_variables()
        if type(value) in (dict, list, tuple) or isinstance(value, Tensor)
        for entry in islice(named_tensors(value, variable, depth=1), _MOST_NAMED)
    )
    return {id(tensor): name for name, tensor in sorted(named, key=lambda own: -len(own[0]))}


def _leaves_one(whole: Tensor, piece: Tensor) -> bool:
    return len(whole) > len(piece) > 0 and len(whole) % len(piece) == 1


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True).as_subclass(Tensor).contiguous()
