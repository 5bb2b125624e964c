"""What the script's source says about its loops, and about what it has yet to do."""

from __future__ import annotations

import ast
import functools
import sys
from collections.abc import Iterator
from typing import NamedTuple

from nandiag import frames
from nandiag.diagnosis import Frame
from nandiag.source import syntax

_TRAINING_CALLS = frozenset({"backward", "fit", "learn"})

Loop = ast.For | ast.While


def _loops_around(frame: Frame) -> list[Loop]:
    """The loops of the frame's own function whose bodies hold its line."""
    scope = syntax.scope_at(frame.file, frame.line)
    loops = (node for node in ast.walk(scope) if isinstance(node, Loop))
    return [
        loop
        for loop in loops
        if loop.body[0].lineno <= frame.line <= syntax.lines(loop.body[-1])[-1]
    ]


def are_in_one_loop(one: frames.Stack, other: frames.Stack) -> bool:
    """Whether the body of a loop in the user's own code holds both."""
    return not _users_loops(one).isdisjoint(_users_loops(other))


def _users_loops(stack: frames.Stack) -> set[int]:
    calls = (frame for frame in frames.readable(stack) if frame.user)
    return {id(loop) for frame in calls for loop in _loops_around(frame)}


def trains_later(stack: frames.Stack) -> bool:
    """Whether the user's running functions go on to train, themselves or through their own."""
    calls = [frame for frame in frames.readable(stack) if frame.user]
    files = {frame.file for frame in calls}
    files.update(*map(_imported_by, list(files)))
    functions = [function for file in files for function in syntax.functions(file)]
    todo = [node for f in calls for node in _still_to_run(syntax.scope_at(f.file, f.line), f.line)]
    while todo:
        node = todo.pop()
        if any(map(_is_training_call, ast.walk(node))):
            return True
        called = syntax.called(node)
        todo += [function for function in functions if function.name in called]
        functions = [function for function in functions if function.name not in called]
    return False


def _imported_by(file: str) -> set[str]:
    """The files of the user's own modules that it imports."""
    names = []
    for node, _ in syntax.statements(file):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names.append(node.module or "")
    files = (getattr(sys.modules.get(name), "__file__", None) for name in names)
    return {own for own in files if isinstance(own, str) and frames.is_user_file(own)}


def _is_training_call(node: ast.AST) -> bool:
    """Whether it calls something that trains. A trainer's `train` does, and a model's does not."""
    if not isinstance(node, ast.Call):
        return False
    is_trainers = ast.unparse(node.func).lower().endswith("trainer.train")
    return is_trainers or syntax.name_called(node) in _TRAINING_CALLS


def _still_to_run(parent: ast.AST, line: int) -> Iterator[ast.stmt]:
    """The statements that follow this line in the blocks that hold it."""
    for name in ("body", "orelse", "finalbody"):
        block = getattr(parent, name, [])
        for index, node in enumerate(block):
            if line in syntax.lines(node):
                yield from _still_to_run(node, line)
                definitions = (ast.FunctionDef, ast.ClassDef)
                yield from (own for own in block[index + 1 :] if not isinstance(own, definitions))


def never_calls_step(stack: frames.Stack) -> bool:
    """Whether the user's code can be read, and has nothing that may be an optimizer's `step`."""
    running = {frame.file for frame in frames.readable(stack) if frame.user}
    if not all(syntax.tree_of(file).body for file in running):
        return False
    files = running | frames.user_files()
    uses = [_uses_of_step(syntax.text_of(file)) for file in files]
    own = {name for use in uses for name in use.defined} - {"step"}
    return not any(use.called - own or use.of_an_optimizer for use in uses)


class _UsesOfStep(NamedTuple):
    """The functions of one file whose names have "step" in them."""

    defined: set[str]
    called: set[str]
    of_an_optimizer: bool  # It names something like `optimizer.step`, called or not.


@functools.cache  # A project may have more files than there are cached trees.
def _uses_of_step(source: str) -> _UsesOfStep:
    nodes = list(ast.walk(syntax.parsed(source))) if "step" in source else []
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    called = {syntax.name_called(node) for node in nodes if isinstance(node, ast.Call)}
    steps = (node for node in nodes if isinstance(node, ast.Attribute) and node.attr == "step")
    return _UsesOfStep(
        {name for name in defined if "step" in name},
        {name for name in called if "step" in name},
        any("opt" in ast.unparse(node) for node in steps),
    )
