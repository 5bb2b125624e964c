"""Edits of a number that the script already has: an epsilon, a clamp's bound or a mask's -inf."""

from __future__ import annotations

import math
from collections.abc import Callable

from nandiag import libraries, words
from nandiag.causes.phrases import mask_value, number
from nandiag.experiments.bench import Bench
from nandiag.experiments.edits import Edit, Ladder, dtype_of, epsilons, margins
from nandiag.experiments.running import Call, Change, Results
from nandiag.experiments.sites import is_called_directly, library_of, on_line, own_frame
from nandiag.tape.ops import Op

_CLAMPS = ("clamp", "clamp_min", "clamp_max")
_SMALL = 1e-3  # No larger number is an epsilon, and no bound further from 1 is a margin.


def of_op(bench: Bench, entry: int) -> Ladder:
    """Raise the op's epsilon, or move its bounds further from ±1."""
    op = bench.values.op(entry)
    numbers = {name: value for name, value in op.named.items() if isinstance(value, float)}
    edges = {name: value for name, value in numbers.items() if 0 < 1 - abs(value) <= _SMALL}
    if op.traits.base in _CLAMPS and edges:
        return _further_from_one(bench, op, edges)
    names = ["eps", "epsilon"]
    names += {"add": ["other", "scalar"], "clamp": ["min"], "clamp_min": ["min"]}.get(
        op.traits.base, []
    )
    for name in names:
        if 0 <= numbers.get(name, 1) <= _SMALL:
            return _larger_epsilon(bench, op, name, numbers[name])
    return []


def _larger_epsilon(bench: Bench, op: Op, name: str, old: float) -> Ladder:
    dtype, ladder = dtype_of(op), []
    is_setting = op.optimizer or library_of(op) or name in ("eps", "epsilon")
    owner = op.optimizer or library_of(op) or op.traits.base
    for eps in epsilons(dtype):
        if float(eps) <= old:
            continue
        change, code = f"Raise the epsilon {number(old)}{on_line(op)}", eps
        if is_setting:
            setting = (
                libraries.setting_for("optimizer eps", op.site.stack) if op.optimizer else None
            )
            change = f"Raise the epsilon of {owner} from {number(old)}"
            code = f"{setting or 'eps'}={eps}"
        ladder.append(Edit(change, code, _replacing(bench.ops_like(op), {name: old}, _to(eps))))
    return ladder


def _to(text: str) -> Callable[[float], float]:
    return lambda _: float(text)


def _further_from_one(bench: Bench, op: Op, edges: dict[str, float]) -> Ladder:
    def edit(gap: str) -> Edit:
        bounds = [f"{n}={f'1 - {gap}' if v > 0 else f'-1 + {gap}'}" for n, v in edges.items()]
        apply = _replacing(bench.ops_like(op), edges, lambda v: math.copysign(1 - float(gap), v))
        return Edit(f"Move the clamp{on_line(op)} further from 1", ", ".join(bounds), apply)

    least = 1 - max(map(abs, edges.values()))
    gaps = margins(bench.half or dtype_of(op))
    return [] if library_of(op) else [edit(gap) for gap in gaps if float(gap) > 1.01 * least]


def _replacing(entries: set[int], old: dict[str, float], new: Callable[[float], float]) -> Change:
    def apply(call: Call) -> Results:
        for name, value in old.items() if call.entry in entries else ():
            if isinstance(call.named[name], float) and call.named[name] == value:
                call = call.given(name, new(value))
        return call.run()

    return apply


def of_masks(bench: Bench, ancestors: list[int]) -> Ladder:
    """Put a finite number in place of each -inf that was filled in before the culprit."""
    fills = [op for op in map(bench.values.op, ancestors) if _infinite_arguments(op)]
    foreign = [op for op in fills if library_of(op)]
    operands = bench.values.call(bench.subject.entry).operands if fills else {}
    meets_one = any(own.is_floating_point() and own.isinf().any() for own in operands.values())
    if not meets_one or not all(map(is_called_directly, foreign)):
        return []
    entries = set().union(*map(bench.ops_like, fills))
    finite = mask_value(bench.half or dtype_of(fills[0]))

    def apply(call: Call) -> Results:
        for name in _infinite_arguments(call.op) if call.entry in entries else ():
            call = call.given(name, float(finite))
        return call.run()

    if foreign:
        owner = fills[0].site.module or library_of(foreign[0])
        change = f"Give {owner} masks of numbers, with {finite} where they are True"
        return [Edit(change, f"mask.float() * {finite}", apply)]
    lines = sorted({frame.line for op in fills if (frame := own_frame(op.site))})
    where = f" on line{'s' * (len(lines) > 1)} {words.listing(lines)}" if lines else ""
    return [Edit(f"Mask with a finite number in place of -inf{where}", finite, apply)]


def _infinite_arguments(op: Op) -> list[str]:
    if not op.traits.fills or op.traits.base in _CLAMPS:
        return []
    return [name for name, v in op.named.items() if isinstance(v, float) and v == -math.inf]
