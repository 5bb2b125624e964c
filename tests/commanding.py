"""Start the real command in the background, to signal it or to run several at once."""

import json
import subprocess
import time
from pathlib import Path

from running import NANDIAG, Result, environment

# Without an optimizer, whose first use costs seconds of imports.
FAULTY = """\
model = nn.Linear(64, 64)
for step in range(5):
    (model(torch.ones(64)).square() * (-1 if step == 2 else 1)).log().mean().backward()
"""
LOOP = """\
model = nn.Linear(2, 1)
for step in range(10**9):
    model(torch.ones(2)).sum().backward()
    if step == 2:
        open("training", "w")
"""


def start(*words, launcher=NANDIAG, env=None, **options):
    """In a process group of its own, as a shell starts it."""
    return subprocess.Popen(
        [*launcher, words[0], "--json", "result.json", *map(str, words[1:])],
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
        text=True,
        env=environment(**(env or {})),
        start_new_session=True,
    )


def finish(process):
    try:
        out, err = process.communicate(timeout=240)
    finally:
        process.kill()
    report = Path("result.json")
    found = json.loads(report.read_text()) if report.exists() else None
    return Result(process.returncode, out, err, found)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


def wait_for(name):
    wait_until(Path(name).exists)
