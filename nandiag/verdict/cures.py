"""Put what the experiments have shown into a fault, and take out the advice that they refuted."""

from __future__ import annotations

from dataclasses import replace

from nandiag import words
from nandiag.diagnosis import Blame, Diagnosis, Event, Experiment, Fault, with_notes
from nandiag.verdict.evidence import Evidence, SecondRun, Tried

UNWRITTEN = "uninitialised_memory"
# The causes whose remedy is no more than the change that one kind of experiment makes.
_ADVISED = {
    "value": """sqrt_gradient_at_zero pow_gradient_at_zero inverse_trig_gradient_at_edge
        norm_gradient_at_zero function_at_pole zero_over_zero xlogy_gradient_at_zero
        optimizer_epsilon_underflow normalisation_zero_variance""",
    "dtype": """insufficient_precision cast_overflow arithmetic_overflow matmul_overflow
        reduction_overflow loss_overflow normalisation_overflow overflow""",
}
# The kinds of suspect that go against a blame.
_OVERRULED_BY = {
    "maths": ("precision", "state", "mode"),
    "precision": ("data", "learning_rate", "state", "mode"),
}
_RUN_AGAIN = (
    "Run the job again. If a fault comes back at another step, try another device or machine; if "
    "at this one, look for code that writes this tensor's memory without torch."
)
_LACKED = {
    "time": "The experiments ran out of time. `nandiag replay` makes them all.",
    "memory": "The experiments were cut short, since memory was short.",
}


def add_experiments(diagnosis: Diagnosis, evidence: Evidence) -> Diagnosis:
    """The pass of a live run."""
    fault, second = diagnosis.fault, evidence.second_run
    assert fault
    tried = evidence.traced.tried if evidence.traced else None
    if tried is None and second:
        tried = _of_second_run(fault, second, diagnosis.device)
    return with_tried(diagnosis, tried)


def with_tried(diagnosis: Diagnosis, tried: Tried | None) -> Diagnosis:
    """Add what was tried. A cure counts only if it ran on the very step that failed."""
    fault = diagnosis.fault
    if fault is None or tried is None:
        return diagnosis
    needs_no_proof = tried.blame and tried.blame.kind in ("unrepeatable", "memory", "compiler")
    if not (fault.confirmed or needs_no_proof):
        return diagnosis
    fault = replace(fault, experiments=tried.experiments, cure=tried.cure, blame=tried.blame)
    if fault.origin:
        origin = _corrected(fault.origin, tried)
        is_same = fault.first_nan == fault.origin or (tried.writer and origin.op != fault.origin.op)
        first_nan = origin if is_same and origin.kind == "nan" else fault.first_nan
        fault = replace(fault, origin=origin, first_nan=first_nan)
    notes = [_LACKED[tried.lacked]] if tried.lacked else []
    return with_notes(replace(diagnosis, fault=_without_false_blame(fault)), *notes)


def _corrected(origin: Event, tried: Tried) -> Event:
    """The origin, without an explanation or a remedy that an experiment has disproved."""
    blame = tried.blame.kind if tried.blame else None
    if blame == "unrepeatable" and tried.writer:
        why = (
            f"Its result was finite as it ended. By line {origin.line}, that memory or a copy of "
            f"it held {words.kind(origin.kind)}, which no op had computed."
        )
        origin = replace(tried.writer, kind=origin.kind, why=why)
    if blame == "unrepeatable" and origin.op:
        return replace(origin, cause="not_repeatable", remedy=_RUN_AGAIN)
    if blame == "memory" and origin.cause != UNWRITTEN:
        why = f"{origin.op} did not write this element, so it holds what lay in that memory."
        remedy = "Have the op write all of its result, or leave the unwritten part out."
        return replace(origin, cause=UNWRITTEN, why=why, remedy=remedy)
    if blame == "kernel" and tried.cure:
        why = "The kernel made it from finite operands, on which another kernel stays finite."
        return replace(origin, cause="kernel_fault", why=why, remedy=tried.cure.change)
    return replace(origin, remedy=None) if _is_refuted(origin, tried) else origin


def _is_refuted(origin: Event, tried: Tried) -> bool:
    kind = next((kind for kind, causes in _ADVISED.items() if origin.cause in causes.split()), None)
    own = [experiment for experiment in tried.experiments if experiment.kind == kind]
    if tried.lacked or not own:
        return False
    is_about_size = kind == "dtype" and origin.output and origin.output.dtype != "float16"
    if is_about_size and origin.cause != "insufficient_precision":  # It names no other dtype.
        return False
    return not any(experiment.finite for experiment in own)


def _without_false_blame(fault: Fault) -> Fault:
    """Drop a blame that one step's numbers suggest, if the origin or a suspect says otherwise."""
    was_given_the_value = fault.origin is not None and fault.origin.cause == "nonfinite_scalar"
    blames_the_maths = fault.blame is not None and fault.blame.kind == "maths"
    if was_given_the_value and blames_the_maths:
        return replace(fault, blame=None)  # A constant is as bad in any precision.
    if fault.blame is None or not fault.suspects:
        return fault
    is_overruled = fault.suspects[0].kind in _OVERRULED_BY.get(fault.blame.kind, ())
    return replace(fault, blame=None) if is_overruled else fault


def _of_second_run(fault: Fault, second: SecondRun, device: str | None) -> Tried | None:
    """What `watch` has learnt from a second run that stayed finite."""
    if second.compiler:
        return second.compiler
    if fault.origin or not second.stayed_finite:
        return None
    where = f" on {device}" if device else ""
    blame = Blame("unrepeatable", f"Run again{where}, the step was finite. {words.UNREPEATABLE}")
    return Tried((Experiment("repeat", "nothing, 1 time", True),), blame=blame)
