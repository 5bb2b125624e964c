"""Make a step's logged calls on an edited batch."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nandiag.compat.tensors import unobserved
from nandiag.probe.edit import Edit
from nandiag.rerun.logged_call import LoggedCall, Output
from nandiag.source.flow import Flow, flow_from
from nandiag.tensors import rng
from nandiag.tensors.containers import tensors_in
from nandiag.tensors.rng import RngState

_SIZES = ("size", "__len__")

Beneath = Callable[[LoggedCall, Callable[[], Any]], Any]


class EditFeeder:
    """Gives one run of the calls the edited tensors, sizes and random numbers."""

    def __init__(self, edit: Edit, device: torch.device | None, beneath: Beneath) -> None:
        """`beneath` makes a call as if the script's frames were around it."""
        self.index = -1  # Of the latest call.
        self._edit, self._device, self._beneath = edit, device, beneath
        self._rng: RngState | None = None  # If the run has left the recorded random numbers.
        self._sizes_read: list[Flow] = []
        self._outputs = {
            own.source: values for own, values in edit.values.items() if type(own.source) is Output
        }

    def replace_given_tensors(self) -> None:
        """Edit the tensors that come from outside the step. Their state must have been saved."""
        for own, values in self._edit.values.items():
            if isinstance(own.source, Tensor):
                replace_values(own.source, values)

    def make_call(self, call: LoggedCall, make: partial[Any]) -> Any:
        self.index += 1
        edit = self._edit
        draws_anew = bool(call.rng and edit.skipped_draws)
        with unobserved():
            if draws_anew and self._rng:
                self._rng.restore()
            elif draws_anew:
                rng.skip_draws(edit.skipped_draws, self._device)
        uses_a_size = any(flow.reaches(call.site.stack) for flow in self._sizes_read)
        needs_new_size = uses_a_size and call.name not in _SIZES
        if edit.sizes and needs_new_size:
            make = _with_sizes(make, *edit.sizes)
        if call.name in ("backward", "grad"):
            make = _retaining(make, 2 if call.is_backward else 3)
        value = self._beneath(call, make)
        reads_a_size = call.name in _SIZES or type(value) is torch.Size
        if edit.sizes and reads_a_size:
            self._sizes_read.append(flow_from(call.site.stack))
        if draws_anew:
            with unobserved():
                self._rng = RngState.of_torch(self._device)
        for position, tensor in enumerate(tensors_in(value, any_object=True)):
            if (values := self._outputs.get(Output(self.index, position))) is not None:
                replace_values(tensor, values)
        return value


def replace_values(tensor: Tensor, values: Tensor) -> None:
    """Give the tensor other memory. What it is a view of, such as the dataset, stays as it is."""
    with unobserved():
        tensor.data = values.to(tensor.device, copy=True)


def _retaining(make: partial[Any], position: int) -> partial[Any]:
    """Keep the graph: the pass may run on into one that the script has yet to differentiate."""
    if len(make.args) > position:
        return partial(
            make.func, *make.args[:position], True, *make.args[position + 1 :], **make.keywords
        )
    return partial(make, retain_graph=True)


def _with_sizes(make: partial[Any], old: int, new: int) -> partial[Any]:
    """Replace the batch size, which a call like `x.view(len(x), -1)` holds as a plain number."""

    def resized(value: Any) -> Any:
        if type(value) in (tuple, list, torch.Size):
            return type(value)(resized(item) for item in value)
        return new if type(value) is int and value == old else value

    return partial(make.func, *map(resized, make.args), **make.keywords)
