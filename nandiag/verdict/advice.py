"""Fit an origin's explanation to what its op alone can't show: whose code or memory it is."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import replace
from pathlib import PurePath

from nandiag import frames, words
from nandiag.diagnosis import Event, Fault, Frame, Suspect, code_of
from nandiag.verdict.evidence import Harmed

UNINITIALISED = "uninitialised_parameter"
# For the causes whose remedy edits the failing expression: what the op needs of its operands.
_NEEDS = {
    cause: need
    for causes, need in (
        ("zero_over_zero division_by_zero division_overflow", "it divides by no 0"),
        ("log_of_zero log_of_negative", "it takes the log of positive numbers only"),
        ("sqrt_of_negative fractional_power_of_negative", "it takes no root of a negative number"),
        ("sqrt_gradient_at_zero pow_gradient_at_zero", "it takes no root of 0"),
        ("steep_gradient_near_zero", "the values stay further from 0"),
        ("outside_domain function_at_pole inverse_trig_gradient_at_edge", "they stay in range"),
        ("exp_overflow", "the exponent stays small"),
        ("unselected_branch", "the discarded values are finite too"),
        ("empty_reduction", "it reduces at least one value"),
    )
    for cause in causes.split()
}
# Python operators, and the modes that an op passes through, run in these files of torch's.
_PLUMBING = ("_tensor.py", "overrides.py", "_device.py")


def for_uninitialised(fault: Fault, names: Mapping[str, str]) -> Fault:
    """Blame torch.empty for bad state that nothing wrote before training. `names` has roles."""

    def explained(event: Event | None) -> Event | None:
        if event is None or event.phase != "state" or (event.tensor or "") not in names:
            return event
        why = (
            f"{event.tensor} came from torch.empty, and nothing initialised it, so it held the "
            f"{words.kind(event.kind)} that happened to lie in that memory."
        )
        remedy = initialise(event.tensor, is_buffer=names[event.tensor or ""] == "buffer")
        return replace(event, cause=UNINITIALISED, why=why, remedy=remedy)

    return replace(fault, origin=explained(fault.origin), first_nan=explained(fault.first_nan))


def for_older_models(fault: Fault, models: Container[str]) -> Fault:
    """Explain a bad value in a model that was made before the `diagnose` block."""

    def explained(event: Event | None) -> Event | None:
        if event is None or event.cause != "nonfinite_state" or (event.model or "") not in models:
            return event
        why = (
            f"{event.tensor} already held {words.kind(event.kind)} when this block began. "
            "Earlier training, as in an earlier cell, may have ruined it."
        )
        remedy = "Build the model and its optimizer again, and train them inside the block."
        return replace(event, why=why, remedy=remedy)

    return replace(fault, origin=explained(fault.origin), first_nan=explained(fault.first_nan))


def initialise(name: str | None, is_buffer: bool) -> str:
    if is_buffer:
        return (
            f"Compute the buffer {name} again after to_empty or torch.empty. Loading a checkpoint "
            "does not fill a buffer that is not persistent."
        )
    return f"Initialise {name} where it is made, as with nn.init.normal_, or load it."


def fitted(event: Event) -> Event:
    """Reword the remedy for an op inside a library: the user can only edit what it is given."""
    need, inside = _NEEDS.get(event.cause), enclosing_library(event)
    if need is None or inside is None:
        return event
    remedy = (
        f"The op is inside {inside}, which is not your code. Change the values or the settings "
        f"that you give it, so that {need}."
    )
    if event.output and event.output.dtype == "float16":
        remedy += " If it takes an epsilon, that must be at least 1e-4 in float16."
    return replace(event, remedy=remedy)


def enclosing_library(event: Event) -> str | None:
    """The library's layer or function that holds the op, unless the user called the op itself."""
    frame = _library_frame(event)
    if frame is None or _is_about_the_call(event, frame):
        return None
    return event.module if frame.function == "forward" and event.module else frame.function


def _is_about_the_call(event: Event, innermost: Frame) -> bool:
    """Whether the op is the very function of torch's that the user called, or is kl_div's."""
    op = event.op or ""
    is_direct = all(frames.is_torch_file(f.file) for f in frames.called_by_user(event.stack))
    return "xlogy" in op or (is_direct and op.startswith(f"aten.{innermost.function}"))


def for_libraries(fault: Fault) -> Fault:
    origin, first_nan = fault.origin, fault.first_nan
    return replace(
        fault, origin=origin and fitted(origin), first_nan=first_nan and fitted(first_nan)
    )


def _library_frame(event: Event) -> Frame | None:
    inner = frames.called_by_user(event.stack)
    is_plumbing = (
        frames.is_torch_file(f.file) and PurePath(f.file).name in _PLUMBING for f in inner
    )
    return None if all(is_plumbing) else inner[-1]


def for_leaked_gradients(fault: Fault, harmed: Harmed | None) -> Fault:
    """Blame the line that put bad gradients into an optimizer's state before they were tested."""
    write, origin = harmed and harmed.written_at, fault.origin
    is_from_gradients = origin and origin.phase == "backward"
    has_leaked = is_from_gradients and fault.reached == "optimizer_state"
    if not (write and has_leaked):
        return fault
    suspect = Suspect(
        "state",
        "This line takes the gradients into the optimizer's state outside its step, so skipping "
        "the step does not get rid of them.",
        "Test the gradients first, and change the optimizer's state only if they are finite.",
        write.step,
        file=write.file,
        line=write.line,
        code=code_of(write),
    )
    return replace(fault, suspects=(suspect,))
