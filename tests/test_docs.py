"""Every command and snippet in the docs runs."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from itertools import takewhile

import pytest
import torch
from running import NANDIAG, ROOT, environment, inside

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = [
    (language, text)
    for page in PAGES
    for language, text in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S)
]
LINES = [line for language, text in BLOCKS if language != "text" for line in text.splitlines()]
LINES += [span for page in PAGES for span in re.findall(r"`([^`\n]+)`", page.read_text())]
LINES += (ROOT / "Makefile").read_text().replace("$(BIN)/", "").splitlines()


def commands(pattern):
    found = (re.match(rf"\s*(?:- run: )?((?:{pattern})[^;#]*)", line) for line in LINES)
    return sorted({shlex.join(shlex.split(match[1])) for match in found if match})


# What cuts each long measurement down to seconds, and a line that it must print.
SHORTENED = {
    "benchmarks/overhead.py": (
        "--workloads mlp --launches 1 --turns 1",
        r"mlp.*ms( \| \S+×){%d} \|\n",
    ),
    "benchmarks/memory.py": ("capture --layers 2", r"update: .*\(reproduced\)"),
    "sweeps.ops": ("--only sqrt", r"1 ops"),
    "sweeps.planted": ("lstm --trials 1 --pretrained 0", r"watch, planted: right: 1"),
    "sweeps.versions": ("--cases ppo_last_minibatch_of_one", r"reproduced 1 of 1"),
    "sweeps.ranks": ("--runs 1 --ranks 2", r"1 of 1 right"),
}


@pytest.fixture
def project(scratch):
    """A faulty `train.py`, a fault's checkpoint, and a checkpoint of the script's own."""
    shutil.copyfile(ROOT / "examples/distance_at_zero.py", "train.py")
    for folder in ("configs", "examples"):
        shutil.copytree(ROOT / folder, folder)
    inside()
    os.mkdir("nandiag-out")
    os.rename("checkpoint.pt", "nandiag-out/checkpoint.pt")
    weights = torch.load("nandiag-out/checkpoint.pt")["state"]["models"]["model"]
    torch.save(
        {"state_dict": {**weights, "encoder.0.bias": torch.full((32,), torch.nan)}}, "last.ckpt"
    )


@pytest.mark.parametrize("line", commands(r"nandiag \w+ |torchrun "))
def test_command(line, project):
    program, *words = shlex.split(line)
    if program == "torchrun":  # One node, on loopback, whatever the page's placeholders say.
        rest = words[words.index("-m") :]
        local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command = [sys.executable, "-m", "torch.distributed.run", *local, *rest]
    else:
        command = [*NANDIAG, *words]
    done = subprocess.run(command, input="c\n", capture_output=True, text=True, env=environment())
    if "cuda" in line.replace("cuda_only", "") and torch.cuda.device_count() < 2:
        assert (done.returncode, "cpu" in done.stderr) == (2, True)
    else:
        assert done.returncode == 1, done.stderr
        assert "NaN" in done.stdout


@pytest.mark.parametrize("line", commands(r"python (benchmarks|-m sweeps)"))
def test_measurement(line):
    words = [sys.executable if "bin/python" in word else word for word in shlex.split(line)[1:]]
    more, expected = SHORTENED[words[words[0] == "-m"]]
    if "benchmarks/overhead.py" in words:  # One ratio for each tool, and no fewer.
        chosen = words[words.index("--tools") + 1 :] if "--tools" in words else []
        tools = len(list(takewhile(lambda word: not word.startswith("--"), chosen))) or 6
        expected %= tools
    command = [sys.executable, *words, *more.split()]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, env=environment())
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(expected, done.stdout), done.stdout


@pytest.mark.parametrize("line", commands("make "))
def test_make(line):
    """A dry run: the targets install packages, and then run the commands above or these tests."""
    command = [*shlex.split(line), "--dry-run", "--always-make"]
    plan = subprocess.check_output(command, cwd=ROOT, text=True, env=environment(MAKEFLAGS=""))
    if "test-gpu" in line:
        assert "sweeps.gpu" in plan and "pip" not in plan
        return
    wanted = re.search(r"TORCH=(\S+)", line)
    assert f"torch=={wanted[1] if wanted else ''}" in plan


@pytest.mark.parametrize(
    "text", [t for language, t in BLOCKS if language == "python" and "@" not in t]
)
def test_python_snippet(text, project):
    exec(text, {"torch": torch})


def test_the_report_in_the_readme_is_a_real_one(project):
    (shown,) = [
        text for language, text in BLOCKS if language == "text" and "NaN at step 12" in text
    ]
    words = ["run", "examples/distance_at_zero.py", "--steps", "100", "--device", "cpu"]
    done = subprocess.run([*NANDIAG, *words], capture_output=True, text=True, env=environment())

    def without_decimals(text):
        return re.sub(r"\d+\.\d+|[▁-█]+", "", text)

    assert without_decimals(
        shown.replace("Next      nandiag", "Next      python -m nandiag")
    ) in without_decimals(done.stdout)


def test_links_and_options_exist():
    pages = {page: page.read_text() for page in PAGES}
    for page, text in pages.items():
        for link in re.findall(r"\]\((?!http)([^)#]+)", text):
            assert (page.parent / link).exists(), (page, link)
    for command in ("run", "replay"):
        help_text = subprocess.check_output(
            [*NANDIAG, command, "--help"], text=True, env=environment()
        )
        for flag in set(re.findall(r"--[a-z][\w-]+", help_text)) - {"--help", "--module"}:
            assert flag in "".join(pages.values()), flag
