"""How a suspect names an op and its place."""

from __future__ import annotations

from nandiag.causes.phrases import is_narrow
from nandiag.diagnosis import Event, Suspect, SuspectKind, code_of
from nandiag.suspects.terms import Step

_FAMILIAR = {
    "to_copy": "the cast",
    "copy": "the cast",
    "rsub": "sub",
    "addmm": "the linear layer",
    "mm": "the matrix product",
    "bmm": "the matrix product",
    "convolution": "the convolution",
    "linalg_vector_norm": "norm",
}


def name_of(step: Step) -> str:
    return step.op.site.grad_fn or _FAMILIAR.get(step.name, step.name)


def sentence(text: str) -> str:
    """Capitalise a leading "the". An op's name keeps its case."""
    return f"The {text[4:]}" if text.startswith("the ") else text


def at_site(kind: SuspectKind, why: str, remedy: str, site: Event, step: int) -> Suspect:
    code = code_of(site)
    return Suspect(kind, why, remedy, step, site.layer, None, site.file, site.line, code=code)


def is_cured_by_a_wider_type(culprit: Step) -> bool:
    """Whether the dtype is one that ordinary values overflow, so the origin's remedy is real."""
    return is_narrow(culprit.result.dtype)
