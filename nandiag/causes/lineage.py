"""What the ops before the offending one have to say about an operand."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch

from nandiag.causes.failing_op import FailingOp, OpArguments
from nandiag.causes.phrases import dtype_name, epsilon, margin, number

_CARRIERS = ("to_copy", "clone", "expand_copy", "unsafe_view", "repeat")  # They change no value.
FILLS = ("masked_fill", "fill", "full", "full_like", "new_full", "scalar_tensor", "index_fill")
_SELECTING = ("Where", "Masked", "Index", "Gather", "Select", "Slice", "NanToNum", "Nansum")
_FAMILIAR = {"linalg_vector_norm": "norm", "rsub": "sub", "to_copy": "a cast"}
# From a guard to the op that it guards, these keep a 0 a 0, or turn a 1 into one.
_GUARD_PATH = (*_CARRIERS, "sqrt", "rsub", "sub", "add", "neg", "clamp", "clamp_min", "clamp_max")


def maker(call: OpArguments | None, name: str) -> OpArguments | None:
    """The op that computed an argument, past any copies."""
    found = call.producer(name) if call else None
    while found and found.name in _CARRIERS and (earlier := found.producer("self")):
        found = earlier
    return found


def ancestors(call: OpArguments, *names: str) -> Iterator[OpArguments]:
    """All known ops behind some arguments, or behind all of them, nearest first."""
    queue = [found for name in names or call.tensors if (found := call.producer(name))]
    for found in queue:
        yield found
        queue += [earlier for name in found.tensors if (earlier := found.producer(name))]


def on_line(call: OpArguments) -> str:
    return call.operation.place


def came_from(call: OpArguments | None, name: str, role: str) -> str:
    """A clause such as "; the denominator came from norm on line 41", or "" if that is unknown."""
    if call is None:
        return ""
    if name in call.arguments and name not in call.tensors:
        return f"; {role} is a Python number"
    found = maker(call, name)
    if found is None:
        return ""
    title = _FAMILIAR.get(found.name, found.name)
    if found.operation.grad_fn not in (None, call.operation.grad_fn):
        title = str(found.operation.grad_fn)
    return f"; {role} came from {title}{on_line(found)}"


def mask_behind(call: OpArguments, *names: str) -> OpArguments | None:
    """The op that filled in an infinite constant."""
    for found in ancestors(call, *names):
        floats = (value for value in found.arguments.values() if isinstance(value, float))
        if found.name in FILLS and any(map(math.isinf, floats)):
            return found
    return None


def selection_behind(call: OpArguments, name: str) -> OpArguments | None:
    """The backward of the `where` or `masked_fill` that a gradient of 0 came through."""
    nodes = ("WhereBackward", "MaskedFillBackward")
    found = (c for c in ancestors(call, name) if (c.operation.grad_fn or "").startswith(nodes))
    return next(found, None)


def is_masked_later(op: FailingOp) -> bool:
    """In backward: whether the forward value went through an op that leaves elements out."""
    return any(node.startswith(_SELECTING) for node in op.scene.earlier_nodes)


def lost_guard(call: OpArguments | None, name: str) -> tuple[str, str] | None:
    """An epsilon or a clamp's bound before an argument, which its dtype rounded to 0 or 1."""
    found = call.producer(name) if call else None
    while found and found.name in _GUARD_PATH:
        dtype = found.operation.outputs[0].dtype
        for key in ("other", "min", "max"):
            wrapped = found.producer(key)
            bound = wrapped["s"] if wrapped and wrapped.name == "scalar_tensor" else found.get(key)
            if not isinstance(bound, float) or not dtype.is_floating_point:
                continue
            rounded = torch.tensor(bound, dtype=dtype, device="cpu").item()
            if rounded != bound and rounded in (-1, 0, 1):
                least = margin(dtype) if rounded else epsilon(dtype)
                return (
                    f"; the guard {number(bound)}{on_line(found)} rounds to {number(rounded)} in "
                    f"{dtype_name(dtype)}",
                    f"Use an epsilon of at least {least}, or compute this in a wider dtype.",
                )
        found = found.producer("self")
    return None


def blame(call: OpArguments | None, name: str, role: str, why: str, remedy: str) -> tuple[str, str]:
    """Finish a finding about an operand at a singular point, for which users often had a guard."""
    clause, remedy = lost_guard(call, name) or (came_from(call, name, role), remedy)
    return f"{why}{clause}.", remedy
