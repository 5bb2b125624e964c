"""The terms that were summed into one element of a matrix product."""

from __future__ import annotations

from torch import Tensor

from nandiag.causes.failing_op import FailingOp

FACTORS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
    "mv": ("self", "vec"),
    "addmv": ("mat", "vec"),
    "dot": ("self", "tensor"),
    "matmul": ("self", "other"),
    "linear": ("input", "weight"),
}


def row_and_column(op: FailingOp) -> tuple[Tensor, Tensor]:
    """The two vectors whose dot product is the element, in float64 on the CPU."""
    left, right = (op[name] for name in FACTORS[op.name])
    right = right.t() if op.name == "linear" else right
    batch = list(op.element)
    j = batch.pop() if right.ndim > 1 else None
    i = batch.pop() if left.ndim > 1 else None
    row = left if i is None else _matrix(left, batch)[i]
    column = right if j is None else _matrix(right, batch)[:, j]
    if row.is_complex():
        raise LookupError("complex terms have no sign")
    return row.cpu().double(), column.cpu().double()


def bias(op: FailingOp) -> float:
    """What was added to the product."""
    name = "bias" if op.name == "linear" else "self"
    has_bias = name not in FACTORS[op.name] and op.get(name) is not None
    if not has_bias or op.get("beta") == 0:
        return 0.0
    return float(op.get("beta", 1) * op.at(name))


def _matrix(tensor: Tensor, batch: list[int]) -> Tensor:
    sizes = tensor.shape[:-2]
    return tensor[tuple(i % size for i, size in zip(batch[len(batch) - len(sizes) :], sizes))]
