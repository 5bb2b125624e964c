"""Check that the second run of a step takes the path of the first."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from nandiag.checks.harm_checker import Harm
from nandiag.compat import compiling, names, ranks
from nandiag.compat.tensors import is_dense, unobserved
from nandiag.rerun.call_log import CallLog
from nandiag.rerun.logged_call import LoggedCall, Output
from nandiag.tensors import graph, stats
from nandiag.tensors.containers import tensors_in
from nandiag.tensors.counting import pieces

# The autograd nodes that are counted. Under a dispatch mode, torch makes others of views and sums.
_COUNTED = tuple(
    f"{name}Backward"
    for name in """Acos Acosh Asin Atanh Div Erfinv Exp LinalgVectorNorm Log Log10 Log1P Log2 Logit
        LogSoftmax Pow Reciprocal Rsqrt Softmax Sqrt Std Tan Var Xlogy""".split()  # noqa: SIM905
)
# Without gradients these take a fused path, which they leave as soon as there is a hook.
_FUSED = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
_TOLERANCE = 0.02  # Kernels need not add up in the same order twice.


class Fingerprint(NamedTuple):
    shape: tuple[int, ...]
    version: int  # How often it had been written in place.
    nonfinite: int
    total: float  # Of the finite values' magnitudes.

    @staticmethod
    def of(tensor: Tensor) -> Fingerprint | None:
        with unobserved():
            if not is_dense(tensor) or tensor.dtype not in stats.REAL:
                return None
            nonfinite, total = 0, 0.0
            for piece in (piece.to("cpu").double() for piece in pieces(tensor)):
                nonfinite += int((~piece.isfinite()).sum())
                total += float(piece.nan_to_num(0, 0, 0).abs().sum())
            return Fingerprint(tuple(tensor.shape), names.version(tensor), nonfinite, total)

    def differs_from(self, other: Fingerprint | None) -> bool:
        if other is None or self.version != other.version:  # The script has written it since.
            return False
        pairs = (self.nonfinite, other.nonfinite), (self.total, other.total)
        is_close = all(math.isclose(*pair, rel_tol=_TOLERANCE, abs_tol=1e-6) for pair in pairs)
        return self.shape != other.shape or not is_close


class Comparison:
    """Holds what is left of the first run, and notes the first way in which the second differs."""

    def __init__(self, call_log: CallLog, seen: Harm | None, same_weights: bool) -> None:
        """Make it before anything is put back. `seen` is the harm that the first run showed."""
        self._seen = seen
        self._difference: str | None = None
        models = (m for call in call_log.calls for m in (call.function, *call.called))
        self._is_compiled = any(call.compiled for call in call_log.calls) or any(
            compiling.is_compiled(model) for model in models if isinstance(model, nn.Module)
        )
        # What other ranks added to a value is missing from the second run.
        self._same_values = same_weights and not (self._is_compiled or ranks.are_several())
        self._outputs: dict[tuple[int, int], Fingerprint | None] = {}  # By the call's id.
        self._harmed: dict[str, Fingerprint | None] = {}
        if self._same_values:
            self._outputs = self._fingerprints(call_log)
            outputs = seen.bad_tensors if seen and seen.reached == "output" else []
            self._harmed = {
                bad.name: Fingerprint.of(bad.tensor) for bad in outputs if bad.tensor.dim()
            }
        self._backward = call_log.latest_backward if not self._is_compiled else None
        self._running: tuple[LoggedCall, list[nn.Module]] | None = None

    @staticmethod
    def _fingerprints(call_log: CallLog) -> dict[tuple[int, int], Fingerprint | None]:
        def is_models(output: Output) -> bool:
            return bool(call_log.calls[output.call].tables)

        return {
            (id(call_log.calls[output.call]), output.position): Fingerprint.of(tensor)
            for output, tensor in call_log.living_outputs()
            if is_models(output)
        }

    def call_begins(self, call: LoggedCall, args: Any, called: list[nn.Module]) -> None:
        """`called` is going to get the modules that run inside it."""
        self._running = call, called
        if self._backward and self._backward[0] is call:
            roots = [tensor.grad_fn for tensor in tensors_in(args[:1])]
            if _graph_of(self._backward[1]) != _graph_of(roots):
                self._note("its loss was computed by other ops or from other weights")

    def call_ended(self, call: LoggedCall, value: Any) -> None:
        self._compare_layers(has_ended=True)
        self._running = None
        if not call.tables or self._is_fused(call):
            return
        for position, tensor in enumerate(tensors_in(value, any_object=True)):
            first = self._outputs.get((id(call), position))
            if first and first.differs_from(Fingerprint.of(tensor)):
                self._note(f"{type(call.function).__name__} returned other values")

    def difference(self, found: Harm) -> str | None:
        """`found` is the harm that the second run has shown, perhaps in the middle of a call."""
        self._compare_layers(has_ended=found.reached == "output")
        if self._seen and found.reached == self._seen.reached:
            self._compare_harm(found, self._seen)
        return self._difference

    def _note(self, difference: str) -> None:
        self._difference = self._difference or difference

    def _is_fused(self, call: LoggedCall) -> bool:
        has_gradients = call.modes[0]
        return not has_gradients and any(
            isinstance(m, _FUSED) for m in (call.function, *call.called)
        )

    def _compare_layers(self, has_ended: bool) -> None:
        if self._running is None or not self._running[0].tables or self._is_compiled:
            return
        call, called = self._running
        first, second = _layers(call, call.called), _layers(call, called)
        if self._is_fused(call):  # The first run showed only some of them.
            rest = iter(second)
            is_same = not has_ended or all(layer in rest for layer in first)
        else:
            is_same = second == (first if has_ended else first[: len(second)])
        if not is_same:
            self._note(f"{type(call.function).__name__} called other layers")

    def _compare_harm(self, found: Harm, seen: Harm) -> None:
        is_value = found.reached in ("loss", "output")
        if is_value and found.site.moment.passes != seen.site.moment.passes:
            self._note("it went wrong in another forward pass")
        for bad in (
            found.bad_tensors if not (self._running and self._is_fused(self._running[0])) else ()
        ):
            first = self._harmed.get(bad.name)
            if first and first.differs_from(Fingerprint.of(bad.tensor)):
                self._note(f"its {bad.name} had other values")


def _layers(call: LoggedCall, called: Iterable[nn.Module]) -> list[object]:
    """A module that is made on the spot is a new one each time, so it goes by its class."""
    own = set(map(id, call.tables))
    inner = (module for module in called if module is not call.function)
    return [id(module) if id(vars(module)) in own else type(module) for module in inner]


def _graph_of(roots: Sequence[Any]) -> tuple[Counter[str], set[int]]:
    """How often the ops that can fail occur in it, and which weights do."""
    nodes = [node for node, _ in graph.below(roots)]
    weights = (node.variable for node in nodes if hasattr(node, "variable"))
    return (
        Counter(name for node in nodes if (name := node.name()).startswith(_COUNTED)),
        {id(weight) for weight in weights if isinstance(weight, nn.Parameter)},
    )
