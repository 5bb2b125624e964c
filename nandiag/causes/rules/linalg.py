"""Singular matrices, and decompositions whose vectors have no gradient."""

from __future__ import annotations

from nandiag.causes.failing_op import FailingOp
from nandiag.causes.lineage import came_from
from nandiag.causes.phrases import index, number
from nandiag.causes.registry import Family, Finding

rule = Family()

_JITTER = "Add a small multiple of the identity: A + 1e-6 * torch.eye(n)."
_PERTURB = "Break the tie by adding a little noise to the matrix, or detach the vectors."


@rule("repeated_eigenvalues", "div")
def repeated_eigenvalues(op: FailingOp) -> Finding:
    if op.node not in ("linalgeigh", "linalgeig") or op.at("other") != 0:
        return None
    return _tie(op, "Eigenvalues", 0)


@rule("repeated_singular_values", "div", "reciprocal")
def repeated_singular_values(op: FailingOp) -> Finding:
    divisor = "other" if op.name == "div" else "self"
    if op.node != "linalgsvd" or op.at(divisor) != 0:
        return None
    shape = op[divisor].shape
    if len(shape) > 1 and shape[-1] == shape[-2] > 1:  # The gaps between all pairs.
        return _tie(op, "Singular values", 1)
    return (
        "A singular value is 0, and the gradient of the vectors divides by it"
        f"{came_from(op.forward, 'A', 'the matrix')}.",
        _PERTURB,
    )


def _tie(op: FailingOp, noun: str, output: int) -> Finding:
    *batch, i, j = op.element
    both = "equal"
    if op.forward:
        values = op.forward.operation.outputs[output][tuple(batch)]
        first, second = number(values[i].item()), number(values[j].item())
        both = f"both {first}" if first == second else f"{first} and {second}"
    return (
        f"{noun} {min(i, j)} and {max(i, j)}{f' of matrix {index(batch)}' if batch else ''} are "
        f"{both}, and the gradient of the vectors divides by their gap of 0"
        f"{came_from(op.forward, 'A', 'the matrix')}.",
        _PERTURB,
    )


@rule("singular_matrix", "linalg_slogdet", "slogdet", "logdet")
def log_determinant_of_singular_matrix(op: FailingOp) -> Finding:
    if not op.is_new_inf or op.pick(op.scene.output) > 0:
        return None
    return (
        f"The matrix{op.where} is singular: its determinant is 0, whose log is -Inf"
        f"{came_from(op, next(iter(op.tensors)), 'the matrix')}.",
        _JITTER,
    )


@rule("singular_matrix", "linalg_solve_triangular", "triangular_solve", "linalg_lu_solve")
def zero_pivot(op: FailingOp) -> Finding:
    name = {"triangular_solve": "A", "linalg_lu_solve": "LU"}.get(op.name, "self")
    zeros = (op[name].diagonal(dim1=-2, dim2=-1) == 0).nonzero()
    if op.get("unitriangular") or not len(zeros):
        return None
    return (
        f"The matrix is singular: the solve divides by the 0 at {index(zeros[0].tolist())} on the "
        f"diagonal of its triangular factor{came_from(op, name, 'that')}.",
        _JITTER,
    )


@rule("singular_matrix", "linalg_inv_ex", "linalg_solve_ex")
def inverse_of_singular_matrix(op: FailingOp) -> Finding:
    if not op.born_here or not op.operation.outputs[-1].any():  # LAPACK's `info`.
        return None
    return f"The matrix is singular: it has a pivot of 0{came_from(op, 'A', 'it')}.", _JITTER
