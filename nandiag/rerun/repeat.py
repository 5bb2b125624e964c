"""Make the calls of a log again."""

from __future__ import annotations

from collections.abc import Callable, Container
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor

from nandiag.compat.hooks import conversions
from nandiag.compat.tensors import dense_parts, is_freed, unobserved
from nandiag.rerun.attributes import ABSENT, remove_hooks
from nandiag.rerun.call_log import CallLog
from nandiag.rerun.logged_call import TENSORS_OR_STAND_INS, LoggedCall, Output, enter_modes
from nandiag.rerun.python_state import as_they_are_now
from nandiag.rerun.stand_ins import CannotBeCopied
from nandiag.rerun.strays import Stray, StrayFinder
from nandiag.tensors.containers import rebuild, tensors_in


def run_again(
    call_log: CallLog,
    run: Callable[[LoggedCall, partial[Any]], Any],
    eagerly: bool,
    left_out: Container[int] = (),
) -> None:
    """Make the calls again, inside a `Rewind`.

    `run` is given each call and a function that makes it. `eagerly`: nothing is compiled.
    """
    assignments = [list(call_log.assignments(index)) for index in range(len(call_log.calls))]
    kept = [
        [own.changed(partial(call_log.made_before, index)) for own in call.kept]
        for index, call in enumerate(call_log.calls)
    ]
    needed: dict[Output, int] = {}  # The last call that uses each.
    strays = StrayFinder()
    for index, call in enumerate(call_log.calls):
        used = [v for *_, v in assignments[index] if type(v) in (Output, Stray)]
        used += call.given()
        for own in kept[index]:
            own.changed(used.append, (Output, Stray))
        needed |= {value: index for value in used if type(value) is Output}
        strays.expect(value for value in used if type(value) is Stray)
    results: dict[Output, Tensor] = {}

    def real(value: Any) -> Any:
        if type(value) is Stray:
            return strays.find(value)
        return results[value] if type(value) is Output else value

    present = as_they_are_now(own for call in call_log.calls for own in call.kept)
    for index, call in enumerate(call_log.calls):
        is_left_out = id(call) in left_out or (left_out and _lacks_an_operand(call, results))
        if is_left_out:
            continue
        for table, key, value in assignments[index]:
            table[key] = real(value)
            if value is ABSENT:
                del table[key]
        for own in kept[index]:
            own.changed(real, (Output, Stray)).put_back()
        if call.hooks:
            remove_hooks(call.tables, call.hooks)
        args, kwargs = rebuild((call.args, call.kwargs), real, TENSORS_OR_STAND_INS)
        if _holds_freed_memory((args, kwargs)):
            raise CannotBeCopied("it uses a tensor whose memory has been freed")
        can_see_ops = eagerly or not call.compiled
        with ExitStack() as scope:
            enter_modes(call, scope)
            scope.enter_context(strays.during(index, call.tables, can_see_ops))
            function = conversions.as_tapped(call.function)
            value = run(call, partial(function, *args, **kwargs))
        for own in present if call.is_backward else ():
            own.take_new_values()
        for position, tensor in enumerate(tensors_in(value, any_object=True)):
            results[Output(index, position)] = tensor
        results = {key: t for key, t in results.items() if needed.get(key, 0) > index}


def _lacks_an_operand(call: LoggedCall, results: Container[Output]) -> bool:
    """Whether it works on what did not come again, such as the gradient of a pass left out."""
    return any(type(value) is Output and value not in results for value in call.given())


def _holds_freed_memory(value: Any) -> bool:
    with unobserved():
        return any(is_freed(part) for tensor in tensors_in(value) for part in dense_parts(tensor))
