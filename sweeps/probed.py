"""Probe each healthy architecture. Any finding is either a true weakness or a bug in nandiag."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sweeps.architectures import ARCHITECTURES

ROOT = Path(__file__).parent.parent
SCRIPT = """
import sys

import torch
from sweeps.architectures import ARCHITECTURES

model, loss_of = ARCHITECTURES[sys.argv[1]]()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for step in range(4):
    optimizer.zero_grad()
    loss_of().backward()
    optimizer.step()
"""


def probe(name: str, flags: list[str]) -> tuple[bool, str]:
    """Returns whether it was clean, and a line about it."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(SCRIPT)
        words = ["probe", "train.py", "--json", "report.json", *flags, "--", name]
        subprocess.run(
            [sys.executable, "-m", "nandiag", *words],
            cwd=folder,
            env={**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)},
            capture_output=True,
        )
        report = json.loads(Path(folder, "report.json").read_text())
    if fault := report["fault"]:
        origin = fault["origin"]
        return False, f"{origin['cause']} in {origin['layer']} after: {fault['edit']}"
    if report["verdict"] != "clean":
        return False, f"{report['verdict']}: {report['message']}"
    return True, f"clean after {sum(report['probe']['trials'].values())} edits"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ARCHITECTURES))
    parser.add_argument("--budget", default="10", help="seconds for each")
    options = parser.parse_args()
    flags, failures = ["--budget", options.budget], 0
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = pool.map(lambda name: probe(name, flags), options.names)
        for name, (is_clean, line) in zip(options.names, results):
            print(f"{name}: {line}", flush=True)
            failures += not is_clean
    print(f"{len(options.names) - failures} of {len(options.names)} clean")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
