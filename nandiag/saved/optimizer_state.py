"""Relate a saved optimizer's numbered slots to parameters: by name in a file, or to live ones."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from nandiag.saved.formats.distributed import with_values
from nandiag.saved.inventory import OptimizerState, ParameterState, Weights, is_copy, is_plain
from nandiag.saved.roles import is_buffer

# State that always has its parameter's shape, unlike Adafactor's or L-BFGS's.
_MOMENTS = ("exp_avg", "momentum_buffer", "square_avg", "sum", "prev", "ax")
# A state dict does not name its algorithm, but the options that it has give it away.
_OPTIONS = {"betas", "amsgrad", "nesterov", "centered", "rho", "lr_decay", "etas", "lambd"}
_OPTIONS |= {"history_size", "momentum_decay", "beta2_decay", "ns_steps"}


def _shape(slot: ParameterState) -> tuple[int, ...] | None:
    moments = (slot.state.get(name) for name in _MOMENTS)
    return next((tuple(moment.shape) for moment in moments if isinstance(moment, Tensor)), None)


def parameter_names(
    optimizer: OptimizerState, weights: Sequence[Weights], *, ordered: bool
) -> dict[int, str]:
    """Name the slots that can be told. `ordered` says that the weights are in the model's order."""
    names = {slot.index: slot.name for slot in optimizer.slots if slot.name}
    slots = defaultdict(list)
    for slot in optimizer.slots:
        if (shape := _shape(slot)) is not None:
            slots[shape].append(slot)
    owners = []
    for found in weights:
        if is_copy(found.label):
            continue
        by_shape = _keys_by_shape(found)
        if all(len(by_shape[shape]) >= len(alike) for shape, alike in slots.items()):
            owners.append(by_shape)
    if names or len(owners) != 1:
        return names
    for shape, alike in slots.items():
        keys = owners[0][shape]
        in_order = ordered and len({slot.group for slot in alike}) == 1
        can_be_paired = len(keys) == len(alike) and (len(keys) == 1 or in_order)
        if can_be_paired:
            names.update((slot.index, key) for slot, key in zip(alike, keys))
    return names


def _keys_by_shape(weights: Weights) -> defaultdict[tuple[int, ...], list[str]]:
    keys, seen = defaultdict(list), set()
    for key, tensor in weights.tensors.items():
        if tensor.is_nested or is_buffer(key, tensor, from_module=weights.from_module):
            continue
        if memory_of(tensor) not in seen:  # Tied weights have one slot.
            seen.add(memory_of(tensor))
            keys[tuple(tensor.shape)].append(key)
    return keys


def memory_of(tensor: Tensor) -> object:
    """A key that is equal for tensors that are tied."""
    try:
        return (tensor.data_ptr() or id(tensor), tensor.shape, tensor.stride())
    except (RuntimeError, ValueError):  # Sparse and uninitialised tensors have no address.
        return id(tensor)


def _algorithm(group: dict[str, Any]) -> tuple[object, ...]:
    """A key that is equal for parameter groups that keep the same state."""
    options = _OPTIONS & group.keys()
    rmsprop_momentum = "centered" in group and group.get("momentum") != 0
    return options, group.get("amsgrad") is True, group.get("centered") is True, rmsprop_momentum


def misfit(saved: OptimizerState, live: Optimizer) -> str | None:
    """Why the saved state cannot be this optimizer's, or None if it can."""
    sizes = [len(group["params"]) for group in saved.groups]
    live_sizes = [len(group["params"]) for group in live.param_groups]
    if sizes != live_sizes:
        return f"its groups have {sizes} parameters in the file and {live_sizes} in the script"
    if list(map(_algorithm, saved.groups)) != list(map(_algorithm, live.param_groups)):
        return "it is the state of another algorithm"
    parameters = [parameter for group in live.param_groups for parameter in group["params"]]
    for slot, parameter in zip(saved.slots, parameters):
        if not is_plain(slot.state):
            return "it holds objects that only --trust-pickle builds"
        if not is_lazy(parameter) and _shape(slot) not in (None, tuple(parameter.shape)):
            return (
                f"parameter {slot.name or slot.index} is {_shape(slot)} in the file "
                f"and {tuple(parameter.shape)} in the script"
            )
    return None


def load_state(saved: OptimizerState, live: Optimizer) -> None:
    groups, packed = live.param_groups, live.state_dict()["param_groups"]
    numbers = [number for group in packed for number in group["params"]]
    # Copied, since the optimizer would keep tensors that map the file.
    state = {n: _copy_of(slot.state) for n, slot in zip(numbers, saved.slots) if slot.state}
    live.load_state_dict({"state": state, "param_groups": packed})
    live.param_groups = groups  # Loading replaced them by copies, and the script may hold them.


def _copy_of(state: dict[Any, Any]) -> dict[Any, Any]:
    whole = {k: with_values(v) if isinstance(v, Tensor) else v for k, v in state.items()}
    return copy.deepcopy(whole)
