"""Check the weights, buffers and optimizer state: as they are first seen, and once written."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence

from torch import Tensor

from nandiag.checks.harm_checker import HarmChecker
from nandiag.checks.incident import Alarm
from nandiag.compat.tensors import unobserved
from nandiag.diagnosis import Kind
from nandiag.harm import Role
from nandiag.job.job import Job
from nandiag.job.position import Site
from nandiag.models.registry import StateTensor


class WriteRecord:
    """What a back end knows about who wrote a tensor."""

    @abstractmethod
    def changed(self) -> bool:
        """Whether state may have been harmed since this was last asked."""

    @abstractmethod
    def measure_state(
        self, state: Sequence[tuple[StateTensor, Tensor]], site: Site, everything: bool
    ) -> None:
        """Measure those of these tensors that may have been harmed, or else `everything`."""

    @abstractmethod
    def is_unwritten(self, tensor: Tensor) -> bool:
        """Whether it is still as `torch.empty` left it."""

    @abstractmethod
    def was_never_initialised(self, weight: Tensor) -> bool:
        """Whether a weight that is seen for the first time is still as `torch.empty` left it."""

    @abstractmethod
    def maker_of(self, tensor: Tensor) -> tuple[str, Site] | None:
        """The op that computed its non-finite values, if one did, and where that ran."""

    @abstractmethod
    def has_overflowed(self, output: Tensor) -> bool:
        """Whether the infinities in a model's output were computed, unlike a mask's."""

    @abstractmethod
    def wrote_parameters(self) -> bool:
        """Whether the script has updated its weights by hand."""

    @abstractmethod
    def found_in_state(self, tracked: StateTensor, tensor: Tensor, kind: Kind, site: Site) -> None:
        """This tensor was non-finite when it was first seen."""

    @abstractmethod
    def forget(self, tensors: list[Tensor]) -> None:
        """These tensors were replaced where the back end could not see it."""


class StateChecks:
    """Looks at the state, and returns an alarm if it has been harmed."""

    def __init__(self, job: Job, harm_checker: HarmChecker, record: WriteRecord) -> None:
        self.harm_checker = harm_checker
        self.came_with_nan: set[str] = set()  # The names of such state, before any training.
        self.came_unwritten: dict[str, Role] = {}  # The state that nothing initialised, by name.
        self.surveyed = -1  # The registry's generation.
        self._job, self._record = job, record

    def pending(self) -> Alarm | None:
        """Rule on what has been measured and not yet read, such as a loss on a GPU."""
        with unobserved():
            return Alarm.of(self.harm_checker.rule())

    def state(self, everything: bool = False, site: Site | None = None) -> Alarm | None:
        """Check the state that may have been harmed, or else `everything`, and all that is open."""
        job = self._job
        if job.position.preparing:
            return None
        if self._record.changed() or everything:
            return self.these(None, everything, site)
        return self.pending() if self.harm_checker.has_open else None

    def these(
        self,
        state: Sequence[tuple[StateTensor, Tensor]] | None,
        everything: bool,
        site: Site | None = None,
    ) -> Alarm | None:
        """Check this part of the state, or all of it."""
        job = self._job
        with unobserved():
            state = job.state_index.everything() if state is None else state
            self._record.measure_state(state, site or job.latest_writer(), everything)
            return Alarm.of(self.harm_checker.rule())

    def new_state(self) -> Alarm | None:
        """Take stock of the tensors that have not been seen before."""
        job = self._job
        self.surveyed = job.registry.generation
        if job.registry.optimizers:
            job.counter.found_optimizer()
        site = job.here("state")
        self._survey(site)
        return self.in_use("buffer", site)

    def in_use(self, role: Role, site: Site) -> Alarm | None:
        """Check the state that came with a NaN, which is harm once it is used."""
        with unobserved():
            harms = self.harm_checker.in_use(role, site)
            earlier = self.harm_checker.rule() if harms else []  # Such as the loss, if unread.
        return Alarm.of([*earlier, *harms])

    def replaced(self, state: list[StateTensor]) -> None:
        """Forget all that is known of this state, since nandiag has written it."""
        self.harm_checker.forget(state)
        with unobserved():
            self._record.forget([tracked.tensor for tracked in state])
        self._survey(self._job.here("state"))
        self.surveyed = -1

    def _survey(self, site: Site) -> None:
        job = self._job
        with unobserved():
            for tracked in self.harm_checker.unseen(
                job.registry.parameters() + job.registry.buffers()
            ):
                if self._record.was_never_initialised(tracked.tensor):
                    self.came_unwritten[tracked.name] = tracked.role
            for bad in self.harm_checker.survey():
                assert bad.tracked
                if bad.kind == "nan" and not job.counter.now.passes:
                    self.came_with_nan.add(bad.tracked.name)
                elif bad.tensor.requires_grad and (maker := self._record.maker_of(bad.tensor)):
                    op, place = maker
                    text = f"The trained weight {bad.name} starts with an Inf, which {op} computed"
                    job.notes.warn(place, text)
                self._record.found_in_state(bad.tracked, bad.tensor, bad.kind, site)
