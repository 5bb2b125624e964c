"""Rules, and the families that they register in."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from nandiag.causes.failing_op import FailingOp
from nandiag.causes.scene import Explanation

Finding = tuple[str, str] | None  # Why, and the remedy; None if the rule does not fit.
Check = Callable[[FailingOp], Finding]


@dataclass(frozen=True)
class Rule:
    cause: str
    ops: tuple[str, ...]  # As `FailingOp.name` spells them; empty for any op.
    check: Check

    def apply(self, op: FailingOp) -> Explanation | None:
        finding = self.check(op) if not self.ops or op.name in self.ops else None
        return Explanation(self.cause, *finding) if finding else None


class Family:
    """A decorator that collects rules. They are tried in the order of their definition."""

    def __init__(self) -> None:
        self.rules: list[Rule] = []

    def __call__(self, cause: str, *ops: str) -> Callable[[Check], Check]:
        def register(check: Check) -> Check:
            self.rules.append(Rule(cause, ops, check))
            return check

        return register
