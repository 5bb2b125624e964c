"""What a script does about a non-finite value that it has read, wherever it spells that out."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from enum import IntEnum

from nandiag import frames
from nandiag.source import guards, syntax


class Reaction(IntEnum):
    NONE = 0  # It only prints or keeps the value.
    SKIPS = 1
    MAY_STOP = 2  # Under a further condition, or by a flag that a library reads.
    STOPS = 3


def reaction_to(read: frames.Stack) -> Reaction:
    """Follow the value through variables, results and flags, from its function to the outermost."""
    calls = frames.readable(read)
    walk, holds_it = _Walk(raises_are_caught=guards.may_be_caught(read)), True
    for frame in (frame for frame in reversed(calls) if frame.user):
        scope = syntax.scope_at(frame.file, frame.line)
        holds_it = walk.through(scope.body, frame.line if holds_it else 0)
    is_run_by_a_library = any(not (f.user or frames.is_torch_file(f.file)) for f in calls)
    if walk.has_raised_a_flag and is_run_by_a_library:
        return max(walk.reaction, Reaction.MAY_STOP)
    return walk.reaction


class _Walk:
    """Goes through the functions that are running, one after the other."""

    def __init__(self, raises_are_caught: bool) -> None:
        self.reaction = Reaction.NONE
        self.has_raised_a_flag = False  # On some object, because of the value.
        self._raises_are_caught = raises_are_caught
        self._names: set[str] = set()  # Of the variables and attributes that depend on the value.
        self._line, self._is_returned = 0, False

    def through(self, body: Sequence[ast.stmt], line: int) -> bool:
        """Walk a function in which this line gives the value. Returns whether its result does."""
        self._line, self._is_returned = line, False
        for _ in range(2):  # The next turn of a loop may test what this one has set.
            self._block(body, Reaction.NONE, in_loop=False)
        return self._is_returned

    def _depends(self, node: ast.stmt | ast.expr) -> bool:
        used = (_name_of(part) for part in ast.walk(node))
        return self._line in syntax.lines(node) or not self._names.isdisjoint(used)

    def _block(self, body: Sequence[ast.stmt], at_exit: Reaction, in_loop: bool) -> None:
        """`at_exit` is what it would mean if this block left the loop."""
        for node in body:
            if isinstance(node, ast.If | ast.While):
                self._branches(node, at_exit, in_loop)
            elif syntax.is_simple(node):
                self._statement(node, at_exit, in_loop)
            elif not isinstance(node, ast.FunctionDef | ast.ClassDef):
                self._block(getattr(node, "body", ()), at_exit, in_loop or type(node) is ast.For)

    def _branches(self, node: ast.If | ast.While, at_exit: Reaction, in_loop: bool) -> None:
        is_loop = isinstance(node, ast.While)
        inside = otherwise = min(at_exit, Reaction.MAY_STOP)
        if self._depends(node.test):
            self.reaction = max(self.reaction, Reaction.STOPS if is_loop else Reaction.SKIPS)
            kinds = guards.kinds_that_pass(node.test) or frozenset()
            is_for_good_values = "finite" in kinds and "nan" not in kinds
            inside = Reaction.NONE if is_for_good_values else Reaction.STOPS
            otherwise = Reaction.NONE if kinds and "finite" not in kinds else Reaction.STOPS
        self._block(node.body, inside, in_loop or is_loop)
        self._block(node.orelse, otherwise, in_loop)

    def _statement(self, node: ast.stmt, at_exit: Reaction, in_loop: bool) -> None:
        is_caught = isinstance(node, ast.Raise) and self._raises_are_caught
        may_not_leave = is_caught or type(node) is ast.Assert
        if guards.leaves_the_loop(node, in_loop) and not may_not_leave:
            self.reaction = max(self.reaction, at_exit)
        if isinstance(node, ast.Return):
            self._is_returned |= bool(at_exit) or self._depends(node)
        if not isinstance(node, ast.Assign):
            return
        is_flag = (
            at_exit and isinstance(node.value, ast.Constant) and type(node.value.value) is bool
        )
        if is_flag or self._depends(node.value):
            self._names.update(filter(None, map(_name_of, node.targets)))
            self.has_raised_a_flag |= bool(is_flag) and isinstance(node.targets[0], ast.Attribute)


def _name_of(node: ast.AST) -> str:
    """That of a variable, or of an attribute of any object."""
    if isinstance(node, ast.Subscript):
        return ast.unparse(node)
    return str(getattr(node, "id", getattr(node, "attr", "")))
