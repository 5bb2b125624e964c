"""Run torch's own op suite (OpInfo) under the tracer: `python -m sweeps.ops [--sample N]`.

Each op is run forward and backward, in float32 and float16, and checked in four ways:

    same    the tracer changes no result from finite to non-finite or back, and checks every op
    replay  its tape, saved and loaded, computes the same values
    blame   a non-finite value that it makes from finite inputs is blamed on its line and node
    memory  with all new memory filled with NaN, the tracer sees no origin that it did not before
"""

from __future__ import annotations

import io
import math
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from nandiag.compat.tensors import dense_parts, is_dense, unobserved
from nandiag.engine import faults
from nandiag.engine.block import Block
from nandiag.engine.policies import Owner
from nandiag.engine.session import Session
from nandiag.protocol import ScriptRequest
from nandiag.tape import format as tape_format
from nandiag.tape.interpreter import Interpreter
from nandiag.tape.investigate import undisturbed
from nandiag.tape.ops import Check, Tape
from nandiag.tensors import stats
from nandiag.trace import cutting
from sweeps import opinfo

DTYPES = (torch.float32, torch.float16)
SAMPLES = 4  # For each op and dtype. One of them is also run in place.
CHECKS = ("same", "replay", "blame forward", "blame backward", "memory")

_GARBAGE = "its result is uninitialised memory"
_VARIES = "with the gelsy driver, plain torch gives other values from call to call"
# By op and check; "" stands for every check.
EXCEPTIONS: dict[tuple[str, str], str] = {
    **{
        (name, ""): _GARBAGE
        for name in (
            *("empty", "empty_like", "empty_permuted", "empty_strided"),
            *("new_empty", "new_empty_strided", "resize_", "resize_as_"),
        )
    },
    ("nn.functional.pad.circular", "memory"): "torch copies the corners before it has written them",
    ("linalg.lstsq", "replay"): _VARIES,
    ("linalg.lstsq.grad_oriented", "replay"): _VARIES,
}

Poison = Callable[[Tensor], Tensor]
MILD: tuple[Poison, ...] = (
    torch.zeros_like,
    lambda t: -t.abs() - 1,
    torch.ones_like,
    lambda t: t.sign() * (torch.finfo(t.dtype).tiny / 64),
)
HUGE: tuple[Poison, ...] = (
    lambda t: torch.full_like(t, torch.finfo(t.dtype).max * 0.75),
    lambda t: t.sign() * (torch.finfo(t.dtype).max * 0.75),
)


class Failure(Exception):
    """nandiag gave a wrong answer."""


def _inexact(value: Any) -> list[Tensor]:
    return [t for t in tree_leaves(value) if isinstance(t, Tensor) and t.dtype in stats.INEXACT]


def _is_bad(value: Any) -> bool:
    with unobserved():
        return any(stats.kind_of(part) for t in _inexact(value) for part in dense_parts(t))


@dataclass(frozen=True)
class Example:
    name: str
    label: str
    op: Callable[..., Any]
    operands: tuple[list[Any], dict[str, Any]]
    backward: bool
    in_place: bool = False


class Trial:
    """One call of an op, on its own copy of the operands."""

    def __init__(self, example: Example, poison: Poison | None = None) -> None:
        def fresh(tensor: Tensor) -> Tensor:
            spoil = poison and tensor.is_floating_point() and is_dense(tensor)
            copy = poison(tensor.detach()) if poison and spoil else opinfo.copy_of(tensor)
            return copy.requires_grad_(tensor.requires_grad)

        self._example = example
        self.args, self.kwargs = tree_map_only(Tensor, fresh, example.operands)
        self.leaves = [t for t in _inexact([self.args, self.kwargs]) if t.requires_grad]
        torch.default_generator.manual_seed(0)

    def forward(self) -> Any:
        first = self.args[0].clone() if self._example.in_place else self.args[0]
        return self._example.op(first, *self.args[1:], **self.kwargs)

    def loss(self, outputs: Any) -> Tensor:
        """Summed in float64, so that it is non-finite only if an output is."""
        loss = torch.zeros((), dtype=torch.float64, requires_grad=True)
        for output in _inexact(outputs):
            dense = output if output.layout is torch.strided else output.to_dense()
            loss = loss + stats.real(dense).double().sum()
        return loss

    def results(self, backward: bool) -> list[Tensor]:
        outputs = [t for t in tree_leaves(self.forward()) if isinstance(t, Tensor)]
        if backward:
            self.loss(outputs).backward()
        return outputs + [leaf.grad for leaf in self.leaves if leaf.grad is not None]


OP_LINE = Trial.forward.__code__.co_firstlineno + 2


def _parts(tensors: list[Tensor]) -> list[Tensor]:
    return [part.detach() for tensor in tensors for part in dense_parts(tensor)]


def _trace(trial: Trial, backward: bool) -> tuple[list[Tensor], Session]:
    session = Session(ScriptRequest(), Owner(stop=lambda: None))  # Some samples are NaN by right.
    assert session.tracer
    with ExitStack() as undo:
        session.install(undo)
        session.monitor.steps.work_begins()
        session.tracer.op_buffer.freeze(undo)
        results = trial.results(backward)
        session.tracer.checker.flush()
    return results, session


def _traced(trial: Trial, backward: bool) -> tuple[list[Tensor], Tape]:
    """The results, and a tape that leads to them although they may be harmless."""
    results, session = _trace(trial, backward)
    job, tracer = session.job, session.tracer
    assert tracer
    if unchecked := [note for note in job.notes.notes if "could not be checked" in note]:
        raise Failure(unchecked[0])
    parts = _parts(results)
    check = Check("output", [("", tracer.storages.ref(t)) for t in parts], job.here("forward"))
    tracer.op_buffer.add_check(check)
    events = faults.events_of(job, tracer, Path.cwd(), 0)
    return parts, cutting.cut(
        tracer.op_buffer.segments, [check], events, cutting.Exports(), lambda _: None
    )


def _replayed(tape: Tape) -> list[Tensor]:
    file = io.BytesIO()
    torch.save(tape_format.dump(tape), file)
    file.seek(0)
    tape = tape_format.load(torch.load(file, weights_only=True))
    interpreter = Interpreter(tape)
    with undisturbed(tape, None):
        for index, entry in enumerate(tape.entries):
            if isinstance(entry, Check):
                return [interpreter.tensor(view) for view in entry.reads]
            interpreter.step(entry)
            interpreter.release(index)
    raise AssertionError("a loaded tape has a check")


def _compare(ours: list[Tensor], theirs: list[Tensor], *tests: Callable[[Tensor], Tensor]) -> None:
    if len(ours) != len(theirs):
        raise Failure(f"{len(ours)} results instead of {len(theirs)}")
    for index, (one, other) in enumerate(zip(ours, theirs)):
        if not all(torch.equal(test(stats.real(one)), test(stats.real(other))) for test in tests):
            raise Failure(f"result {index} differs")


class _Witness(TorchDispatchMode):
    """The truth about forward, found without nandiag: whether anything in it is non-finite."""

    any = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        self.any |= "empty" not in str(op) and _is_bad(result)
        return result


def _guilty_nodes(loss: Tensor) -> set[str]:
    """Runs backward. These nodes turned finite gradients into non-finite ones."""
    guilty: set[str] = set()
    todo, seen = [loss.grad_fn], {None}
    while todo:
        if (node := todo.pop()) not in seen:
            seen.add(node)
            todo += [following for following, _ in node.next_functions]

            def look(made: Any, given: Any, name: str = node.name()) -> None:
                if _is_bad(made) and not _is_bad(given):
                    guilty.add(name)

            node.register_hook(look)
    loss.backward()
    return guilty


def _faults(example: Example) -> Iterator[tuple[str, Poison, set[str]]]:
    """Inputs on which plain torch fails in each phase, with the nodes that may be blamed."""
    wanted = {"forward", "backward"} if example.backward else {"forward"}
    # Torch's own kernels loop for minutes, or crash, on huge coordinates.
    for poison in MILD if "grid_sample" in example.name else MILD + HUGE:
        trial = Trial(example, poison)
        if _is_bad([trial.args, trial.kwargs]):
            continue
        try:
            outputs = trial.forward()
            phase, nodes = "forward", set()
            if not _is_bad(outputs):
                if "backward" not in wanted:
                    continue
                phase, nodes = "backward", _guilty_nodes(trial.loss(outputs))
                if not _is_bad([leaf.grad for leaf in trial.leaves]):
                    continue
        except Exception:  # The op refuses such inputs.
            continue
        if phase in wanted:
            wanted.remove(phase)
            yield phase, poison, nodes
        if not wanted:
            return


def _blame(example: Example, phase: str, poison: Poison, nodes: set[str]) -> str:
    """Returns the cause that was given."""
    trial, block = Trial(example, poison), Block(ScriptRequest())
    with block:
        torch.zeros((), requires_grad=True).neg()  # Training has begun: this is no data loading.
        outputs = trial.forward()
        if phase == "forward":  # Not every op has a backward.
            outputs = tree_map_only(Tensor, Tensor.detach, outputs)
        trial.loss(outputs).backward()
    diagnosis = block.answer.diagnosis
    origin = diagnosis.fault and diagnosis.fault.origin
    if not origin or not diagnosis.fault:
        raise Failure(f"the verdict is {diagnosis.verdict}")
    found = f"{origin.phase} {origin.op} {origin.grad_fn} at line {origin.line}"
    if origin.phase == "forward" and phase == "backward":  # An overflow that the output hid.
        with _Witness() as witness:
            Trial(example, poison).forward()
        right = witness.any
    else:
        right = origin.phase == phase and (not nodes or origin.grad_fn in nodes)
    if not right or origin.line != OP_LINE or not origin.op:
        raise Failure(f"blamed {found}, not {phase} {sorted(nodes)}")
    if not diagnosis.fault.confirmed:
        raise Failure(f"{found} is not confirmed: {diagnosis.notes}")
    return origin.cause


@dataclass
class Tally:
    passed: Counter[str] = field(default_factory=Counter)
    excepted: list[tuple[str, str]] = field(default_factory=list)
    explained: Counter[str] = field(default_factory=Counter)
    failures: list[tuple[str, str]] = field(default_factory=list)
    ops: set[str] = field(default_factory=set)

    def attempt(self, check: str, example: Example, run: Callable[[], Any]) -> Any:
        try:
            result = run()
        except Exception as error:
            if {(example.name, check), (example.name, "")} & EXCEPTIONS.keys():
                self.excepted.append((check, example.name))
            else:
                self.failures.append((check, f"{example.label}: {error!r:.240}"))
            return None
        self.passed[check] += 1
        return result

    def table(self) -> str:
        failed = Counter(check for check, _ in self.failures)
        excepted = Counter(check for check, _ in self.excepted)
        rows = [("check", "passed", "excepted", "failed", "with a cause")] + [
            (c, self.passed[c], excepted[c], failed[c], self.explained.get(c, "")) for c in CHECKS
        ]
        lines = ["{:<16}{:>8}{:>10}{:>8}{:>14}".format(*row).rstrip() for row in rows]
        for check, name in dict.fromkeys(self.excepted):
            lines.append(
                f"{name}, {check}: {EXCEPTIONS.get((name, check)) or EXCEPTIONS[name, '']}"
            )
        return "\n".join([f"{len(self.ops)} ops, torch {torch.__version__}", *lines])


def _same(example: Example, plain: list[Tensor]) -> tuple[list[Tensor], Tape]:
    results, tape = _traced(Trial(example), example.backward)
    _compare(results, _parts(plain), Tensor.isnan, Tensor.isinf)
    return results, tape


def _replay(results: list[Tensor], tape: Tape) -> None:
    _compare(
        _replayed(tape),
        results,
        Tensor.isnan,
        lambda t: t.nan_to_num(0, math.inf, -math.inf) if t.is_floating_point() else t,
    )


def _memory(example: Example) -> None:
    """Memory that a kernel leaves unwritten must not pass for a NaN that it made."""

    def origins() -> set[str | None]:
        tracer = _trace(Trial(example), example.backward)[1].tracer
        assert tracer
        return {place.first.op for place in tracer.tracker.places.values()}

    usual = origins()
    torch.use_deterministic_algorithms(True, warn_only=True)  # This fills new memory with NaN.
    try:
        if new := origins() - usual:
            raise Failure(f"unwritten memory passed for an origin in {sorted(map(str, new))}")
    finally:
        torch.use_deterministic_algorithms(False)


def _examples(op: Any, dtype: torch.dtype, seed: int) -> Iterator[Example]:
    name = opinfo.name_of(op)
    backward = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    samples = opinfo.first_samples(op, dtype, seed, 40, requires_grad=backward)
    chosen = random.Random(f"{name}{seed}").sample(range(len(samples)), min(SAMPLES, len(samples)))
    for index in chosen:
        sample, label = samples[index], f"{name} {dtype} #{index}"
        operands = [sample.input, *sample.args], dict(sample.kwargs)
        yield Example(name, label, op.op, operands, backward)
        if op.inplace_variant and index == chosen[0]:
            yield Example(name, f"{label} in place", op.inplace_variant, operands, backward, True)


def _check(example: Example, tally: Tally) -> None:
    try:
        plain = Trial(example).results(example.backward)
    except Exception:  # Plain torch can't do this, or only its forward.
        if example.backward:
            _check(replace(example, backward=False), tally)
        return
    tally.ops.add(example.name)
    traced = tally.attempt("same", example, partial(_same, example, plain))
    if traced and traced[0]:
        tally.attempt("replay", example, partial(_replay, *traced))
    tally.attempt("memory", example, partial(_memory, example))
    for phase, poison, nodes in _faults(example):
        check = f"blame {phase}"
        cause = tally.attempt(check, example, partial(_blame, example, phase, poison, nodes))
        tally.explained[check] += cause not in (None, "unknown")


def _check_op(op: Any, seed: int, tally: Tally) -> None:
    for dtype in (dtype for dtype in DTYPES if op.supports_dtype(dtype, "cpu")):
        for example in _examples(op, dtype, seed):
            _check(example, tally)


def main() -> int:
    options, tally = opinfo.parse_options("sweeps.ops", __doc__), Tally()
    opinfo.for_each_op(options, lambda op: _check_op(op, options.seed, tally))
    for check, text in tally.failures:
        print(f"FAILED {check}: {text}")
    print(tally.table())
    return int(bool(tally.failures) or not tally.ops)


if __name__ == "__main__":
    sys.exit(main())
