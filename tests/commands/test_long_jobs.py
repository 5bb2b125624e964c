"""What a stop, a signal or another launcher does to a job: nothing that `python` would not do."""

import functools
import gzip
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from commanding import FAULTY, finish, start, wait_for, wait_until
from running import environment, nandiag, stored, survivors, write

pytestmark = pytest.mark.usefixtures("scratch")

TRAINS = """
model = nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range({steps}):
    optimizer.zero_grad()
    (model(torch.ones(2)).square().sum() * (-1 if {bad} else 1)).sqrt().backward()
    optimizer.step()
"""


def test_a_stop_lets_work_in_flight_finish(command, scratch):
    write(
        """
import gzip, logging, logging.handlers, multiprocessing, queue, subprocess, threading, time, zipfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
def slowly(name):
    with open(name, "wb") as file:
        time.sleep(2)
        torch.save(torch.ones(3), file)
fork = multiprocessing.get_context("fork")
fork.Process(target=slowly, args=("process.pt",)).start()
processes, threads = ProcessPoolExecutor(1, fork), ThreadPoolExecutor(1)
processes.submit(slowly, "pool.pt")
threads.submit(time.sleep, 1); threads.submit(slowly, "queued.pt")
threading.Thread(target=slowly, args=("thread.pt",), name="saver").start()
threading.Thread(target=slowly, args=("daemon.pt",), daemon=True).start()
threading.Thread(target=queue.Queue().get, name="idle").start()
subprocess.Popen("sleep 2; echo up > uploaded", shell=True)
packed, raw, archive = gzip.open("log.gz", "wt"), open("raw", "wb"), zipfile.ZipFile("a.zip", "w")
packed.write("line"); raw.write(b"bytes"); archive.writestr("a", "b")
logging.getLogger("job").addHandler(logging.handlers.MemoryHandler(99, target=logging.FileHandler("log")))
logging.getLogger("job").warning("kept")
"""
        + FAULTY
    )
    result = nandiag(command, "train.py")
    assert result.code == 1 and "cut off" not in result.out
    assert "Waiting up to 60 s for " in result.err and "idle" not in result.err
    for name in ("process", "pool", "queued", "thread", "daemon"):
        assert torch.load(f"{name}.pt").sum() == 3
    texts = [Path(name).read_text() for name in ("uploaded", "raw", "log")]
    assert texts == ["up\n", "bytes", "kept\n"]
    assert gzip.decompress(Path("log.gz").read_bytes()) == b"line"
    assert b"PK\x05\x06" in Path("a.zip").read_bytes()  # The end of an archive.
    assert survivors(scratch) == []


def test_the_wait_has_a_bound_and_no_thread_saves_ruined_weights(command):
    write("""
        import threading, time
        model = nn.Linear(2, 1)
        torch.save(model.state_dict(), "last.pt")
        def save(live):
            while live["weight"].isfinite().all():
                time.sleep(0.01)
            torch.save(live, "last.pt")
        threading.Thread(target=save, args=(model.state_dict(),)).start()
        threading.Thread(target=time.sleep, args=(600,), name="endless").start()
        (model(torch.ones(2)).sum() * 100).backward()
        torch.optim.SGD(model.parameters(), 1e38).step()
    """)
    result = nandiag(command, "train.py", env={"NANDIAG_STOP_WAIT": "1.5"})
    assert result.code == 1 and torch.load("last.pt")["weight"].isfinite().all()
    assert "The stop cut off thread endless. To wait" in result.report["notes"][-1]


@pytest.mark.parametrize("ending", ["", FAULTY], ids=["by itself", "stopped"])
def test_detached_processes_live_on(ending):
    write(
        """
import os, signal, subprocess
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may be running under nohup themselves.
job = "until [ -e go ]; do sleep 0.1; done; touch {}"
quiet = dict(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
subprocess.Popen(job.format("session"), shell=True, start_new_session=True, **quiet)
subprocess.Popen(["nohup", "sh", "-c", job.format("nohup")], **quiet)
os.system(f"({job.format('background')}) >/dev/null 2>&1 &")
nn.Linear(1, 1)(torch.ones(1))
"""
        + ending
    )
    result = nandiag("watch", "train.py")
    Path("go").touch()
    assert (result.code, result.err) == (int(bool(ending)), "")
    for name in ("session", "nohup", "background"):
        wait_for(name)


def test_a_stop_under_nohup_leaves_no_worker_behind(scratch):
    write(
        """
import subprocess
subprocess.Popen(["sleep", "30"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
"""
        + FAULTY
    )
    ignore = functools.partial(signal.signal, signal.SIGHUP, signal.SIG_IGN)
    result = nandiag("watch", "train.py", env={"NANDIAG_STOP_WAIT": "0.1"}, preexec_fn=ignore)
    assert result.code == 1
    assert survivors(scratch) == []


COUNTS_SIGNALS = """\
import os, signal, sys, time
rank, seen = os.getenv("RANK", "0"), []
def note(number, _):
    seen.append(number)
    open(f"{rank}.{len(seen)}", "w")
for number in signal.SIGTERM, signal.SIGXCPU, signal.SIGUSR1, signal.SIGALRM:
    signal.signal(number, note)
open(f"{rank}.0", "w")
while not os.path.exists("go"):
    time.sleep(0.01)
open(f"{rank}.seen", "w").write(repr(seen))
time.sleep(0.3)
sys.exit(99)
"""


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("ranks", [1, 2])
def test_every_signal_arrives_as_often_as_it_is_sent(send, ranks):
    Path("train.py").write_text(COUNTS_SIGNALS)
    process = start("watch", "train.py", "--keep-exit-code", *["--nproc", 2] * (ranks - 1))
    sent = [signal.SIGUSR1, signal.SIGXCPU, signal.SIGTERM, signal.SIGTERM, signal.SIGALRM]
    for count, number in enumerate([*sent, 0]):
        for rank in range(ranks):
            wait_for(f"{rank}.{count}")
        time.sleep(0.3)  # Time for an echo to show.
        send(process.pid, number)
    Path("go").touch()
    result = finish(process)
    for rank in range(ranks):
        assert json.loads(Path(f"{rank}.seen").read_text()) == sent
    assert (result.code, result.report["script_exit_code"]) == (99, 99)


def test_a_script_hears_the_signal_that_its_shell_died_of():
    Path("train.py").write_text("import torch\n" + COUNTS_SIGNALS)
    process = start("watch", "--exec", "--", "sh", "-c", f"{sys.executable} train.py; echo done")
    wait_for("0.0")
    process.terminate()
    wait_for("0.1")
    Path("go").touch()
    assert finish(process).code == 130
    assert Path("0.seen").read_text() == "[15]"


@pytest.mark.parametrize(
    ("ending", "code", "own"),
    [
        ("raise SystemExit(7)", 7, 7),
        ("import os; os.kill(os.getpid(), 9)", 137, 137),
        (FAULTY, 1, None),
    ],
)
def test_keep_exit_code(ending, code, own):
    result = nandiag("watch", write(ending), "--keep-exit-code")
    assert (result.code, result.report["script_exit_code"]) == (code, own)


def test_the_first_fault_is_reported_while_the_job_goes_on_and_outlasts_its_kill():
    write(
        TRAINS.format(steps=6, bad="step in (1, 3)")
        + "open('ready', 'w'); import time; time.sleep(600)"
    )
    process = start("watch", "train.py", "--on-fault", "skip")
    assert process.stdout.readline().startswith("NaN at step 1")
    assert stored("nandiag-out/checkpoint.pt").diagnosis.fault.step == 1
    assert json.loads(Path("nandiag-out/report.json").read_text())["fault"]["step"] == 1
    wait_for("ready")
    process.terminate()
    result = finish(process)
    assert (result.code, result.report["steps_run"], result.report["script_exit_code"]) == (
        1,
        6,
        143,
    )
    assert "killed by SIGTERM" in result.report["message"]
    assert sorted(os.listdir("nandiag-out")) == ["checkpoint.pt", "report.json"]
    assert json.loads(Path("nandiag-out/report.json").read_text()) == result.report


RANKS = """
import sys, rank_exit, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
if "fsdp" in sys.argv:
    from torch.distributed.fsdp import fully_shard
    fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
else:
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
torch.manual_seed(rank)
for step in range(10):
    optimizer.zero_grad()
    loss = model(torch.randn(8, 4)).square().mean()
    loss = (loss * (-1 if (step, rank) in ((2, 1), (7, 0)) else 1)).sqrt()
    loss = loss + torch.tensor(float((step, rank) != (5, 0))).log()  # Its gradients are finite.
    loss.backward()
    if "guard" not in sys.argv or step not in (2, 5, 7):
        optimizer.step()
weights = [getattr(p, "to_local", p.detach)().tolist() for p in model.parameters()]
with open(f"{rank}.{'guard' in sys.argv}", "w") as file:
    file.write(repr(weights))
dist.barrier()
rank_exit.leave()
"""


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_all_ranks_skip_alike(wrapper, command):
    if wrapper == "fsdp" and torch.__version__ < "2.7":
        pytest.skip("FSDP2 needs a newer torch on the CPU")
    write(RANKS)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*torchrun, "train.py", wrapper, "guard"], env=environment(), check=True)
    result = nandiag(command, "--on-fault", "skip", "--exec", "--", *torchrun, "train.py", wrapper)
    for rank in (0, 1):
        assert Path(f"{rank}.False").read_text() == Path(f"{rank}.True").read_text()
    faults = [result.report["fault"], *result.report["later_faults"]]
    found = [(f["step"], f["origin"]["rank"], f["origin"]["op"], f["count"]) for f in faults]
    assert found == [(2, 1, "aten.sqrt.default", 2), (5, 0, "aten.log.default", 1)]
    assert (result.code, result.report["skipped_updates"], result.report["script_exit_code"]) == (
        1,
        3,
        0,
    )
    assert sorted(os.listdir("nandiag-out")) == ["checkpoint.pt", "report.json"]


def test_a_shell_script_is_followed_through_its_stages_and_replayed(scratch):
    write("import sys\n" + TRAINS.format(steps=4, bad="str(step) in sys.argv"))
    Path("job.sh").write_text(
        f"py={sys.executable}\n$py -c 'import torch, absent' 2>/dev/null\n"
        '$py -u train.py "$@" | gzip > log.gz\ntouch finished\n'
    )
    node = {"RANK": "0", "WORLD_SIZE": "1"}
    result = nandiag("watch", "--exec", "--", "sh", "job.sh", 2, env=node)
    assert (result.code, result.report["fault"]["step"], result.report["target"]) == (
        1,
        2,
        "job.sh",
    )
    wait_until(lambda: not survivors(scratch))
    assert gzip.decompress(Path("log.gz").read_bytes()) == b"" and not Path("finished").exists()
    replay = ("replay", "nandiag-out/checkpoint.pt")
    assert nandiag(*replay).report["next_command"].endswith("--exec -- sh job.sh ...")
    assert (
        nandiag(*replay, "--exec", "--", "sh", "job.sh", 2).report["replay"]["outcome"]
        == "reproduced"
    )
    assert nandiag(*replay, "-m", "train", "--", "fixed").code == 0
    assert nandiag("watch", "--exec", "--", "sh", "job.sh").code == 0


def test_a_cleaner_may_empty_the_temporary_folder(scratch):
    Path("temporary").mkdir()
    write("import shutil; shutil.rmtree('temporary')\n" + FAULTY)
    result = nandiag("watch", "train.py", env={"TMPDIR": str(scratch / "temporary")})
    assert (result.code, result.report["fault"]["step"]) == (1, 2)


SAVES = """
import os, shutil, sys
import safetensors.torch, torch.distributed.checkpoint as dcp
model = nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(3):
    optimizer.zero_grad()
    (model(torch.ones(2)).square().sum() * (-1 if str(step) in sys.argv else 1)).sqrt().backward()
    optimizer.step()
    state, name = model.state_dict() | {"run": torch.tensor(os.getpid())}, f"runs/{os.getpid()}"
    torch.save(state, "last")
    torch.save(state, "best.tmp"); os.replace("best.tmp", "best")
    safetensors.torch.save_file(state, "model.safetensors")
    dcp.save(state, checkpoint_id="sharded")
    shutil.rmtree("runs", ignore_errors=True); os.makedirs(name)
    torch.save(state, f"{name}/weights.pt"); open(f"{name}/state.json", "w").write(name)
    open("log", "a").write("x")
"""


def test_testing_a_fix_leaves_the_jobs_checkpoints_as_they_were():
    def checkpoints():
        found = (p for p in Path().rglob("*") if p.parts[0] not in ("nandiag-out", "result.json"))
        return {str(path): path.is_file() and path.read_bytes() for path in found}

    assert nandiag("watch", write(SAVES), "--", 2).code == 1
    before = checkpoints()
    result = nandiag("replay", "nandiag-out/checkpoint.pt", "--script", "train.py", "--", "fixed")
    assert result.code == 0 and checkpoints() == before
    assert Path("nandiag-out/replay/saved-by-script/log").read_text() == "xxxxx"
    assert torch.load("nandiag-out/replay/saved-by-script/last")["run"] != torch.load("last")["run"]
    scan = nandiag("replay", "sharded").report["scan"]
    assert (scan["layout"], scan["nonfinite"]) == ("distributed checkpoint", [])
