"""Answer from the tracer's record who wrote a tensor, and whether that may have harmed it."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from nandiag.checks.harm_checker import HarmChecker
from nandiag.checks.state import WriteRecord
from nandiag.compat import names
from nandiag.compat.tensors import unobserved
from nandiag.diagnosis import Kind
from nandiag.job.job import Job
from nandiag.job.position import Site
from nandiag.models.registry import StateTensor
from nandiag.trace.harms import HarmRecorder
from nandiag.trace.op_buffer import OpBuffer
from nandiag.trace.op_checker import OpChecker
from nandiag.trace.storages import StorageTable
from nandiag.trace.taint import TaintTracker


class TracedWrites(WriteRecord):
    """Knows each storage's latest writer, and the origin of every non-finite value in it."""

    def __init__(
        self,
        storages: StorageTable,
        checker: OpChecker,
        tracker: TaintTracker,
        op_buffer: OpBuffer,
        harms: HarmRecorder,
        harm_checker: HarmChecker,
        job: Job,
    ) -> None:
        self._storages, self._checker, self._tracker = storages, checker, tracker
        self._op_buffer, self._harms, self._harm_checker = op_buffer, harms, harm_checker
        self._job = job

    def changed(self) -> bool:
        self._checker.flush()
        return self._tracker.take_dirty()

    def measure_state(
        self, state: Sequence[tuple[StateTensor, Tensor]], site: Site, everything: bool
    ) -> None:
        if not everything:
            self._checker.flush()
            infos = (self._storages.find(tensor.untyped_storage()) for _, tensor in state)
            state = [entry for entry, info in zip(state, infos) if info and info.taints]
        if state:
            self._harm_checker.state(state, site, origin_known=True)

    def is_unwritten(self, tensor: Tensor) -> bool:
        for ref in self._storages.refs_of(tensor):
            if ref.storage.nature == "blank" and ref.storage.writer is None:
                with unobserved():
                    return names.version(tensor) <= 0
        return False

    def was_never_initialised(self, weight: Tensor) -> bool:
        return self.is_unwritten(weight)

    def maker_of(self, tensor: Tensor) -> tuple[str, Site] | None:
        self._checker.flush()
        origins = (p.origin for p in self._tracker.provenances(self._storages.ref(tensor)))
        return next(((o.op, o.site) for o in origins if o.op and o.nature == "made"), None)

    def was_made(self, tensor: Tensor) -> bool:
        """Whether an op computed its non-finite values, unlike a mask's or the data's."""
        if self._job.queue.is_remote(tensor):
            self._checker.flush()
        provenances = self._tracker.provenances(self._storages.ref(tensor))
        return any(provenance.origin.nature == "made" for provenance in provenances)

    def has_overflowed(self, output: Tensor) -> bool:
        return self.was_made(output)

    def wrote_parameters(self) -> bool:
        tensors = [tracked.tensor for tracked in self._job.registry.parameters()]
        with unobserved():
            sites = [ref.storage.site for ref, _ in self._storages.parts(tensors)]
        return any(site and site.phase == "optimizer" for site in sites)

    def found_in_state(self, tracked: StateTensor, tensor: Tensor, kind: Kind, site: Site) -> None:
        self._harms.found_in_state(tracked, tensor, kind, site)

    def forget(self, tensors: list[Tensor]) -> None:
        for ref, _ in self._storages.parts(tensors):
            self._op_buffer.disown(ref.storage, changes=False)
            ref.storage.forget_values()
