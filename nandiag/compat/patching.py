"""Replace attributes in a way that can be undone."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from nandiag.compat import patch_table

log = logging.getLogger(__name__)


def replace(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Set `owner.name` until `undo` closes. An inherited attribute becomes inherited again."""
    if log.isEnabledFor(logging.DEBUG):
        target = f"{owner.__name__}.{name}"
        log.debug("patched %s: %s", target, patch_table.reasons_for(target))
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)


def wrap(undo: ExitStack, owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Send calls of the function or method `owner.name` to `around(original, *args, **kwargs)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    replace(undo, owner, name, wrapper)
