"""Two ways to run a script under nandiag: in this process, which is quick, or as a user does."""

import gc
import json
import linecache
import os
import runpy
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import torch

from nandiag import frames, saved
from nandiag.engine import replaying
from nandiag.engine.block import Block
from nandiag.protocol import Launch, ScriptRequest
from nandiag.restore.resume import Resume
from nandiag.tape import checkpoint

ROOT = Path(__file__).parent.parent
NANDIAG = [sys.executable, "-m", "nandiag"]
IMPORTS = (
    "import torch; import torch.nn.functional as F; from torch import nn; torch.manual_seed(0)\n"
)


def write(source, name="train.py"):
    """The imports share the first line, so that a script's lines keep their numbers."""
    Path(name).write_text(IMPORTS + textwrap.dedent(source).lstrip("\n"))
    return name


def on_device(*parts):
    """A script in which `dev` is the device of the test's `device` fixture."""
    return 'import os; dev = os.environ["DEVICE"]\n' + "".join(map(textwrap.dedent, parts))


def line_of(text, name="train.py"):
    lines = Path(name).read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if text in line)


def inside(script="train.py", command="run", restorer=None, args=None, **options):
    """Diagnose a script file in this process. A fault leaves `checkpoint.pt`."""
    return answer_of(script, command, restorer, args, **options).diagnosis


def answer_of(script="train.py", command="run", restorer=None, args=None, **options):
    linecache.clearcache()
    frames._frame.cache_clear()
    launch, staging = Launch(script, args=args), os.path.abspath("staged.")
    request = ScriptRequest(command, os.getcwd(), launch, staging=staging, **options)
    block, argv = Block(request, restorer), sys.argv
    sys.argv = [script]
    gc.freeze()  # The search for models need not wade through the test runner's objects.
    try:
        with block:
            runpy.run_path(os.path.abspath(script), run_name="__main__")
    except (Exception, SystemExit):
        if not hasattr(block, "answer"):
            raise
    finally:
        sys.argv = argv
        gc.unfreeze()
        torch.use_deterministic_algorithms(False)
    if block.answer.staged:
        os.replace(block.answer.staged, "checkpoint.pt" if restorer is None else "again.pt")
    return block.answer


def diagnose(source, command="run", **options):
    return inside(write(source), command, **options)


def stored(path="checkpoint.pt"):
    return checkpoint.read(saved.open_saved(Path(path)).content, Path(path))


def replay(path="checkpoint.pt", device=None, dtype=None):
    return replaying.replay(stored(path), device, dtype)


def replay_script(script="train.py", skip_ahead=False):
    def refuse(error):
        raise error

    resume = Resume(stored(), skip_ahead, refuse)
    return inside(script, "replay", resume)


@dataclass
class Result:
    code: int
    out: str
    err: str
    report: dict | None


def environment(**more):
    path = f"{ROOT}{os.pathsep}{ROOT / 'tests'}"
    kept = {k: v for k, v in os.environ.items() if not k.startswith("GITHUB_")}
    return kept | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": path} | more


def nandiag(*words, stdin="", env=None, **options):
    """Run the real command, with `--json` added."""
    report = Path("result.json")
    report.unlink(missing_ok=True)
    done = subprocess.run(
        [*NANDIAG, words[0], "--json", str(report), *map(str, words[1:])],
        input=stdin,
        capture_output=True,
        text=True,
        env=environment(**(env or {})),
        timeout=240,
        **options,
    )
    found = json.loads(report.read_text()) if report.exists() else None
    return Result(done.returncode, done.stdout, done.stderr, found)


def survivors(folder):
    """The processes whose working directory is this folder, other than our own."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            if int(entry.name) != os.getpid() and (entry / "cwd").readlink() == folder.resolve():
                found.append((entry / "cmdline").read_text())
        except OSError:
            continue
    return found
