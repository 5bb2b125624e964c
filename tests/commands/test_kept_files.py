"""After `replay --script`, the job's files are as they were, and the report says what is not."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from commanding import finish, start, wait_for, wait_until
from running import NANDIAG, environment, inside, nandiag, survivors, write

TRAINS = """
model = nn.Linear(2, 1)
for step in range(3):
    model(torch.tensor([1.0, 1 - step]){fix}.sqrt()).sum().backward()
"""
TEST = ("replay", "checkpoint.pt", "--script", "train.py")
SAVED = Path("nandiag-out/saved-by-script")


@pytest.fixture(autouse=True)
def captured(scratch):
    inside(write(TRAINS.format(fix="")))


def write_fixed(first, last=""):
    write(f"import os, shutil, sys, time\n{first}\n{TRAINS.format(fix='.abs()')}{last}")


def make(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("old")


def journals():
    return list(Path().glob(".nandiag-kept-*"))


WRITERS = {
    "model.pkl": "import pickle; pickle.dump(1, open(name, 'wb'))",
    "saved.pt": "torch.save(1, name)",
    "legacy.pt": "torch.save(1, name, _use_new_zipfile_serialization=False)",
    "traced.pt": "torch.jit.save(torch.jit.trace(nn.ReLU(), torch.ones(1)), name)",
    "function.pt": "torch.jit.trace(lambda x: x + 1, torch.ones(1)).save(name)",
    "mapped.bin": "torch.from_file(name, shared=True, size=3, dtype=torch.uint8).fill_(65)",
    "array.npy": "import numpy; numpy.save(name, [1])",
    "model.safetensors": "import safetensors.torch as s; s.save_file({'a': torch.ones(1)}, name)",
    "tokenizer.json": "import tokenizers as t; t.Tokenizer(t.models.BPE()).save(name)",
    "cache/run/last.pt": "torch.save(1, name)",
    "by_folder.txt": "os.write(os.open(name, os.O_WRONLY, dir_fd=os.open('.', 0)), b'new')",
    "child.txt": """os.system(f"{sys.executable} -c \\"open('{name}', 'w').write('new')\\"")""",
}


def test_every_kind_of_write_is_put_back_and_kept(scratch):
    make(*WRITERS)
    os.link("saved.pt", "backup.pt")
    write_fixed("\n".join(f"name = {name!r}; {line}" for name, line in WRITERS.items()))
    result = nandiag(*TEST, env={"XDG_CACHE_HOME": str(scratch / "cache")})
    assert result.code == 0, result.err
    assert [name for name in (*WRITERS, "backup.pt") if Path(name).read_bytes() != b"old"] == []
    assert [name for name in WRITERS if (SAVED / name).read_bytes() == b"old"] == []
    assert os.path.samefile("saved.pt", "backup.pt") and not journals()
    assert str(SAVED) in result.report["notes"][0]


def test_writes_that_cannot_be_followed_are_said_to_stay():
    make("best.pt", "runs/old/last.pt")
    write_fixed(
        "import sqlite3; sqlite3.connect('runs.db').execute('create table runs (id)')\n"
        "os.system('echo new > best.pt; rm checkpoint.pt')"
    )
    result = nandiag(*TEST)
    (note,) = [note for note in result.report["notes"] if "stay" in note]
    assert "the database runs.db, the program echo" in note and "best.pt" not in note
    assert "Put back as before the test: checkpoint.pt." in note
    assert Path("best.pt").read_text() == "new\n" and Path("checkpoint.pt").exists()


def test_a_new_fault_is_saved_although_the_script_clears_the_out_folder():
    make("nandiag-out/earlier.txt")
    write(f"import shutil; shutil.rmtree('nandiag-out')\n{TRAINS.format(fix='')}")
    assert nandiag(*TEST, "--out", "nandiag-out/a/b").code == 1
    assert sorted(os.listdir("nandiag-out/a/b")) == ["checkpoint.pt", "report.json"]
    assert Path("nandiag-out/earlier.txt").read_text() == "old"


def test_a_killed_test_is_mentioned_and_left_alone_until_the_user_asks(scratch):
    make("last.pt")
    write_fixed("open('last.pt', 'w').write('test'); open('saved', 'w'); time.sleep(600)")
    process = start(*TEST)
    wait_for("saved")
    (left,) = journals()
    in_use = subprocess.run([*NANDIAG, "put-back", left], capture_output=True, env=environment())
    assert in_use.returncode == 2 and b"still running" in in_use.stderr
    os.killpg(process.pid, signal.SIGKILL)
    finish(process)
    wait_until(lambda: not survivors(scratch))

    Path("last.pt").write_text("trained since")
    write_fixed("")
    later = nandiag(*TEST)
    assert later.code == 0 and f"put-back {left}" in later.err
    assert Path("last.pt").read_text() == "trained since" and journals() == [left]

    subprocess.run([*NANDIAG, "put-back", left], check=True, env=environment())
    assert Path("last.pt").read_text() == "old" and not journals()
    assert (SAVED / "last.pt").read_text() == "trained since"


def test_the_ranks_of_a_launcher_share_one_journal():
    make("log.txt")
    write_fixed(
        "import torch.distributed as dist; dist.init_process_group('gloo')\n"
        "for turn in range(2):\n"
        "    if turn == dist.get_rank():\n"
        "        os.makedirs('step-5', exist_ok=True); torch.save(1, f'step-5/{turn}.pt')\n"
        "        open('log.txt', 'a').write(str(turn))\n"
        "    dist.barrier()\n"
        "dist.destroy_process_group()"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
    torchrun += ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    subprocess.run([*torchrun, "-m", "nandiag", *TEST], check=True, env=environment())
    assert Path("log.txt").read_text() == "old" and not Path("step-5").exists() and not journals()
    assert sorted(os.listdir(SAVED / "step-5")) == ["0.pt", "1.pt"]
    assert (SAVED / "log.txt").read_text() == "old01"


def on_a_small_disk(lines):
    """Run shell lines in a file system of 1 MB that only they see. What is left goes to `after`."""
    os.mkdir("disk")
    mount = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if subprocess.run(["sh", "-c", shlex.join([*mount, "mount -t tmpfs tmpfs disk"])]).returncode:
        pytest.skip("this machine allows no private mounts")
    script = f"""
        nandiag() {{ {shlex.join(NANDIAG)} "$@"; }}
        mount -t tmpfs -o size=1m tmpfs disk && cd disk && cp ../checkpoint.pt ../train.py .
        {lines}
        cp -a . ../after
    """
    return subprocess.run([*mount, script], capture_output=True, text=True, env=environment())


def test_a_file_that_there_is_no_room_to_keep_is_not_changed():
    write_fixed(
        "open('small', 'w').write('new')\n"
        "try: open('large', 'w')\nexcept OSError: os.remove('large')"
    )
    done = on_a_small_disk(
        f"echo old > small; head -c 600000 /dev/zero > large; nandiag {' '.join(TEST)}; echo $?"
    )
    assert done.stdout == "2\n" and "No space left on device" in done.stderr
    assert Path("after/large").stat().st_size == 600000
    assert Path("after/small").read_text() == "old\n"


def test_files_come_back_on_a_disk_that_the_script_has_filled():
    write_fixed("with open('last.pt', 'wb') as file: file.write(bytes(2 << 20))")
    done = on_a_small_disk(f"echo old > last.pt; nandiag {' '.join(TEST)}")
    assert "No space left on device" in done.stderr
    assert Path("after/last.pt").read_text() == "old\n"
    assert Path("after", SAVED, "last.pt").stat().st_size > 500000


def test_with_no_room_in_the_out_folder_both_versions_stay():
    make("last.pt")
    write_fixed("open('last.pt', 'wb').write(bytes(2 << 20))")
    done = on_a_small_disk(f"cd ..; nandiag {' '.join(TEST)} --out disk; cd disk")
    (left,) = journals()
    assert "No space left on device" in " ".join(done.stdout.split())
    assert Path("last.pt").read_text() == "old"
    assert (left / "saved-by-script/last.pt").stat().st_size == 2 << 20
