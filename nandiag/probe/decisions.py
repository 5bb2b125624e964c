"""Tell whether the script itself would have made the logged calls on an edited batch.

A trial repeats the calls, but not the Python between them. That Python can only act otherwise if
it reads another value out of a tensor, and every such read is in the log.
"""

from __future__ import annotations

import math
import pickle
from typing import Any

import torch

from nandiag import frames
from nandiag.probe.trial import Outcome
from nandiag.rerun.call_log import CallLog, LoggedCall
from nandiag.rerun.functions import function_traits
from nandiag.source import guards
from nandiag.source.flow import flow_from


def first_doubt(call_log: CallLog, unedited: Outcome, edited: Outcome) -> str | None:
    """The place at which the script may turn another way before the harm, if there is one."""
    calls = call_log.calls[: edited.harmed_at]
    passes = [index for index, call in enumerate(call_log.calls) if call.is_backward]
    last_pass = max(passes, default=len(calls))
    for index, call in enumerate(calls):
        if edited.reads.get(index) == unedited.reads.get(index) or index not in edited.reads:
            continue
        value = pickle.loads(edited.reads[index])
        is_only_logged = index > last_pass and type(value) is float and math.isfinite(value)
        if is_only_logged or guards.gives_up_at(call.site.stack):
            continue
        if _matters(call, value, call_log.calls[index + 1 : len(calls) + 1]):
            return frames.place(call.site.stack) or "a line that is not the script's own"
    return None


def _matters(read: LoggedCall, value: Any, later: list[LoggedCall]) -> bool:
    """Whether the script tests the value, or computes with it in a call that holds the old one."""
    flow = flow_from(read.site.stack)
    if read.name == "__bool__" or flow.is_tested:
        return True
    if type(value) is torch.Size or read.name in ("size", "__len__"):  # Trials replace those.
        return False
    return any(flow.reaches(c.site.stack) for c in later if not function_traits(c.name).reads)
