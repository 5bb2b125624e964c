"""The one place that acts on what the checks find."""

from __future__ import annotations

import logging
import threading

from nandiag.checks.harm_checker import HarmChecker
from nandiag.checks.incident import Alarm, Incident
from nandiag.job.job import Job
from nandiag.loop.agreement import Agreement
from nandiag.loop.backend import Backend
from nandiag.loop.policy import Policy

log = logging.getLogger(__name__)


class Alarms:
    """Has each alarm examined, and hands the fault to the policy."""

    def __init__(
        self, job: Job, harm_checker: HarmChecker, backend: Backend, policy: Policy
    ) -> None:
        self.incident, self.agreement = Incident(), Agreement(job, backend, policy)
        self._job, self._harm_checker = job, harm_checker
        self._backend, self._policy = backend, policy

    def handle(self, alarm: Alarm | None) -> None:
        """Examine what a check has returned, and report it if it is harm."""
        if alarm is None:
            return
        for harm in alarm.harms:
            step, names = self._job.counter.step(harm.site.moment), harm.names[:5]
            log.debug("step %d: non-finite %s: %s", step, harm.reached, names)
        self._job.threads.working.add(threading.get_ident())
        if not self._policy.is_new(alarm):
            return
        incident = self.incident
        incident.seen = incident.seen or next(iter(alarm.harms), None)
        incident.skipping = alarm.skipping or incident.skipping
        try:
            is_due = self._backend.examine(alarm, incident, self._policy.goes_on)
        except Exception as error:  # The harm is real, whether or not its origin can be found.
            self._job.notes.step_aside("The origin of a fault", error)
            is_due = True
        for bad in (bad for harm in alarm.harms for bad in harm.bad_tensors):
            if bad.tracked:  # Harm to state is a change, which is reported once.
                self._harm_checker.tolerate(bad.tracked, bad.kind)
        if is_due:
            self._report()
        elif not incident.harms:
            self.drop_incident()

    def handle_together(self, alarm: Alarm | None) -> None:
        """For a step that ends with no update. All ranks of its model come here, alarm or not."""
        self.handle(self.agreement.share(alarm))

    def report_harm(self) -> None:
        """Report the harm that was waiting for its step to end, if there is any."""
        if self.incident.harms:
            self._report()

    def _report(self) -> None:
        if not self.incident.reported:
            self.incident.reported = True
            self._policy.on_harm(self.incident)
        self.drop_incident()

    def drop_incident(self) -> None:
        """Put back what the examination has changed, and let training go on."""
        log.debug("training goes on")
        self.incident.cleanup.close()
        incident, self.incident = self.incident, Incident()
        if incident.reported:
            self._policy.after_harm()
