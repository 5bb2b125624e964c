"""Choose what new memory holds."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def new_memory(holds_nan: bool) -> Iterator[None]:
    """Have torch fill new memory with NaN, or leave it as it is. The switch is for all threads.

    Torch fills only in its deterministic mode, so both choices turn that on. Its public switch
    would also import and configure the compiler.
    """
    c: Any = torch._C
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    filled = c._get_deterministic_fill_uninitialized_memory()
    try:
        c._set_deterministic_algorithms(True, warn_only=True)
        c._set_deterministic_fill_uninitialized_memory(holds_nan)
        yield
    finally:
        c._set_deterministic_algorithms(was_on, warn_only=only_warned)
        c._set_deterministic_fill_uninitialized_memory(filled)
