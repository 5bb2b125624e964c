"""The phrases that every format shares."""

from __future__ import annotations

import contextlib
import math
import os
import re
from pathlib import PurePath

from nandiag import frames
from nandiag.diagnosis import (
    Absorbed,
    Blame,
    Diagnosis,
    Event,
    Experiment,
    Fault,
    Hop,
    Margin,
    Probe,
    Sample,
    Scan,
    Suspect,
    TensorSummary,
)
from nandiag.words import count, kind, layer, listing, lowered


def printable(text: str) -> str:
    """Spell out line breaks, control codes and lone surrogates, which no format can hold."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def inert(line: str) -> str:
    """Break up a leading "::" and any "##[", since CI runners obey log lines with those."""
    line = re.sub(r"^(\s*):(?=:)", r"\1:\\", line)
    return re.sub(r"##(vso)?\[", r"##\1\\[", line)


def culprit(diagnosis: Diagnosis) -> Event | None:
    """The event that a report leads with: the first NaN, or the Inf if there is no NaN."""
    fault = diagnosis.fault
    return (fault.first_nan or fault.origin) if fault else None


def headline(diagnosis: Diagnosis) -> str:
    """The whole result in one line."""
    outcome = _outcome(diagnosis)
    replay = diagnosis.replay
    if replay is None or replay.outcome == "inconclusive":
        return outcome
    lead = {
        "reproduced": "Reproduced",
        "different_fault": "A different fault",
        "not_reproduced": "Not reproduced",
    }[replay.outcome]
    dtype = f" in {replay.dtype}" if replay.dtype else ""
    return f"{lead}{dtype}: {outcome if diagnosis.fault else 'no NaN or Inf did harm'}"


def _outcome(diagnosis: Diagnosis) -> str:
    if (scan := diagnosis.scan) and scan.first_bad:
        clean = f"; the last clean one is {scan.last_clean}" if scan.last_clean else ""
        return f"The first checkpoint with NaN or Inf is {scan.first_bad}{clean}"
    if event := culprit(diagnosis):
        is_edited = diagnosis.fault is not None and diagnosis.fault.edit is not None
        return happening(event, diagnosis) + ", on an edited batch" * is_edited
    if fault := diagnosis.fault:
        return _without_origin(fault)
    only_scanned = diagnosis.verdict in ("clean", "nonfinite") and not diagnosis.steps_run
    if (scan := diagnosis.scan) and only_scanned:
        tensors = f"{count(scan.tensors, 'tensor')} of {diagnosis.target or 'the checkpoint'}"
        if scan.nonfinite:
            return f"NaN or Inf in {len(scan.nonfinite):,} of the {tensors}"
        return f"Clean: no NaN or Inf in the {tensors}"
    steps = count(diagnosis.steps_run, "step")
    edits = sum(diagnosis.probe.trials.values()) if diagnosis.probe else 0
    tried = f", nor on {count(edits, 'edited batch', 'edited batches')}" if edits else ""
    return {
        "clean": f"Clean: no NaN or Inf did harm in {steps}{tried}",
        "nonfinite": "A NaN or Inf did harm",
        "script_error": f"The script failed after {steps}",
        "inconclusive": f"Inconclusive after {steps}",
        "interrupted": f"Interrupted after {steps}",
    }[diagnosis.verdict]


def _without_origin(fault: Fault) -> str:
    return f"NaN or Inf {_harm(fault)} at step {fault.step}; its origin was not found"


def happening(event: Event, diagnosis: Diagnosis) -> str:
    """What happened where: "NaN at step 7 in layer distance, function PowBackward0 (backward)"."""
    text = f"{kind(event.kind)} at step {event.step}"
    if event.framework_step not in (None, event.step):
        step = f"global step {event.framework_step} (step {event.step} of this run)"
        text = f"{kind(event.kind)} at {step}"
    if diagnosis.checked.ranks > 1:
        text += f" on rank {event.rank}"
    if event.layer is not None:
        text += f" in {layer(event.layer)}"
        text += f" ({event.module})" if event.layer and event.module else ""
        needs_the_model = not event.layer or len(diagnosis.models) > 1
        if event.model and needs_the_model:
            text += f" of {event.model}"
    elif event.phase in ("forward", "backward"):
        text += " outside any layer"
    if name := function(event):
        phase = "while loading data" if event.phase == "input" else event.phase
        return f"{text}, function {name} ({phase})"
    if event.phase == "input":
        field = f" (field {event.tensor})" if event.tensor else ""
        return f"{text}, arrived in the data{field}"
    if event.phase == "state":
        return f"{text}, already in {event.tensor or 'the stored state'}"
    return f"{text} ({event.phase})"


def timeline(scan: Scan, limit: int | None) -> list[str]:
    """A line for each checkpoint. With a `limit`, those around the last clean one."""
    paths = [own.path for own in scan.checkpoints]
    middle = paths.index(scan.last_clean) if scan.last_clean in paths else 0
    first = max(0, min(middle - limit // 2, len(paths) - limit)) if limit else 0
    shown = scan.checkpoints[first : limit and first + limit]
    states = {True: "clean", False: "NaN or Inf", None: "unreadable"}
    marks = {scan.last_clean: "  <- last clean", scan.first_bad: "  <- first bad"}
    steps = ["no step" if own.step is None else f"step {own.step}" for own in shown]
    width = max(map(len, steps), default=0)
    lines = [
        f"{step:<{width}}  {states[own.finite]:<10}  {own.path}{marks.get(own.path, '')}"
        for step, own in zip(steps, shown)
    ]
    hidden = len(paths) - len(shown)
    return [*lines, f"(+{hidden:,} more with --verbose)"] if hidden else lines


def logs(scan: Scan) -> str:
    if scan.first_bad_logged_step is None:
        return f"The loss in {scan.log} is finite throughout." if scan.log else ""
    return f"They first go wrong at step {scan.first_bad_logged_step}, in {scan.log}."


def later_fault(fault: Fault, diagnosis: Diagnosis) -> str:
    """A further origin in one line, with the step at which it first did harm."""
    if fault.origin is None:
        text = _without_origin(fault)
    else:
        text = ", ".join(filter(None, (happening(fault.origin, diagnosis), place(fault.origin))))
    return f"{text} ({count(fault.count, 'time')})" if fault.count > 1 else text


def further_finding(fault: Fault, diagnosis: Diagnosis) -> str:
    saved = f" Saved: {fault.checkpoint}" if fault.checkpoint else ""
    return f"{later_fault(fault, diagnosis)}. Edit: {fault.edit}.{saved}"


def tried(probe: Probe) -> list[str]:
    if not probe.trials:
        return []
    steps = f"step{'s' * (len(probe.steps) > 1)} {listing(probe.steps, 5)}"
    kinds = ", ".join(f"{name} ({number:,})" for name, number in probe.trials.items())
    lines = [f"Edits of {listing(probe.fields, 4)} in {steps}: {kinds}."]
    if probe.withstood:
        edits = count(probe.withstood, "edit")
        lines.append(f"{edits} made a NaN or Inf that did no harm in that step.")
    return lines


def margin(entry: Margin) -> str:
    where = f" at {place(entry)}" if entry.file else ""
    if entry.edge == "overflow":
        return f"{entry.op}{where} came {1 - entry.distance:.2%} of the way to an overflow"
    return f"{entry.op}{where} had an operand {entry.distance:.2g} away from {entry.edge}"


def function(event: Event | Hop) -> str | None:
    return (event.grad_fn if event.phase == "backward" else None) or event.op


def place(at: Event | Hop | Absorbed | Suspect | Margin) -> str:
    if at.file is None:
        return ""
    return at.file if at.line is None else f"{at.file}:{at.line}"


def location(event: Event) -> str:
    """The heading of an event's source lines."""
    inside = f" in {event.function}" if event.function else ""
    note = f", the forward call of {event.grad_fn}" if event.grad_fn else ""
    return f"{place(event)}{inside}{note}"


def library_line(event: Event) -> str:
    """The innermost line of a library other than torch, if the user's own line called one."""
    frame = frames.in_a_library(event.stack)
    if frame is None or not frame.code:
        return ""
    return f"in {'/'.join(PurePath(frame.file).parts[-2:])}:{frame.line}: {frame.code}"


def remedy(fault: Fault) -> str | None:
    """What to try, as one line."""
    return " ".join(advice(fault)) or None


def advice(fault: Fault) -> list[str]:
    """What to try: the tested cure, after the remedy of any cause that lies deeper."""
    cure, deeper = fault.cure, _deeper_remedy(fault)
    events = (fault.origin,) if fault.experiments else (fault.origin, fault.first_nan)
    own = next((event.remedy for event in events if event and event.remedy), None)
    if cure is None:
        tried = any(one.kind in ("value", "dtype") for one in fault.experiments)
        none = ["No change that was tried cured this step."] if tried else []
        return [untested(first)] if (first := deeper or own) else none
    first = deeper or (own if cure.hides else None)
    change = f"{cure.change}." if "\n" in cure.code else f"{cure.change}: {cure.code}"
    tested = f"Tested on this step: {cure.tested}."
    if first is None and not cure.hides:
        return [change, tested]
    lead = "This only makes the numbers finite" if cure.hides else "For this step alone"
    return [*filter(None, [first and untested(first)]), f"{lead}: {lowered(change)}", tested]


def untested(text: str) -> str:
    return f"{text} (Untested.)"


def _deeper_remedy(fault: Fault) -> str | None:
    """The remedy of a cause that lies before the origin, unless the cure is for that cause."""
    suspect = next(iter(fault.suspects), None)
    if suspect is None:
        return fault.trend.remedy if fault.trend else None
    if fault.cure is None or fault.cure.hides:
        return suspect.remedy
    # A value that grows is sound if another dtype or kernel can take it.
    cured = ("precision",) if fault.cure.kind == "value" else ("precision", "computation")
    return None if suspect.kind in cured else suspect.remedy


def blame(found: Blame) -> str:
    whose = {
        "maths": "The maths",
        "precision": "The precision",
        "kernel": "A kernel",
        "compiler": "The compiler",
        "memory": "Unwritten memory",
        "unrepeatable": "Something that does not repeat",
    }[found.kind]
    return f"{whose}: {lowered(found.why)}"


def experiment(made: Experiment) -> str:
    return f"{made.kind}, {'finite' if made.finite else 'not finite'}: {lowered(made.change)}"


def node(event: Event) -> str:
    """What anomaly mode would have said."""
    if event.grad_fn is None or event.grad_fn_output is None:
        return ""
    return f"{event.grad_fn} returned {kind(event.kind)} in its output {event.grad_fn_output}"


def call(event: Event) -> str:
    """The op with its tensors: "aten.log.default(float32[4]) -> float32[4], 1 NaN of 4"."""
    if event.op is None:
        return tensor(event.output) if event.output else ""
    if event.output is None:  # Its operands were not seen.
        return event.op
    result = f" -> {_typed(event.output)}{_bad(event.output)}"
    return f"{event.op}({listing([_operand(t) for t in event.inputs], 4)}){result}"


def _operand(summary: TensorSummary) -> str:
    bad = _counts(summary)
    return f"{_typed(summary)} with {bad}" if bad else _typed(summary)


def tensor(summary: TensorSummary) -> str:
    name = f"{summary.name}: " if summary.name else ""
    return f"{name}{_typed(summary)}{_bad(summary)}"


def values(summary: TensorSummary) -> str:
    """A tensor with what is known of its numbers."""
    value = "" if summary.value is None else f", value {summary.value}"
    largest = "" if summary.largest is None else f", largest magnitude {summary.largest:.5g}"
    return f"{tensor(summary)}{value}{largest}"


def _typed(summary: TensorSummary) -> str:
    return f"{summary.dtype}{list(summary.shape)}"


def _counts(summary: TensorSummary) -> str:
    pairs = ((summary.nan, "NaN"), (summary.inf, "Inf"))
    return " and ".join(f"{number:,} {name}" for number, name in pairs if number)


def _bad(summary: TensorSummary) -> str:
    bad = _counts(summary)
    return f", {bad} of {math.prod(summary.shape):,}" if bad else ""


def _harm(fault: Fault) -> str:
    return {
        "loss": "reached the loss",
        "gradient": "reached the gradients",
        "parameter": "reached the parameters",
        "buffer": "reached the buffers",
        "optimizer_state": "reached the optimizer's state",
        "output": "reached the model's output",
        "saved": "reached the weights that were being saved",
        "crash": "crashed the script",
    }[fault.reached]


def harm(fault: Fault, limit: int | None) -> str:
    names = [name for name in fault.harmed if name != fault.reached]
    if fault.reached == "crash" and limit:  # An error's message can run to pages.
        names = [error.partition("\n")[0] for error in names]
    which = f": {listing(names, limit)}" if names else ""
    again = f". This origin did harm in {fault.count:,} steps." if fault.count > 1 else ""
    return f"It {_harm(fault)} at step {fault.step}{which}{again}"


def sample(part: Sample, limit: int | None) -> str:
    rows = "row" if len(part.rows) == 1 else "rows"
    pieces = [f"{rows} {listing(part.rows, limit)} of a batch of {part.batch_size}"]
    pieces = pieces if part.rows else []
    if part.field:
        pieces.append(f"field {part.field}")
    if indices := part.dataset_indices:
        noun = "index" if len(indices) == 1 else "indices"
        pieces.append(f"dataset {noun} {listing(indices, limit)}")
    return "; ".join(pieces)


def proof(fault: Fault) -> str:
    if not fault.confirmed:
        return "Traced from op to op; not confirmed on the tape."
    others = f"; {count(fault.ruled_out, 'other source')} ruled out" if fault.ruled_out else ""
    return f"Confirmed: followed on the tape from origin to harm{others}."


def coverage(diagnosis: Diagnosis) -> str:
    """What was looked at; empty if nothing was."""
    checked = diagnosis.checked
    amounts = (checked.ops, "op"), (checked.modules, "module"), (checked.parameters, "parameter")
    text = ", ".join(count(number, noun) for number, noun in amounts if number)
    if diagnosis.device:
        text += f" on {diagnosis.device}"
    if checked.ranks > 1:
        text += f" across {checked.ranks} ranks"
    rule = f"steps counted by {diagnosis.step_rule}" if diagnosis.step_rule and text else ""
    return "; ".join(filter(None, (text.strip(), rule)))


def absorbed(entry: Absorbed) -> str:
    text = f"NaN from {entry.op or 'the data'}"
    if entry.layer is not None:
        text += f" in {layer(entry.layer)}"
    if entry.file:
        text += f" at {place(entry)}"
    return f"{text} did no harm ({count(entry.count, 'time')}, first at step {entry.first_step})"


def say_at_once(line: str) -> None:
    """Write one line to stderr, past the script's own buffers and redirections."""
    with contextlib.suppress(OSError):
        os.write(2, f"nandiag: {inert(printable(line))}\n".encode())
