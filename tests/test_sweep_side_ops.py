"""A seeded slice of `python -m sweeps.side_ops`."""

import subprocess
import sys

from running import ROOT, environment


def counts(*options):
    # In a process of its own, because importing torch's test suite changes global settings.
    command = [sys.executable, "-m", "sweeps.side_ops", *options]
    done = subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return {line[:24].strip(): int(line[24:]) for line in done.stdout.splitlines()[1:]}


def test_a_slice_of_torchs_op_suite_switches_off_no_check():
    made = counts("--sample", "30", "--seed", "1")
    assert made["calls"] > 500 and made["in place, made outside"] > 20


def test_ops_that_reshape_in_place_are_sparse_or_try_an_index():
    ops = ["unsqueeze", "t", "resize_", "as_strided", "sparse.sampled_addmm", "histogramdd"]
    assert counts("--only", *ops)["ops"] >= len(ops)
