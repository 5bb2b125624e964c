"""The options of a command, from its flags and its config file."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nandiag.cli import config
from nandiag.errors import UsageError

DTYPES = ("float64", "float32", "bfloat16")
_PATHS = ("script", "out", "json", "html", "junit")


@dataclass(frozen=True)
class Options:
    script: str | None = None
    module: str | None = None
    args: tuple[str, ...] | None = None
    steps: int | None = None
    device: str | None = None
    nproc: int | None = None
    out: str = "nandiag-out"
    json: str | None = None
    html: str | None = None
    junit: str | None = None
    ignore: tuple[str, ...] = ()
    verbose: bool = False
    debug: bool = False
    dtype: str | None = None
    pdb: bool = False
    skip_ahead: bool = False


def combine(file: Path | None, **flags: Any) -> Options:
    """Flags win. A flag that was not given is None."""
    options = Options(**config.read(file)) if file else Options()
    given = {name: value for name, value in flags.items() if value is not None}
    if given.keys() & {"script", "module"}:
        options = replace(options, script=None, module=None)
    options = replace(options, **given)
    if options.dtype not in (None, *DTYPES):
        raise UsageError(f"dtype must be one of {', '.join(DTYPES)}, not {options.dtype!r}.")
    paths = {n: os.path.expanduser(p) for n in _PATHS if (p := getattr(options, n))}
    options = replace(options, **paths)
    return replace(options, device=options.device and options.device.strip().lower())
