"""Tell from the source code whether the script itself tests a value for NaN."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from nandiag import frames, harm
from nandiag.diagnosis import Frame
from nandiag.source import syntax

_TESTS = harm.NAN_TESTS | {"nanmean", "nansum", "nanmedian", "isna", "notna", "isnull", "notnull"}


def is_tested(stack: frames.Stack) -> bool:
    """Whether what is computed there goes on into `isnan` or its like, in any calling function."""
    tests = _TESTS | _functions_that_test()
    calls = (frame for frame in frames.readable(stack) if not frames.is_torch_file(frame.file))
    return any(_is_tested_after(frame, tests) for frame in calls)


def _functions_that_test() -> set[str]:
    """The names of the user's functions that test an argument, such as a meter's `update`."""
    found = set()
    for file in frames.user_files():
        for function in syntax.functions(file):
            arguments = {argument.arg for argument in function.args.args} - {"self"}
            if _finds_test(function, arguments, _TESTS):
                found.add(function.name)
    return found


def _is_tested_after(frame: Frame, tests: frozenset[str]) -> bool:
    variables: set[str] = set()
    if _finds_test(syntax.scope_at(frame.file, frame.line), variables, tests, frame.line):
        return True
    attributes = {name for name in variables if name.startswith("self.")}  # They outlast the call.
    methods = syntax.functions(frame.file) if attributes else []
    return any(_finds_test(method, set(attributes), tests) for method in methods)


def _finds_test(scope: ast.AST, variables: set[str], tests: frozenset[str], line: int = 0) -> bool:
    """Follows `variables` and the result of `line` through a scope, and adds those they reach."""

    def holds(part: ast.stmt | ast.expr) -> bool:
        return line in syntax.lines(part) or not variables.isdisjoint(syntax.variables_in(part))

    for node in syntax.work_of(scope):
        if syntax.lines(node)[-1] < line:
            continue
        if any(map(holds, _tests_in(node, tests))):
            return True
        if isinstance(node, ast.Assign) and not holds(node.value):
            variables -= set(map(ast.unparse, node.targets))
        elif holds(node):
            variables |= syntax.assigned_by(node)
    return False


def _tests_in(node: ast.AST, tests: frozenset[str]) -> Iterator[ast.expr]:
    for part in ast.walk(node):
        match part:
            case ast.Call() if syntax.name_called(part) in tests:
                yield part
            case ast.Compare(left, [ast.Eq() | ast.NotEq()], [right]):
                if ast.dump(left) == ast.dump(right):
                    yield part
            case ast.ListComp(_, loops) | ast.GeneratorExp(_, loops):
                if any(any(_tests_in(test, tests)) for loop in loops for test in loop.ifs):
                    yield part
