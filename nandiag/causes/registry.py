"""Rules, and the families that they register in."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from nandiag.causes.scene import Explanation
from nandiag.causes.site import Site

Finding = tuple[str, str] | None  # Why, and the remedy; None if the rule does not fit.
Check = Callable[[Site], Finding]


@dataclass(frozen=True)
class Rule:
    cause: str
    ops: tuple[str, ...]  # As `Call.name` spells them; empty for any op.
    check: Check

    def apply(self, site: Site) -> Explanation | None:
        finding = self.check(site) if not self.ops or site.name in self.ops else None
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
