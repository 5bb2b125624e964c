"""Put the harm that the loop's checks have seen on the record, with where it came from."""

from __future__ import annotations

import logging
from dataclasses import replace

from torch import Tensor

from nandiag import causes
from nandiag.checks.harm_checker import BadTensor, Harm
from nandiag.checks.incident import Incident
from nandiag.diagnosis import Kind
from nandiag.harm import (
    can_be_ignored_by_origin,
    is_intended_in_a_save,
    is_intended_in_state,
    looks_written,
)
from nandiag.job.job import Job
from nandiag.job.position import Site
from nandiag.models.registry import StateTensor
from nandiag.tape.ops import Check
from nandiag.tape.provenance import Origin, earliest, start
from nandiag.tensors.stats import bad_elements, first_true
from nandiag.trace.kernels import Kernels
from nandiag.trace.op_buffer import OpBuffer
from nandiag.trace.op_checker import OpChecker
from nandiag.trace.record import LiveProvenance, LiveRef
from nandiag.trace.storages import StorageTable
from nandiag.trace.taint import TaintTracker

log = logging.getLogger(__name__)

_MOST_STATE_CHECKED = 64 << 20  # Bytes of harmed state that a tape follows; the rest is named.


class HarmRecorder:
    """Tells intended values from harm by their origins, and adds the harm to an incident."""

    def __init__(
        self,
        kernels: Kernels,
        storages: StorageTable,
        checker: OpChecker,
        tracker: TaintTracker,
        op_buffer: OpBuffer,
        job: Job,
    ) -> None:
        self._kernels, self._storages, self._checker = kernels, storages, checker
        self._tracker, self._op_buffer, self._job = tracker, op_buffer, job

    def found_in_state(self, tracked: StateTensor, tensor: Tensor, kind: Kind, site: Site) -> None:
        """Put values that were loaded or set into a model down to its state, and not to data."""
        self._checker.flush()
        ref = self._storages.ref(tensor)
        provenances = self._tracker.provenances(ref)
        if not provenances:
            sight = "mask" if looks_written(tensor, kind) else kind
            provenances = [
                self._tracker.arrive(ref, sight, site, self._op_buffer.serial + 1, counts=False)
            ]
        renamed = [_as_state(p, tracked, tensor, kind, site) for p in provenances]
        if renamed != provenances:
            self._op_buffer.disown(ref.storage)
        self._tracker.mark(ref, tuple(renamed))

    def examine(self, harm: Harm, incident: Incident) -> None:
        """Add the harm to the incident, unless all its values turn out to be intended."""
        self._kernels.check_written(bad.tensor for bad in harm.bad_tensors)
        self._checker.flush()
        refs: list[tuple[str, LiveRef]] = []
        provenances: list[LiveProvenance] = []
        harmed, size = [], 0
        for bad in harm.bad_tensors:
            if bad.tracked:
                self.found_in_state(bad.tracked, bad.tensor, bad.kind, harm.site)
            ref = self._storages.ref(bad.tensor)
            own = self._tracker.provenances(ref) or [
                self._tracker.arrive(ref, bad.kind, harm.site, self._op_buffer.serial + 1)
            ]
            if all(self._is_intended(p, harm, bad.tracked) for p in own):
                log.debug("%s is intended", bad.name)
                continue
            harmed.append(bad)
            if not bad.tracked or size < _MOST_STATE_CHECKED:
                size += bad.tensor.nbytes
                refs.append((bad.name, ref))
                provenances += own
        if not refs:
            return
        refs += [(name, self._storages.ref(tensor)) for name, tensor in harm.beside]
        check = Check(harm.reached, refs, harm.site, harm.only, earliest(provenances))
        self._op_buffer.add_check(check)
        self._op_buffer.freeze(incident.cleanup)
        incident.harms.append(replace(harm, bad_tensors=harmed))
        incident.checks.append(check)

    def follow_into_gradients(self, incident: Incident) -> None:
        """Add the NaN that an Inf in an optimizer's state has made before any update."""
        harm, job = incident.harms[-1], self._job
        if harm.reached != "optimizer_state" or harm.site.optimizer:
            return
        origins = {provenance.origin for provenance in incident.checks[-1].provenances}
        weights = [tracked.tensor for tracked in job.registry.parameters()]
        for name, gradient in job.state_index.gradients(weights)[0]:
            own = self._tracker.provenances(self._storages.ref(gradient))
            if any(p.first_nan and p.origin in origins for p in own):
                bad = BadTensor(name, gradient, "nan")
                self.examine(Harm("gradient", harm.site, [bad]), incident)
                return

    def _is_intended(
        self, provenance: LiveProvenance, harm: Harm, tracked: StateTensor | None
    ) -> bool:
        origin, became_nan = provenance.origin, provenance.first_nan is not None
        if tracked and is_intended_in_state(
            origin.nature, tracked.role, tracked.name, became_nan=became_nan
        ):
            return True
        if harm.reached == "saved" and is_intended_in_a_save(origin.nature):
            return True
        layer = (
            origin.site.layer if can_be_ignored_by_origin(harm.reached, harm.site.phase) else None
        )
        return self._job.ignore.matches(layer and layer.path)


def _as_state(
    provenance: LiveProvenance, tracked: StateTensor, tensor: Tensor, kind: Kind, site: Site
) -> LiveProvenance:
    origin = provenance.origin
    unnamed = origin.site.phase == "state" and "tensor" not in origin.details
    is_settled = provenance.intended or provenance.entered is not None
    may_be_state = unnamed or origin.is_data
    if is_settled or not may_be_state:
        return provenance
    stack = origin.site.stack if origin.op else ()
    found = {
        "output": causes.summarise(tracked.name, tensor),
        "element": first_true(bad_elements(tensor)),
    }
    details = {**found, **origin.details, "tensor": tracked.name}
    site = replace(site, phase="state", layer=tracked.layer, stack=stack, optimizer=None)
    nature = "state" if origin.nature in ("made", "arrived") else origin.nature
    return start(Origin(origin.serial, site, kind, nature, origin.op, origin.ref, details))
