"""Checksums of what a run starts from, by which the test of a fix tells an edit from chance."""

from __future__ import annotations

import contextlib
import random
import sys
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from nandiag import frames, redaction
from nandiag.compat.tensors import unobserved
from nandiag.models.reachable import ModelState, is_generator, state_below
from nandiag.models.registry import ModelRegistry, floats_of

_LARGEST_FILE = 1 << 20  # Bytes. A larger one is data, and no source or config.


class StartingPoint(NamedTuple):
    """The names of its fields are keys of a snapshot's position."""

    first_weights: int = 0
    source: int = 0  # The user's files, the arguments, and the small files that those name.
    seeds: int = 0  # Of the generators that the script has made for itself. 0 if there is none.
    model_seeds: int = 0  # Of those that a model draws from.

    @staticmethod
    def now(registry: ModelRegistry) -> StartingPoint:
        trained = [t for t in registry.parameters() if t.tensor.requires_grad]
        with unobserved():
            dense = [tensor for _, tensor in floats_of(trained[-1:]) if not tensor.is_meta]
            sample = [tensor.reshape(-1)[:16].tolist() for tensor in dense]
        in_models = [own for root in registry.roots() for own in ModelState(root).now()]
        in_script = [own for _, value in frames.user_variables() for own in _state_of(value)]
        return StartingPoint(_checksum(sample), _source(), _seeds(in_script), _seeds(in_models))


def _state_of(value: Any) -> list[Any]:
    if issubclass(type(value), torch.utils.data.DataLoader):
        return state_below([value.generator, value.sampler, value.dataset])
    return state_below([value])


def _checksum(value: object) -> int:
    return zlib.crc32(repr(value).encode())


def _source() -> int:
    checksums, args = [], redaction.without_secrets(sys.argv[1:])
    for name in (*frames.user_files(), *(arg.rpartition("=")[2] for arg in args)):
        with contextlib.suppress(OSError, ValueError):
            if Path(name).is_file() and Path(name).stat().st_size <= _LARGEST_FILE:
                checksums.append(zlib.crc32(Path(name).read_bytes()))
    return _checksum((sorted(checksums), args))


def _seeds(state: Iterable[Any]) -> int:
    seeds = {_checksum(_seed_of(own)) for own in state if is_generator(own)}
    return _checksum(sorted(seeds)) if seeds else 0


def _seed_of(generator: Any) -> object:
    """Python's generator and NumPy's older one forget their seed, so their state stands for it."""
    if isinstance(generator, torch.Generator):
        return generator.initial_seed()
    if isinstance(generator, random.Random):
        return generator.getstate()[1][:8]
    if hasattr(generator, "get_state"):
        return generator.get_state(legacy=False)["state"]
    return getattr(generator.bit_generator.seed_seq, "entropy", None)
