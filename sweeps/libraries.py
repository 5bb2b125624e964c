"""Run short scripts on real libraries, each healthy and with a fault, under `run` and `watch`.

The healthy ones also run to their end under `probe`, which must find nothing and change nothing.

`library_scripts/answers.json` has each fault's origin, and how it was found without nandiag.
"The listing" there is the output of `list_nonfinite.py`.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

from nandiag.verdict.suspects import DIVERGED

SCRIPTS = Path(__file__).with_name("library_scripts")
COMMANDS = ("run", "watch")
TIMEOUT = 600  # Seconds.

Json = dict[str, Any]


def start(name: str, command: str | None, faulty: bool) -> tuple[str | None, Json]:
    """Returns the line with which the script sums up its weights, and nandiag's report."""
    script, args = str(SCRIPTS / f"train_{name}.py"), ["--fault"] * faulty
    flags = ["--json", "report.json", *["--steps", "100000"] * (command == "probe")]
    words = ["-m", "nandiag", command, script, *flags, "--"] if command else [script]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [sys.executable, *words, *args],
            cwd=folder,
            env={**os.environ, "OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )
        report = Path(folder, "report.json")
        result = re.search(r"RESULT (\S+)", done.stdout)
        return result and result[1], json.loads(report.read_text()) if report.exists() else {}


def judge_healthy(result: str | None, report: Json, plain: str | None) -> str:
    if report.get("verdict") != "clean":
        return f"**{report.get('verdict', 'no report')}**"
    if any(warning.startswith(DIVERGED) for warning in report["warnings"]):
        return "**warned of divergence**"
    return "clean" if plain is not None and result == plain else "**changed**"


def judge_probe(result: str | None, report: Json, plain: str | None) -> str:
    if fault := report.get("fault"):
        return f"**{fault['origin']['cause']} after: {fault['edit']}**"
    if plain is None or result != plain:
        return "**changed**"
    if report["verdict"] == "inconclusive":
        return f"inconclusive: {report['message']}"
    return judge_healthy(result, report, plain)


def judge_fault(report: Json, answer: Json) -> str:
    fault = report.get("fault")
    if not fault:
        return f"**{report.get('verdict', 'no report')}**"
    origin = fault["origin"]
    if not origin:
        return "**no origin**"
    op = (origin["op"] or ".").split(".")[1].strip("_").removeprefix("foreach_")
    ops = {own.strip("_").removeprefix("foreach_") for own in answer["ops"]}
    agrees = {
        "step": origin["step"] == answer["step"],
        "phase": origin["phase"] == answer["phase"],
        "op": bool(ops & {op, origin["grad_fn"]}) if ops else origin["op"] is None,
        "line": not answer["line"] or any(answer["line"] in f["code"] for f in origin["stack"]),
        "layer": answer["layer"] in (None, origin["layer"]),
    }
    if wrong := [key for key, is_right in agrees.items() if not is_right]:
        return f"**wrong {', '.join(wrong)}{', confirmed' * fault['confirmed']}**"
    return "right" if fault["confirmed"] else "right, not confirmed"


def row(name: str, answer: Json) -> list[str]:
    plain, _ = start(name, None, faulty=False)
    healthy = [judge_healthy(*start(name, command, False), plain) for command in COMMANDS]
    healthy.append(judge_probe(*start(name, "probe", False), plain))
    faulty = [judge_fault(start(name, command, True)[1], answer) for command in COMMANDS]
    library = f"{answer['library']} {metadata.version(answer['package'])}"
    return [library, answer["what"], *healthy, *faulty]


def main() -> int:
    answers = json.loads((SCRIPTS / "answers.json").read_text())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"from: {' '.join(answers)}")
    names = parser.parse_args().names or list(answers)
    if unknown := set(names) - set(answers):
        parser.error(f"there is no script for {', '.join(sorted(unknown))}")
    columns = [f"{kind}: `{command}`" for kind in ("Healthy", "Fault") for command in COMMANDS]
    columns.insert(2, "Healthy: `probe`")
    print(f"| Library | The fault | {' | '.join(columns)} |\n|{'---|' * 7}")
    failures = 0
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for cells in pool.map(lambda name: row(name, answers[name]), names):
            print(f"| {' | '.join(cells)} |", flush=True)
            failures += sum(cell.startswith("**") for cell in cells[2:])
    print(f"\n{failures} of {5 * len(names)} runs failed, on torch {metadata.version('torch')}.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
