"""Follow a size or a number that the script has read out of a tensor through its source code."""

from __future__ import annotations

import ast
from typing import NamedTuple

from nandiag import frames
from nandiag.diagnosis import Frame
from nandiag.source import syntax


class Flow(NamedTuple):
    """Where a value goes."""

    is_tested: bool  # A condition or the range of a loop depends on it.
    lines: frozenset[tuple[str, int]]  # The statements that use it, by file and line.

    def reaches(self, stack: frames.Stack) -> bool:
        """Whether one of these statements is running there."""
        return any((frame.file, frame.line) in self.lines for frame in frames.readable(stack))


def flow_from(stack: frames.Stack) -> Flow:
    """Follow what is read there through its function's variables, and up through `return`."""
    lines: set[tuple[str, int]] = set()
    is_tested = False
    for frame in reversed(frames.readable(stack)):
        if frames.is_torch_file(frame.file):
            continue
        users = _users_of(frame)
        lines |= {(frame.file, line) for node in users for line in syntax.lines(node)}
        is_tested |= any(map(_decides, users))
        if users and not any(isinstance(node, ast.Return) for node in users):
            break
    return Flow(is_tested, frozenset(lines))


def _users_of(frame: Frame) -> list[ast.stmt | ast.expr]:
    """The statement on this line, and the later ones of its function that depend on it."""
    users, variables = [], set[str]()
    for node in syntax.work_of(syntax.scope_at(frame.file, frame.line)):
        lines = syntax.lines(node)
        is_later = lines[0] > frame.line
        if frame.line in lines or (is_later and variables & syntax.variables_in(node)):
            users.append(node)
            variables |= syntax.assigned_by(node)
    return users


def _decides(node: ast.stmt | ast.expr) -> bool:
    """`work_of` gives an expression only for the head of an `if`, a loop or a `with`."""
    choices = (ast.Assert, ast.IfExp, ast.BoolOp)
    return isinstance(node, ast.expr) or any(isinstance(part, choices) for part in ast.walk(node))
