"""Decide which saved state goes into which of the script's models and optimizers, and load it."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from nandiag.errors import UsageError
from nandiag.harm import is_bookkeeping
from nandiag.saved.inventory import OptimizerState, Weights, is_copy
from nandiag.saved.matching import LiveModel, Match
from nandiag.saved.opening import Saved
from nandiag.saved.optimizer_state import load_state, misfit
from nandiag.saved.roles import WRAPPERS
from nandiag.saved.wording import listed, one_line


def load_into(
    saved: Saved, models: Sequence[nn.Module], optimizers: Sequence[Optimizer]
) -> tuple[str, ...]:
    """Load weights and optimizer state in place, and return notes. A mismatch changes nothing.

    Models or optimizers that nothing else tells apart are paired with the file's in order.
    """
    saved.check_unchanged()
    # A wrapper, such as Accelerate's, shares its groups with the optimizer inside it.
    optimizers = list({id(optimizer.param_groups): optimizer for optimizer in optimizers}.values())
    notes: list[str] = []
    matches = _pair_models(saved, models, optimizers, notes)
    pairs = _pair_optimizers(saved.inventory.optimizers, optimizers, notes)
    try:
        for match in matches:
            match.load()
        for state, optimizer in pairs:
            load_state(state, optimizer)
    except Exception as error:  # The script's own loading hooks may refuse.
        raise UsageError(f"Cannot load {saved.path}: {one_line(error, limit=400)}.") from None
    return tuple(notes)


def is_loaded(saved: Saved, models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> bool:
    """Whether the models have the file's weights. Raises if those could never be loaded."""
    saved.check_unchanged()
    return all(match.is_loaded() for match in _pair_models(saved, models, optimizers, []))


def _pair_models(
    saved: Saved, models: Sequence[nn.Module], optimizers: Sequence[Optimizer], notes: list[str]
) -> list[Match]:
    sources = _sources(saved.inventory.weights)
    if not sources:
        raise UsageError(f"{saved.path} holds no weights to load. {' '.join(saved.notes)}".strip())
    trained = _trained(models, optimizers)
    options: dict[nn.Module, list[Match]] = {}
    for live in map(LiveModel, sorted(models, key=lambda model: model not in trained)):
        if live.state:
            matches = [match for found in sources for match in live.matches(found)]
            options[live.model] = sorted(matches, key=_preference)
    chosen: dict[nn.Module, Match] = {}
    used: set[int] = set()  # The ids of saved tensors.
    for model, matches in options.items():
        fits = [match for match in matches if _fits(match) and not _tensor_ids(match) <= used]
        if fits:
            chosen[model] = fits[0]
            used |= _tensor_ids(fits[0])
            also = f" It also fits {listed(m.label for m in fits[1:] if m.label)}."
            rivals = any(m.label and not _tensor_ids(m) <= used for m in fits[1:])
            source = f"'{fits[0].label}'" if fits[0].label else "the weights"
            notes.append(f"Loaded {source} into {_name(model)}.{also if rivals else ''}")

    unloaded = [model for model in options if model not in chosen and _has_parameters(model)]
    # What is left of the file once every model that fits has had its part, spare copies too.
    placed = used.union(*(_tensor_ids(m) for ms in options.values() for m in ms if _fits(m)))
    misses = [m for model in unloaded if model in trained for m in options[model]]
    if any(model in chosen for model in trained):
        misses = [match for match in misses if not _tensor_ids(match) <= placed]
    elif not misses:
        raise UsageError(f"The script has no model with parameters to load {saved.path} into.")
    if misses:
        closest = min(misses, key=lambda match: (-len(match.keys), match.faults))
        name = _name(closest.model)
        raise UsageError(f"{saved.path} does not fit {name}.\n{closest.describe_faults()}")

    if unloaded:
        notes.append(f"The file has no weights for {listed(map(_name, unloaded))}.")
    if spare := _spare(saved.inventory.weights, used):
        notes.append(f"Not loaded, since no model takes them: {listed(spare)}.")
    return list(chosen.values())


def _sources(weights: list[Weights]) -> list[Weights]:
    """The file's dicts, and all of them as one, for a model that has them as its children."""
    nested = [found for found in weights if found.path and found.is_state_dict]
    merged = {f"{w.path[-1]}.{key}": value for w in nested for key, value in w.items.items()}
    return [*weights, Weights((), merged)] if len(nested) > 1 else weights


def _trained(models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> list[nn.Module]:
    """The models that matter most, as opposed to a frozen teacher or a moving average."""
    updated = {id(p) for o in optimizers for group in o.param_groups for p in group["params"]}
    return (
        [model for model in models if any(id(p) in updated for p in model.parameters())]
        or [model for model in models if any(p.requires_grad for p in model.parameters())]
        or [model for model in models if _has_parameters(model)]
    )


def _preference(match: Match) -> tuple[bool, bool, int]:
    """A sort key: the weights proper before a moving average, and `critic` for the class Critic."""
    named_alike = _name(match.model).lower() in match.label.lower()
    return is_copy(match.label), not named_alike, -len(match.keys)


def _fits(match: Match) -> bool:
    return bool(match.keys) and not match.faults


def _tensor_ids(match: Match) -> set[int]:
    values = (match.weights.items[key] for key in match.keys.values())
    return {id(value) for value in values if isinstance(value, Tensor)}


def _has_parameters(model: nn.Module) -> bool:
    return next(model.parameters(), None) is not None


def _name(model: nn.Module) -> str:
    children = list(model.named_children())
    if len(children) == 1 and children[0][0] in WRAPPERS:
        return _name(children[0][1])
    return type(model).__name__


def _spare(weights: list[Weights], used: set[int]) -> list[str]:
    return [
        ".".join((*found.path, key))
        for found in weights
        for key, tensor in found.tensors.items()
        if id(tensor) not in used
        and not is_bookkeeping(found.path, key, tensor, in_state_dict=found.is_state_dict)
    ]


def _pair_optimizers(
    states: Sequence[OptimizerState], optimizers: Sequence[Optimizer], notes: list[str]
) -> list[tuple[OptimizerState, Optimizer]]:
    """Pair saved states with optimizers. A misfit is only a note: a fix may be a new optimizer."""
    pairs, left = [], list(states)
    for optimizer in optimizers:
        name = type(optimizer).__name__
        state = next((state for state in left if misfit(state, optimizer) is None), None)
        if state:
            left.remove(state)
            pairs.append((state, optimizer))
            notes.append(f"Loaded '{state.label}' into {name}; hyperparameters are the script's.")
        elif left:
            why = misfit(left[0], optimizer)
            notes.append(f"{name} starts afresh. '{left[0].label}' does not fit it: {why}.")
        else:
            notes.append(f"{name} starts afresh: the file has no state for it.")
    if left and not optimizers:
        notes.append("The optimizer state was not loaded: the script has no optimizer yet.")
    return pairs
