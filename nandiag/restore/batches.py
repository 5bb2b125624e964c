"""Give a script a recorded batch in place of the one that its DataLoader made."""

from __future__ import annotations

import dataclasses
from collections.abc import MutableMapping
from typing import Any

from torch import Tensor

from nandiag.tensors.containers import copy_with_fields


class OtherShape(Exception):
    """The script's batch is not built like the recorded one."""


def restore_batch(stored: Any, live: Any) -> Any:
    """The recorded values, in containers of the types that the script expects."""
    if isinstance(live, Tensor):
        if not isinstance(stored, Tensor) or stored.dim() != live.dim():
            raise OtherShape
        return stored.to(live.device, live.dtype, copy=True)
    if isinstance(live, MutableMapping) or dataclasses.is_dataclass(live):
        twin, fields = copy_with_fields(live)
        if not isinstance(stored, dict) or stored.keys() != set(fields):
            raise OtherShape
        for key, value in stored.items():
            fields[key] = restore_batch(value, fields[key])
        return twin
    if isinstance(live, list | tuple):
        if not isinstance(stored, list) or (stored and not live):
            raise OtherShape
        items = [restore_batch(item, live[min(i, len(live) - 1)]) for i, item in enumerate(stored)]
        return type(live)(*items) if hasattr(live, "_fields") else type(live)(items)
    if live is not None and stored is None:
        raise OtherShape
    return stored
