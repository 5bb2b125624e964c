"""The one definition of harm: which non-finite values count, and which are intended.

A NaN or an Inf is harm when it reaches a loss that is differentiated, a gradient that is applied,
the model's or the optimizer's state, weights that are saved, or an output or a loss in evaluation.
The loop, the tracer, a tape and a scan each measure in their own way, and all ask this module what
their findings mean.
"""

from __future__ import annotations

import inspect
import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from types import CodeType
from typing import Literal

import torch
from torch import Tensor, nn

from nandiag import words
from nandiag.diagnosis import Kind, Phase, Reached
from nandiag.tensors import stats
from nandiag.tensors.counting import pieces

Role = Literal["parameter", "buffer", "optimizer_state"]
Nature = Literal[
    "made",  # An op computed it.
    "written",  # The user wrote it as a constant.
    "blank",  # It lay in uninitialised memory.
    "arrived",  # It came from outside torch's ops.
    "state",  # It was found in a parameter, a buffer or an optimizer's state.
    "received",  # Another rank sent it.
]

SKIPS_IN_A_ROW = 10  # From this many on, the updates that a script drops are harm.
NAN_TESTS = frozenset({"isnan", "isfinite", "nan_to_num", "nan_to_num_"})
# A NaN number that one of these returns in evaluation is harm.
LOSS_FUNCTIONS = {
    name: function
    for name, function in vars(nn.functional).items()
    if re.fullmatch(r"\w*(_loss|cross_entropy\w*)|kl_div", name) and inspect.isfunction(function)
}
_SMALLEST_FLAT_MODEL = 100  # A shorter vector may have a model's length by chance.
_NEAR_OVERFLOW = 0.25  # Of the dtype's largest value.
_FILL_VALUE = 0.99  # From this share on, it is the number that a mask was filled with.
# Words in the names of saved tensors.
_LEARNED = {"weight", "bias", "running"}
_OFTEN_LEARNED = {"scale", "gamma", "beta", "alpha", "sigma", "temperature", "embed", "embedding"}
_SENTINELS = {"best", "kth", "min", "max", "low", "high", "lower", "upper", "bound", "bounds"}
_SENTINELS |= {"limit", "threshold", "mask", "inf"}
_METRICS = {"loss", "losses", "metric", "metrics", "score", "scores", "acc", "accuracy", "history"}
_METRICS |= {"best", "ppl", "perplexity", "rng"}
_SECTIONS = {"callbacks", "loops", "scheduler", "schedulers", "scaler", "metrics", "history"}
_SECTIONS |= {"hyper", "hparams", "args", "config", "cfg", "log", "logs", "losses"}


class Ignore:
    """The config's `ignore` patterns, which excuse whatever they match."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = patterns
        self.used: set[str] = set()

    def matches(self, name: str | None) -> bool:
        """Whether a pattern excuses a non-finite value here. That pattern counts as used."""
        pattern = None if name is None else self.covers(name)
        self.used.update(filter(None, [pattern]))
        return pattern is not None

    def covers(self, name: str) -> str | None:
        """The first pattern for this name. One for a layer also covers everything inside it."""
        paths = [name.split("."), words.without_module(name).split(".")]
        names = [".".join(parts[: count + 1]) for parts in paths for count in range(len(parts))]
        for pattern in self._patterns:
            given = pattern.removeprefix("_module.")  # Opacus' wrapper.
            if any(own == given or fnmatchcase(own, given) for own in names):
                return pattern
        return None

    def covers_line(self, file: str | None, line: int | None) -> bool:
        """Whether a pattern names this line. A finding of `probe` may lie outside any layer."""
        return any(fnmatchcase(f"{file}:{line}", pattern) for pattern in self._patterns)


# Where a value counts.


def only_kind(reached: Reached, *, scalar: bool = False) -> Kind | None:
    """The one kind that is harm in this place, or None if both are.

    An Inf is no harm in an output or in an unreduced loss: masked logits hold them.
    """
    is_unreduced_loss = reached == "loss" and not scalar
    return "nan" if reached in ("output", "saved") or is_unreduced_loss else None


def is_in_training(reached: Reached, phase: Phase) -> bool:
    """Whether it spoils an update. A loss does if it is differentiated."""
    return reached == "gradient" or (reached == "loss" and phase == "backward")


def are_weights(shapes: Sequence[torch.Size], of_a_model: Sequence[torch.Size]) -> bool:
    """Whether tensors that are saved together, without a model's names, hold all its weights."""
    total = sum(shape.numel() for shape in of_a_model)
    is_flattened = total >= _SMALLEST_FLAT_MODEL and (total,) in shapes
    return bool(of_a_model) and (is_flattened or Counter(of_a_model) <= Counter(shapes))


def must_be_finite(role: Role, name: str) -> bool:
    """Whether it is a weight or a running statistic. Other state may hold NaN as a sentinel."""
    return role == "parameter" or name.endswith(("running_mean", "running_var"))


def is_worse(before: Kind | None, now: Kind) -> bool:
    """Whether state is newly harmed. If it was non-finite, that takes an Inf turning into NaN."""
    return before is None or (before == "inf" and now == "nan")


def can_be_ignored_by_origin(reached: Reached, phase: Phase) -> bool:
    """Whether `ignore` excuses a value for the layer that made it. It never excuses training."""
    return reached in ("output", "buffer", "loss") and not is_in_training(reached, phase)


def scale_collapses(scale: float, backoff: float) -> bool:
    """Whether GradScaler's next skip takes its scale below 1. Until then, a skip is no harm."""
    return scale * backoff < 1


def skips_are_harm(in_a_row: int, scales: Sequence[float]) -> bool:
    """Whether the script's dropped updates are harm. `scales` are its loss's latest factors.

    A scale that falls is a dynamic one. Like GradScaler's, it may skip until it is down to 1.
    """
    recent = scales[-SKIPS_IN_A_ROW:]
    if any(later <= earlier * 0.75 for earlier, later in itertools.pairwise(recent)):
        is_down = recent[-1] <= 1
        return is_down and (max(scales) > 1 or in_a_row >= SKIPS_IN_A_ROW)
    return in_a_row >= SKIPS_IN_A_ROW


def guards_itself(code: CodeType) -> bool:
    """Whether an optimizer's code looks for non-finite gradients, and so may not apply them."""
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return not NAN_TESTS.isdisjoint(code.co_names) or any(map(guards_itself, inner))


# What is intended, where the origin is known.


def nature_of(kind: Kind, *, from_constant: bool, fills: bool, in_optimizer: bool) -> Nature:
    """Whether an op's result is still the constant that it was given. A learning rate is not."""
    kept = fills or (kind == "inf" and not in_optimizer)
    return "written" if from_constant and kept else "made"


def is_intended(nature: Nature, *, became_nan: bool) -> bool:
    """Whether it is an Inf that the user wrote, and that has stayed an Inf."""
    return nature == "written" and not became_nan


def is_intended_in_a_save(nature: Nature) -> bool:
    """Whether saved weights may hold this NaN. Only one that the run computed spoils them."""
    return nature in ("written", "blank")


def is_intended_in_state(nature: Nature, role: Role, name: str, *, became_nan: bool) -> bool:
    """Whether it is a sentinel or unused memory. A NaN put into weights or statistics is not."""
    if is_intended(nature, became_nan=became_nan):
        return True
    return nature in ("written", "blank") and not must_be_finite(role, name)


# What is intended, where only the values are known.


def looks_written(tensor: Tensor, kind: Kind | None) -> bool:
    """Whether its infinities look written on purpose: nothing but 0 and -inf, or only +inf."""
    if kind != "inf":
        return False
    values = stats.real(tensor)
    return bool(((values == 0) | (values == -math.inf)).all() or (values == math.inf).all())


def looks_intended_in_state(
    tensor: Tensor, kind: Kind, role: Role, name: str, *, origin_known: bool
) -> bool:
    """Whether a buffer is a mask of 0 and -inf, however it was made, as by the log of a triangle.

    Any other buffer that looks written passes only if nobody can tell what made it.
    """
    may_be_a_mask = role == "buffer" and not must_be_finite(role, name)
    if not (may_be_a_mask and looks_written(tensor, kind)):
        return False
    return not origin_known or (tensor.dim() > 1 and bool((stats.real(tensor) == 0).any()))


def is_starting_value(tensor: Tensor, kind: Kind | None) -> bool:
    """Whether an Inf in new optimizer state, from calm gradients, is where a minimum starts."""
    return kind == "inf" and tensor.dtype in stats.WIDE


def spoils_a_save(tensor: Tensor) -> bool:
    """Whether it keeps a checkpoint from being a good one. A mask or a logged number does not."""
    kind = stats.kind_of(tensor) if tensor.dim() else None
    return kind is not None and not looks_written(tensor, kind)


# What is intended in a saved file, where the names are known too.


def is_saved_mask(tensor: Tensor) -> bool:
    """Whether it holds zeros, and otherwise only -inf or the dtype's lowest value."""
    lowest = torch.finfo(tensor.dtype).min
    only_ends = all(((piece == 0) | (piece.real <= lowest)).all() for piece in pieces(tensor))
    return only_ends and any((piece == 0).any() for piece in pieces(tensor))


def is_intended_in_file(key: str, tensor: Tensor, *, has_nan: bool, is_mask: bool) -> bool:
    """Whether its infinite or extreme values are a mask or a sentinel. A NaN never is."""
    is_trained = isinstance(tensor, nn.Parameter) and tensor.requires_grad
    if has_nan or is_trained:
        return False
    own = _own_words(key)
    if own & _LEARNED and not own & _SENTINELS:
        # GPT-2 calls its causal mask `bias`. A real bias has one dimension.
        return is_mask and "bias" in own and tensor.dim() > 1
    if is_mask or own & _SENTINELS:
        return True
    return not own & _OFTEN_LEARNED and _is_one_infinity(tensor)


def _is_one_infinity(tensor: Tensor) -> bool:
    return any(all((p == end).all() for p in pieces(tensor)) for end in (math.inf, -math.inf))


def is_bookkeeping(path: Sequence[str], key: str, tensor: Tensor, *, in_state_dict: bool) -> bool:
    """Whether it is a logged loss, a best score or a callback's state, which no model uses."""
    own = _own_words(".".join((*path, key)))
    if own & _LEARNED or isinstance(tensor, nn.Parameter):
        return False
    if in_state_dict and "." in key:
        return False
    in_section = bool(_words(" ".join(path)) & _SECTIONS)
    return in_section or bool(own & _METRICS) or (tensor.numel() == 1 and not in_state_dict)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+", name.lower()))


def _own_words(name: str) -> set[str]:
    """The words in the last part of a dotted name that is not an index."""
    return _words(next((part for part in reversed(name.split(".")) if not part.isdigit()), ""))


# What is close to harm.


def is_fill_value(share: float) -> bool:
    """Whether this share of a dtype's largest value is only what a mask was filled with."""
    return not share < _FILL_VALUE


def is_near_overflow(peak: float, dtype: torch.dtype, *, stored: bool = False) -> bool:
    """Whether a finite magnitude is worth a warning.

    A `stored` tensor is yet to be computed with. Past the square root of its range, its norm or
    variance overflows. In float16 that would be just 256, which healthy models exceed.
    """
    if dtype.itemsize == 1:
        return False  # float8 is scaled to fill its range on purpose.
    largest = torch.finfo(dtype).max
    squared = stored and dtype != torch.float16
    return peak >= (math.sqrt(largest) if squared else largest * _NEAR_OVERFLOW)
