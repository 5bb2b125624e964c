"""Every rule, by family. A new one is a function in one of these files, and a row in the docs."""

from nandiag.causes.registry import Rule
from nandiag.causes.rules import (
    attention,
    constants,
    division,
    domains,
    infinities,
    linalg,
    losses,
    normalisation,
    optimizers,
    overflow,
    reductions,
    slopes,
)

# The first rule that fits wins, so those that know the context come before the plain arithmetic.
_FAMILIES = (
    optimizers,
    constants,
    linalg,
    slopes,
    losses,
    attention,
    normalisation,
    reductions,
    division,
    domains,
    overflow,
    infinities,
)

RULES: tuple[Rule, ...] = tuple(rule for family in _FAMILIES for rule in family.rule.rules)
