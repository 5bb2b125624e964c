"""Check nandiag on a GPU: its tests, a sample of cases and the benchmark, into one results file.

It runs in the Python that it is started with, needs no network and installs nothing. With
`--device cpu` it runs the same tests on their imitations of a GPU.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parent.parent
NEEDED = {"torch": "torch", "numpy": "numpy", "pytest": "pytest"}
NEEDED |= {"typer": "typer", "rich": "rich", "yaml": "pyyaml"}
TEST_SECONDS, BENCHMARK_SECONDS = 390, 180  # Together under ten minutes.
DESCRIBE = """
import platform, sys, torch
if sys.argv[1] == "cuda" and not torch.cuda.is_available():
    sys.exit("This torch sees no CUDA device. To run the imitations, pass --device cpu.")
name = torch.cuda.get_device_name() if sys.argv[1] == "cuda" else "CPU"
print(f"{name}, torch {torch.__version__}, Python {platform.python_version()}")
"""


@dataclass(frozen=True)
class Part:
    title: str
    passed: bool
    text: str


def run(words: list[str], seconds: float, **environment: str) -> tuple[bool, str]:
    """Whether this Python command succeeded in time, and what it printed."""
    path = os.pathsep.join(filter(None, (str(ROOT), os.getenv("PYTHONPATH"))))
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            [sys.executable, *words],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": path} | environment,
            stdout=output,
            stderr=output,
        )
        try:
            process.wait(seconds)
        except subprocess.TimeoutExpired:
            process.terminate()
            process.wait()
            print(f"\nStopped after {seconds:.0f} s.", file=output)
        output.seek(0)
        return process.returncode == 0, output.read()


def tests(device: str, only: str | None) -> Part:
    files = sorted(ROOT.glob("tests/accelerators/test_*.py"))
    files += [ROOT / "tests/commands/test_examples.py"] if device == "cuda" else []
    words = ["-m", "pytest", "-q", "--tb=short", "--disable-warnings", *map(str, files)]
    words += ["-m", "gpu" if device == "cuda" else "not gpu", *(["-k", only] if only else [])]
    if find_spec("xdist"):
        words += ["-n", str(min(os.cpu_count() or 1, 14)), "--dist", "worksteal"]
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "tests.xml")
        passed, output = run([*words, f"--junitxml={report}"], TEST_SECONDS, OMP_NUM_THREADS="1")
        table = outcomes(report) if report.exists() else ""
    return Part("Tests", passed, table if passed else f"{table}\n\n```\n{output}```")


def outcomes(report: Path) -> str:
    counts: dict[str, Counter[str]] = {}
    for case in ElementTree.parse(report).iter("testcase"):
        tags = {child.tag for child in case}
        failed = tags & {"failure", "error"}
        outcome = "failed" if failed else "skipped" if "skipped" in tags else "passed"
        counts.setdefault(case.get("classname", ""), Counter())[outcome] += 1
    rows = [
        f"| {name} | {n['passed']} | {n['skipped']} | {n['failed']} |" for name, n in counts.items()
    ]
    return "\n".join(["| file | passed | skipped | failed |", "|---|---|---|---|", *sorted(rows)])


def benchmark(device: str, turns: int) -> Part:
    words = ["benchmarks/overhead.py", "--device", device, "--launches", "1", "--turns", str(turns)]
    words += ["--workloads", *(["gpt2"] if device == "cuda" else []), "tiny_gpt2", "--counts"]
    words += ["--tools", "plain again", "recipe", "run", "watch", "run --device", "watch --device"]
    imitation = {"NANDIAG_DEFER_CHECKS": "1", "OMP_NUM_THREADS": "1"} if device == "cpu" else {}
    return Part("Benchmark", *run(words, BENCHMARK_SECONDS, **imitation))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m sweeps.gpu", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--out", type=Path, default=Path("gpu-results.md"), metavar="FILE")
    parser.add_argument("--only", metavar="WORDS", help="the tests to run, as for pytest -k")
    parser.add_argument("--turns", type=int, default=20, help="of the benchmark")
    options = parser.parse_args()
    if missing := [package for module, package in NEEDED.items() if not find_spec(module)]:
        parser.error(f"{sys.executable} lacks {', '.join(missing)}")
    found, machine = run(["-c", DESCRIBE, options.device], 120)
    if not found:
        parser.error(machine.strip())
    try:
        results = options.out.open("w", encoding="utf-8", buffering=1)
    except OSError as error:
        parser.error(f"can't write {options.out}: {error.strerror}")
    passed = True
    with results:  # Each part is written as it ends, in case the machine is taken away.
        for stream in (results, sys.stdout):
            print(f"# nandiag on {machine}", file=stream, flush=True)
        for work in (
            lambda: tests(options.device, options.only),
            lambda: benchmark(options.device, options.turns),
        ):
            began = time.monotonic()
            part = work()
            passed &= part.passed
            verdict = f"{'done' if part.passed else 'FAILED'} in {time.monotonic() - began:.0f} s"
            for stream in (results, sys.stdout):
                print(f"## {part.title}: {verdict}\n\n{part.text}\n", file=stream, flush=True)
    print(f"Written to {options.out}.")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
