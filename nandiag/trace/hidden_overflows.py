"""Notice finite values that overflowed to Inf, and that a clamp then made finite again."""

from __future__ import annotations

from nandiag.history.curves import HistoryRecorder
from nandiag.trace.record import LiveOp
from nandiag.trace.taint import TaintTracker

# From finite operands, these make an Inf only by overflowing. A log or a quotient may mean its Inf.
_OVERFLOWING = frozenset(
    {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "convolution", "_to_copy", "copy"}
    | {"add", "sub", "mul", "addcmul", "sum", "cumsum", "prod", "exp", "linalg_vector_norm"}
)


def note_hidden(op: LiveOp, tracker: TaintTracker, history: HistoryRecorder) -> None:
    """Note each layer whose overflow reaches this op, which is a clamp or a `nan_to_num`."""
    if op.site.phase != "forward":
        return
    for provenance in (p for ref in op.reads for p in tracker.provenances(ref)):
        origin = provenance.origin
        is_overflow = (
            origin.nature == "made" and origin.kind == "inf" and _base(origin.op) in _OVERFLOWING
        )
        if is_overflow and origin.site.layer is not None and origin.site.phase == "forward":
            history.note_hidden_overflow(origin.site.layer, op.traits.base, op.site)


def _base(name: str | None) -> str:
    return name.split(".")[1].removesuffix("_") if name and "." in name else ""
