"""The statements of a source file, and the variables that each reads and assigns."""

from __future__ import annotations

import ast
import functools
import linecache
from collections.abc import Iterator


def text_of(file: str) -> str:
    return "".join(linecache.getlines(file))


def tree_of(file: str) -> ast.Module:
    return parsed(text_of(file))


@functools.lru_cache(maxsize=32)
def parsed(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError:
        return ast.Module([], [])


def statements(file: str) -> Iterator[tuple[ast.stmt, bool]]:
    """A file's statements in order, each with whether it is in a loop of its own function."""

    def walk(parent: ast.AST, in_loop: bool) -> Iterator[tuple[ast.stmt, bool]]:
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, ast.stmt):
                yield node, in_loop
            if not isinstance(node, ast.expr):
                looping = in_loop or isinstance(node, ast.For | ast.While)
                yield from walk(node, looping and not isinstance(node, ast.FunctionDef))

    return walk(tree_of(file), False)


def functions(file: str) -> list[ast.FunctionDef]:
    return [node for node, _ in statements(file) if isinstance(node, ast.FunctionDef)]


def scope_at(file: str, line: int) -> ast.FunctionDef | ast.Module:
    """The innermost function that holds this line, or else the whole file."""
    return next((f for f in reversed(functions(file)) if line in lines(f)), tree_of(file))


def work_of(scope: ast.AST) -> Iterator[ast.stmt | ast.expr]:
    """A scope's simple statements, and the conditions and iterables of its other ones, in order."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.expr) or (isinstance(node, ast.stmt) and is_simple(node)):
            yield node
        elif not isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield from work_of(node)


def lines(node: ast.stmt | ast.expr) -> range:
    return range(node.lineno, (node.end_lineno or 0) + 1)


def is_simple(statement: ast.stmt) -> bool:
    return not hasattr(statement, "body") and not isinstance(statement, ast.Match)


def variables_in(node: ast.AST) -> set[str]:
    return {ast.unparse(n) for n in ast.walk(node) if isinstance(n, ast.Name | ast.Attribute)}


def assigned_by(statement: ast.AST) -> set[str]:
    """The variables that it assigns. `scores.append(x)` and `scores[i] = x` assign `scores`."""
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(owner, "append" | "extend"))):
            return {ast.unparse(owner)}
    stored = (n for n in ast.walk(statement) if isinstance(getattr(n, "ctx", None), ast.Store))
    return {ast.unparse(n.value if isinstance(n, ast.Subscript) else n) for n in stored}


def name_called(call: ast.Call) -> str:
    return getattr(call.func, "attr", getattr(call.func, "id", ""))


def called(node: ast.AST) -> set[str]:
    """The names of the functions and methods that are called in it."""
    return {name_called(call) for call in ast.walk(node) if isinstance(call, ast.Call)}
