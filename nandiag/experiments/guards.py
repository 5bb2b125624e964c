"""The guards that a line can be given, by its op. A new one is a function here."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from nandiag import libraries
from nandiag.causes.phrases import is_narrow
from nandiag.experiments.bench import Bench
from nandiag.experiments.edits import Edit, Ladder, dtype_of, epsilons, margins
from nandiag.experiments.running import Call, Results
from nandiag.experiments.sites import is_called_directly, library_of, on_line
from nandiag.tape.ops import Op
from nandiag.tape.refs import TensorRef
from nandiag.tensors import stats

_MEAN = 1  # ATen's code for reduction="mean".


@dataclass(frozen=True)
class Target:
    """The op to guard."""

    bench: Bench
    entry: int
    op: Op

    @property
    def name(self) -> str:
        return self.op.traits.base.removeprefix("special_")

    @property
    def dtype(self) -> torch.dtype:
        return dtype_of(self.op)

    @property
    def where(self) -> str:
        return on_line(self.op)

    def view(self, name: str) -> object:
        return self.op.named.get(name)

    def operand(self, name: str) -> Tensor | None:
        """A real operand's values, if the user's own line gives it."""
        view = self.view(name)
        if not isinstance(view, TensorRef) or view.dtype.is_complex or library_of(self.op):
            return None
        return self.bench.values.call(self.entry).operands[view]

    def guarding(
        self, name: str, change: str, code: str, guard: Callable[[Tensor], Tensor], reach: float
    ) -> Edit:
        """The edit that passes an operand through `guard`, also for the op's backward pass.

        It hides the fault if it moves a value further than `reach` and rounding explain.
        """
        entries, guarded, moved = self.bench.ops_like(self.op), {}, [0.0]

        def apply(call: Call) -> Results:
            if call.entry in entries:
                guarded[call.entry] = Target(self.bench, call.entry, call.op).view(name)
                before = call.named[name]
                if not isinstance(before, Tensor):
                    return call.run()
                after = guard(before)
                moved.append(stats.peak_of((after.detach() - before.detach().float()).nan_to_num()))
                return call.given(name, after).run()
            if call.op.forward in guarded:
                saved = guarded[call.op.forward]
                call = call.reading(lambda view, own: guard(own) if view == saved else own)
            return call.run()

        rounding = min(100 * torch.finfo(self.dtype).eps, 0.02)
        return Edit(change, code, apply, lambda: max(moved) > reach + rounding)

    def replacing(self, change: str, code: str, run: Callable[[Call], Results]) -> Edit:
        """The edit that runs the op and those of its backward pass through `run`."""
        entries = self.bench.ops_like(self.op)

        def apply(call: Call) -> Results:
            return (
                run(call) if not entries.isdisjoint((call.entry, call.op.forward)) else call.run()
            )

        return Edit(change, code, apply)


Guard = Callable[[Target], Ladder]
_GUARDS: dict[str, list[Guard]] = {}


def of_op(bench: Bench, entry: int) -> Iterator[Ladder]:
    target = Target(bench, entry, bench.values.op(entry))
    return filter(None, (guard(target) for guard in _GUARDS.get(target.name, ())))


def _guard(*ops: str) -> Callable[[Guard], Guard]:
    def register(guard: Guard) -> Guard:
        for op in ops:
            _GUARDS.setdefault(op, []).append(guard)
        return guard

    return register


def _clamped(target: Target, name: str, role: str, low: str | None, high: str | None) -> Edit:
    """The edit that clamps an operand. Each bound is a number, or an edge and a gap from it."""
    texts = {key: text for key, text in (("min", low), ("max", high)) if text}
    terms = {key: text.replace("- ", "-").replace("+ ", "").split() for key, text in texts.items()}
    bounds = {key: sum(map(float, own)) for key, own in terms.items()}
    gap = min(abs(float(own[-1])) for own in terms.values())
    return target.guarding(
        name,
        f"Clamp {role}{target.where}",
        f"x.clamp({', '.join(f'{key}={text}' for key, text in texts.items())})",
        lambda x: x.clamp(bounds.get("min"), bounds.get("max")),
        gap if gap < 1 else 0,
    )


@_guard("sqrt")
def epsilon_under_the_root(target: Target) -> Ladder:
    values = target.operand("self")
    if values is None or (values < 0).any():
        return []

    def edit(eps: str) -> Edit:
        change, code = f"Add an epsilon under the root{target.where}", f"(x + {eps}).sqrt()"
        return target.guarding("self", change, code, lambda x: x + float(eps), float(eps))

    return list(map(edit, epsilons(target.dtype)))


@_guard("sqrt", "rsqrt", "pow", "log", "log2", "log10", "xlogy", "lgamma", "digamma")
def above_zero(target: Target) -> Ladder:
    name = "other" if target.name == "xlogy" else "self"
    values, exponent = target.operand(name), target.view("exponent")
    is_whole_power = isinstance(exponent, int | float) and exponent > 0 and exponent % 1 == 0
    if values is None or is_whole_power or not (values < 1e-2).any():
        return []
    if target.name == "sqrt" and not (values < 0).any():
        return []
    role = "the base of the power" if target.name == "pow" else f"the input of {target.name}"
    return [_clamped(target, name, role, eps, None) for eps in epsilons(target.dtype)]


@_guard("acos", "asin", "atanh", "erfinv", "logit", "ndtri", "log1p", "acosh")
def inside_the_domain(target: Target) -> Ladder:
    if target.operand("self") is None:
        return []
    lows = {"logit": "{}", "ndtri": "{}", "acosh": "1 + {}"}
    low = lows.get(target.name, "-1 + {}")
    high = "" if target.name in ("log1p", "acosh") else "1 - {}"
    return [
        _clamped(target, "self", f"the input of {target.name}", low.format(gap), high.format(gap))
        for gap in margins(target.dtype)
    ]


@_guard("div", "reciprocal")
def no_zero_divisor(target: Target) -> Ladder:
    """Divide by 1 in place of 0. An epsilon would give that element a huge gradient."""
    name = "other" if target.name == "div" else "self"
    values = target.operand(name)
    if values is None or values.all():
        return []
    change = f"Divide by 1 where the denominator{target.where} is 0"
    makes_zero = target.bench.subject.origin.kind == "nan" and target.name == "div"
    if makes_zero:
        change += ", if 0 is the right result there (for sin(x) / x it is not)"
    code, reach = "d.masked_fill(d == 0, 1)", 1.0 if makes_zero else 0.0
    return [target.guarding(name, change, code, lambda d: d.masked_fill(d == 0, 1), reach)]


@_guard("div", "reciprocal")
def no_tiny_divisor(target: Target) -> Ladder:
    name = "other" if target.name == "div" else "self"
    values = target.operand(name)
    if values is None or not values.is_floating_point() or (values < 0).any():
        return []
    return [_clamped(target, name, "the denominator", eps, None) for eps in epsilons(target.dtype)]


@_guard("exp", "expm1")
def small_exponent(target: Target) -> Ladder:
    values, most = target.operand("self"), math.log(torch.finfo(target.dtype).max)
    shares = (0.9, 0.45) if is_narrow(target.dtype) else (0.45, 0.225, 0.12)
    bounds = [int(share * most) for share in shares]
    if values is None or not (values > bounds[0]).any():
        return []
    return [_clamped(target, "self", f"the input of {target.name}", None, str(b)) for b in bounds]


@_guard("linalg_vector_norm", "norm", "hypot", "atan2")
def off_the_origin(target: Target) -> Ladder:
    if target.bench.culprit.site.phase != "backward" or target.operand("self") is None:
        return []

    def edit(eps: str) -> Edit:
        change = f"Move the first input of {target.name}{target.where} off 0"
        return target.guarding("self", change, f"x + {eps}", lambda x: x + float(eps), float(eps))

    return list(map(edit, epsilons(target.dtype)))


@_guard("std", "var", "std_mean", "var_mean")
def no_correction(target: Target) -> Ladder:
    if target.bench.subject.origin.cause != "variance_of_one_element" or library_of(target.op):
        return []

    def run(call: Call) -> Results:
        return (call.given("correction", 0) if "correction" in call.named else call).run()

    change = f"Have {target.name}{target.where} divide by n, which gives 0 for one element"
    return [target.replacing(change, "correction=0", run)]


@_guard("_ctc_loss")
def zero_infinity(target: Target) -> Ladder:
    def run(call: Call) -> Results:
        if "zero_infinity" not in call.named:
            return call.run()
        first, *rest = call.given("zero_infinity", True).run()
        is_loss = call.op.name == target.op.name
        return [first.nan_to_num(math.nan, 0) if is_loss and first is not None else first, *rest]

    setting = libraries.setting_for("zero_infinity", target.op.site.stack) or "zero_infinity"
    change = "Have the CTC loss leave out samples that are too short for their targets"
    return [target.replacing(change, f"{setting}=True", run)]


@_guard("nll_loss_forward", "nll_loss2d_forward")
def count_at_least_one_label(target: Target) -> Ladder:
    is_plain_mean = target.view("reduction") == _MEAN and target.view("weight") is None
    if not (is_plain_mean and is_called_directly(target.op)):
        return []

    def run(call: Call) -> Results:
        if call.op.name != target.op.name:
            return call.run()
        total, count = call.given("reduction", _MEAN + 1).run()
        labels = (call.named["target"] != call.named["ignore_index"]).sum()
        return [None if total is None else total / labels.clamp(min=1), count]

    ignored = target.view("ignore_index")
    change = f'Give the loss{target.where} reduction="sum", and divide it by at least 1'
    return [target.replacing(change, f"loss / (labels != {ignored}).sum().clamp(min=1)", run)]


@_guard("mean")
def mean_of_nothing_is_zero(target: Target) -> Ladder:
    values = target.operand("self")
    if values is None or values.numel():
        return []

    def run(call: Call) -> Results:
        is_empty = call.op.name == target.op.name and not call.named["self"].numel()
        return [own if own is None or not is_empty else own.nan_to_num(0) for own in call.run()]

    dims = target.view("dim")
    given = "" if not isinstance(dims, list) else str(dims[0] if len(dims) == 1 else dims)
    given += ", keepdim=True" * bool(target.view("keepdim"))
    change = f"Skip the mean{target.where} when nothing is selected, or let it be 0"
    return [target.replacing(change, f"x.mean({given}) if x.numel() else x.sum({given})", run)]


@_guard("_to_copy")
def saturating_float8(target: Target) -> Ladder:
    dtype = target.op.outputs[0].dtype
    is_to_float8 = dtype in stats.INEXACT and dtype.itemsize == 1
    if not is_to_float8 or target.operand("self") is None:
        return []
    most = torch.finfo(dtype).max
    change, code = f"Clamp before the cast{target.where}", f"x.clamp({-most:g}, {most:g})"
    return [target.guarding("self", change, code, lambda x: x.clamp(-most, most), 0)]
