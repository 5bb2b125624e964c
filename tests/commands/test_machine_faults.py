"""Kills, a full disk, closed pipes: no half-written file, lost capture, orphan or false clean."""

import json
import os
import random
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from commanding import FAULTY, LOOP, finish, start, wait_for, wait_until
from running import NANDIAG, environment, nandiag, stored, survivors, write

OUT = Path("nandiag-out")
ANNOUNCE = "import os; open('pid.new', 'w').write(str(os.getpid())); os.rename('pid.new', 'pid')\n"


@pytest.fixture(autouse=True)
def earlier_fault(scratch, monkeypatch):
    """Every test starts with an earlier fault's files, and must end with them and no litter."""
    for folder in (OUT, scratch / "temporary"):
        folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch / "temporary"))
    for name in ("report.json", "checkpoint.pt"):
        (OUT / name).write_text("earlier")
    yield
    wait_until(lambda: not survivors(scratch))
    kept = [path for path in OUT.iterdir() if path.read_bytes() == b"earlier"]
    assert len(kept) == 2
    for path in set(OUT.glob("[!.]*")) - set(kept):
        assert stored(path).tape if path.suffix == ".pt" else json.loads(path.read_text())["fault"]


def litter():
    return [*OUT.glob(".*"), *Path("temporary").glob("nandiag*")]


@pytest.mark.parametrize("seed", range(int(os.getenv("NANDIAG_KILLS", "4"))))
def test_a_kill_at_a_random_moment(seed, scratch):
    """Between the first step and the report, most often while the checkpoint is being written."""
    write(ANNOUNCE + FAULTY.replace("64", "2048"))
    Path("result.json").write_text('{"verdict": "clean"}')
    draw = random.Random(seed)
    process = start("run", "train.py")
    wait_for("pid")
    if seed % 4 > 1:
        wait_until(lambda: any(OUT.glob(".*")) or process.poll() is not None)
    time.sleep(draw.uniform(0, 0.03 if seed % 4 > 1 else 0.6))
    if seed % 2:
        process.kill()
    elif process.poll() is None:
        subprocess.run(["kill", "-9", Path("pid").read_text()], capture_output=True)
    result = finish(process)
    assert result.code in ((-9, 1) if seed % 2 else (3, 1))
    assert result.report is None or result.report["verdict"] != "clean"
    assert result.code != 3 or "killed by SIGKILL" in result.out
    wait_until(lambda: not survivors(scratch))
    assert litter() == []


def test_workers_do_not_outlive_a_killed_command(scratch):
    write("import subprocess; subprocess.Popen(['sleep', '600'])\n" + LOOP)
    process = start("watch", "train.py")
    wait_for("training")
    assert len(survivors(scratch)) >= 3
    process.kill()
    assert finish(process).report is None


def limit_files_to(size):
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.skipif(not shutil.which("ps"), reason="no ps")
def test_where_ps_lists_the_descendants_it_is_not_one_of_them():
    source = "import sys; from nandiag import processes; sys.platform = 'darwin'; "
    command = [
        sys.executable,
        "-c",
        source + "import os; print(processes.with_helpers([os.getpid()])[1:])",
    ]
    assert subprocess.check_output(command, text=True, env=environment()) == "[]\n"


def test_a_disk_too_full_for_the_checkpoint():
    write(FAULTY.replace("64", "512"))
    result = nandiag("run", "train.py", "--html", "/dev/full", preexec_fn=limit_files_to(200_000))
    assert (result.code, result.report["checkpoint"]) == (1, None)
    assert result.out.startswith("NaN at step 2")
    assert "The checkpoint could not be written: File too large" in result.out
    assert "Could not write /dev/full: No space left on device" in result.out
    assert litter() == []


def test_a_disk_too_full_for_any_report():
    write(FAULTY)
    result = nandiag("run", "train.py", preexec_fn=limit_files_to(1000))
    assert (result.code, result.report) == (1, None)
    assert result.out.startswith("NaN at step 2") and "Could not write" in result.out
    assert litter() == []


def test_a_closed_pipe_loses_only_the_text():
    write(FAULTY)
    reader, writer = os.pipe()
    os.close(reader)
    process = start("run", "train.py", stdout=writer, stderr=writer)
    os.close(writer)
    result = finish(process)
    assert (result.code, result.report["checkpoint"]) == (1, "nandiag-out/checkpoint.pt")


def test_json_to_a_redirected_stdout_is_added_to_it():
    Path("train.py").write_text("print('from the script')")
    with open("log", "a") as log:
        words = ["run", "train.py", "--json", "/dev/fd/1"]
        subprocess.run([*NANDIAG, *words], stdout=log, env=environment())
    assert Path("log").read_text().startswith('from the script\n{\n  "verdict": "inconclusive"')


def test_two_diagnoses_in_one_folder_keep_both_faults():
    meeting = (
        "import os, sys; open(sys.argv[1], 'w')\nwhile not {'1', '3'} < {*os.listdir()}: pass\n"
    )
    write(meeting + FAULTY.replace("step == 2", "step == int(sys.argv[1])"))
    processes = [start("run", "train.py", "--", step) for step in (1, 3)]
    assert [finish(process).code for process in processes] == [1, 1]
    steps = []
    for suffix in ("-2", ""):
        steps.append(json.loads((OUT / f"report{suffix}.json").read_text())["fault"]["step"])
        assert stored(OUT / f"checkpoint{suffix}.pt").diagnosis.fault.step == steps[-1]
    assert sorted(steps) == [1, 3]
