"""A seeded slice of `python -m sweeps.ops`."""

import subprocess
import sys

from running import ROOT, environment


def passed_checks(*options):
    # In a process of its own, because importing torch's test suite changes global settings.
    command = [sys.executable, "-m", "sweeps.ops", *options]
    done = subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return {line[:16].strip(): line[16:24] for line in done.stdout.splitlines()}


def test_a_slice_of_torchs_op_suite():
    passed = passed_checks("--sample", "14", "--seed", "1")
    assert int(passed["replay"]) > 30 and int(passed["blame forward"]) > 5


def test_the_sweep_goes_on_past_a_sample_that_is_nan_in_plain_torch():
    assert int(passed_checks("--only", "matrix_exp")["same"]) == 4
