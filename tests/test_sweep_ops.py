"""A seeded slice of `python -m sweeps.ops`."""

import subprocess
import sys

from running import ROOT, environment


def test_a_slice_of_torchs_op_suite():
    # In a process of its own, because importing torch's test suite changes global settings.
    command = [sys.executable, "-m", "sweeps.ops", "--sample", "14", "--seed", "1"]
    done = subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    passed = {line[:16].strip(): line[16:24] for line in done.stdout.splitlines()}
    assert int(passed["replay"]) > 30 and int(passed["blame forward"]) > 5
