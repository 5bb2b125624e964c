"""Refuse a loaded tape that would do more than compute, or exhaust the machine. No sandbox."""

from __future__ import annotations

import math
import os
import re

from nandiag.compat import schemas
from nandiag.errors import UsageError
from nandiag.plain import expect
from nandiag.tape.operators import OpTraits, is_refused, traits_of, traits_of_kernel
from nandiag.tape.ops import Op, Tape
from nandiag.tape.refs import TensorRef

_MOST_ELEMENTS = 1 << 33  # In one tensor. A view with stride 0 needs no memory, but takes time.
_FREE_ELEMENTS = 1 << 28  # An op may ask for this many without a tensor of that order to show.
_SIZE_ARGUMENTS = ("size", "repeats", "output_size", "input_sizes", "shape")
_ATEN_NAME = re.compile(r"aten\.(?!__)\w{1,100}\.(?!__)\w{1,100}", re.ASCII)


def check_size(size: tuple[int, ...]) -> None:
    if math.prod(size) > _MOST_ELEMENTS:
        raise UsageError(
            f"the tape holds a tensor of {math.prod(size):,} elements, which is absurd"
        )


def traits_of_allowed(name: str) -> OpTraits:
    """The traits of the op with this name. Raises UsageError unless it only computes."""
    found = schemas.lookup(name)
    is_unknown_aten_op = found is None and _ATEN_NAME.fullmatch(name)
    if is_unknown_aten_op and not is_refused(name.split(".")[1]):
        return traits_of_kernel(name)  # Another version of torch has it. Running it will say so.
    if found is None or not schemas.has_kernel(found) or not traits_of(found).replayable:
        raise UsageError(f"the tape calls {name!r:.80}, which is not an ATen op that only computes")
    return traits_of(found)


def check_op(op: Op) -> None:
    if op.traits.op is None:
        return
    # Writing to any other storage would change the checkpoint's own tensors.
    targets = [expect(view, TensorRef).storage for view in op.traits.written(op.args, op.kwargs)]
    if len(targets) != len(op.written) or not set(targets) <= {v.storage for v in op.written}:
        raise ValueError(f"{op.name} does not write what the tape says")
    named = op.named
    largest = max((math.prod(view.size) for view in op.reads + op.outputs), default=0)
    most = min(_MOST_ELEMENTS, max(_FREE_ELEMENTS, 1024 * largest))
    for name in _SIZE_ARGUMENTS:
        sizes = named.get(name)
        if isinstance(sizes, list) and math.prod(expect(s, int) for s in sizes[:64]) > most:
            raise UsageError(f"the tape asks {op.name} for size {sizes!s:.80}, which is absurd")


def peak_bytes(tape: Tape) -> int:
    """The most memory that the tape's tensors take at one time."""
    sizes: dict[int, int] = {}
    for view in tape.views():
        sizes[view.storage] = max(sizes.get(view.storage, 0), view.end * view.dtype.itemsize)
    alive: set[int] = set()
    now = peak = 0
    for index, entry in enumerate(tape.entries):
        used = {view.storage for view in entry.reads + entry.outputs}
        now += sum(sizes[storage] for storage in used - alive)
        alive |= used
        peak = max(peak, now)
        now -= sum(sizes[storage] for storage in used if tape.last_use[storage] == index)
    return peak


def check_memory(tape: Tape) -> None:
    for view in tape.views():
        if view.storage not in tape.devices:
            raise ValueError("a view is of a storage that does not exist")
        leaf = tape.leaves.get(view.storage)
        if leaf and view.end * view.dtype.itemsize > leaf.data.nbytes:
            raise UsageError("the tape holds a view that reaches outside its tensor")
    # A capture from a large accelerator may go back to one, so allow a few times this machine.
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if (needed := peak_bytes(tape)) > (memory if tape.is_on_the_cpu else 8 * memory):
        raise UsageError(
            f"the tape needs {needed / 2**30:,.0f} GiB, and this machine has {memory / 2**30:.0f}"
        )
