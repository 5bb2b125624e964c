"""Which calls a second run needs: those of earlier logs to add, and those to leave out."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from itertools import dropwhile

from torch import Tensor, nn

from nandiag.rerun.call_log import CallLog
from nandiag.rerun.functions import function_traits
from nandiag.rerun.logged_call import LoggedCall, Output
from nandiag.rerun.strays import Stray
from nandiag.tensors import stats
from nandiag.tensors.containers import tensors_in

_ACT_ON_TRAINING = ("backward", "grad", "__set__")


def whole(call_log: CallLog, needs_backward: bool) -> CallLog:
    """With as many of the step's earlier parts as a second run depends on."""
    earlier = call_log.earlier
    if earlier is None:
        return call_log
    end, trained_on = len(earlier.calls), _leaves_trained_on(call_log)
    theirs = (leaf for leaf in call_log.leaves if earlier.made_before(end, leaf) is not leaf)
    needs_backward &= not call_log.has_backward
    if not needs_backward and not any(id(t) in trained_on or _is_bad(t) for t in theirs):
        return call_log
    earlier = whole(earlier, needs_backward)
    earlier.append(call_log)
    return earlier


def with_previous(
    call_log: CallLog, is_data: Callable[[Tensor], bool], left_out: set[int]
) -> CallLog:
    """With the step before, if that left a non-finite value which this one started from.

    Ask once this step's own writes have been undone. The calls that are `left_out` don't count.
    """
    previous = call_log.previous
    if previous is None or previous.flaw:
        return call_log
    older = set(map(id, _starting_tensors(previous)))
    older -= {id(region.tensor) for region in previous.undo_log.written.values()}
    left = (tensor for tensor in _starting_tensors(call_log, left_out) if id(tensor) not in older)
    if not any(_is_bad(tensor) and not is_data(tensor) for tensor in left):
        return call_log
    return joined_with_previous(call_log)


def joined_with_previous(call_log: CallLog) -> CallLog:
    assert call_log.previous
    previous = whole(call_log.previous, needs_backward=False)
    call_log.previous = None
    previous.append(call_log)
    return previous


def after_backward(call_log: CallLog) -> set[int]:
    """The ids of the calls that lie between a backward pass and the next forward pass."""
    later = dropwhile(lambda call: not call.is_backward, call_log.calls)
    return {id(c) for c in later if c.site.phase == "optimizer" and not c.is_backward}


def models_unused_by(call_log: CallLog, later: CallLog) -> set[int]:
    """The ids of the model calls before an update that the `later` calls don't use, and of users.

    Their weights may have moved since, so they can fail now where they did not at first.
    """
    wanted = set(map(id, later.calls))
    needed = _leading_to(call_log, lambda call: _writes(call) or id(call) in wanted)
    unused: set[int] = set()
    for index, call in enumerate(call_log.calls):
        can_go = index not in needed and (call.has_state or _sources_of(call_log, index) & unused)
        if can_go:
            unused.add(index)
    return {id(call_log.calls[index]) for index in unused}


def only_logging(call_log: CallLog) -> set[int]:
    """The ids of the calls that lead to no model and no backward pass, such as a metric's."""
    needed = _leading_to(call_log, _matters_to_training)
    modules = {
        id(call_log.calls[index].function) for index in needed if call_log.calls[index].tables
    }
    rest = (call for index, call in enumerate(call_log.calls) if index not in needed)
    return {id(call) for call in rest if id(call.function) not in modules}


def _leaves_trained_on(call_log: CallLog) -> set[int]:
    """The ids of those that a backward pass may reach, unlike a loss that is only logged."""

    def is_wanted(call: LoggedCall) -> bool:
        changes_a_result = _writes(call) and not any(
            isinstance(v, Tensor) for v in call.given()[:1]
        )
        return bool(call.tables) or call.name in ("backward", "grad") or changes_a_result

    given = (v for index in _leading_to(call_log, is_wanted) for v in call_log.calls[index].given())
    return {id(value) for value in given if isinstance(value, Tensor) and value.requires_grad}


def _leading_to(call_log: CallLog, is_wanted: Callable[[LoggedCall], bool]) -> set[int]:
    """The indices of the wanted calls, and of all that these use."""
    needed: set[int] = set()
    for index, call in reversed(list(enumerate(call_log.calls))):
        if index in needed or is_wanted(call):
            needed |= {index, *_sources_of(call_log, index)}
    return needed


def _matters_to_training(call: LoggedCall) -> bool:
    return call.has_state or call.compiled or call.name in _ACT_ON_TRAINING or _writes(call)


def _writes(call: LoggedCall) -> bool:
    return function_traits(call.name).writes


def _sources_of(call_log: CallLog, index: int) -> set[int]:
    """The indices of the calls whose results this one is given, or finds in its model."""
    call = call_log.calls[index]
    found = [*call.given(), *(value for *_, value in call_log.assignments(index))]
    found += (call_log.made_before(index, t) for own in call.kept for t in own.tensors())
    return {value.call for value in found if type(value) in (Output, Stray)}


def _starting_tensors(call_log: CallLog, left_out: Container[int] = ()) -> Iterator[Tensor]:
    """Those that its calls were given, or found in their models, other than weights."""
    calls = [call for call in call_log.calls if id(call) not in left_out]
    given = [value for call in calls for value in call.given() if isinstance(value, Tensor)]
    found = [list(table.values()) for call in calls for table in call.found if len(table) > 0]
    values = (value for own in found for value in own if isinstance(value, Tensor | tuple))
    kept = (tensor for call in calls for own in call.kept for tensor in own.tensors())
    tensors = (*given, *tensors_in(list(values), 2), *kept)
    return (tensor for tensor in tensors if not isinstance(tensor, nn.Parameter))


def _is_bad(tensor: Tensor) -> bool:
    return bool(stats.kinds_in(tensor))
