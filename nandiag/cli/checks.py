"""Find bad input before the script starts, not hours later."""

from __future__ import annotations

import os
import sys
import tempfile
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from nandiag.cli.options import Options
from nandiag.errors import UsageError


def check_script(options: Options) -> None:
    script, module = options.script, options.module
    if script and module:
        raise UsageError(f"Give a script or -m, not both. Arguments such as {script} go after --.")
    if module:
        top = module.partition(".")[0]
        if not top or not (PathFinder.find_spec(top, [os.getcwd(), *sys.path]) or find_spec(top)):
            raise UsageError(f"No module named {module}")
        spec, parts = PathFinder.find_spec(top, [os.getcwd(), *sys.path]), module.split(".")[1:]
        for part in parts if spec else ():  # Without importing the packages on the way.
            places = spec and spec.submodule_search_locations
            if not (spec := places and PathFinder.find_spec(part, list(places))):  # type: ignore[assignment]
                raise UsageError(f"No module named {module}")
        return
    if not script:
        raise UsageError("Name the script, as in: nandiag run train.py")
    path = Path(script)
    if path.is_dir() and not (path / "__main__.py").exists():
        raise UsageError(f"{script} is a folder, not a script.")
    if not path.exists():
        raise UsageError(f"No such script: {script}")
    if path.suffix == ".ipynb":
        raise UsageError(f"{script} is a notebook. Inside it, use `with nandiag.diagnose():`.")
    if not os.access(path, os.R_OK):
        raise UsageError(f"Can't read {script}.")


def check_outputs(options: Options, spare: Path | None = None) -> None:
    _check_folder(Path(options.out), f"--out {options.out}")
    inputs = [Path(path).resolve() for path in (spare, options.script) if path]
    for flag in ("json", "html", "junit"):
        if (name := getattr(options, flag)) is None:
            continue
        path = Path(name)
        if path.is_dir():
            raise UsageError(f"--{flag} {name} is a folder. Name a file.")
        if path.resolve() in inputs:
            raise UsageError(f"--{flag} {name} would overwrite this command's own input.")
        if not path.exists() or path.is_file():
            _check_folder(path.parent, f"--{flag} {name}")


def _check_folder(folder: Path, what: str) -> None:
    """It is made only when there is something to put in it, so try the nearest one that exists."""
    try:
        nearest = next(
            p for p in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(p)
        )
        with tempfile.NamedTemporaryFile(dir=nearest, prefix=".nandiag-"):
            pass
    except OSError as error:
        raise UsageError(f"Can't write to {what}: {error.strerror}.") from None
