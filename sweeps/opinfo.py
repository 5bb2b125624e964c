"""What the sweeps over torch's own op suite (OpInfo) share: its ops, samples, and their options."""

from __future__ import annotations

import argparse
import gc
import itertools
import random
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.testing._internal.common_methods_invocations import op_db

from nandiag.compat.tensors import is_dense


def name_of(op: Any) -> str:
    return ".".join(filter(None, (op.name, op.variant_test_name)))


def copy_of(tensor: Tensor) -> Tensor:
    """A copy with the same offset and strides, which some samples are there to test."""
    if not is_dense(tensor):
        return tensor.detach().clone()
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return tensor.detach().new_empty(0).set_(tensor.untyped_storage().clone(), *place)


def first_samples(op: Any, dtype: torch.dtype, seed: int, most: int, **options: Any) -> list[Any]:
    torch.default_generator.manual_seed(seed)
    return list(itertools.islice(op.sample_inputs("cpu", dtype, **options), most))


def parse_options(module: str, description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=description)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--sample", type=int, metavar="N", help="sweep N ops, chosen by the seed")
    parser.add_argument("--seed", type=int, default=0, metavar="S")
    parser.add_argument("--only", nargs="+", metavar="OP", help="sweep these ops")
    return parser.parse_args()


def for_each_op(options: argparse.Namespace, check: Callable[[Any], None]) -> None:
    """Call `check` on each op that the options choose, on one thread and without warnings."""
    ops = [op for op in op_db if not options.only or op.name in options.only]
    if options.sample:  # Drawn by name, so that a seed gives nearly the same ops on every torch.
        ops.sort(key=lambda op: random.Random(f"{op.name}{options.seed}").random())
        del ops[options.sample :]
    torch.set_num_threads(1)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for op in ops:
                gc.collect()
                gc.freeze()  # The search for models need not wade through the op suite.
                check(op)
    finally:
        gc.unfreeze()
