"""Values that no arithmetic made: Python numbers and uninitialised memory."""

from __future__ import annotations

import cmath

from torch import Tensor

from nandiag.causes.failing_op import FailingOp
from nandiag.causes.phrases import number
from nandiag.causes.registry import Family, Finding
from nandiag.causes.summary import summarise
from nandiag.words import count

rule = Family()

_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "empty_permuted")
_ASSIGNED = {"index_put": "values", "copy": "src"} | dict.fromkeys(("fill", "masked_fill"), "value")
_LEAVE_OUT = (
    "Leave the marked values out before they are used, as by indexing with a mask; multiplying by "
    "a mask does not remove NaN."
)
_SETTINGS = ("ord", "p", "min", "max", "threshold")  # Infinite by design, and not data.


@rule("uninitialised_memory", *_ALLOCATIONS, "new_empty", "new_empty_strided", "resize")
def uninitialised_memory(op: FailingOp) -> Finding:
    return (
        f"{op.name} allocated {count(op.scene.output.numel(), 'element')} of uninitialised "
        "memory, which was read before it was written.",
        "Initialise the tensor: use torch.zeros, or nn.init for a parameter.",
    )


@rule("uninitialised_memory", "grouped_mm", "scaled_grouped_mm")
def rows_past_the_last_group(op: FailingOp) -> Finding:
    if op.get("offs") is None or op.scene.output.ndim != 2:
        return None
    axis = 0 if op["self"].ndim == 2 else 1  # Which of the result's dimensions is in groups.
    end, size = int(op["offs"][-1]), op.shape[axis]
    if op.element[axis] < end:
        return None
    rows = ("rows", "columns")[axis]
    return (
        f"The last group ends at {end:,} of {size:,} {rows}, and {op.name} never writes those "
        "after it, so they hold what lay in that memory.",
        f"Leave out the {rows} from offs[-1] on, before the product, or have the last group take "
        "them in. Multiplying them by 0 does not remove NaN.",
    )


@rule("nonfinite_scalar", "scalar_tensor")
def nan_constant(op: FailingOp) -> Finding:
    if op.kind != "nan":
        return None
    if any("slogdet" in name for name in op.scene.same_line):
        return (
            "logdet fills in a constant NaN for a matrix whose determinant is negative.",
            "Keep the matrix positive definite, or use slogdet if the sign may be negative.",
        )
    return (
        "This line filled in a constant NaN, as to mark a missing value, and it was computed with.",
        _LEAVE_OUT,
    )


@rule("nonfinite_scalar")
def nonfinite_scalar(op: FailingOp) -> Finding:
    for name, value in op.arguments.items():
        if not isinstance(value, float | complex):
            continue
        # An infinite number that became NaN met other arithmetic, which has its own rules.
        infinite = cmath.isinf(value) and op.kind == "inf" and name not in _SETTINGS
        if cmath.isnan(value) or infinite:
            such_as = ", such as a learning rate" if op.phase == "optimizer" else ""
            return (
                f"{op.name} was given the Python number {number(value)} as its argument {name}.",
                f"Fix the Python or NumPy code that supplies this number{such_as}.",
            )
    return None


@rule("nonfinite_scalar", *_ASSIGNED)
def nan_assigned(op: FailingOp) -> Finding:
    value = op.get(_ASSIGNED[op.name])
    is_one_nan = isinstance(value, Tensor) and value.numel() == 1 and cmath.isnan(value.item())
    if not is_one_nan:
        return None
    return (
        "This line assigned a constant NaN, as to mark a missing value, and it was computed with.",
        _LEAVE_OUT,
    )


@rule("nonfinite_scalar", "add", "sub", "mul", "div")
def nan_in_a_tensor_of_one_number(op: FailingOp) -> Finding:
    for name, value in op.arguments.items():
        if isinstance(value, Tensor) and not value.dim() and cmath.isnan(value.item()):
            return (
                f"{op.name} was given a tensor made of the number NaN as its argument {name}.",
                "Fix the Python or NumPy code that supplies this number.",
            )
    return None


@rule("nonfinite_scalar", "lift_fresh", "lift_fresh_copy")
def nonfinite_literal(op: FailingOp) -> Finding:
    held = summarise("", op.scene.output)
    return (
        f"The Python or NumPy values that became this tensor held {number(op.pick(op.first))}"
        f"{op.where} ({held.nan + held.inf:,} of {op.first.numel():,} not finite).",
        "Fix the Python or NumPy code that supplies these values.",
    )
