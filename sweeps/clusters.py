"""Run two-rank jobs on real training frameworks and launchers, each healthy and with a fault.

The jobs run one at a time, on the CPU, with gloo on loopback. With --fault, a script makes a NaN in
step 3 on rank 1, on a line that is marked "# The fault." Each rank writes a digest of its weights,
and the steps in which they changed. This sweep needs Linux.
"""

from __future__ import annotations

import argparse
import ctypes
import json
import linecache
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from sweeps import slurm

ROOT = Path(__file__).resolve().parents[1]
SCRIPTS = ROOT / "sweeps/cluster_scripts"
NANDIAG = [sys.executable, "-m", "nandiag"]
STEPS, FAULT_STEP, FAULT_RANK, MARK = 6, 3, 1, "# The fault."
PR_SET_CHILD_SUBREAPER = 36

Json = dict[str, Any]


@dataclass(frozen=True)
class Row:
    """A job. Without a launcher, its script starts the ranks."""

    package: str
    what: str
    script: str  # With its arguments.
    launcher: str = ""
    resumes_at: int = 0  # nandiag counts steps from there.
    stops_itself: bool = False  # It raises an error at the fault, so `skip` can't take it further.


@dataclass(frozen=True)
class Column:
    """A way to run each job. Without a command, it runs without nandiag."""

    title: str
    command: str | None = None
    on_fault: str | None = None
    faulty: bool = False


@dataclass(frozen=True)
class Outcome:
    status: int | None  # None after a timeout.
    output: str
    report: Json
    ranks: list[Json]
    seconds: float


TORCHRUN = "torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
DEEPSPEED = "deepspeed --num_gpus 2 --master_addr 127.0.0.1 --master_port {port}"
# With --cpu, Accelerate starts several ranks only through MPI. The script asks for the CPU itself.
ACCELERATE = (
    "accelerate launch --multi_gpu --num_processes 2"
    " --main_process_ip 127.0.0.1 --main_process_port {port}"
)
ROWS = {
    "torchtitan": Row("torchtitan", "FSDP2", "train_torchtitan.py", TORCHRUN, stops_itself=True),
    "torchtitan-no-assert": Row(
        "torchtitan", "FSDP2, without its assert", "train_torchtitan.py --no-assert", TORCHRUN
    ),
    "megatron-ddp": Row("megatron-core", "DDP", "train_megatron.py --layout ddp", TORCHRUN),
    "megatron-zero": Row(
        "megatron-core", "distributed optimizer", "train_megatron.py --layout zero", TORCHRUN
    ),
    "megatron-pipeline": Row(
        "megatron-core", "pipeline", "train_megatron.py --layout pipeline", TORCHRUN
    ),
    "megatron-tensor": Row(
        "megatron-core", "tensor parallel", "train_megatron.py --layout tensor", TORCHRUN
    ),
    "zero1": Row("deepspeed", "ZeRO-1", "train_deepspeed.py --stage 1", DEEPSPEED),
    "zero2": Row("deepspeed", "ZeRO-2", "train_deepspeed.py --stage 2", DEEPSPEED),
    "zero3": Row("deepspeed", "ZeRO-3", "train_deepspeed.py --stage 3", DEEPSPEED),
    "lightning-ddp": Row("lightning", "DDP", "train_lightning.py --strategy ddp"),
    "lightning-fsdp": Row("lightning", "FSDP", "train_lightning.py --strategy fsdp"),
    "lightning-fsdp2": Row("lightning", "FSDP2", "train_lightning.py --strategy fsdp2"),
    "accelerate": Row("accelerate", "DDP", "train_accelerate.py", ACCELERATE),
    "ray": Row("ray", "Ray Train, DDP", "train_ray.py"),
    "slurm": Row("slurm", "two tasks, DDP", "train_slurm.py", "sbatch"),
    "slurm-requeue": Row(
        "slurm", "SIGUSR1 and requeue", "train_slurm.py --await-signal", "sbatch", resumes_at=2
    ),
}
COLUMNS = {
    "plain": Column("Healthy: `python`"),
    "plain-fault": Column("Fault: `python`", faulty=True),
    "healthy-stop": Column("Healthy: `stop`", "watch", "stop"),
    "healthy-skip": Column("Healthy: `skip`", "watch", "skip"),
    "fault-stop": Column("Fault: `stop`", "watch", "stop", faulty=True),
    "fault-skip": Column("Fault: `skip`", "watch", "skip", faulty=True),
    "fault-run": Column("Fault: `run`", "run", "stop", faulty=True),
}
# "plain-fault" tests only the scripts.
DEFAULT_COLUMNS = [name for name in COLUMNS if name != "plain-fault"]


def batch_script(column: Column, script: str, args: list[str]) -> str:
    """Returns the manual's Slurm example, with this column's command and this script in it."""
    page = (ROOT / "docs/long-jobs.md").read_text()
    example = re.search(r"```bash\n(#!/bin/bash\n#SBATCH.*?)```", page, re.S)[1]
    line = re.search(r"nandiag watch train\.py --on-fault skip(.*)", example)
    if column.command:
        words = [*NANDIAG, column.command, script, "--on-fault", column.on_fault]
        command = f"{shlex.join(words)}{line[1]} -- {shlex.join(args)}"
    else:
        command = shlex.join([sys.executable, script, *args])
    return example.replace(line[0], command)


def prepare(row: Row, column: Column, folder: Path, port: int) -> list[str]:
    """Returns the job's command, and puts into the folder what that needs."""
    name, *args = row.script.split() + ["--fault"] * column.faulty
    script = str(SCRIPTS / name)
    if row.launcher == "sbatch":
        (folder / "job.sh").write_text(batch_script(column, script, args))
        return [sys.executable, "-m", "sweeps.slurm", "job.sh"]
    launcher = row.launcher.format(port=port).split()
    if not column.command:
        return [*(launcher or [sys.executable]), script, *args]
    flags = ["--on-fault", column.on_fault, "--json", "verdict.json"]
    if launcher:
        return [*NANDIAG, column.command, *flags, "--exec", "--", *launcher, script, *args]
    return [*NANDIAG, column.command, script, *flags, "--", *args]


def environment(scratch: str, port: int) -> dict[str, str]:
    return {
        **os.environ,
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(SCRIPTS)]),  # Ray's workers need the second.
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "DS_ACCELERATOR": "cpu",
        "TMPDIR": scratch,  # A job that is stopped can't tidy up.
        "TRITON_CACHE_DIR": os.path.join(scratch, "triton"),
        "HF_HUB_OFFLINE": "1",
    }


def kill_descendants() -> None:
    """Kills what is left of a job. As a subreaper, this process inherits the job's orphans."""
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=1)


def start(row: Row, column: Column, folder: Path, timeout: float) -> Outcome:
    port, began = slurm.free_port(), time.monotonic()
    command = prepare(row, column, folder, port)
    with (folder / "job.log").open("w") as log, tempfile.TemporaryDirectory() as scratch:
        os.chmod(scratch, 0o755)  # For munged's socket.
        print("$", shlex.join(command), file=log, flush=True)
        job = subprocess.Popen(
            command,
            cwd=folder,
            env=environment(scratch, port),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            status = job.wait(timeout)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            kill_descendants()
    report = next(folder.rglob("verdict.json"), None)
    return Outcome(
        status=status,
        output="".join(log.read_text(errors="replace") for log in sorted(folder.glob("*.log"))),
        report=json.loads(report.read_text()) if report else {},
        ranks=[json.loads(file.read_text()) for file in sorted(folder.glob("rank?.json"))],
        seconds=time.monotonic() - began,
    )


def miss_in_weights(outcome: Outcome, dropped: int | None = None) -> str | None:
    if len(outcome.ranks) != 2:
        return "did not finish"
    if not all(rank["finite"] for rank in outcome.ranks):
        return "weights not finite"
    updates = [rank["updates"] for rank in outcome.ranks]
    if updates != [[step for step in range(STEPS) if step != dropped]] * 2:
        return f"updates in steps {updates[0]} and {updates[1]}"
    return None


def miss_in_origin(report: Json, row: Row, column: Column) -> str | None:
    origin = report["fault"]["origin"]
    agrees = {"step": report["fault"]["step"] == FAULT_STEP - row.resumes_at}
    if origin:
        agrees["step"] &= origin["step"] == report["fault"]["step"]
        agrees["rank"] = origin["rank"] == FAULT_RANK
        agrees["line"] = MARK in linecache.getline(origin["file"] or "", origin["line"] or 0)
    if wrong := [key for key, is_right in agrees.items() if not is_right]:
        return f"wrong {', '.join(wrong)}"
    # To go on with the job, `skip` may have to do without running the step again.
    return None if origin or column.on_fault == "skip" else "no origin"


def miss(outcome: Outcome, row: Row, column: Column, plain: Outcome | None) -> str | None:
    """Returns what is wrong with the outcome, if anything is."""
    if outcome.status is None:
        return "timed out"
    verdict = outcome.report.get("verdict", "no report")
    if column.command and verdict != ("nonfinite" if column.faulty else "clean"):
        return verdict
    if column.faulty and not column.command:
        if row.stops_itself:
            return None if "is not finite" in outcome.output else "did not stop"
        if outcome.status != 0:
            return f"exit code {outcome.status}"
        return None if miss_in_weights(outcome) else "the fault did not show"
    if not column.faulty:
        if outcome.status != 0:
            return f"exit code {outcome.status}"
        is_changed = column.command and outcome.ranks != plain.ranks
        return miss_in_weights(outcome) or ("changed" if is_changed else None)
    if column.on_fault == "skip" and not row.stops_itself:
        return miss_in_weights(outcome, FAULT_STEP) or miss_in_origin(outcome.report, row, column)
    if outcome.ranks:
        return "did not stop"
    return miss_in_origin(outcome.report, row, column)


def success(outcome: Outcome, column: Column) -> str:
    if column.command and column.faulty:
        return "right" if outcome.report["fault"]["origin"] else "right step, no origin"
    if column.command:
        return "clean"
    if not column.faulty:
        return "ran"
    if not outcome.ranks:
        return "stops itself"
    return "skips it" if all(rank["finite"] for rank in outcome.ranks) else "ruined"


def cells_of(name: str, columns: list[str], folder: Path, timeout: float) -> list[str]:
    """Runs a row. Progress, and the output of each miss, go to stderr."""
    row, cells, plain = ROWS[name], [], None
    if row.launcher == "sbatch" and (reason := slurm.obstacle()):
        return [f"not run: {reason}", *["not run"] * (len(columns) - 1)]
    for key in columns:
        column, place = COLUMNS[key], Path(tempfile.mkdtemp(prefix=f"{name}.{key}.", dir=folder))
        outcome = start(row, column, place, timeout)
        plain = outcome if key == "plain" else plain
        wrong = miss(outcome, row, column, plain)
        cells.append(f"**{wrong}**" if wrong else success(outcome, column))
        print(f"{name}, {key}: {cells[-1]} ({outcome.seconds:.0f} s)", file=sys.stderr)
        if wrong:
            print(outcome.output, *outcome.ranks, sep="\n", file=sys.stderr)
    return cells


def title(row: Row) -> str:
    if row.package != "slurm":
        return f"{row.package} {metadata.version(row.package)}"
    return "slurm" if slurm.obstacle() else slurm.version()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"from: {' '.join(ROWS)}")
    parser.add_argument(
        "--columns",
        type=lambda text: text.split(","),
        default=DEFAULT_COLUMNS,
        help=f"with commas between them, from: {' '.join(COLUMNS)}",
    )
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each run")
    parser.add_argument("--keep", type=Path, help="a folder in which to leave each run's files")
    options = parser.parse_args()
    if unknown := set(options.names) - set(ROWS):
        parser.error(f"there is no row {', '.join(sorted(unknown))}")
    if unknown := set(options.columns) - set(COLUMNS):
        parser.error(f"there is no column {', '.join(sorted(unknown))}")
    return options


def main() -> int:
    options = parse_arguments()
    chosen = set(options.columns)
    if chosen & {"healthy-stop", "healthy-skip"}:
        chosen.add("plain")  # They are compared with it.
    columns = [key for key in COLUMNS if key in chosen]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the job is killed too.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    table = [["Library", "Job", *(COLUMNS[key].title for key in columns)]]
    table.append(["---"] * len(table[0]))
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        for name in options.names or ROWS:
            cells = cells_of(name, columns, folder, options.timeout)
            table.append([title(ROWS[name]), ROWS[name].what, *cells])
            results += [cell for cell in cells if not cell.startswith("not run")]
    for cells in table:
        print(f"| {' | '.join(cells)} |")
    failures = sum(cell.startswith("**") for cell in results)
    print(f"\n{failures} of {len(results)} runs failed, on torch {metadata.version('torch')}.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
