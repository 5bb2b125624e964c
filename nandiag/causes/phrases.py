"""How numbers, dtypes and their limits are written."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch


def number(value: complex) -> str:
    if isinstance(value, complex):
        if not value.imag:
            return number(value.real)
        return f"({number(value.real)}{'-' if value.imag < 0 else '+'}{number(abs(value.imag))}j)"
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "Inf" if value > 0 else "-Inf"
    if 1e3 <= abs(value) < 1e7:
        return f"{value:,.0f}"
    text = f"{value + 0.0:.4g}"  # Adding 0 drops the sign of -0.
    # Many domains end at 1, so 1.0000001 must not read as 1.
    return f"{value:.9g}" if text in ("1", "-1") else text


def operand(value: complex) -> str:
    """A number that is safe next to an operator."""
    text = number(value)
    return f"({text})" if text.startswith("-") else text


def index(element: Sequence[int | slice]) -> str:
    return f"[{', '.join(':' if isinstance(i, slice) else str(i) for i in element)}]"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def limit(dtype: torch.dtype) -> str:
    """The dtype's largest value in words, such as "float16's 65,504"."""
    return f"{dtype_name(dtype)}'s {number(torch.finfo(dtype).max)}"


def is_narrow(dtype: torch.dtype) -> bool:
    """Whether ordinary values can leave this dtype's range, as they cannot bfloat16's."""
    return torch.finfo(dtype).max < 1e6


def epsilon(dtype: torch.dtype) -> str:
    """A guard against 0 that this dtype can hold, and invert."""
    return "1e-4" if is_narrow(dtype) else "1e-8"


def margin(dtype: torch.dtype) -> str:
    """A guard against 1: the least power of ten that this dtype can tell from 0 next to 1."""
    return f"1e{math.ceil(math.log10(torch.finfo(dtype).eps))}"


def mask_value(dtype: torch.dtype) -> str:
    """A finite stand-in for -inf, with room for the sums that follow."""
    return "-1e4" if is_narrow(dtype) else "-1e9"
