"""Call each op of torch's own suite beside a training step: `python -m sweeps.side_ops`.

Metrics and logging run ops that have no part in the loss. None of them may switch off a check of
`watch`. Each op is called in each of its dtypes and variants, between the forward pass and the
update, once before the backward pass and once after it. Each op gets two runs:

    healthy  one step for each dtype and variant; the verdict must be clean
    planted  a step with all of them and a NaN gradient; it must be stopped before its update

Both fail on any error that nandiag swallows: the healthy run's report may have no note, and the
log that `--debug` shows may have no exception.
"""

from __future__ import annotations

import logging
import random
import sys
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

import nandiag
from nandiag.diagnosis import Diagnosis
from nandiag.engine.block import Block
from nandiag.protocol import ScriptRequest
from sweeps import opinfo

SAMPLES = 8  # Of each op and dtype. The seed chooses one of them.
FUNCTION, METHOD = "function", "method"
OUTSIDE, INSIDE = "in place, made outside", "in place, made inside"
OUT, DATA = "out=", "assigned to .data"
PACKAGE = Path(nandiag.__file__).parent


@dataclass(frozen=True)
class Call:
    """One variant of an op, with a sample in one dtype."""

    op_name: str
    dtype: torch.dtype
    variant: str
    function: Callable[..., Any]
    sample: Any

    def __str__(self) -> str:
        return f"{self.op_name} {self.dtype} ({self.variant})"

    def prepare(self) -> Callable[[], Any]:
        """Copy the operands now, and return what makes the call on these copies."""
        first, args, kwargs = self._operands()
        if self.variant == INSIDE:
            return lambda: self.function(first.clone(), *args, **kwargs)
        call = partial(self.function, first, *args, **kwargs)
        if self.variant == OUT:
            return partial(call, out=self._result())
        if self.variant == DATA:
            holder = self._result()
            return lambda: setattr(holder, "data", call())
        return call

    def _operands(self) -> Any:
        operands = self.sample.input, self.sample.args, dict(self.sample.kwargs)
        return tree_map_only(Tensor, opinfo.copy_of, operands)

    def _result(self) -> Any:
        first, args, kwargs = self._operands()
        return self.function(first, *args, **kwargs)

    def runs_in_plain_torch(self) -> bool:
        try:
            self.prepare()()
        except Exception:  # As when an integer tensor can't hold the result.
            return False
        return True


def _is_empty(sample: Any) -> bool:
    return any(isinstance(t, Tensor) and not t.numel() for t in tree_leaves(sample.input))


def _calls(op: Any, seed: int) -> Iterator[Call]:
    """Each dtype and variant for which plain torch accepts one of the samples."""
    name = opinfo.name_of(op)
    variants = {
        FUNCTION: op.op,
        METHOD: op.method_variant,
        OUTSIDE: op.inplace_variant,
        INSIDE: op.inplace_variant,
        OUT: op.op if op.supports_out else None,
        DATA: op.op,
    }
    for dtype in sorted(op.supported_dtypes("cpu"), key=str):
        samples = opinfo.first_samples(op, dtype, seed, SAMPLES, set_seed=False)  # Much quicker.
        random.Random(f"{name}{dtype}{seed}").shuffle(samples)
        samples.sort(key=_is_empty)  # A write to an empty tensor leaves nothing to check.
        for variant, function in variants.items():
            for sample in samples if function else ():
                call = Call(name, dtype, variant, function, sample)
                if call.runs_in_plain_torch():
                    yield call
                    break


class Failures(logging.Handler):
    """Collects what went wrong, by error. As a log handler, it sees each swallowed one."""

    def __init__(self) -> None:
        super().__init__()
        self.by_error: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self.running = ""  # What to name as the example of a failure.

    def add(self, error: str) -> None:
        self.by_error[error][self.running] = None

    def add_exception(self, what: str, error: BaseException) -> None:
        place = "outside nandiag"
        for frame in traceback.extract_tb(error.__traceback__):
            if (path := Path(frame.filename)).is_relative_to(PACKAGE):
                place = f"{path.relative_to(PACKAGE.parent)}:{frame.lineno} in {frame.name}"
        first_line = str(error).partition("\n")[0]
        self.add(f"{what}: {type(error).__name__}: {first_line:.160} [{place}]")

    def emit(self, record: logging.LogRecord) -> None:
        # To explain a NaN, nandiag tries its op in float64, which a kernel may refuse.
        is_trial = record.name == "nandiag.causes.rerun"
        if record.exc_info and record.exc_info[1] and not is_trial:
            self.add_exception(record.getMessage(), record.exc_info[1])


class Training:
    """A tiny loop under `watch`, which makes the given calls in each of its steps."""

    def __init__(self, failures: Failures, name: str) -> None:
        torch.default_generator.manual_seed(0)
        self.model, self._batch = nn.Linear(3, 2), torch.randn(4, 3)
        self._optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        self._failures, self._name = failures, name

    def run(self, steps: Sequence[Sequence[Call]], plant: bool) -> Diagnosis:
        """With `plant`, the last step has a finite loss and a NaN gradient."""
        early = [[call.prepare() for call in calls] for calls in steps]
        late = [[call.prepare() for call in calls] for calls in steps]
        block = Block(ScriptRequest("watch"))
        with block:
            for index, calls in enumerate(steps):
                self._failures.running = str(calls[0]) if len(calls) == 1 else self._name
                self._step(early[index], late[index], plant and index == len(steps) - 1)
        self._failures.running = self._name
        return block.answer.diagnosis

    def _step(self, early: list[Callable[[], Any]], late: list[Callable[[], Any]], plant: bool):
        self._optimizer.zero_grad()
        output = self.model(self._batch)
        self._make(early)
        loss = output.square().mean()
        if plant:
            loss = loss + (output * 0).square().sum().sqrt()
        loss.backward()
        self._make(late)
        self._optimizer.step()

    def _make(self, calls: list[Callable[[], Any]]) -> None:
        for call in calls:
            try:
                call()
            except Exception as error:
                self._failures.add_exception("a call raised, but not in plain torch", error)


def _check_healthy(calls: list[Call], failures: Failures) -> None:
    steps = [[call] for call in calls]
    diagnosis = Training(failures, f"{calls[0].op_name}, healthy").run(steps, plant=False)
    if diagnosis.verdict != "clean":
        failures.add(f"a healthy run is {diagnosis.verdict}")
    for note in diagnosis.notes:
        failures.add(f"a healthy run has a note: {note:.160}")


def _check_planted(calls: list[Call], failures: Failures) -> None:
    training = Training(failures, f"{calls[0].op_name}, planted")
    diagnosis = training.run([[], calls], plant=True)
    origin = diagnosis.fault and diagnosis.fault.origin
    if not all(weight.isfinite().all() for weight in training.model.parameters()):
        failures.add("the NaN gradient reached the weights")
    elif diagnosis.verdict != "nonfinite":
        failures.add(f"a run with a NaN gradient is {diagnosis.verdict}")
    elif not origin or (origin.step, origin.grad_fn) != (1, "SqrtBackward0"):
        failures.add("the NaN gradient was caught, but its origin was not named")


def main() -> int:
    options = opinfo.parse_options("sweeps.side_ops", __doc__)
    failures, ops, variants = Failures(), set(), Counter[str]()
    log = logging.getLogger("nandiag")
    log.setLevel(logging.DEBUG)
    log.addHandler(failures)
    log.propagate = False

    def check(op: Any) -> None:
        if calls := list(_calls(op, options.seed)):
            ops.add(opinfo.name_of(op))
            variants.update(call.variant for call in calls)
            _check_healthy(calls, failures)
            _check_planted(calls, failures)

    opinfo.for_each_op(options, check)
    for error, examples in sorted(failures.by_error.items()):
        print(f"FAILED {len(examples)} times, first {next(iter(examples))}: {error}")
    print(f"torch {torch.__version__}")
    counts = {"ops": len(ops), "calls": variants.total(), **variants}
    for name, count in (counts | {"distinct failures": len(failures.by_error)}).items():
        print(f"{name:<24}{count:>8}")
    return int(bool(failures.by_error) or not ops)


if __name__ == "__main__":
    sys.exit(main())
