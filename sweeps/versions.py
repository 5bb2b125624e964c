"""Replay checkpoints across torch versions: `python -m sweeps.versions .venv*/bin/python`.

Each Python records every faulty single-process case in tests/cases. Then each replays them all.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch

import nandiag
from nandiag import saved
from nandiag.engine import replaying
from nandiag.tape import checkpoint

ROOT = Path(__file__).parent.parent
CASES = ROOT / "tests/cases"


def faulty_cases() -> list[str]:
    answers = {p.parent.name: json.loads(p.read_text()) for p in CASES.glob("*/expected.json")}
    return sorted(
        n for n, a in answers.items() if a["verdict"] != "clean" and a.get("nproc", 1) == 1
    )


def record(folder: Path, names: list[str]) -> None:
    multiprocessing.set_start_method(
        "fork"
    )  # Other workers would import this module as the script.
    for name in names:
        sys.argv = [str(CASES / name / "train.py")]
        out = folder / torch.__version__ / name
        out.mkdir(parents=True, exist_ok=True)
        os.chdir(out)
        quiet = contextlib.redirect_stdout(io.StringIO())
        with quiet, contextlib.suppress(nandiag.NonFiniteError), nandiag.diagnose(out=out):
            runpy.run_path(sys.argv[0], run_name="__main__")


def replay(folder: Path, names: list[str]) -> bool:
    """Prints one row of the table, and returns whether every fault was reproduced."""
    cells, complete = [], True
    for version in sorted(folder.iterdir()):
        right = 0
        for name in names:
            path = version / name / "checkpoint.pt"
            stored = checkpoint.read(saved.open_saved(path).content, path)
            found = replaying.replay(stored, None, None)
            if found.replay and found.replay.outcome == "reproduced":
                right += 1
            else:
                print(
                    f"{name} from {version.name}: {found.verdict}, {found.message or found.notes}"
                )
        cells.append(f"{right} of {len(names)} from {version.name}")
        complete &= right == len(names)
    print(f"torch {torch.__version__} reproduced {', '.join(cells)}")
    return complete


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="*", default=[sys.executable])
    parser.add_argument("--cases", nargs="+", default=faulty_cases())
    parser.add_argument("--record", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--replay", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.record:
        record(options.record, options.cases)
        return 0
    if options.replay:
        return int(not replay(options.replay, options.cases))
    with tempfile.TemporaryDirectory() as folder:
        statuses = [
            subprocess.call(
                [python, "-m", "sweeps.versions", part, folder, "--cases", *options.cases],
                env=os.environ | {"PYTHONPATH": str(ROOT)},
            )
            for part in ("--record", "--replay")
            for python in options.pythons
        ]
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main())
