"""Find the step, layer, function and line of the first NaN in a PyTorch training script."""

from typing import TYPE_CHECKING, Any

from nandiag.compat import required
from nandiag.errors import UsageError

if TYPE_CHECKING:
    from nandiag.api import NonFiniteError, diagnose, operands

__all__ = ["NonFiniteError", "diagnose", "operands"]


def __getattr__(name: str) -> Any:
    """Import the Python interface on first use: the command line must not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module 'nandiag' has no attribute {name!r}")
    if reason := required.unsupported():
        raise UsageError(reason)
    from nandiag import api

    return getattr(api, name)
