"""What a run has found out, as plain data. The verdict is a function of this alone."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from nandiag.diagnosis import (
    Absorbed,
    Blame,
    Checked,
    Command,
    Cure,
    Event,
    Experiment,
    Fault,
    History,
    Probe,
    Reached,
    Suspect,
)
from nandiag.verdict.changes import Change

# How the batch of a restored step compares with the recorded one. The middle two have its dataset
# indices or its size, and "edited" also shows that it was made from the same values.
BatchMet = Literal["same", "edited", "in_its_place", "other"]


@dataclass(frozen=True)
class Progress:
    """How far the script came, and what was looked at on the way."""

    steps_completed: int = 0
    steps_before_fault: int = 0
    step_rule: str | None = None
    device: str | None = None  # Of the latest loss or model.
    devices: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    checked: Checked = field(default_factory=Checked)
    history: History | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    near_overflow: tuple[str, ...] = ()
    absorbed: tuple[Absorbed, ...] = ()
    tolerated: tuple[str, ...] = ()  # State that is non-finite without having been harmed.
    ignored: tuple[str, ...] = ()  # The `ignore` patterns that excused something.
    # What nandiag failed to follow, each with a sentence that says when and why.
    unobserved: dict[str, str] = field(default_factory=dict)
    skipped_updates: int = 0
    # From which of our steps on the framework's own count was ahead by how much, if there was one.
    framework_leads: tuple[tuple[int, int | None], ...] = ()
    # The weights and buffers that were so at the first step, each with which of the two it is.
    never_initialised: Mapping[str, str] = field(default_factory=dict)
    older_models: frozenset[str] = frozenset()  # Made before the `diagnose` block.
    changes: tuple[Change, ...] = ()
    # Each group's learning rate over the history's steps, by the group's name.
    rates: dict[str, tuple[float | None, ...]] = field(default_factory=dict)
    configured_rates: dict[str, float] = field(default_factory=dict)  # Before their schedules.
    stage_began: int = 0  # The step at which the latest weights and optimizer began to train.
    divergence: str | None = None  # The warning of it, if one was given while the script ran.

    def of_last_stage(self) -> Progress:
        """With the curves and changes of the latest stage alone. Another has its own scale."""
        history, began = self.history, self.stage_began
        if history is None or not began:
            return self
        first = sum(step < began for step in history.steps)

        def later(
            curves: dict[str, tuple[float | None, ...]],
        ) -> dict[str, tuple[float | None, ...]]:
            return {name: curve[first:] for name, curve in curves.items()}

        history = History(
            history.steps[first:],
            history.loss[first:],
            history.learning_rate[first:],
            history.loss_scale[first:],
            history.gradient_norm[first:],
            later(history.activations),
            later(history.gradients),
        )
        changes = tuple(change for change in self.changes if change.step >= began)
        return replace(
            self,
            history=history if history.steps else None,
            rates=later(self.rates),
            changes=changes,
        )


@dataclass(frozen=True)
class Skipped:
    """The updates that were left out for their gradients."""

    count: int = 0
    applied: int = 0  # The others.
    is_skipping: bool = False
    first_step: int | None = None
    harm_since: int | None = None  # The first step of a run of skips that is the fault.


@dataclass(frozen=True)
class Harmed:
    """What a check of the loop found non-finite."""

    step: int
    reached: Reached
    names: tuple[str, ...]
    has_nan: bool = True
    written_at: Event | None = None  # For state: the line that wrote it, outside any update.


@dataclass(frozen=True)
class TapeTrial:
    """What came of running the recorded step again."""

    outcome: Literal[
        "same_harm",
        "other_op",
        "finite",
        "finite_with_other_numbers",
        "too_large",
        "failed",
        "no_device",
    ]
    fault: Fault | None = None  # The tape's own answer.
    doubted: bool = False  # Its origin was blamed somewhere without proof.
    on_cpu: bool = False  # The device had no memory for it.
    error: str | None = None


@dataclass(frozen=True)
class Growth:
    """The weight whose norm has grown most since the first step."""

    name: str
    first: float
    now: float

    @property
    def factor(self) -> float:
        return self.now / self.first


@dataclass(frozen=True)
class Upstream:
    """What following the culprit's operands back through finite values has shown."""

    # "size" if a value was too large, "value" if it was 0 or outside a domain, and "neither" if no
    # number was to blame, as for the mean of nothing.
    trouble: Literal["size", "value", "neither"]
    faults_of_setup: tuple[Suspect, ...] = ()  # These are wrong however the run went.
    suspects: tuple[Suspect, ...] = ()
    growth: Growth | None = None
    is_from_weights: bool = True  # If not, no update can have had a part in the failing value.


@dataclass(frozen=True)
class Tried:
    """What came of running the step with one change after another."""

    experiments: tuple[Experiment, ...]
    cure: Cure | None = None
    blame: Blame | None = None
    lacked: str | None = None  # "time" or "memory", if that cut them short.
    writer: Event | None = None  # The op in whose finite result a bad value turned up later.


@dataclass(frozen=True)
class Traced:
    """The fault as a tracer followed it while the script ran."""

    fault: Fault
    has_rivals: bool = False  # Values of several origins reached the harm.
    harmed: Harmed | None = None  # None after a crash.
    only_sent: bool = False  # The value went to other ranks, and did no harm here.
    trial: TapeTrial | None = None
    upstream: Upstream | None = None
    tried: Tried | None = None


@dataclass(frozen=True)
class SecondRun:
    """What `watch` knows about the step that it ran again. It has seen no earlier one."""

    alarm: Harmed | None = None  # What the first run showed.
    was_made: bool = True  # False if examining the alarm failed before there was a second run.
    obstacle: str | None = None  # Why the second run can't speak for the first.
    raised: bool = False
    only_compiled: Event | None = None  # The compiled call that fails, if the eager one does not.
    compiler: Tried | None = None  # The experiments on that call.
    stayed_finite: bool = False  # It took the first run's path, and met no NaN or Inf.
    crosses_update: bool = False
    reconstructed: bool = False
    # About the value at which the tracer's search ended:
    is_between_ranks: bool = False  # It came from another rank, or only went to one.
    is_data: bool = False  # It came from a DataLoader, a file or NumPy.
    is_state: bool = False
    doubtful_mask: Event | None = None  # Infinities taken for a constant, which may be none.
    came_nonfinite: frozenset[str] = frozenset()  # State that was so when it was first seen.


@dataclass(frozen=True)
class ScriptError:
    """The exception that ended the script."""

    summary: str
    description: str  # With its place.
    is_interrupt: bool = False
    obstacle: str | None = None  # If it only means that the script can't be moved to the device.
    live_nan: Event | None = None  # The origin of a NaN that the last step still held.


@dataclass(frozen=True)
class Guard:
    """A clamp or the like, and the most that it changed in one call."""

    op: str
    place: str
    changed: int
    size: int


@dataclass(frozen=True)
class ScriptReplay:
    """How the state of a recorded fault was put under the script."""

    recorded: Event | None
    last_step: int
    restored: bool = True  # The script came as far as the recorded step.
    skipped_ahead: bool = False
    has_recorded_weights: bool = True  # Otherwise the script ran on its own.
    batch: BatchMet | None = None  # None if there is none to compare.
    is_setup_repaired: bool = False  # It made the bad value before training, and no longer does.
    seeded_alike: bool = True
    started_alike: bool = True  # From the same weights, or at a step that its framework told us.
    is_unchanged: bool = False  # Its files and arguments are the recorded run's.
    has_other_draws: bool = False  # A model draws from a generator that is not where it was.
    first_loss: float | None = None  # The recorded run's, if this one's should be the same.
    schedule: str | None = None  # A line whose numbers move from step to step, and are others now.
    resumed_at: int | None = None  # The framework's step, if that was past the recorded one.
    replaced: tuple[str, ...] = ()  # The tensors in which the script had other values.
    first_step: int = 0  # The one whose state was restored.
    recorded_history: History | None = None
    guards: tuple[Guard, ...] = ()  # Those that the recorded step did not have.


@dataclass(frozen=True)
class Searched:
    """What `probe` has tried in this process."""

    probe: Probe
    doubts: tuple[str, ...] = ()  # Of edits whose harm in a trial could not be confirmed.
    obstacle: str | None = None  # Why the latest step that was not searched could not be.
    failure: str | None = None  # Why the work for some optimizer could never be run again.


@dataclass(frozen=True)
class FedEdit:
    """An edited batch that the script was to get in place of its own."""

    edit: str
    step: int
    was_fed: bool


@dataclass(frozen=True)
class Saving:
    """What is amiss with the fault's checkpoint."""

    gather_error: str | None = None
    write_error: str | None = None
    overwritten: bool = False
    has_no_culprit: bool = False  # For `--capture small`: no single op shows the fault.


@dataclass(frozen=True)
class Evidence:
    """All that one process has found out about its script."""

    command: Command = "run"
    wanted_device: str | None = None
    substitutions: tuple[str, ...] = ()
    progress: Progress = Progress()
    by_scaler: Skipped = Skipped()
    by_script: Skipped = Skipped()  # Or by its framework.
    traced: Traced | None = None
    second_run: SecondRun | None = None
    error: ScriptError | None = None
    replay: ScriptReplay | None = None
    saving: Saving = Saving()
    started_late: bool = False  # The process's first forward and backward pass went unseen.
    searched: Searched | None = None
    fed_edit: FedEdit | None = None

    @property
    def skipping_since(self) -> int | None:
        """The step at which the updates ceased, if that is the fault."""
        since = self.by_scaler.harm_since
        return self.by_script.harm_since if since is None else since
