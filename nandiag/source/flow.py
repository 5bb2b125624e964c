"""Follow a size or a number that the script has read out of a tensor through its source code."""

from __future__ import annotations

import ast
from typing import NamedTuple

from nandiag import frames
from nandiag.source import syntax


class Flow(NamedTuple):
    """Where a value goes."""

    is_tested: bool  # A condition or the range of a loop depends on it.
    lines: frozenset[tuple[str, int]]  # The statements that use it, by file and line.

    def reaches(self, stack: frames.Stack) -> bool:
        """Whether one of these statements is running there."""
        return any((frame.file, frame.line) in self.lines for frame in frames.readable(stack))


def flow_from(stack: frames.Stack) -> Flow:
    """Follow what is read there through its function, and on through those that called it."""
    lines: set[tuple[str, int]] = set()
    is_tested = is_stored = False
    variables: set[str] = set()
    for frame in reversed(frames.readable(stack)):
        if frames.is_torch_file(frame.file):
            continue
        scope = syntax.scope_at(frame.file, frame.line)
        users = _users_in(scope, frame.line, variables, is_stored)
        lines |= {(frame.file, line) for node in users for line in syntax.lines(node)}
        is_tested |= not _conditions_in(scope).isdisjoint(users) or any(map(_chooses, users))
        variables &= _shared_variables(scope)
        is_stored = frame.user and (is_stored or any(map(_objects_changed_by, users)))
        is_returned = any(isinstance(node, ast.Return) for node in users)
        reaches_the_caller = is_returned or is_stored or variables
        if users and not reaches_the_caller:
            break
    return Flow(is_tested, frozenset(lines))


def _users_in(
    scope: ast.AST, line: int, variables: set[str], is_stored: bool
) -> list[ast.stmt | ast.expr]:
    """The statement on this line and the later ones that depend on it. `variables` grows.

    `is_stored`: the function that is called there has put the value into some object.
    """
    users = []
    for node in syntax.work_of(scope):
        lines = syntax.lines(node)
        is_the_read = line in lines and _may_read(node)
        uses_it = lines[-1] >= line and variables & syntax.variables_in(node)
        if is_the_read or uses_it:
            users.append(node)
            variables |= syntax.assigned_by(node) | _objects_changed_by(node)
            if is_the_read and is_stored:
                variables |= _objects_given_in(node)
    return users


def _may_read(node: ast.stmt | ast.expr) -> bool:
    """Whether it can be the part of its line that reads, unlike the test in `if n: print(f(x))`."""
    if isinstance(node, ast.stmt):
        return True
    parts = ast.walk(node)
    return any(isinstance(p, ast.Call) or getattr(p, "attr", "") == "shape" for p in parts)


def _objects_changed_by(node: ast.stmt | ast.expr) -> set[str]:
    """The objects that it may store a value in, as `meter.add(x)` and `meter.last = x` do."""
    match node:
        case ast.Expr(ast.Call(ast.Attribute(owner))):
            return {ast.unparse(owner)}
    stored = (n for n in ast.walk(node) if isinstance(getattr(n, "ctx", None), ast.Store))
    return {ast.unparse(n) for n in stored if isinstance(n, ast.Attribute | ast.Subscript)}


def _objects_given_in(node: ast.AST) -> set[str]:
    """The objects whose methods it calls, or else those that it hands to a function."""
    found = set()
    for call in (call for call in ast.walk(node) if isinstance(call, ast.Call)):
        given = [call.func.value] if isinstance(call.func, ast.Attribute) else call.args
        found |= {ast.unparse(own) for own in given}
    return found


def _shared_variables(scope: ast.AST) -> set[str]:
    declarations = (n for n in ast.walk(scope) if isinstance(n, ast.Global | ast.Nonlocal))
    return {name for declaration in declarations for name in declaration.names}


def _conditions_in(scope: ast.AST) -> set[ast.expr]:
    """The tests of its `if` and `while` statements, and what its `for` loops go through."""
    found = set()
    for node in ast.walk(scope):
        if isinstance(node, ast.If | ast.While):
            found.add(node.test)
        elif isinstance(node, ast.For):
            found.add(node.iter)
    return found


def _chooses(node: ast.stmt | ast.expr) -> bool:
    return any(isinstance(part, ast.Assert | ast.IfExp | ast.BoolOp) for part in ast.walk(node))
