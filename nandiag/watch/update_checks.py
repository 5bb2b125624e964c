"""The checks that `watch` makes around each update, with one wait for the device."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from nandiag.compat.tensors import unobserved
from nandiag.loop.incident import Alarm
from nandiag.loop.monitor import LoopMonitor
from nandiag.loop.registry import parameters_of
from nandiag.loop.update import Update
from nandiag.tensors.scalars import Reading


class UpdateChecks:
    """Looks at the gradients before an update, and at whatever it may have ruined after."""

    def __init__(self, monitor: LoopMonitor, written: Callable[[], list[Tensor]]) -> None:
        """`written` lists what the script wrote since the last update, such as averaged weights."""
        self._monitor, self._written_by_script = monitor, written
        self._written: Reading | None = None
        self._states: dict[int, int] = {}  # The id of each optimizer's state. Loading replaces it.

    @property
    def script_wrote_nonfinite(self) -> bool:
        return self._written is not None and not self._written.finite

    def before(self, update: Update) -> Alarm | None:
        monitor = self._monitor
        with unobserved():
            monitor.measure_gradients(update)
            written = self._written_by_script()
            self._written = monitor.queue.norms(written) if written else None
            if buffers := monitor.state_index.busy_buffers():
                monitor.measure_state(buffers)
            device = None
            if update.traits.sharded:  # Such a model only runs again on all its ranks together.
                device = parameters_of(update.optimizer)[0].device
                harms, anywhere = monitor.harm_checker.rule_with_ranks(device)
            else:
                harms = monitor.harm_checker.rule()
                anywhere = bool(harms)
        if not anywhere:
            return None
        return Alarm(harms, lambda: monitor.backend.check_gradients(update), shared_on=device)

    def needs_check_after(self, update: Update) -> bool:
        """False if what the update wrote has to be finite. Call it once for each update."""
        monitor, optimizer = self._monitor, update.optimizer
        fresh = self._states.get(id(optimizer)) != id(optimizer.state)
        self._states[id(optimizer)] = id(optimizer.state)
        if fresh and update.has_calm_gradients and not update.traits.stock:
            with unobserved():
                monitor.harm_checker.tolerate_starting_values(monitor.state_index.optimizer_state())
        due = fresh or update.is_due_for_full_check
        return due or self._written is not None or not update.is_bounded()

    def after(self, update: Update) -> Alarm | None:
        monitor = self._monitor

        def measure_everything() -> None:
            monitor.measure_state(monitor.state_index.everything())

        with unobserved():
            if update.is_due_for_full_check:
                measure_everything()
            else:
                monitor.measure_state(update.written_state())
            harms = monitor.harm_checker.rule()
        if not harms:
            return None
        return Alarm(harms, lambda: monitor.inspect(measure_everything), update.optimizer)
