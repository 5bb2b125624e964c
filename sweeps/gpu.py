"""Check nandiag on a GPU, in parts that each stop within ten minutes and write a results file.

It runs in the Python that it is started with, needs no network and installs nothing. With
`--device cpu` it runs the same checks on imitations of a GPU, and on small models.
"""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parent.parent
NEEDED = {"torch": "torch", "numpy": "numpy", "pytest": "pytest"}
NEEDED |= {"typer": "typer", "rich": "rich", "yaml": "pyyaml"}
# The most telling first. All but `tests` are functions in tests/accelerators/parts.py.
PARTS = ("tests", "jobs", "kernels", "large", "cases", "speed")
ONE_AT_A_TIME = ("large", "speed")  # Each of their checks needs the whole device.
BENCHMARK_SHARE = 0.3  # Of the time of the part `tests`.
DESCRIBE = """
import platform, sys, torch
if sys.argv[1] == "cuda" and not torch.cuda.is_available():
    sys.exit("This torch sees no CUDA device. To run the imitations, pass --device cpu.")
name = torch.cuda.get_device_name() if sys.argv[1] == "cuda" else "CPU"
print(f"{name}, torch {torch.__version__}, Python {platform.python_version()}")
"""


def run(words: list[str], seconds: float, **environment: str) -> tuple[bool, str]:
    """Run a Python command. Return whether it succeeded in time, and what it printed."""
    path = os.pathsep.join(filter(None, (str(ROOT), os.getenv("PYTHONPATH"))))
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            [sys.executable, *words],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": path} | environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            process.wait(seconds)
        except subprocess.TimeoutExpired:
            print(f"\nStopped after {seconds:.0f} s.", file=output)
        finally:
            if process.returncode is None:
                stop(process)
        output.seek(0)
        return process.returncode == 0, output.read()


def stop(process: subprocess.Popen[bytes]) -> None:
    """End a command and all that it started, so that the next part finds the device free."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
        time.sleep(5)  # nandiag passes the signal on to its script.
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def checks(options: argparse.Namespace, seconds: float) -> tuple[bool, str]:
    """Run a part's tests, which add their own table to the results file."""
    on_gpu = options.device == "cuda"
    if options.part == "tests":
        tests = sorted(map(str, ROOT.glob("tests/accelerators/test_*.py")))
        tests += ["tests/commands/test_examples.py"] if on_gpu else []
    else:
        tests = [f"tests/accelerators/parts.py::test_{options.part}"]
    words = ["-m", "pytest", "-q", "--tb=short", "--disable-warnings", *tests]
    words += ["-m", "gpu" if on_gpu else "not gpu", *(["-k", options.only] if options.only else [])]
    words += ["-p", "sweeps.gpu_table", f"--table={options.out.resolve()}"]
    threads = {"OMP_NUM_THREADS": "1"}
    if options.part not in ONE_AT_A_TIME and options.workers > 1 and find_spec("xdist"):
        words += ["-n", str(options.workers), "--dist", "worksteal"]
        threads["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        passed, output = run([*words, f"--basetemp={folder}/tests"], seconds, **threads)
    # The table has each failure, but not why pytest itself stopped.
    return passed, "" if passed else f"```\n{output[-1500:].strip()}\n```"


def benchmark(options: argparse.Namespace, seconds: float) -> tuple[bool, str]:
    """Time GPT-2 under each tool."""
    device, turns = options.device, str(options.turns)
    words = ["benchmarks/overhead.py", "--device", device, "--launches", "1", "--turns", turns]
    words += ["--workloads", *(["gpt2"] if device == "cuda" else []), "tiny_gpt2", "--counts"]
    words += ["--tools", "plain again", "recipe", "run", "watch", "run --device", "watch --device"]
    imitation = {"NANDIAG_DEFER_CHECKS": "1", "OMP_NUM_THREADS": "1"} if device == "cpu" else {}
    return run(words, seconds, **imitation)


def append(path: Path, text: str) -> None:
    with path.open("a", encoding="utf-8") as results:
        print(text, end="\n\n", file=results)


def main() -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(prog="python -m sweeps.gpu", description=__doc__)
    parser.add_argument("part", nargs="?", choices=PARTS, default="tests")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--out", type=Path, metavar="FILE")
    parser.add_argument("--only", metavar="WORDS", help="the checks to run, as for pytest -k")
    parser.add_argument("--seconds", type=float, default=560, help="after which the part stops")
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 14))
    parser.add_argument("--turns", type=int, default=20, help="of the benchmark in `tests`")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that `run` stops its command.
    if missing := [package for module, package in NEEDED.items() if not find_spec(module)]:
        parser.error(f"{sys.executable} lacks {', '.join(missing)}")
    found, machine = run(["-c", DESCRIBE, options.device], 120)
    if not found:
        parser.error(machine.strip())
    if options.part == "tests":
        options.out = options.out or Path("gpu-results.md")
        sections = [("Tests", checks, 1 - BENCHMARK_SHARE), ("Benchmark", benchmark, 1)]
    else:
        options.out = options.out or Path(f"gpu-results-{options.part}.md")
        sections = [(options.part.capitalize(), checks, 1)]
    try:
        options.out.write_text(f"# nandiag on {machine}\n", encoding="utf-8")
    except OSError as error:
        parser.error(f"can't write {options.out}: {error.strerror}")
    print(f"Writing to {options.out} as each check ends.", flush=True)
    all_passed = True
    for title, work, share in sections:
        append(options.out, f"## {title}")
        began = time.monotonic()
        passed, text = work(options, max(0, started + share * options.seconds - began))
        all_passed &= passed
        verdict = f"{'done' if passed else 'FAILED'} in {time.monotonic() - began:.0f} s"
        append(options.out, f"{text}\n\n{title}: {verdict}.".lstrip())
    print(options.out.read_text(encoding="utf-8"), end="")
    return int(not all_passed)


if __name__ == "__main__":
    sys.exit(main())
