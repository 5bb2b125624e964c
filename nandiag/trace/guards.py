"""Read a script's source for the tests by which it gives up on a non-finite value."""

from __future__ import annotations

import ast
import functools
import linecache
import math
import re
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

from nandiag import frames
from nandiag.diagnosis import Frame

_IN_CODE = re.compile(r"(is_?|\b|_)(nan|inf|finite)(\b|_)", re.I)
_EVERY_KIND = frozenset({"finite", "nan", "inf"})
_TRUE_OF = {"isnan": {"nan"}, "isinf": {"inf"}, "isfinite": {"finite"}}
_SAME_TRUTH = ("any", "all", "item", "bool", "sum", "cpu")


class Guard(NamedTuple):
    file: str
    lines: range  # Of the statement that reads the value.
    kinds: frozenset[str]  # Those on which the script gives up.
    test: str

    def may_fire_on(self, read: object) -> bool:
        """`read` came out of a tensor: the value itself, or the result of torch's own test."""
        if isinstance(read, float):
            return not math.isfinite(read)
        inverted = "~" in self.test or "logical_not" in self.test
        if not read:
            return "isfinite" in self.test or inverted
        return bool(re.search("isnan|isinf|!=", self.test)) or inverted

    def covers(self, stack: frames.Stack) -> bool:
        return any(f.file == self.file and f.line in self.lines for f in frames.readable(stack))


def ended_under_one(stack: frames.Stack, test: frames.Stack) -> bool:
    """Whether the script ended under an `if` or `assert` that looks for non-finite values."""
    tested = frames.readable(test)
    for frame in frames.readable(stack)[-3:]:
        for node, in_loop in _statements(frame.file):
            if isinstance(node, ast.If | ast.Assert) and _is_under(frame, node):
                here = any(f.file == frame.file and f.line in _lines(node.test) for f in tested)
                if _gives_up(node, in_loop) and (here or _IN_CODE.search(ast.unparse(node.test))):
                    return True
    return False


@frames.by_user_line
def of_reading(code: CodeType, offset: int) -> Guard | None:
    """The guard that tests the number which is being read out of a tensor here, if one does."""
    file, line = code.co_filename, frames.line_of(code, offset)
    names: set[str] = set()
    reading = range(0)
    for node, in_loop in _statements(file):
        if isinstance(node, ast.Assign) and line in _lines(node):
            names, reading = {ast.unparse(target) for target in node.targets}, _lines(node)
        elif isinstance(node, ast.FunctionDef) and node.lineno > line:
            break
        elif isinstance(node, ast.If) and _gives_up(node, in_loop):
            kinds = _true_of(node.test)
            if kinds and "finite" not in kinds:
                if line in _lines(node.test):
                    return Guard(file, _lines(node.test), kinds, ast.unparse(node.test))
                if not names.isdisjoint(map(ast.unparse, ast.walk(node.test))):
                    return Guard(file, reading, kinds, ast.unparse(node.test))
    return None


def _true_of(test: ast.expr) -> frozenset[str] | None:
    """The kinds of value that are sure to make it true. None if it is no test for them."""
    match test:
        case ast.UnaryOp(ast.Not() | ast.Invert(), operand):
            inner = _true_of(operand)
            return None if inner is None else _EVERY_KIND - inner
        case ast.BoolOp(ast.Or(), values):
            return frozenset().union(*filter(None, map(_true_of, values))) or None
        case ast.BinOp(left, ast.BitOr(), right):
            return _true_of(ast.BoolOp(ast.Or(), [left, right]))
        case ast.Compare(left, [ast.NotEq()], [right]) if ast.dump(left) == ast.dump(right):
            return frozenset({"nan"})
        case ast.Call(ast.Attribute(attr=name) | ast.Name(id=name)) if name in _TRUE_OF:
            return frozenset(_TRUE_OF[name])
        case ast.Call(ast.Attribute(attr=name) | ast.Name(id=name), [first, *_]) if (
            name in _SAME_TRUTH
        ):
            return _true_of(first)
        case ast.Call(ast.Attribute(owner, name)) if name in _SAME_TRUTH:
            return _true_of(owner)
    return None


def _statements(file: str) -> Iterator[tuple[ast.stmt, bool]]:
    """In the order of the source, each with whether it stands in a loop of its own function."""

    def walk(parent: ast.AST, in_loop: bool) -> Iterator[tuple[ast.stmt, bool]]:
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, ast.stmt):
                yield node, in_loop
            if not isinstance(node, ast.expr):
                looping = in_loop or isinstance(node, ast.For | ast.While)
                yield from walk(node, looping and not isinstance(node, ast.FunctionDef))

    return walk(_parsed("".join(linecache.getlines(file))), False)


@functools.lru_cache(maxsize=8)
def _parsed(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError:
        return ast.Module([], [])


def _lines(node: ast.stmt | ast.expr) -> range:
    return range(node.lineno, (node.end_lineno or 0) + 1)


def _last_of_branch(guard: ast.If | ast.Assert) -> ast.stmt:
    return guard.body[-1] if isinstance(guard, ast.If) else guard


def _is_under(frame: Frame, guard: ast.If | ast.Assert) -> bool:
    return guard.lineno <= frame.line <= (_last_of_branch(guard).end_lineno or 0)


def _gives_up(guard: ast.If | ast.Assert, in_loop: bool) -> bool:
    """Outside a loop, `return` only skips the batch."""
    last = _last_of_branch(guard)
    exits = isinstance(last, ast.Expr) and re.search(r"(exit|quit)\(", ast.unparse(last))
    returns = in_loop and isinstance(last, ast.Return)
    return isinstance(last, ast.Assert | ast.Raise | ast.Break) or returns or bool(exits)
