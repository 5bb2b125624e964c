"""Tell from a tensor's name and values what it is for. A file says no more than that."""

from __future__ import annotations

import re

from torch import Tensor, nn

from nandiag.saved.inventory import KeyPath
from nandiag.saved.measuring import Measured

WRAPPERS = ("module", "_orig_mod")  # What DistributedDataParallel and torch.compile add to names.

_LEARNED = {"weight", "bias", "running"}
_SENTINELS = {"best", "kth", "min", "max", "low", "high", "lower", "upper", "bound", "bounds"}
_SENTINELS |= {"limit", "threshold", "mask", "inf"}
_METRICS = {"loss", "losses", "metric", "metrics", "score", "scores", "acc", "accuracy", "history"}
_METRICS |= {"best", "ppl", "perplexity", "rng"}
_SECTIONS = {"callbacks", "loops", "scheduler", "schedulers", "scaler", "metrics", "history"}
_SECTIONS |= {"hyper", "hparams", "args", "config", "cfg", "log", "logs", "losses"}
_BUFFER = re.compile(r"(^|\.)(running_\w+|num_batches_tracked|n_averaged|m(in|ax)_val|\w*mask)$")


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+", name.lower()))


def _own_words(name: str) -> set[str]:
    """The words in the last part of a dotted name that is not an index."""
    return _words(next((part for part in reversed(name.split(".")) if not part.isdigit()), ""))


def is_buffer(key: str, tensor: Tensor, *, from_module: bool) -> bool:
    if from_module or isinstance(tensor, nn.Parameter):
        return not isinstance(tensor, nn.Parameter)
    return bool(_BUFFER.search(key)) or not (tensor.is_floating_point() or tensor.is_complex())


def is_bookkeeping(path: KeyPath, key: str, tensor: Tensor, *, in_state_dict: bool) -> bool:
    """A logged loss, a best score or a callback's state: no model computes with it."""
    own = _own_words(".".join((*path, key)))
    if own & _LEARNED or isinstance(tensor, nn.Parameter):
        return False
    if in_state_dict and "." in key:
        return False
    in_section = bool(_words(" ".join(path)) & _SECTIONS)
    return in_section or bool(own & _METRICS) or (tensor.numel() == 1 and not in_state_dict)


def is_intended(key: str, tensor: Tensor, measured: Measured) -> bool:
    """Whether its infinite or extreme values are a mask or a sentinel. A NaN never is."""
    if measured.nan or (isinstance(tensor, nn.Parameter) and tensor.requires_grad):
        return False
    own = _own_words(key)
    if own & _LEARNED and not own & _SENTINELS:
        # GPT-2 calls its causal mask `bias`. A real bias has one dimension.
        return measured.is_mask and "bias" in own and tensor.dim() > 1
    return measured.is_mask or bool(own & _SENTINELS)


def unwrapped(key: str) -> str:
    *layers, name = key.split(".")
    return ".".join([*(layer for layer in layers if layer not in WRAPPERS), name])
