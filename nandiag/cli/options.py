"""The options of a command, from its flags and its config file."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from nandiag.cli import config
from nandiag.errors import UsageError
from nandiag.protocol import CaptureSize, Launch, OnFault

_CHOICES = {
    "dtype": ("float64", "float32", "bfloat16"),
    "on_fault": get_args(OnFault),
    "capture": get_args(CaptureSize),
}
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
    exec: bool = False  # `args` is the whole command.
    on_fault: OnFault = "stop"
    keep_exit_code: bool = False
    capture: CaptureSize = "full"
    bold: bool = False
    budget: int = 10  # Seconds.

    @property
    def launch(self) -> Launch:
        if self.exec:
            return Launch(command=self.args or ())
        return Launch(self.script, self.module, self.args, self.nproc)


def combine(file: Path | None, **flags: Any) -> Options:
    """Merge the config file and the flags, which win. A flag that was not given is None."""
    options = Options(**config.read(file)) if file else Options()
    given = {name: value for name, value in flags.items() if value is not None}
    if given.keys() & {"script", "module", "exec"}:
        is_command = options.exec and "exec" not in given  # Its words are no script's arguments.
        options = replace(options, script=None, module=None, exec=False)
        options = replace(options, args=None) if is_command else options
    options = replace(options, **given)
    for name, choices in _CHOICES.items():
        if (typed := getattr(options, name)) is not None:
            if (choice := typed.strip().lower()) not in choices:
                key = name.replace("_", "-")
                raise UsageError(f"{key} must be one of {', '.join(choices)}, not {typed!r}.")
            options = replace(options, **{name: choice})
    paths = {n: os.path.expanduser(p) for n in _PATHS if (p := getattr(options, n))}
    options = replace(options, **paths)
    return replace(options, device=options.device and options.device.strip().lower())
