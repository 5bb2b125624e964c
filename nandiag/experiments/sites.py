"""Where an op is in the user's code, and whether the user can edit it there."""

from __future__ import annotations

from dataclasses import replace

from nandiag import frames
from nandiag.diagnosis import Event, Frame
from nandiag.tape.ops import Op
from nandiag.verdict import advice


def own_frame(site: Event) -> Frame | None:
    """The user's innermost frame. In a backward pass that may be a custom function's."""
    return next((frame for frame in reversed(site.stack) if frame.user), None)


def is_in_custom_backward(op: Op) -> bool:
    frame = own_frame(op.site)
    is_elsewhere = frame is not None and frame.line != op.site.line
    return op.site.phase == "backward" and is_elsewhere


def on_line(op: Op) -> str:
    if frames.in_a_library(op.site.stack):
        return frames.on_line(op.site)
    frame = own_frame(op.site)
    return f" on line {frame.line}" if frame else ""


def library_of(op: Op) -> str | None:
    """The layer or function that holds the op, if that is not the user's code."""
    return advice.enclosing_library(replace(op.site, op=op.name))


def is_called_directly(op: Op) -> bool:
    """Whether nothing but torch lies between the user's line and the op."""
    return all(frames.is_torch_file(frame.file) for frame in frames.called_by_user(op.site.stack))
