"""Decide whether a script died of a non-finite value, or merely died near one."""

from __future__ import annotations

import ast
import linecache
import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from nandiag import frames
from nandiag.diagnosis import Frame
from nandiag.observe.probe import INEXACT
from nandiag.trace.chains import Chain, earliest
from nandiag.trace.ops import substitute
from nandiag.trace.record import Call, Check, Ref
from nandiag.trace.tracer import Tracer

_IN_MESSAGE = re.compile(r"\b(nans?|infs?|infinity|(non-?|not )finite)\b|invalid values", re.I)
_IN_CODE = re.compile(r"(is_?|\b|_)(nan|inf|finite)(\b|_)", re.I)
_LOOK_BACK = 200  # Ops. Printing a tensor in an error message takes dozens.


def examine(tracer: Tracer, error: BaseException | None, exit_stack: frames.Stack) -> Check | None:
    """`exit_stack` is where the script called `sys.exit`. It may also just have left its loop."""
    tracer.checker.flush()
    failure = tracer.recorder.failure
    if failure and any(failure[1] is link for link in _causes(error)):
        return _failed_op(tracer, *failure)
    stack = frames.of_traceback(error.__traceback__) if error else exit_stack
    told = any(_IN_MESSAGE.search(str(link)) for link in _causes(error))
    calls = [e for e in tracer.reel.current.entries[-_LOOK_BACK:] if isinstance(e, Call)]
    tests = [call for call in calls if not any(r.dtype in INEXACT for r in _outputs(call))]
    told = told or bool(not stack and calls and gives_up(calls[-1].site.stack))
    for call in reversed(tests):
        if (told or _is_guarded(stack, call)) and (check := _check(tracer, call, call.reads)):
            return check
    for call in reversed(calls if told else []):  # It left through NumPy, where no op shows it.
        alive = [ref for ref in _outputs(call) if ref.slot.storage() is not None]
        if check := _check(tracer, call, alive):
            return check
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(8):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def _outputs(call: Call) -> list[Ref]:
    return call.written + [ref for ref in call.results if ref]


def _check(tracer: Tracer, call: Call, refs: list[Ref], meant: bool = False) -> Check | None:
    found: dict[Ref, list[Chain]] = {}
    for ref in refs:
        sight = tracer.checker.look(ref, ref.slot.storage() is not None and not call.written)
        chains = [] if sight == "finite" else tracer.ledger.chains(ref)
        if not chains and sight in ("nan", "inf"):
            chains = [tracer.ledger.arrive(ref, sight, call.site, call.serial - 1)]
        if chains := [chain for chain in chains if meant or not chain.intended]:
            found[ref] = chains
    if not found:
        return None
    chains = earliest(chain for own in found.values() for chain in own)
    return Check("crash", [("the value", ref) for ref in found], call.site, None, tuple(chains))


def _failed_op(
    tracer: Tracer, call: Call, error: Exception, args: Any, kwargs: Any
) -> Check | None:
    """The values are to blame if the same call goes through with finite ones."""
    check = _check(tracer, call, call.reads, meant=True)
    if check is None or _IN_MESSAGE.search(str(error)):
        return check

    def finite(tensor: Tensor) -> Tensor:
        return tensor.nan_to_num(0.37, 0.37, 0.37) if tensor.dtype in INEXACT else tensor.clone()

    try:
        call.facts.run(
            *substitute(list(args), Tensor, finite), **substitute(kwargs, Tensor, finite)
        )
    except Exception as again:
        # A factorisation may well refuse the patched matrix too, and says so in the same words.
        return check if type(again).__name__ in ("_LinAlgError", "LinAlgError") else None
    return check


def _is_guarded(stack: frames.Stack, test: Call) -> bool:
    """Whether the script ended under an `if` or `assert` that looks for non-finite values."""
    tested = frames.readable(test.site.stack)
    for frame in frames.readable(stack)[-3:]:
        for guard in _guards(frame):
            lines = range(guard.test.lineno, (guard.test.end_lineno or 0) + 1)
            here = any(own.file == frame.file and own.line in lines for own in tested)
            if _gives_up(guard) and (here or _IN_CODE.search(ast.unparse(guard.test))):
                return True
    return False


def gives_up(stack: frames.Stack) -> bool:
    """Whether this call stands under a test for non-finite values that ends the training."""
    frame = frames.blamed(frames.readable(stack))
    guards = _guards(frame) if frame else []
    return any(
        isinstance(g, ast.If) and _gives_up(g) and _IN_CODE.search(ast.unparse(g.test))
        for g in guards
    )


def _guards(frame: Frame) -> list[ast.If | ast.Assert]:
    try:
        tree = ast.parse("".join(linecache.getlines(frame.file)))
    except SyntaxError:
        return []
    return [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.If | ast.Assert)
        and node.lineno <= frame.line <= (_last_of_branch(node).end_lineno or 0)
    ]


def _last_of_branch(guard: ast.If | ast.Assert) -> ast.stmt:
    return guard.body[-1] if isinstance(guard, ast.If) else guard


def _gives_up(guard: ast.If | ast.Assert) -> bool:
    last = _last_of_branch(guard)
    leaves = isinstance(last, ast.Expr) and re.search(r"(exit|quit)\(", ast.unparse(last))
    return isinstance(last, ast.Assert | ast.Raise | ast.Break) or bool(leaves)
