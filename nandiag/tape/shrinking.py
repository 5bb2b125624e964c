"""`--capture small`: a tape of the culprit op alone, cut down to the offending element."""

from __future__ import annotations

import contextlib
from dataclasses import replace

import torch
from torch import Tensor

from nandiag.compat import schemas
from nandiag.diagnosis import Event
from nandiag.tape.interpreter import Interpreter, Unrunnable
from nandiag.tape.investigate import investigate, undisturbed
from nandiag.tape.operators import substitute
from nandiag.tape.ops import Check, Leaf, Op, Tape, refs_among
from nandiag.tape.refs import TensorRef
from nandiag.tensors.stats import bad_elements

_MOST_VALUES = 16  # Of a tensor that arrived non-finite.
_PRODUCTS = {
    "mm": "self mat2",
    "bmm": "self mat2",
    "addmm": "mat1 mat2",
    "baddbmm": "batch1 batch2",
}
_ALONG_A_DIMENSION = ("_softmax", "_log_softmax", "_softmax_backward_data")

Place = tuple[int | None, ...]  # An element of the result. None stands for a whole dimension.


def culprit_alone(tape: Tape) -> Tape | None:
    """A tape of the culprit alone, or None if no single op or tensor shows the fault."""
    with contextlib.suppress(Unrunnable):
        findings = investigate(tape)
        if not (findings.fault and findings.fault.origin and findings.provenance):
            return None
        origin, index = findings.fault.origin, findings.entry
        with undisturbed(tape, None):
            interpreter = Interpreter(tape, None)
            if index is None:
                return _of_values(interpreter.tensor(findings.provenance.origin.found_in), origin)
            for place, entry in enumerate(tape.entries[:index]):
                if isinstance(entry, Op):
                    interpreter.step(entry)
                interpreter.release(place)
            op = tape.op(index)
            # A kernel may round otherwise on one element than on many.
            for cuts in (_cuts(op, origin.element), {}):
                small = _of_op(op, origin, cuts, interpreter, tape)
                if investigate(small).fault:
                    return small
    return None


def _cuts(op: Op, element: tuple[int, ...] | None) -> dict[str, Place]:
    """By argument, and under "" for the result: the part that the element depends on."""
    if element is None or len(op.outputs) != 1 or len(element) != len(op.outputs[0].size):
        return {}
    arguments = op.named
    tensors = [name for name, value in arguments.items() if isinstance(value, TensorRef)]
    if len(tensors) != len(op.reads):  # Some are in a list.
        return {}
    place: list[int | None] = list(element)
    if op.traits.base in _ALONG_A_DIMENSION and place:
        place[arguments["dim"]] = None
    elif not (op.traits.pointwise or op.traits.base in _PRODUCTS):
        return {}
    cuts = dict.fromkeys(["", *tensors], tuple(place))
    if op.traits.base in _PRODUCTS:
        left, right = _PRODUCTS[op.traits.base].split()
        cuts |= {left: (*element[:-1], None), right: (*element[:-2], None, element[-1])}
    return cuts


def _cut(tensor: Tensor, place: Place) -> Tensor:
    for dim in range(-min(tensor.dim(), len(place)), 0):
        if (index := place[dim]) is not None and tensor.shape[dim] > 1:  # Or it is broadcast.
            tensor = tensor.narrow(dim, index, 1)
    return tensor


def _of_op(
    op: Op, origin: Event, cuts: dict[str, Place], interpreter: Interpreter, tape: Tape
) -> Tape:
    leaves: dict[int, Leaf] = {}
    devices: dict[int, str] = {}
    renamed: dict[TensorRef, TensorRef] = {}

    def operand(name: str, value: object) -> object:
        def stored(ref: TensorRef) -> TensorRef:
            values, number = _cut(interpreter.tensor(ref), cuts.get(name, ())), len(devices)
            leaves[number], devices[number] = _leaf(values, op.site), tape.devices[ref.storage]
            new = _whole(values, number)
            renamed.setdefault(ref, new)
            return new

        return substitute(value, TensorRef, stored)

    def result(ref: TensorRef) -> TensorRef:
        shape = _cut(torch.empty(ref.size, dtype=ref.dtype, device="meta"), cuts.get("", ()))
        devices[len(devices)] = tape.devices[ref.storage]
        return _whole(shape, len(devices) - 1)

    names = [argument.name for argument in schemas.arguments(op.traits.op)]
    args = [operand(name, value) for name, value in zip(names, op.args)]
    kwargs = {name: operand(name, value) for name, value in op.kwargs.items()}
    alone = replace(
        op,
        args=args,
        kwargs=kwargs,
        reads=refs_among(args, kwargs),
        written=[renamed[ref] for ref in op.written],
        results=[ref and result(ref) for ref in op.results],
        forward=None,
    )
    outputs = [("result", ref) for ref in alone.outputs]
    check: Check = Check("output", outputs, op.site, "nan" if origin.kind == "nan" else None)
    return Tape([alone, check], leaves, devices, reproduced=True)


def _of_values(tensor: Tensor, origin: Event) -> Tape:
    values = tensor[bad_elements(tensor)][:_MOST_VALUES]
    check: Check = Check("output", [("value", _whole(values, 0))], origin)
    leaves = {0: replace(_leaf(values, origin), arrival=origin)}
    return Tape([check], leaves, {0: "cpu"}, reproduced=True)


def _leaf(values: Tensor, site: Event) -> Leaf:
    copy = values.resolve_conj().resolve_neg().reshape(-1).to("cpu", copy=True).contiguous()
    return Leaf(copy, replace(site, phase="input"))


def _whole(like: Tensor, number: int) -> TensorRef:
    strides = torch.empty(like.shape, device="meta").stride()
    return TensorRef(number, like.dtype, 0, tuple(like.shape), strides)
