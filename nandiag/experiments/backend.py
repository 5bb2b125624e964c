"""Run the same op with another kernel. If the step is finite then, the kernel is at fault."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from nandiag.diagnosis import Blame, Cure
from nandiag.experiments import kernel_script
from nandiag.experiments.bench import Bench
from nandiag.experiments.running import Call, Results
from nandiag.experiments.sites import on_line
from nandiag.tape import fallbacks
from nandiag.tape.interpreter import Unrunnable
from nandiag.tape.ops import Op

_ALL_BACKENDS = ("FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH")
# The ops that each library has kernels for, and the devices on which it runs.
_LIBRARIES = {
    "cudnn": ("cuda", ("convolution", "cudnn_")),
    "mkldnn": ("cpu", ("convolution",)),
}


@dataclass(frozen=True)
class Alternative:
    """Another kernel for the culprit, and how a script gets it."""

    name: str
    change: str
    code: str
    run: Callable[[Call], Results]


def experiment(bench: Bench) -> None:
    if bench.blame:
        return
    forward = bench.values.op(bench.forward)
    alike = bench.ops_like(forward)
    alike |= {entry for entry, op in bench.values.ops() if op.forward in alike}
    names = {forward.name, bench.culprit.name}
    for other in _alternatives(bench, forward):

        def change(call: Call, other: Alternative = other) -> Results:
            is_swapped = call.op.name in names or fallbacks.attention_backend(call.op)
            return other.run(call) if is_swapped and call.entry in alike else call.run()

        run = bench.attempt("backend", other.name, change)
        if run and bench.offer(Cure("backend", other.change, other.code), run):
            why = f"{bench.culprit.name} fails on operands for which {other.name} does not."
            bench.blame = Blame("kernel", why, kernel_script.write(bench))
            return


def _alternatives(bench: Bench, forward: Op) -> Iterator[Alternative]:
    """The other kernels, the fastest first."""
    device, is_alone = bench.device.type, bench.terms.is_alone
    if used := fallbacks.attention_backend(bench.culprit):
        for name in _ALL_BACKENDS if is_alone and device != "cpu" else ("MATH",):
            if name != used:
                yield _attention(name, forward)
    for library, (home, prefixes) in _LIBRARIES.items():
        has_kernel = device == home and bench.culprit.traits.base.lstrip("_").startswith(prefixes)
        if has_kernel and is_alone:
            yield _without(library)
    can_run_on_the_cpu = device != "cpu" and not bench.culprit.traits.random
    if can_run_on_the_cpu and not used:
        change = f"Run {forward.traits.base}{on_line(forward)} on the CPU, and move its result back"
        yield Alternative("the CPU's kernel", change, "x.cpu()", lambda call: call.on("cpu").run())


def _attention(name: str, forward: Op) -> Alternative:
    def run(call: Call) -> Results:
        if not fallbacks.attention_backend(call.op):
            return call.run()
        is_backward = call.op.traits.base.endswith("_backward")
        attend = fallbacks.attention_backward if is_backward else fallbacks.attention
        return _as_results(call, attend(call.named, getattr(SDPBackend, name)))

    return Alternative(
        f"SDPBackend.{name}",
        f"Run the attention{on_line(forward)} with SDPBackend.{name}",
        f"with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.{name}):",
        run,
    )


def _without(library: str) -> Alternative:
    def run(call: Call) -> Results:
        if equivalent := fallbacks.EQUIVALENTS.get(call.op.name.split(".")[1]):
            with _switched_off(library):
                return _as_results(call, equivalent.run(call.named))
        with _switched_off(library):
            return call.run()

    switch = f"torch.backends.{library}.enabled = False"
    return Alternative(f"torch without {library}", f"Switch {library} off", switch, run)


@contextmanager
def _switched_off(library: str) -> Iterator[None]:
    switches = getattr(torch.backends, library)
    before, switches.enabled = switches.enabled, False
    try:
        yield
    finally:
        switches.enabled = before


def _as_results(call: Call, value: Any) -> Results:
    if value is None:
        raise Unrunnable(f"{call.op.name} has no such kernel")
    return [*call.op.traits.written(call.args, call.kwargs), *call.op.new_among(value)]
