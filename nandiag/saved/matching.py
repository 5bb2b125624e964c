"""Compare the keys and shapes of saved weights with those of one live model."""

from __future__ import annotations

import logging
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from nandiag.harm import is_bookkeeping
from nandiag.saved.formats.distributed import has_values, with_values
from nandiag.saved.inventory import Weights, is_plain
from nandiag.saved.optimizer_state import memory_of
from nandiag.saved.roles import unwrapped
from nandiag.saved.wording import listed
from nandiag.tensors.stats import same_values

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Match:
    """One way to read saved weights as a model's state."""

    model: nn.Module
    weights: Weights
    prefix: str  # Of the saved keys.
    keys: dict[str, str]  # From the model's key to the file's.
    missing: list[str]
    unexpected: list[str]
    reshaped: list[str]

    @property
    def label(self) -> str:
        return ".".join((*self.weights.path, self.prefix)).rstrip(".")

    @property
    def faults(self) -> int:
        return len(self.missing) + len(self.unexpected) + len(self.reshaped)

    def describe_faults(self) -> str:
        kinds = {
            "Missing from the file": self.missing,
            "Not in the model": self.unexpected,
            "Shapes differ": self.reshaped,
        }
        return "\n".join(f"{kind}: {listed(keys)}." for kind, keys in kinds.items() if keys)

    def load(self) -> None:
        # Going through the model's own hooks builds lazy layers and resizes observers.
        state = self.model.state_dict()
        state.update({key: self._value_of(key) for key in self.keys})
        self.model.load_state_dict(state)

    def _value_of(self, key: str) -> Any:
        value = self.weights.items[self.keys[key]]
        return with_values(value) if isinstance(value, Tensor) else value

    def is_loaded(self) -> bool:
        """Whether the model's parameters are already these."""
        state = self.model.state_dict(keep_vars=True)
        weights = ((k, state[k]) for k in self.keys if isinstance(state[k], nn.Parameter))
        return all(
            not nn.parameter.is_lazy(own) and same_values(own, self._value_of(key).to(own.dtype))
            for key, own in weights
        )


class LiveModel:
    """A model of the script, under each naming that a file may use for its state."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.state: dict[str, Any] = model.state_dict(keep_vars=True)
        self._tensors = {k: v for k, v in self.state.items() if isinstance(v, Tensor)}
        self._buffers = {unwrapped(k) for k, _ in model.named_buffers(remove_duplicate=False)}
        self._namings = [_by_plain_name(self.state)]
        if renamed := _transformers_names(model):
            self._namings.append({renamed.get(k, n): k for n, k in self._namings[0].items()})

    def matches(self, weights: Weights) -> Iterator[Match]:
        saved = _by_plain_name(weights.items)
        for naming in self._namings:
            learned = [n for n, k in naming.items() if isinstance(self.state[k], nn.Parameter)]
            for own_prefix in _shared_prefixes(learned):
                own = _under(own_prefix, naming)
                for prefix in _wrapper_prefixes(saved, own):
                    yield self._compare(own, weights, prefix, _under(prefix, saved))

    def _compare(
        self, own: dict[str, str], weights: Weights, prefix: str, saved: dict[str, str]
    ) -> Match:
        items = weights.items
        keys = {
            key: saved[name]
            for name, key in own.items()
            if name in saved and self._takes(key, items[saved[name]])
        }
        # Safetensors keeps only one of several tied weights.
        filled = {memory_of(self._tensors[key]) for key in keys if key in self._tensors}
        missing = [
            name
            for name, key in own.items()
            if key in self._tensors and memory_of(self._tensors[key]) not in filled
        ]
        unexpected = [
            prefix + name
            for name, key in saved.items()
            if name not in own
            and name not in self._buffers  # Persistent only when the file was written.
            and isinstance(items[key], Tensor)
            and not is_bookkeeping((), name, items[key], in_state_dict=weights.is_state_dict)
        ]
        reshaped = [
            f"{unwrapped(key)} is {tuple(items[source].shape)} in the file "
            f"and {tuple(self.state[key].shape)} in the model"
            for key, source in keys.items()
            if self._has_fixed_shape(key) and items[source].shape != self.state[key].shape
        ]
        return Match(self.model, weights, prefix, keys, missing, unexpected, reshaped)

    def _takes(self, key: str, value: Any) -> bool:
        if key in self._tensors:
            return isinstance(value, Tensor) and has_values(value) and not value.is_nested
        return is_plain(value)  # Extra state.

    def _has_fixed_shape(self, key: str) -> bool:
        if key not in self._tensors or is_lazy(self.state[key]):
            return False
        try:
            owner = self.model.get_submodule(key.rpartition(".")[0])
        except AttributeError:  # A hook made up the key.
            return True
        return not type(owner).__module__.startswith("torch.ao.quantization")


def _by_plain_name(keys: Iterable[str]) -> dict[str, str]:
    """Map each name without wrappers to its key, unless that would merge two keys."""
    counts = Counter(map(unwrapped, keys))
    return {unwrapped(key) if counts[unwrapped(key)] == 1 else key: key for key in keys}


def _under(prefix: str, names: dict[str, str]) -> dict[str, str]:
    return {name[len(prefix) :]: key for name, key in names.items() if name.startswith(prefix)}


def _prefixes(name: str) -> list[str]:
    return ["", *(name[: end + 1] for end, letter in enumerate(name) if letter == ".")]


def _shared_prefixes(names: list[str]) -> list[str]:
    """The wrappers that a model may have around the part that was saved."""
    candidates = _prefixes(names[0] if names else "")
    return [prefix for prefix in candidates if all(name.startswith(prefix) for name in names)]


def _wrapper_prefixes(saved: dict[str, str], own: dict[str, str]) -> list[str]:
    """The prefixes under which the file may hold the model, such as Lightning's `model.`."""
    # A bare layer's `weight` and `bias` would be found inside any model.
    if not any("." in name for name in own):
        return _shared_prefixes(list(saved))
    found = (p for name in saved for p in _prefixes(name) if name[len(p) :] in own)
    return list(dict.fromkeys(["", *found]))


def _transformers_names(model: nn.Module) -> dict[str, str]:
    """Map keys to the older names under which Transformers 5 saves some models."""
    loading = sys.modules.get("transformers.core_model_loading")
    inner = next((module for module in model.modules() if hasattr(module, "save_pretrained")), None)
    if loading is None or inner is None:
        return {}
    # Stand-ins on the meta device, since some conversions copy their tensors.
    try:
        state = inner.state_dict()
        probes = {key: tensor.to("meta") for key, tensor in state.items()}
        written = loading.revert_weight_conversion(inner, dict(probes))
    except Exception:  # Not a public function: without it, the keys are reported as they are.
        log.debug("transformers did not say how it renames keys", exc_info=True)
        return {}
    names = {id(probe): name for name, probe in written.items()}
    renames = {key: names[id(p)] for key, p in probes.items() if names.get(id(p), key) != key}
    prefix = next(name for name, module in model.named_modules() if module is inner)
    prefix += "." if prefix else ""
    return {prefix + key: unwrapped(prefix + name) for key, name in renames.items()}
