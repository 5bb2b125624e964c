"""Suspect a loss that was given what it does not accept, and so has no lower bound."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor

from nandiag.causes.phrases import number
from nandiag.diagnosis import History, Suspect
from nandiag.frames import on_line
from nandiag.suspects.phrases import at_site
from nandiag.suspects.values import Values
from nandiag.tape.ops import Op

_MOST_LOSSES = 3
_LOSSES = ("binary_cross_entropy_with_logits", "nll_loss_forward", "nll_loss2d_forward")


def suspects(values: Values, history: History | None) -> Iterator[Suspect]:
    """Suspect misused losses, if the run's loss went negative, which neither can otherwise."""
    curve = zip(history.steps, history.loss) if history else ()
    negative = next(((step, loss) for step, loss in curve if loss is not None and loss < 0), None)
    if negative is None:
        return
    step, evidence = negative[0], f"The loss was {number(negative[1])} at step {negative[0]}."
    found = [(entry, op) for entry, op in values.ops() if op.traits.base in _LOSSES]
    for entry, op in found[:_MOST_LOSSES]:
        place = on_line(op.site)
        if op.traits.base == _LOSSES[0]:
            low, high = map(float, _operand(values, entry, op, "target").aminmax())
            if low < 0 or high > 1:
                why = (
                    f"The targets of the binary cross-entropy{place} run from {number(low)} to "
                    f"{number(high)}. Outside 0 to 1, that loss has no lower bound. {evidence}"
                )
                yield at_site("data", why, _for_targets(low, high), op.site, step)
        elif (_operand(values, entry, op, "self") > 0).any():  # No log-probability is positive.
            why = (
                f"nll_loss{place} is given scores that did not pass through log_softmax, so it has "
                f"no lower bound. {evidence}"
            )
            remedy = "Use cross_entropy, which takes logits, in place of nll_loss."
            yield at_site("computation", why, remedy, op.site, step)


def _operand(values: Values, entry: int, op: Op, name: str) -> Tensor:
    return values.call(entry).operands[op.named[name]]


def _for_targets(low: float, high: float) -> str:
    if low == 0:
        return (
            f"Divide the targets by {number(high)} when loading. If {number(high)} marks values to "
            "ignore, leave those out of the loss."
        )
    return "Map the targets to 0 and 1 when loading, and leave out those that mark missing labels."
