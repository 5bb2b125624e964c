"""What the script's source says about its loops, and about what it has yet to do."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from itertools import dropwhile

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


def may_leave_its_loop(stack: frames.Stack) -> bool:
    """Whether what is read there can end the loop around it before its data runs out."""
    calls = list(dropwhile(lambda frame: not frame.user, frames.readable(stack)))
    for frame in reversed(calls):
        if loops := _loops_around(frame):
            exits = (ast.While, ast.Break, ast.Return, ast.Raise)
            has_exit = any(isinstance(node, exits) for loop in loops for node in ast.walk(loop))
            return has_exit and not _is_test_that_skips(frame)
    return False


def _is_test_that_skips(frame: Frame) -> bool:
    """Whether the line is the test of an `if` that only goes on to the next batch."""
    for node, _ in syntax.statements(frame.file):
        if isinstance(node, ast.If) and frame.line in syntax.lines(node.test):
            leaves = any(isinstance(n, ast.Break | ast.Return | ast.Raise) for n in ast.walk(node))
            return isinstance(node.body[-1], ast.Continue) and not leaves
    return False


def trains_later(stack: frames.Stack) -> bool:
    """Whether the user's running functions go on to train, themselves or through their own."""
    calls = [frame for frame in frames.readable(stack) if frame.user]
    functions = [f for file in {frame.file for frame in calls} for f in syntax.functions(file)]
    todo = [node for f in calls for node in _still_to_run(syntax.scope_at(f.file, f.line), f.line)]
    while todo:
        node = todo.pop()
        if any(map(_is_training_call, ast.walk(node))):
            return True
        called = syntax.called(node)
        todo += [function for function in functions if function.name in called]
        functions = [function for function in functions if function.name not in called]
    return False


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
    for tree in map(syntax.tree_of, (*running, *frames.user_files())):
        if any("step" in name for name in syntax.called(tree)):
            return False
        if any(getattr(node, "attr", "") == "step" for node in ast.walk(tree)):
            return False
    return True
