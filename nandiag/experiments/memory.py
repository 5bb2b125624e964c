"""Fill new memory with zeros, then with NaN. If that decides, an op leaves some of it unwritten."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from nandiag.compat.filling import new_memory
from nandiag.diagnosis import Blame, Cure
from nandiag.experiments.bench import Bench
from nandiag.experiments.running import Call, Results
from nandiag.experiments.sites import on_line
from nandiag.tape.ops import Op
from nandiag.tensors.stats import REAL

# Any other cause was computed from the op's operands, so memory has no part in it.
_OPEN_CAUSES = ("unknown", "insufficient_precision", "uninitialised_memory")
# To have the allocator hand an op memory that holds no NaN. It keeps more small blocks than large.
_TRIES, _TRIES_IF_SMALL, _SMALL = 4, 64, 1 << 14


def experiment(bench: Bench) -> None:
    culprit = bench.culprit
    is_open = bench.blame is not None or bench.subject.origin.cause in _OPEN_CAUSES
    can_test = _may_skip_elements(culprit) and bench.terms.is_alone
    is_worth_a_test = is_open and can_test
    if not (culprit.traits.blank or is_worth_a_test):
        return
    alike = {entry for entry, op in bench.values.ops() if op.name == culprit.name}
    if culprit.traits.blank:
        alike = bench.ops_like(culprit)

    def with_zeros(call: Call) -> Results:
        return _on_zeros(call) if call.entry in alike else call.run()

    def with_nan(call: Call) -> Results:
        return _on_nan(call) if call.entry in alike else call.run()

    # Autograd's own backward ops get no filled memory, so only the tape's checks count here.
    zeros = bench.run(with_zeros)
    if zeros is None:
        return
    bench.record("memory", "new memory filled with zeros", zeros.passed_checks)
    nan = bench.run(with_nan) if zeros.passed_checks else None
    if nan is None:
        return
    bench.record("memory", "new memory filled with NaN", nan.passed_checks)
    if nan.passed_checks:
        return
    bench.blame = Blame(
        "memory",
        f"{culprit.name} leaves some of its result as it found the memory. The step is finite if "
        "new memory holds zeros, and not if it holds NaN.",
    )
    if culprit.traits.blank and zeros.is_finite:
        maker = "zeros_like" if culprit.reads else "zeros"
        change = f"Write every element of the tensor made{on_line(culprit)}, or start from zeros"
        bench.cure = bench.tested(Cure("memory", change, f"torch.{maker}(...)"), zeros)


def _may_skip_elements(op: Op) -> bool:
    """Whether it makes new memory, and is more than a formula for each element."""
    return not (op.traits.pointwise or op.traits.moves or op.traits.carries or op.written)


def _on_nan(call: Call) -> Results:
    if call.op.traits.blank:
        return _filled(call, math.nan)
    with new_memory(holds_nan=True):
        return call.run()


def _on_zeros(call: Call) -> Results:
    """The op's results, with 0 in the elements that are NaN only if new memory is.

    Torch can't be told to fill memory with zeros. So the op also runs on whatever the allocator
    has, after some zeros were given back to it.
    """
    if call.op.traits.blank:
        return _filled(call, 0)
    results, spent = _on_nan(call), []
    is_small = sum(view.numel for view in call.op.outputs) <= _SMALL
    for _ in range(_TRIES_IF_SMALL if is_small else _TRIES):
        floats = [own for own in results if own is not None and own.dtype in REAL]
        if not any(own.isnan().any() for own in floats):
            break
        _give_zeros_to_the_allocator(floats)
        with new_memory(holds_nan=False):
            others = call.run()
        spent.append((results, others))  # Or the next try would get their memory.
        results = [_zeroed(own, other) for own, other in zip(results, others)]
    return results


def _give_zeros_to_the_allocator(like: list[Tensor]) -> None:
    blocks = [torch.zeros_like(tensor) for tensor in like * 2]
    blocks.clear()


def _zeroed(own: Tensor | None, other: Tensor | None) -> Tensor | None:
    if own is None or other is None or own.dtype not in REAL:
        return own
    return own.masked_fill(own.isnan() & other.isfinite(), 0)


def _filled(call: Call, number: float) -> Results:
    return [
        own if own is None or own.dtype not in REAL else own.fill_(number) for own in call.run()
    ]
