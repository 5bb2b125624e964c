"""The journal loses no version of a file, wherever it is killed and however full the disk is."""

import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from running import NANDIAG, environment

# A test of a fix without torch: seeded changes to `job/` in a child, and then the way back.
# Both processes die before the given call on a file, counted through both.
DRIVER = """
import contextlib, mmap, os, random, shutil, signal, sys
from pathlib import Path
from nandiag.agent import journaling
from nandiag.journal.putting_back import put_back
from nandiag.journal.records import Journal

seed, last_call = map(int, sys.argv[1:])
calls = memoryview(mmap.mmap(-1, 8)).cast("q")

def count(event, args):
    if event.startswith(("open", "os.", "shutil.", "fcntl.")) and event != "os.killpg":
        calls[0] += 1
        if calls[0] == last_call:
            os.killpg(0, signal.SIGKILL)

def change(rng):
    paths = sorted(Path("job").rglob("*"))
    path, other = rng.choice(paths), rng.choice(paths)
    new, text = other.with_name(f"new{rng.randrange(3)}"), f"test {rng.random()}"
    rng.choice([
        lambda: path.write_text(text), lambda: new.write_text(text), path.unlink, new.mkdir,
        lambda: open(path, "a").write(text), lambda: os.truncate(path, 2), path.touch,
        lambda: shutil.rmtree(path), lambda: path.replace(other), lambda: path.rename(new),
        lambda: os.link(path, new), lambda: new.symlink_to(path.absolute()),
        lambda: path.chmod(0o700), lambda: shutil.copy2(path, other),
    ])()

journal = Journal.create(Path.cwd())
sys.addaudithook(count)
if os.fork() == 0:
    journaling.install(contextlib.ExitStack(), str(journal.folder), [], sys.exit)
    rng = random.Random(seed)
    for _ in range(40):
        with contextlib.suppress(OSError, IndexError):
            change(rng)
    os._exit(0)
assert os.wait()[1] == 0
print(*{p.read_text() for p in Path("job").rglob("*") if p.is_file()}, sep="\\n", flush=True)
halfway = calls[0]
assert not put_back(journal, Path.cwd() / "nandiag-out").failed
print(halfway, calls[0], file=sys.stderr)
"""


def make_job(folder):
    for name in ("last.pt", "latest.txt", "a/model.pt", "a/eval/report.json", "b/model.pt"):
        path = folder / "job" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"old {name}")
    (folder / "job/empty").mkdir()
    (folder / "job/best").symlink_to("a/model.pt")
    os.link(folder / "job/last.pt", folder / "job/b/last.pt")
    os.link(folder / "job/b/model.pt", folder / "backup.pt")
    for number, path in enumerate(paths_of(folder)):
        os.utime(path, (number, number), follow_symlinks=False)
    return state_of(folder)


def paths_of(folder):
    return [folder / "backup.pt", folder / "job", *sorted((folder / "job").rglob("*"))]


def state_of(folder):
    """Each path's mode, time and content, and the first path that is the same file."""
    state, first = {}, {}
    for path in paths_of(folder):
        found = path.lstat()
        content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_text()
        state[path] = (found.st_mode, found.st_mtime, content, first.setdefault(found.st_ino, path))
    return state


def run(folder, *words):
    options = {"capture_output": True, "text": True, "start_new_session": True}
    return subprocess.run(list(map(str, words)), cwd=folder, env=environment(), **options)


def texts_in(folder):
    return {path.read_text(errors="replace") for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("seed", range(20, 44))
def test_a_kill_at_any_point_loses_nothing(seed, tmp_path):
    folder, rng = tmp_path / "work", random.Random(seed)
    before = make_job(folder)
    originals = texts_in(folder)
    whole = run(folder, sys.executable, "-c", DRIVER, seed, -1)
    assert whole.returncode == 0, whole.stderr
    assert state_of(folder) == before and not list(folder.glob(".nandiag-kept-*"))
    assert set(filter(None, whole.stdout.splitlines())) <= texts_in(folder)

    halfway, end = map(int, whole.stderr.split())
    for call in (rng.randrange(1, halfway), rng.randrange(halfway, end)):
        shutil.rmtree(folder)
        before = make_job(folder)
        killed = run(folder, sys.executable, "-c", DRIVER, seed, call)
        assert killed.returncode == -signal.SIGKILL
        assert originals <= texts_in(folder)
        for records in folder.glob(".nandiag-kept-*/records"):
            assert run(folder, *NANDIAG, "put-back", records.parent).returncode == 0
        assert state_of(folder) == before and not list(folder.glob(".nandiag-kept-*/records"))
        assert set(filter(None, killed.stdout.splitlines())) <= texts_in(folder)


def test_put_back_refuses_a_folder_that_is_no_journal_or_was_moved(tmp_path):
    make_job(tmp_path / "work")
    run(tmp_path / "work", sys.executable, "-c", DRIVER, 0, 50)
    moved = Path(shutil.copytree(tmp_path / "work", tmp_path / "copy", symlinks=True))
    (left,) = moved.glob(".nandiag-kept-*")
    for folder, reason in ((left, "was made as"), ("job", "is not a folder in which")):
        refused = run(moved, *NANDIAG, "put-back", folder)
        assert refused.returncode == 2 and reason in refused.stderr
