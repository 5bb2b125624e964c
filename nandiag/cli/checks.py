"""Find bad input before the script starts, not hours later."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
import tempfile
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from nandiag import files, redaction
from nandiag.cli.options import Options
from nandiag.errors import UsageError
from nandiag.protocol import WAIT_VARIABLE


def check_script(options: Options) -> None:
    script, module = options.script, options.module
    _check_stop_wait()
    if options.exec:
        _check_command(options)
        return
    if script and module:
        raise UsageError(f"Give a script or -m, not both. Arguments such as {script} go after --.")
    if module:
        if not _can_import(module):
            hint = " Leave out -m for a file." if module.endswith(".py") else ""
            raise UsageError(f"No module named {module}.{hint}")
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


def _check_command(options: Options) -> None:
    names_a_script = options.script or options.module
    if names_a_script or not options.args:
        raise UsageError(
            "With --exec, the whole command goes after --, as in: --exec -- sh train.sh"
        )
    if options.nproc:
        raise UsageError("With --exec, leave out --nproc: the command starts its own ranks.")
    program = options.args[0]
    if shutil.which(program) is None:
        hint = " To run that file, put sh or python before it." * os.path.isfile(program)
        hint = " Leave out the quotes around the command." if " " in program and not hint else hint
        if "=" in program.partition(" ")[0]:
            hint = " To set a variable, put env before it."
        raise UsageError(f"No such command: {name_only(program)}.{hint}")


def name_only(word: str) -> str:
    """A word of the command line for an error message: up to its value, which may be a secret."""
    return re.sub(r"([= ]).*", rf"\1{redaction.GAP}", word, flags=re.DOTALL)


def _check_stop_wait() -> None:
    text = os.environ.get(WAIT_VARIABLE) or "0"
    if not text.strip().replace(".", "", 1).isdecimal():
        raise UsageError(f"{WAIT_VARIABLE} must be a number of seconds, not {text!r}.")


def _can_import(module: str) -> bool:
    """Whether the module exists. Its packages are not imported, since they may import torch."""
    top, *parts = module.split(".")
    if not top:
        return False
    spec = PathFinder.find_spec(top, [os.getcwd(), *sys.path])
    if spec is None:
        return find_spec(top) is not None  # An editable install, which we can't look into.
    places = list(spec.submodule_search_locations or ())
    for part in parts:
        if (spec := PathFinder.find_spec(part, places)) is None:
            return False
        places = [os.path.join(place, part) for place in places]
    return True


def check_outputs(options: Options, *inputs: Path | None) -> None:
    _check_folder(Path(options.out), f"--out {options.out}")
    taken = {Path(p).resolve(): "this command's own input" for p in (*inputs, options.script) if p}
    for name in (files.REPORT, files.CHECKPOINT):
        taken[Path(options.out, name).resolve()] = "the files that --out keeps of a fault"
    for flag, path in _reports(options).items():
        if path.is_dir():
            raise UsageError(f"--{flag} {path} is a folder. Name a file.")
        if files.is_stream(path):
            continue
        if what := taken.get(path.resolve()):
            raise UsageError(f"--{flag} {path} would overwrite {what}. Name another file.")
        taken[path.resolve()] = f"the file of --{flag}"
        _check_folder(path.resolve().parent, f"--{flag} {path}")


def remove_stale_reports(options: Options) -> None:
    """Delete an earlier run's reports, which must not pass for this one's if it is killed."""
    for path in _reports(options).values():
        if not files.is_stream(path):
            with contextlib.suppress(OSError):
                path.resolve().unlink()


def _reports(options: Options) -> dict[str, Path]:
    names = {"json": options.json, "html": options.html, "junit": options.junit}
    return {flag: Path(name) for flag, name in names.items() if name}


def _check_folder(folder: Path, what: str) -> None:
    """Check that the folder can be written. If it does not exist yet, try its nearest parent."""
    try:
        nearest = next(
            p for p in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(p)
        )
        with tempfile.NamedTemporaryFile(dir=nearest, prefix=".nandiag-"):
            pass
    except OSError as error:
        raise UsageError(f"Can't write to {what}: {error.strerror}.") from None
