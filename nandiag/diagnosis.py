"""The result of every command, as plain frozen data. Its fields are the JSON report's fields."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

REPORT_FORMAT = 1

Verdict = Literal["clean", "nonfinite", "script_error", "inconclusive", "interrupted"]
Command = Literal["run", "watch", "probe", "replay"]
Edge = Literal["0", "-1", "±1", "overflow"]
Phase = Literal["input", "state", "forward", "backward", "optimizer"]
Kind = Literal["nan", "inf"]
SuspectKind = Literal["data", "learning_rate", "mode", "state", "precision", "computation"]
ExperimentKind = Literal["repeat", "memory", "backend", "compiler", "dtype", "value"]
BlameKind = Literal["maths", "precision", "kernel", "compiler", "memory", "unrepeatable"]
Reached = Literal[
    "loss", "gradient", "parameter", "buffer", "optimizer_state", "output", "saved", "crash"
]

EXIT_CODES: dict[Verdict, int] = {
    "clean": 0,
    "nonfinite": 1,
    "script_error": 3,
    "inconclusive": 4,
    "interrupted": 130,
}


@dataclass(frozen=True)
class Frame:
    """One call in a call chain."""

    file: str
    line: int
    function: str
    code: str = ""
    user: bool = False  # The user's own code, not an installed package's.


@dataclass(frozen=True)
class SourceLine:
    number: int
    text: str


@dataclass(frozen=True)
class TensorSummary:
    """An operand, a result or a stored tensor."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    nan: int = 0
    inf: int = 0
    largest: float | None = None  # The largest finite magnitude.
    value: str | None = None  # Its value at the offending element, where that has a meaning.


@dataclass(frozen=True)
class Event:
    """Where a non-finite value was made, or where it turned from Inf to NaN."""

    step: int
    phase: Phase
    kind: Kind
    rank: int = 0
    layer: str | None = None  # "" is the root module, None is outside any.
    model: str | None = None  # The root module: its variable's name, or else its class.
    module: str | None = None  # The layer's class.
    op: str | None = None  # None for a value that arrived in data or state.
    grad_fn: str | None = None
    grad_fn_output: int | None = None  # Which of the autograd node's outputs was bad.
    tensor: str | None = None  # For data and state: the batch field or the tensor's name.
    cause: str = "unknown"
    why: str | None = None
    remedy: str | None = None
    file: str | None = None
    line: int | None = None
    function: str | None = None
    source: tuple[SourceLine, ...] = ()  # The line with its neighbours.
    stack: tuple[Frame, ...] = ()  # Outermost call first.
    inputs: tuple[TensorSummary, ...] = ()
    output: TensorSummary | None = None
    element: tuple[int, ...] | None = None  # The offending element of `output`.
    reexecuted: bool = False  # The op ran again from the tape and did the same.
    framework_step: int | None = None  # Trainer's or Lightning's `global_step`, across resumes.


@dataclass(frozen=True)
class Hop:
    """One op on the way from the origin to the harm."""

    op: str
    phase: Phase
    kind: Kind
    bad: int
    size: int
    layer: str | None = None
    grad_fn: str | None = None
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True)
class Sample:
    """The part of the batch that carries the fault."""

    rows: tuple[int, ...]
    batch_size: int
    field: str | None = None
    dataset_indices: tuple[int, ...] = ()


@dataclass(frozen=True)
class Trend:
    """Whether the fault came out of the blue."""

    kind: Literal["sudden", "growth", "divergence", "unknown"]
    summary: str
    since_step: int | None = None
    layer: str | None = None
    remedy: str | None = None


@dataclass(frozen=True)
class Suspect:
    """A finite cause of the fault, upstream of its origin or in an earlier step."""

    kind: SuspectKind
    why: str  # The evidence from this run, in numbers.
    remedy: str
    step: int | None = None  # When it went wrong, which may be long before anything was non-finite.
    layer: str | None = None
    tensor: str | None = None
    file: str | None = None
    line: int | None = None
    dataset_indices: tuple[int, ...] = ()
    code: str | None = None  # The text of `line`.


@dataclass(frozen=True)
class History:
    """Curves over `steps`, which thin out towards the past. None is a value not measured."""

    steps: tuple[int, ...] = ()
    loss: tuple[float | None, ...] = ()
    learning_rate: tuple[float | None, ...] = ()
    loss_scale: tuple[float | None, ...] = ()
    gradient_norm: tuple[float | None, ...] = ()
    # By layer, in running order: the largest output magnitude (`run` only), the gradient norm.
    activations: dict[str, tuple[float | None, ...]] = field(default_factory=dict)
    gradients: dict[str, tuple[float | None, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Experiment:
    """One more run of the failing step, with one change."""

    kind: ExperimentKind
    change: str
    finite: bool


@dataclass(frozen=True)
class Cure:
    """The least change that kept the step finite, with the results of float64 where it has any."""

    kind: ExperimentKind
    change: str
    code: str
    layers: tuple[str, ...] = ()
    hides: bool = False  # It makes up values for those that are wrong.
    tested: str = ""  # What the run with this change showed.


@dataclass(frozen=True)
class Blame:
    """Whose fault it is, as the experiments have shown."""

    kind: BlameKind
    why: str
    script: str | None = None  # For a kernel: it shows the bug with torch alone.


@dataclass(frozen=True)
class Fault:
    step: int
    reached: Reached
    origin: Event | None  # None if the harm was seen but its origin could not be pinned.
    first_nan: Event | None = None
    harmed: tuple[str, ...] = ()  # Names; for a crash, the error.
    confirmed: bool = False  # The elements were followed on the tape from origin to harm.
    ruled_out: int = 0  # Other origins that met this one and were shown to be harmless.
    path: tuple[Hop, ...] = ()
    sample: Sample | None = None
    trend: Trend | None = None
    received_by: tuple[int, ...] = ()  # Ranks that only got the value from another rank.
    count: int = 1  # The number of steps in which this origin did harm.
    suspects: tuple[Suspect, ...] = ()  # The likeliest first.
    edit: str | None = None  # For `probe`: the change to the batch that brought it about.
    checkpoint: str | None = None  # For a later fault of `probe`, which has one of its own.
    experiments: tuple[Experiment, ...] = ()  # In the order in which they were made.
    cure: Cure | None = None
    blame: Blame | None = None


@dataclass(frozen=True)
class Absorbed:
    """A place that made NaNs which harmed nothing."""

    op: str | None  # None for NaNs that arrived in the data.
    count: int
    first_step: int
    layer: str | None = None
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True)
class Checked:
    """How much was looked at. `watch` checks no single ops in a healthy run."""

    ops: int = 0
    modules: int = 0
    parameters: int = 0
    ranks: int = 1


@dataclass(frozen=True)
class Replay:
    outcome: Literal["reproduced", "different_fault", "not_reproduced", "inconclusive"]
    source: Literal["tape", "script"]
    dtype: str | None = None
    batch_matched: bool | None = None  # With a script; None if it could not be compared.
    recorded: Event | None = None  # The origin that the checkpoint holds.


@dataclass(frozen=True)
class SavedCheckpoint:
    """One of the checkpoints in a job's folder."""

    path: str
    step: int | None
    finite: bool | None  # None if it could not be read.


@dataclass(frozen=True)
class Scan:
    """What is in a checkpoint that the user's own script saved."""

    layout: str
    tensors: int
    nonfinite: tuple[TensorSummary, ...] = ()
    near_overflow: tuple[TensorSummary, ...] = ()
    checkpoints: tuple[SavedCheckpoint, ...] = ()  # Of a job's folder, in the order of their steps.
    last_clean: str | None = None
    first_bad: str | None = None
    first_bad_logged_step: int | None = None
    log: str | None = None  # The file that this step and the curves come from.


@dataclass(frozen=True)
class Margin:
    """How near a risky op came to failing, in the trials that stayed finite."""

    op: str
    edge: Edge
    distance: float  # Of an operand. For an overflow, the share of the range that stayed free.
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True)
class Probe:
    """What `probe` has tried."""

    steps: tuple[int, ...] = ()
    fields: tuple[str, ...] = ()  # The tensors that it took for the batch.
    trials: dict[str, int] = field(default_factory=dict)  # By the kind of edit.
    closest: tuple[Margin, ...] = ()
    out_of_time: bool = False
    withstood: int = 0  # Edits that made a NaN or Inf in a trial, and were shown to do no harm.
    untried: tuple[str, ...] = ()  # The kinds of edit that apply, and for which there was no time.
    budget_needed: int | None = None  # Seconds, to try those too.


@dataclass(frozen=True)
class Diagnosis:
    verdict: Verdict
    format: int = REPORT_FORMAT
    command: Command = "run"
    target: str | None = None  # The script, module or checkpoint, as typed.
    steps_run: int = 0
    step_rule: str | None = None  # "optimizer updates", "backward passes" or "model calls".
    device: str | None = None
    message: str | None = None  # Why the run failed, was not checked, or did not go on.
    notes: tuple[str, ...] = ()  # Each thing that nandiag changed or could not check.
    warnings: tuple[str, ...] = ()  # Risks in a run that was not harmed.
    substitutions: tuple[str, ...] = ()  # What `--device` replaced in the script.
    fault: Fault | None = None
    absorbed: tuple[Absorbed, ...] = ()
    checked: Checked = Checked()
    models: tuple[str, ...] = ()
    history: History | None = None
    replay: Replay | None = None
    scan: Scan | None = None
    probe: Probe | None = None
    checkpoint: str | None = None
    next_command: str | None = None
    later_faults: tuple[Fault, ...] = ()  # With --on-fault or `probe`: each further origin.
    skipped_updates: int = 0  # By nandiag, the script or GradScaler.
    script_exit_code: int | None = None  # If the script ended by itself.
    unobserved: tuple[str, ...] = ()  # Those of the notes that say that a check could not be made.

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.verdict]


def with_notes(diagnosis: Diagnosis, *notes: str) -> Diagnosis:
    return replace(diagnosis, notes=(*diagnosis.notes, *notes))


def code_of(event: Event) -> str | None:
    """The text of the event's own line, if its source is known."""
    return next((line.text.strip() for line in event.source if line.number == event.line), None)


def redated(event: Event, old_step: int, new_step: int) -> Event:
    return replace(event, step=new_step) if event.step == old_step else event


def with_framework_steps(fault: Fault, leads: Sequence[tuple[int, int | None]]) -> Fault:
    """Add the framework's step. `leads`: from which of our steps on it is ahead by how much."""

    def dated(event: Event | None) -> Event | None:
        if event is None:
            return None
        lead = next((lead for step, lead in reversed(leads) if step <= event.step), None)
        return replace(event, framework_step=None if lead is None else event.step + lead)

    return replace(fault, origin=dated(fault.origin), first_nan=dated(fault.first_nan))


def framework_lead(event: Event | None) -> int | None:
    if event is None or event.framework_step is None:
        return None
    return event.framework_step - event.step


def first_loss(history: History | None) -> float | None:
    """The loss of step 0, if the history has it."""
    return history.loss[0] if history and history.steps[:1] == (0,) else None
