"""The commands as a user runs them: the script's own behaviour, its endings, and bad input."""

import fcntl
import json
import os
import re
import select
import signal
import struct
import subprocess
import sys
import termios
from pathlib import Path
from xml.etree import ElementTree

import pytest
from commanding import FAULTY, LOOP, finish, start, wait_for
from running import NANDIAG, ROOT, environment, line_of, nandiag, survivors, write

pytestmark = pytest.mark.usefixtures("scratch")

PROBE = """\
import builtins, os, pickle, sys, threading, warnings
import __main__, sibling
os.environ["SET_BEFORE_TORCH"] = str("torch" in sys.modules)
import torch
from torch.utils.data import DataLoader


class Net(torch.nn.Linear):
    def forward(self, x):
        warnings.warn("from the model")
        return super().forward(x)


if __name__ == "__main__":
    print(sys.argv, sys.path, __file__, __spec__ and __spec__.name, __main__.Net is Net)
    print(sibling.NAME, builtins.CUSTOMISED, os.environ["SET_BEFORE_TORCH"], input())
    print(sorted(vars(__main__)), [thread.name for thread in threading.enumerate()])
    torch.manual_seed(0)
    model = Net(2, 1)
    for method in os.environ["WORKERS"].split():
        for x in DataLoader(torch.rand(4, 2), 2, num_workers=1, multiprocessing_context=method):
            loss = model(x).square().mean()
            loss.backward()
            print(method, loss.item(), model.weight.grad.tolist())
    print(len(pickle.dumps(model)), type(pickle.loads(pickle.dumps(model))))
    torch.tensor([1.0]).var()
    os.chdir("site")
    model(torch.ones(3))
"""


@pytest.mark.parametrize(
    ("command", "target", "workers"),
    [("run", ["app/probe.py"], "fork spawn"), ("watch", ["-m", "app.probe"], "fork forkserver")],
)
def test_the_script_behaves_as_under_python(command, target, workers):
    for name, text in {
        "app/probe.py": PROBE,
        "app/sibling.py": "NAME = 'beside the script'",
        "sibling.py": "NAME = 'in the current folder'",
        "site/sitecustomize.py": "import builtins; builtins.CUSTOMISED = True",
    }.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    env = {"WORKERS": workers}
    env["PYTHONPATH"] = os.pathsep.join([os.path.abspath("site"), environment()["PYTHONPATH"]])
    args = ["--steps", "3", "two words", "--"]
    plain = subprocess.run(
        [sys.executable, *target, *args],
        input="typed\n",
        capture_output=True,
        text=True,
        env=environment(**env),
    )
    result = nandiag(command, *target, "--", *args, stdin="typed\n", env=env)

    assert "cannot be multiplied" in plain.stderr
    assert result.out.partition("The script failed")[0] == plain.stdout
    hooked = (
        r'  File ".*/nn/modules/module.py".*\n(    .*\n)*'  # With hooks, torch takes another way.
    )
    assert re.sub(hooked, "", result.err) == re.sub(hooked, "", plain.stderr)
    assert result.code == 3
    assert result.report["message"].startswith(plain.stderr.splitlines()[-1])
    assert result.report["message"].endswith("(probe.py:11)")


def test_steps_stop_the_script_without_unwinding_it(scratch):
    write("""
        import atexit
        atexit.register(open, "saved", "w")
        log = open("log", "w")
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        workers = {"num_workers": 1, "multiprocessing_context": "fork"}
        for step, x in enumerate(torch.utils.data.DataLoader(torch.rand(99, 2), **workers)):
            try:
                model(x).sum().backward()
                print("step", step); log.write(str(step))
                optimizer.step()
            except:
                open("saved", "w")
            finally:
                if step == 3:
                    open("saved", "w")
    """)
    result = nandiag("run", "train.py", "--steps", 3)
    assert (result.code, result.err, result.report["steps_run"]) == (0, "", 3)
    assert result.out.startswith("step 0\nstep 1\nstep 2\nClean: ")
    assert sorted(os.listdir()) == ["log", "result.json", "train.py"]
    assert (scratch / "log").read_text() == "012"
    assert survivors(scratch) == []


def test_without_posix_the_help_works_and_a_command_says_why_it_does_not():
    source = (
        "import sys; sys.modules.update(fcntl=None, resource=None); import nandiag.cli.app as a"
    )
    launch = [sys.executable, "-c", f"{source}; a.main()"]
    helped, refused = (
        subprocess.run([*launch, *words], capture_output=True, text=True, env=environment())
        for words in (["--help"], ["replay", "checkpoint.pt"])
    )
    assert (helped.returncode, refused.returncode) == (0, 2)
    assert "do not work on Windows" in refused.stderr


def test_help_imports_no_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *NANDIAG[1:], "run", "--help"],
        capture_output=True,
        text=True,
        env=environment(),
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "--steps N" in done.stdout
    assert "typer" in imported and "torch" not in imported


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run train.py --lr 0.1", "Unknown option --lr. The script's own arguments go after --"),
        ("run absent.py", "No such script: absent.py"),
        ("run -m json.absent", "No module named json.absent"),
        ("watch train.py --out train.py/out", "Can't write to --out train.py/out: Not a directory"),
        ("run train.py --html train.py", "would overwrite this command's own input"),
        ("run train.py --html nandiag-out/report.json", "would overwrite the files that --out"),
        ("run train.py --device cuda:99", "cuda:99 is not available. Devices here: cpu"),
        ("run train.py --on-fault retry", "on-fault must be one of stop, skip, continue, not"),
        ("run train.py --exec", "With --exec, the whole command goes after --"),
        ("watch --exec -- train.py", "No such command: train.py. To run that file, put sh or"),
        ("replay absent.pt", "No such checkpoint: absent.pt"),
    ],
)
def test_bad_usage_is_found_before_the_script_starts(words, message):
    Path("train.py").write_text("open('started', 'w')")
    result = nandiag(*words.split())
    assert result.code == 2
    assert message in result.err and len(result.err.splitlines()) == 1
    assert os.listdir() == ["train.py"]


@pytest.mark.parametrize(
    ("source", "code", "message"),
    [
        ("import torch\nx = (", 3, "SyntaxError: '(' was never closed (train.py:2)"),
        ("import absent", 3, "ModuleNotFoundError: No module named 'absent' (train.py:1)"),
        ("print('hello')", 4, "No step was observed: the script never imported torch."),
        ("import torch", 4, "No step was observed: no model call, backward pass or update."),
    ],
)
def test_a_script_that_never_trains(source, code, message):
    Path("train.py").write_text(source)
    result = nandiag("run", "train.py")
    assert (result.code, result.report["message"]) == (code, message)
    assert message in result.out


@pytest.mark.parametrize(
    ("ending", "code", "message"),
    [
        ("sys.exit(1)", 3, "The script exited with status 1."),
        ("os._exit(3)", 3, "The script exited with status 3."),
        ("os._exit(0)", 0, None),
        ("os.execvp('true', ['true'])", 4, "ended without an answer"),
        ("ctypes.string_at(0)", 3, "killed by SIGSEGV. It was at {here}/train.py:6."),
    ],
)
def test_how_the_script_ends(ending, code, message, scratch):
    write(f"""
        import ctypes, os, sys
        model = nn.Linear(2, 1)
        for step in range(3):
            model(torch.ones(2)).sum().backward()
        {ending}
    """)
    result = nandiag("run", "train.py")
    assert result.code == code
    assert result.report["steps_run"] == 3
    assert message is None or message.format(here=scratch) in result.out


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.killpg, signal.SIGINT), (os.kill, signal.SIGINT), (os.killpg, signal.SIGTERM)],
)
def test_a_signal_reaches_the_script_once_and_it_may_wind_up(send, number):
    Path("train.py").write_text(
        "import os, signal, time\n"
        "seen = []\n"
        "for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR1:\n"
        "    signal.signal(number, lambda n, _: (seen.append(n), open(str(n), 'w')))\n"
        "open('ready', 'w')\n"
        "while len(seen) < 2:\n"
        "    time.sleep(0.01)\n"
        "time.sleep(1.2)\n"
        "print(seen)\n"
    )
    process = start("watch", "train.py")
    wait_for("ready")
    os.kill(process.pid, signal.SIGUSR1)
    wait_for(str(signal.SIGUSR1.value))
    send(process.pid, number)
    result = finish(process)
    assert result.out.startswith(f"{[signal.SIGUSR1.value, number.value]}\nInterrupted")
    assert (result.code, result.report["verdict"]) == (130, "interrupted")


def test_ctrl_c_at_a_jump_that_has_no_line():
    source = """
        import _thread
        class Interrupts:  # With no Python of its own, the signal is first seen at the loop's jump.
            __getitem__ = staticmethod(_thread.interrupt_main)
        for step in range(3):
            if step == 1:
                Interrupts()[2]
    """
    result = nandiag("run", write(source))
    assert result.err.endswith("KeyboardInterrupt\n") and "nandiag/" not in result.err


def test_ctrl_c_in_the_middle_of_training(scratch):
    write(LOOP)
    process = start("run", "train.py")
    wait_for("training")
    os.killpg(process.pid, signal.SIGINT)
    result = finish(process)
    assert (result.code, result.report["message"]) == (130, "Stopped by Ctrl-C.")
    assert result.report["steps_run"] > 0
    assert result.err.endswith("KeyboardInterrupt\n") and "nandiag/" not in result.err
    assert survivors(scratch) == []


def test_the_status_line_gives_the_terminal_back():
    Path("train.py").write_text("input(); print('from the script')")
    screen, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 10, 80, 0, 0))
    process = start(
        *("run", "train.py", "--steps", 5),
        **dict.fromkeys(("stdin", "stdout", "stderr"), terminal),
        env={"TERM": "xterm", "NO_COLOR": ""},
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )
    os.close(terminal)
    shown = b""
    with open(screen, "r+b", buffering=0) as stream:
        for text in (b"nandiag run: 0 of 5 steps checked", b"Inconclusive"):
            while text not in shown:
                assert select.select([stream], [], [], 240)[0]
                shown += stream.read(4096)
            stream.write(b"\n")
        assert finish(process).code == 4
    order = [b"\x1b[1;9r", b"from the script", b"\x1b[r", b"Inconclusive"]  # Fence, and no fence.
    assert sorted(order, key=shown.index) == order


def test_a_fault_is_delivered_in_every_format_and_the_one_before_is_kept(scratch):
    write("import os; os.chdir('elsewhere')\n" + FAULTY)
    for folder in ("elsewhere", "nandiag-out"):
        os.mkdir(folder)
    for name in ("report.json", "checkpoint.pt"):
        Path("nandiag-out", name).write_text("earlier")
    github = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": "summary.md"}
    result = nandiag("run", "train.py", "--html", "new/a.html", "--junit", "a.xml", env=github)

    assert result.code == 1
    assert result.out.endswith(" -m nandiag replay nandiag-out/checkpoint.pt --script train.py\n")
    assert f"::error title=nandiag,file=train.py,line={line_of('.log()')}::" in result.out
    headline = "NaN at step 2 outside any layer, function aten.log.default"
    assert headline in Path("new/a.html").read_text()
    assert "aten.log.default" in Path("summary.md").read_text()
    assert headline in ElementTree.parse("a.xml").find(".//failure").get("message")
    kept = {path.name: path.read_bytes() for path in Path("nandiag-out").iterdir()}
    assert json.loads(kept.pop("report.json")) == result.report
    assert kept.pop("checkpoint.pt").startswith(b"PK")
    assert kept == {"report-1.json": b"earlier", "checkpoint-1.pt": b"earlier"}
    assert os.listdir("elsewhere") == []


def test_an_overflow_in_a_script_written_only_for_cuda(command):
    write("""
        model = nn.Linear(4, 4).cuda()
        nn.init.ones_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
        scaler = torch.amp.GradScaler("cuda", init_scale=1.0)
        for step in range(6):
            x = torch.full((2, 4), 30000.0 if step == 3 else 1.0, device="cuda")
            with torch.autocast("cuda", dtype=torch.float16):
                loss = model(x).pow(8).mean().log()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            torch.cuda.synchronize()
    """)
    result = nandiag(command, "train.py", "--device", "cpu")
    origin = result.report["fault"]["origin"]
    assert (result.code, origin["step"], origin["op"]) == (1, 3, "aten.addmm.default")
    assert "65,504" in origin["why"] and result.report["substitutions"]


@pytest.mark.parametrize("verb", ["run", "watch"])
def test_a_script_that_forgets_to_step_still_stops_at_its_limit(verb):
    write("""
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(50):
            optimizer.zero_grad()
            model(torch.rand(8, 4)).mean().backward()
    """)
    report = nandiag(verb, "train.py", "--steps", 5, env={"PYTHONPATH": str(ROOT)}).report
    assert (report["steps_run"], report["step_rule"]) == (5, "backward passes")
