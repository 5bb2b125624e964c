"""Read a script's syntax for its own tests for NaN, and for what it does when one fires."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator
from itertools import dropwhile
from types import CodeType
from typing import NamedTuple

from nandiag import frames
from nandiag.diagnosis import Frame
from nandiag.source import syntax

_EVERY_KIND = frozenset({"finite", "nan", "inf"})
_TRUE_OF = {"isnan": {"nan"}, "isinf": {"inf"}, "isfinite": {"finite"}}
_SAME_TRUTH = ("any", "all", "item", "bool", "sum", "cpu")
_EXITS = ("exit", "_exit", "quit")
_INNERMOST = 3  # The frames of a crash in which a guard is looked for.


class Guard(NamedTuple):
    """An `if` that tests for NaN or Inf, on which the script may raise, exit or leave its loop."""

    file: str
    lines: range  # Of the statement that reads the value.
    kinds: frozenset[str]  # Those on which the script gives up.
    fires_on: frozenset[bool]  # The results of torch's own tests that can make it give up.

    def may_fire_on(self, read: object) -> bool:
        """Whether it may give up on `read`: the value itself, or the result of torch's test."""
        if isinstance(read, float):
            return not math.isfinite(read)
        return bool(read) in self.fires_on

    def covers(self, stack: frames.Stack) -> bool:
        return any(f.file == self.file and f.line in self.lines for f in frames.readable(stack))


def ended_under_nan_test(ending: frames.Stack) -> bool:
    """Whether the script ended under an `if` or `assert` that calls `isnan` or its like."""
    return any(syntax.called(guard.test) & _TRUE_OF.keys() for _, guard in _guards_above(ending))


def ended_under_test_of(ending: frames.Stack, source: frames.Stack) -> bool:
    """Whether it ended under an `if` or `assert` on what was computed at `source`."""
    return any(_flows_into(guard.test, frame, source) for frame, guard in _guards_above(ending))


def gives_up_at(reading: frames.Stack) -> bool:
    """Whether the value that is read there goes into a test for NaN that ends the script."""
    last = frames.blamed(frames.readable(reading))
    statement = _simple_statement_at(last) if last else None
    is_asserted = isinstance(statement, ast.Assert) and kinds_that_pass(statement.test) is not None
    if may_be_caught(reading):
        return False
    return is_asserted or of_reading(reading) is not None


def may_be_caught(stack: frames.Stack) -> bool:
    """Whether a `try` inside one of the user's loops may let training go on after an error."""
    is_in_a_loop = False
    for frame in (frame for frame in frames.readable(stack) if frame.user):
        for node, _ in syntax.statements(frame.file):
            if not any(frame.line in syntax.lines(own) for own in getattr(node, "body", ())):
                continue
            is_in_a_loop |= isinstance(node, ast.For | ast.While)
            handlers = node.handlers if is_in_a_loop and isinstance(node, ast.Try) else []
            if not all(isinstance(handler.body[-1], ast.Raise) for handler in handlers):
                return True
    return False


def of_replacement(ending: frames.Stack) -> Guard | None:
    """The test for NaN that gives a variable another value, if the script ended over that variable.

    An ODE solver replaces a NaN step size with 0, and then asserts that it is above 0.
    """
    for frame, failed in _guards_above(ending):
        scope = syntax.scope_at(frame.file, frame.line)
        for node, _ in reversed(list(syntax.statements(frame.file))):
            if not isinstance(node, ast.If) or syntax.scope_at(frame.file, node.lineno) != scope:
                continue
            kinds = kinds_that_pass(node.test) or _EVERY_KIND
            replaced = syntax.assigned_by(node) & syntax.variables_in(node.test)
            is_before = syntax.lines(node)[-1] < failed.lineno
            is_earlier_nan_test = is_before and "finite" not in kinds
            if is_earlier_nan_test and replaced & syntax.variables_in(failed.test):
                return Guard(frame.file, syntax.lines(node.test), kinds, _fires_on(node.test))
    return None


def failed_statement_used(ending: frames.Stack, source: frames.Stack) -> bool:
    """Whether the statement that raised was handed what was computed at `source`."""
    failing = frames.readable(ending)
    outermost = [_function_of(frame) for frame in failing[:1]]  # A traceback may start further in.
    computing = list(dropwhile(lambda f: _function_of(f) not in outermost, frames.readable(source)))
    for failed, computed in zip(failing, computing):
        if _function_of(failed) != _function_of(computed):
            return False
        if failed.line != computed.line:  # The two stacks part in this function.
            statement = _simple_statement_at(failed)
            return statement is not None and _flows_into(statement, failed, source)
    return bool(computing)


def ended_at_raise(ending: frames.Stack) -> bool:
    """Whether the user's own code chose to raise."""
    last = frames.readable(ending)[-1:]
    return any(f.user and isinstance(_simple_statement_at(f), ast.Raise) for f in last)


def raised_over_reading(ending: frames.Stack, reading: frames.Stack) -> bool:
    """Whether a `raise` or `assert` can have turned on the number that was read at `reading`.

    Either its own function read the number and did more than print it, or it was handed the number.
    """
    failing = frames.readable(ending)
    last = _simple_statement_at(failing[-1]) if failing else None
    if not isinstance(last, ast.Raise | ast.Assert):
        return False
    own = [f for f in frames.readable(reading) if _function_of(f) == _function_of(failing[-1])]
    if not own:
        return not frames.is_torch_file(failing[-1].file) and failed_statement_used(ending, reading)
    nodes = (node for node, _ in syntax.statements(own[-1].file))
    tests = (node.test for node in nodes if isinstance(node, ast.If | ast.While | ast.Assert))
    if any(own[-1].line in syntax.lines(test) for test in tests):
        return not _is_under_another_test(failing[-1], own[-1].line)
    return ended_under_test_of(ending, reading)


def _is_under_another_test(frame: Frame, line: int) -> bool:
    """Whether a condition that began after this line led to `frame`, and so is the reason."""
    tests = (n for n, _ in syntax.statements(frame.file) if isinstance(n, ast.If | ast.Assert))
    return any(test.lineno > line and frame.line in syntax.lines(test) for test in tests)


def _guards_above(ending: frames.Stack) -> Iterator[tuple[Frame, ast.If | ast.Assert]]:
    for frame in frames.readable(ending)[-_INNERMOST:]:
        for node, in_loop in syntax.statements(frame.file):
            if isinstance(node, ast.If | ast.Assert) and _is_under(frame, node):
                only_nonfinite = "finite" not in (kinds_that_pass(node.test) or _EVERY_KIND)
                if only_nonfinite or _gives_up(node, in_loop):
                    yield frame, node


def _flows_into(user: ast.stmt | ast.expr, frame: Frame, source: frames.Stack) -> bool:
    """Whether `user`, in `frame`, holds the call at `source` or a variable that stems from it."""
    lines = [f.line for f in frames.readable(source) if _function_of(f) == _function_of(frame)]
    if not lines:
        return False
    if lines[-1] in syntax.lines(user):
        return True
    variables: set[str] = set()
    for node, _ in syntax.statements(frame.file):
        lies_between = syntax.is_simple(node) and lines[-1] <= syntax.lines(node)[-1] < user.lineno
        if not lies_between:
            continue
        if lines[-1] in syntax.lines(node) or variables & syntax.variables_in(node):
            variables |= syntax.assigned_by(node)
    return bool(variables & syntax.variables_in(user))


def _function_of(frame: Frame) -> tuple[str, str]:
    return frame.file, frame.function


def _simple_statement_at(frame: Frame) -> ast.stmt | None:
    simple = (node for node, _ in syntax.statements(frame.file) if syntax.is_simple(node))
    return next((node for node in simple if frame.line in syntax.lines(node)), None)


@frames.by_user_line
def of_reading(code: CodeType, offset: int) -> Guard | None:
    """The guard that tests the number which is being read out of a tensor here, if one does."""
    file, line = code.co_filename, frames.line_of(code, offset)
    names: set[str] = set()
    reading = range(0)
    for node, in_loop in syntax.statements(file):
        if isinstance(node, ast.Assign) and line in syntax.lines(node):
            names, reading = {ast.unparse(target) for target in node.targets}, syntax.lines(node)
        elif isinstance(node, ast.FunctionDef) and node.lineno > line:
            break
        elif isinstance(node, ast.If) and _gives_up(node, in_loop):
            kinds = kinds_that_pass(node.test)
            if kinds and "finite" not in kinds:
                if line in syntax.lines(node.test):
                    return Guard(file, syntax.lines(node.test), kinds, _fires_on(node.test))
                if not names.isdisjoint(map(ast.unparse, ast.walk(node.test))):
                    return Guard(file, reading, kinds, _fires_on(node.test))
    return None


def _fires_on(test: ast.expr) -> frozenset[bool]:
    called, kinds = syntax.called(test), set(map(type, ast.walk(test)))
    inverted = ast.Invert in kinds or "logical_not" in called
    on_true = inverted or ast.NotEq in kinds or not called.isdisjoint(("isnan", "isinf"))
    on_false = inverted or "isfinite" in called
    return frozenset(result for result, fires in ((True, on_true), (False, on_false)) if fires)


def kinds_that_pass(test: ast.expr) -> frozenset[str] | None:
    """The kinds of value that are sure to make it true. None if it is no test for them."""
    match test:
        case ast.UnaryOp(ast.Not() | ast.Invert(), operand):
            inner = kinds_that_pass(operand)
            return None if inner is None else _EVERY_KIND - inner
        case ast.BoolOp(ast.Or(), values):
            return frozenset().union(*filter(None, map(kinds_that_pass, values))) or None
        case ast.BinOp(left, ast.BitOr(), right):
            return kinds_that_pass(ast.BoolOp(ast.Or(), [left, right]))
        case ast.Compare(left, [ast.NotEq()], [right]) if ast.dump(left) == ast.dump(right):
            return frozenset({"nan"})
        case ast.Call(ast.Attribute(attr=name) | ast.Name(id=name)) if name in _TRUE_OF:
            return frozenset(_TRUE_OF[name])
        case ast.Call(ast.Attribute(attr=name) | ast.Name(id=name), [first, *_]) if (
            name in _SAME_TRUTH
        ):
            return kinds_that_pass(first)
        case ast.Call(ast.Attribute(owner, name)) if name in _SAME_TRUTH:
            return kinds_that_pass(owner)
    return None


def _last_of_branch(guard: ast.If | ast.Assert) -> ast.stmt:
    return guard.body[-1] if isinstance(guard, ast.If) else guard


def _is_under(frame: Frame, guard: ast.If | ast.Assert) -> bool:
    return guard.lineno <= frame.line <= (_last_of_branch(guard).end_lineno or 0)


def _gives_up(guard: ast.If | ast.Assert, in_loop: bool) -> bool:
    return leaves_the_loop(_last_of_branch(guard), in_loop)


def leaves_the_loop(statement: ast.stmt, in_loop: bool) -> bool:
    """Whether it may end training. Outside a loop, `return` only skips the batch."""
    exits = isinstance(statement, ast.Expr) and not syntax.called(statement).isdisjoint(_EXITS)
    returns = in_loop and isinstance(statement, ast.Return)
    return isinstance(statement, ast.Assert | ast.Raise | ast.Break) or returns or exits
