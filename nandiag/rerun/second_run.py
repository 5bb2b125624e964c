"""Run a logged step, or its update, a second time: as `run` would, under a monitor of its own."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from nandiag import frames
from nandiag.checks.harm_checker import HarmChecker
from nandiag.checks.incident import Alarm, Incident
from nandiag.checks.state import StateChecks
from nandiag.compat.tensors import is_dense, unobserved
from nandiag.experiments import compiler
from nandiag.history.run_history import RunHistory
from nandiag.job.context import StepContext
from nandiag.job.job import Job
from nandiag.job.position import Site
from nandiag.loop.monitor import LoopMonitor
from nandiag.loop.policy import Policy, StateRestorer
from nandiag.models.registry import state_of
from nandiag.rerun import dependencies, twins
from nandiag.rerun.call_recorder import CallRecorder
from nandiag.rerun.collectives import CollectiveGuard, RanksAreMissing
from nandiag.rerun.comparison import Comparison
from nandiag.rerun.logged_call import LoggedCall
from nandiag.rerun.recurrent import DrawRepeater
from nandiag.rerun.repeat import run_again
from nandiag.rerun.rewind import Rewind
from nandiag.rerun.stand_ins import CannotBeCopied
from nandiag.rerun.traced_calls import MakeCall, TracedCalls
from nandiag.tensors import stats
from nandiag.tensors.containers import named_floats, tensors_in
from nandiag.trace.tracer import Tracer
from nandiag.verdict.evidence import Tried

log = logging.getLogger(__name__)

NEEDS_OTHER_RANKS = "would have left the other ranks waiting"


class _HarmFound(BaseException):
    """Leaves the second run, past any `except Exception` in the script's modules."""


class _KeepFirstHarm(Policy):
    """Ends a second run at its first harm, unless other ranks need it to go on."""

    def __init__(self, is_needed_by_others: Callable[[], bool]) -> None:
        self.incident: Incident | None = None
        self.has_examined = False
        self._is_needed_by_others = is_needed_by_others

    def is_new(self, alarm: Alarm) -> bool:
        self.has_examined = True
        return self.incident is None

    def on_harm(self, incident: Incident) -> None:
        self.incident = incident
        incident.cleanup.pop_all()  # The tracer keeps its record from now on.
        if not self._is_needed_by_others():
            raise _HarmFound


class Rerun:
    """One second run, and what came of it. It changes nothing in the job's own monitor."""

    def __init__(
        self,
        job: Job,
        harm_checker: HarmChecker,
        recorder: CallRecorder,
        rewind: Rewind,
        context: StepContext,
        alarm: Alarm,
    ) -> None:
        """`alarm` has no harms after a crash, for an edited batch, or if another rank saw them."""
        self.error: Exception | None = None  # What the second run raised.
        self.declined: str | None = None  # Why nothing was run.
        self.only_compiled: Site | None = None
        self.compiler: Tried | None = None  # The experiments on a step that fails only compiled.
        self.draws = DrawRepeater()
        self._recorder, self._rewind, self._alarm = recorder, rewind, alarm
        self._job = own = job.for_second_run()
        own.position.context = context.for_second_run()
        harm_checker, history = harm_checker.for_second_run(own), RunHistory(own)
        self.tracer = Tracer(own, harm_checker, history.curves)
        checks = StateChecks(own, harm_checker, self.tracer.writes)
        # In a job that goes on, the ranks are in the same place only before an update.
        self.collectives = CollectiveGuard(job.ranks, bool(alarm.before) or not rewind.goes_on)
        self.tracer.dispatcher.before_collective = self.collectives.before_collective
        self._policy = _KeepFirstHarm(lambda: rewind.goes_on and self.collectives.has_made_one)
        self._monitor = LoopMonitor(
            own, checks, history, self.tracer, self._policy, StateRestorer()
        )
        self.calls = TracedCalls(job, own, self.tracer, self._monitor.steps, self.draws)
        self._call_log = recorder.call_log
        self._comparison: Comparison | None = None

    @property
    def incident(self) -> Incident:
        """The harm that its tracer has confirmed."""
        return self._policy.incident or self._monitor.alarms.incident

    @property
    def has_ruling(self) -> bool:
        """Whether its tracer has met non-finite values, be they harm or intended."""
        return self._policy.has_examined

    @property
    def reconstructed(self) -> bool:
        """Whether it makes an update again, on a guess at the state that the first one ruined."""
        return self._alarm.after is not None

    @property
    def _reached(self) -> set[str]:
        return {harm.reached for harm in self._alarm.harms}

    @property
    def crosses_update(self) -> bool:
        """Whether the second run had weights that one of the step's optimizers had since moved."""
        present = self._recorder.call_log
        return self._call_log is not present and present.after_update

    @property
    def obstacle(self) -> str | None:
        """Why the second run can't speak for the first."""
        if self.declined:
            return self.declined
        if isinstance(self.error, RanksAreMissing):
            return NEEDS_OTHER_RANKS
        if isinstance(self.error, CannotBeCopied):
            return f"would have changed the job ({self.error})"
        if self.error:
            return f"failed ({frames.summary_of(self.error)})"
        if self._call_log.flaw:
            return f"could not start from the same values ({self._call_log.flaw})"
        harm, reached = next(iter(self.incident.harms), None), self._reached
        if harm and self._comparison and (difference := self._comparison.difference(harm)):
            return f"took another path ({difference})"
        if reached and harm:
            is_new = harm.reached in ("loss", "output") and harm.reached not in reached
            is_later = harm.reached == "gradient" and "loss" in reached
            if is_new or is_later:
                return "went wrong in another way"
        return None

    def failed_like(self, error: BaseException | None) -> bool:
        """Whether an op of the second run raised the same error as the first run did."""
        return self.tracer.recorder.failure is not None and frames.same_error(self.error, error)

    @contextmanager
    def _keeping_errors(self) -> Iterator[None]:
        """The block ends at harm or at an error, which is no error of the script's first run."""
        try:
            yield
        except _HarmFound:
            pass
        except Exception as error:
            if frames.came_from_signal_handler(error):
                raise
            log.debug("the second run of the step failed", exc_info=True)
            self.error = None if self._policy.incident else error

    @contextmanager
    def _traced(self, keeps_writes: bool) -> Iterator[None]:
        with self._rewind.running(eagerly=False), ExitStack() as hooks:
            if keeps_writes:
                self.tracer.dispatcher.before_write = self._rewind.present.writes.keep
            self.tracer.force_eager(hooks)
            self._monitor.install_for_second_run(hooks)
            self.tracer.install(hooks, self._monitor.model_calls)
            yield

    # The step.

    def redo_step(self, ready: Callable[[Tracer], None]) -> None:
        """Run the step as it was. `ready` is called once all is as at the step's start."""
        is_from_the_start = any(harm.site.phase == "state" for harm in self._alarm.harms[:1])
        with self._keeping_errors():
            left_out = set() if is_from_the_start else self._go_back_far_enough()
            ready(self.tracer)
            with unobserved():
                for ref, _ in self.tracer.storages.parts(self._call_log.received_leaves()):
                    ref.storage.note_received()
            with self._traced(self._rewind.goes_on):
                if not is_from_the_start:
                    twins.reload_bad_batches(self._job.position, self.tracer, self._rewind.goes_on)
                    if rng := self._job.position.context.rng:
                        rng.restore()
                    left_out |= self._caught_calls()
                    self.calls.run(self._call_log, self._compared_call, left_out)
                self._check_again()
                if not self._rewind.goes_on and self._has_only_inf_in_training():
                    self._follow_the_inf()

    def run_edited(self, edit: MakeCall, ready: Callable[[Tracer], None]) -> None:
        """Run the step through `edit`, and make its update. `ready` edits the batch.

        If that does no harm, run one more step, which meets what this one has left in its models.
        """
        with self._keeping_errors():
            self._go_back()
            ready(self.tracer)
            context = self._job.position.context
            if context.rng:
                context.rng.restore()
            # The edit may be other random numbers, so the state is read again at the first model.
            context.rng, self._monitor.steps.calls_in_step = None, context.calls_before
            with self._traced(keeps_writes=True):
                self.calls.run(self._call_log, edit)
                self._check_again()
                self._apply_update()
                if not self.incident.harms:
                    self.calls.run_as_next_step(self._call_log)

    def _go_back_far_enough(self) -> set[int]:
        """Go to the step's start, or to that of the step before if that has left a bad value.

        Returns the ids of the calls before an update that need not run again.
        """
        seen, reached = next(iter(self._alarm.harms), None), self._reached
        with unobserved(autograd=True):
            self._call_log = dependencies.whole(self._call_log, "gradient" in reached)
        self._comparison = Comparison(self._call_log, seen, not self.crosses_update)
        self._go_back()
        # A hook may have made bad tensors in backward, which later calls seem to start from.
        came_first = self.calls.passes_the_framework or not reached.isdisjoint(("loss", "output"))
        left_out = dependencies.after_backward(self._call_log) if came_first else set()
        with unobserved(autograd=True):
            if self._is_harm_in_a_model():
                left_out |= dependencies.only_logging(self._call_log)
            longer = dependencies.with_previous(self._call_log, self._recorder.data.holds, left_out)
        if longer is not self._call_log:
            self._call_log = longer
            self._comparison = Comparison(longer, seen, same_weights=False)
            self._go_back()
        elif seen and self.crosses_update and self._recorder.call_log.has_backward:
            with unobserved(autograd=True):
                return dependencies.models_unused_by(longer, self._recorder.call_log)
        return set()

    def _caught_calls(self) -> set[int]:
        """The ids of the calls whose errors the script caught on its way to the harm."""
        earlier = self._call_log.calls[:-1] if self._alarm.harms else []
        return {id(call) for call in earlier if call.has_raised}

    def _is_harm_in_a_model(self) -> bool:
        """Whether the harm is to training, or lies in what the last model call returned."""
        is_from_a_call = any(call.has_state for call in self._call_log.calls[-1:])
        harms = self._alarm.harms
        return any(h.in_training or (h.reached == "output" and is_from_a_call) for h in harms)

    def _go_back(self) -> None:
        self._rewind.to_start_of(self._call_log)
        self._rewind.zero_gradients()

    def _compared_call(self, call: LoggedCall, make: partial[Any]) -> Any:
        assert self._comparison
        if self._policy.incident:
            return self.calls.beneath(call, make)
        called: list[nn.Module] = []
        self._comparison.call_begins(call, make.args, called)
        with self._recorder.noting_inner_calls(called):
            result = self.calls.beneath(call, make)
        self._comparison.call_ended(call, result)
        # A direct `forward` may return a layer's result as it is.
        may_have_twins = not call.tables or "output" in self._reached
        for tensor in tensors_in(result) if may_have_twins else ():
            if type(tensor) is torch.Tensor and is_dense(tensor):
                twins.pass_origin_on(tensor, self._alarm.harms, self.tracer)
        return result

    def _check_again(self) -> None:
        """Look where the first run showed harm. Losses and outputs were checked as they ran."""
        monitor, alarm = self._monitor, self._alarm
        handle, checks = monitor.alarms.handle, monitor.checks
        for harm in alarm.harms:
            with unobserved():
                named = [(bad.name, bad.tensor) for bad in harm.bad_tensors]
                is_remade = harm.reached == "output" and self.tracer.writes.was_made(named[0][1])
                if harm.reached == "saved" or is_remade:
                    checks.harm_checker.values(harm.reached, named + harm.beside, harm.site)
                for named in self.calls.withheld.values() if harm.reached == "gradient" else ():
                    checks.harm_checker.values("gradient", named, harm.site)
        handle(checks.pending())
        if first := alarm.before:
            update = monitor.updates.new_update(first.optimizer, first.site, first.is_skipped)
            handle(self.tracer.check_gradients(update))
        elif site := next((h.site for h in alarm.harms if h.reached == "gradient"), None):
            handle(monitor.passes.check_gradients(site))
        in_state = [harm for harm in alarm.harms if any(bad.tracked for bad in harm.bad_tensors)]
        if in_state and not self.incident.harms:
            # A tracer does not look by itself at what it takes to be intended.
            handle(checks.state(everything=True, site=in_state[0].site))

    def _has_only_inf_in_training(self) -> bool:
        return any(harm.in_training for harm in self.incident.harms) and not self.incident.has_nan

    def _follow_the_inf(self) -> None:
        """Go on to the step's end, to show whether its Inf turns into NaN."""
        monitor, harm = self._monitor, self.incident.harms[-1]
        if self._alarm.before:
            self._apply_update()
        elif harm.reached == "loss":
            monitor.alarms.handle(monitor.passes.check_gradients(harm.site))

    def _apply_update(self) -> None:
        """Make the update that the first run was about to make, and check what it writes."""
        update = self._alarm.before
        if update is None or update.is_skipped or update.skipped_itself:
            return
        self._rewind.save([update.optimizer])
        with suppress(Exception):  # It may need a closure, or other arguments.
            self.calls.update(update.optimizer, update.site)
        self._monitor.alarms.handle(self._monitor.checks.state(site=update.site))

    # The update.

    def redo_update(self, ready: Callable[[Tracer], None]) -> None:
        """Make the update again, with its ruined entries made finite: no copy of them was kept."""
        update, job, monitor = self._alarm.after, self._job, self._monitor
        assert update
        optimizer, is_tolerated = update.optimizer, monitor.checks.harm_checker.is_tolerated
        keeps_writes = self._rewind.goes_on
        with self._keeping_errors():
            self._rewind.save([optimizer, *job.registry.roots()])
            with unobserved():
                ruined = [
                    (tracked.role, tensor, ~tensor.isfinite())
                    for tracked, tensor in job.state_index.everything()
                    if tracked.role != "buffer" and not is_tolerated(tracked)
                    if stats.kind_of(tensor)
                ]
            self._rewind.present.writes.keep(t for _, t, _ in ruined if keeps_writes)
            ready(self.tracer)
            with self._traced(keeps_writes):
                # Zeros come second: they make a 0 / 0 of their own in a trust ratio.
                for weight in (stats.BENIGN, 0.0):
                    with unobserved():
                        for role, tensor, bad in ruined:
                            self.tracer.writes.forget([tensor])
                            tensor.detach().masked_fill_(bad, weight if role == "parameter" else 0)
                        _count_back(optimizer)
                    self.calls.update(optimizer, update.site)
                    monitor.alarms.handle(monitor.checks.state(everything=True, site=update.site))
                    if self.has_ruling:
                        return
                    self.tracer.begin(job.position.context, same_step=False)

    # Compiled code.

    def try_compiled(self) -> None:
        """The step was finite when run eagerly. See whether it fails again as it was, and where."""
        calls = [call for call in self._call_log.calls if call.compiled]
        is_alone = not self.collectives.has_made_one  # Nothing guards those of compiled code.
        is_faithful = calls and is_alone and not (self.obstacle or self.reconstructed)
        if not is_faithful:
            return
        if not self._fails_compiled(compiler.as_it_was):
            return
        names = [f"the call at {frames.place(call.site.stack)}" for call in calls]
        may_compile = not self._rewind.goes_on
        self.compiler, blamed = compiler.conduct(self._fails_compiled, names, may_compile)
        self.error = None  # Only an experiment can have raised one.
        is_backward = any(h.reached == "gradient" for h in self._alarm.harms[:1])
        phase: Any = "backward" if is_backward else "forward"
        self.only_compiled = replace(calls[blamed].site, phase=phase)

    def _fails_compiled(self, stance: compiler.Stance) -> bool | None:
        """Whether the step fails with each compiled call in its stance. None if it can't run."""
        results: list[Any] = []

        def run(call: LoggedCall, make: Callable[[], Any]) -> Any:
            self.draws.expect(call.draws)
            if not call.compiled:
                return make()
            with stance(len(results)):
                results.append(make())
            return results[-1]

        with self._keeping_errors():
            self._go_back()
            with self._rewind.running(eagerly=False):
                run_again(self._call_log, run, eagerly=False)
        if self.obstacle:
            return None
        with unobserved():
            results += [tracked.tensor.grad for tracked in self._job.registry.parameters()]
            return any(stats.kind_of(tensor) for _, tensor in named_floats(results))


def _count_back(optimizer: Optimizer) -> None:
    """Take the latest update off its count of steps."""
    for state in state_of(optimizer).values():
        if isinstance(state, dict) and "step" in state and state["step"] > 0:
            state["step"] -= 1
