"""Every command and snippet in the docs runs."""

import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

import pytest
import torch
from running import NANDIAG, ROOT, diagnose, environment, inside

from nandiag import files

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(text):
    return re.findall(r"^```(\w*)\n(.*?)^```", text, re.M | re.S)


BLOCKS = [block for page in PAGES for block in blocks(page.read_text())]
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
    "benchmarks/memory.py": (
        "capture soak --layers 2 --steps 300",
        r"(?s)update: .*\(reproduced\).*watch: 3 of 300 updates skipped, by origin \[1, 1, 1\]",
    ),
    "benchmarks/votes.py": ("--ranks 2 --votes 10", r"\| 2 \| .* ms"),
    "sweeps.ops": ("--only sqrt", r"1 ops"),
    "sweeps.side_ops": ("--only sqrt", r"ops +1\n"),
    "sweeps.planted": ("lstm --trials 1 --pretrained 0", r"watch, planted: right: 1"),
    "sweeps.versions": ("--cases ppo_last_minibatch_of_one", r"reproduced 1 of 1"),
    "sweeps.probed": ("lstm --budget 1", r"1 of 1 clean"),
    "sweeps.ranks": ("--runs 1 --ranks 2", r"1 of 1 right"),
}


@pytest.fixture
def project(scratch):
    """A faulty `train.py`, a fault's files, and a checkpoint of the script's own."""
    shutil.copyfile(ROOT / "examples/distance_at_zero.py", "train.py")
    for folder in ("configs", "examples"):
        shutil.copytree(ROOT / folder, folder)
    report = files.as_json(inside())
    os.mkdir("nandiag-out")
    Path("nandiag-out/report.json").write_text(report)
    os.rename("checkpoint.pt", "nandiag-out/checkpoint.pt")
    weights = torch.load("nandiag-out/checkpoint.pt")["state"]["models"]["model"]
    torch.save(
        {"state_dict": {**weights, "encoder.0.bias": torch.full((32,), torch.nan)}}, "last.ckpt"
    )
    os.mkdir("runs")
    shutil.copyfile("last.ckpt", "runs/step-20.pt")
    torch.save({"state_dict": weights}, "runs/step-10.pt")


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


def test_the_slurm_example(project):
    """With stand-ins for Slurm's commands: `srun` runs its words, and nothing is requeued."""
    ((_, script),) = [b for b in blocks((ROOT / "docs/long-jobs.md").read_text()) if b[0] == "bash"]
    nandiag = shlex.join(NANDIAG)
    slurm = f'srun() {{ "$@"; }}; nandiag() {{ {nandiag} "$@"; }}; scontrol() {{ exit 9; }}\n'
    env = environment(SLURM_JOB_ID="7")
    assert subprocess.run(["bash", "-c", slurm + script], env=env).returncode == 0
    assert '"skipped_updates": 1' in Path("runs/7/verdict.json").read_text()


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
def test_python_snippet(text, project, caplog):
    caplog.set_level(logging.NOTSET, "nandiag")  # This undoes a snippet's change of the level.
    exec(text, {"torch": torch})


def comparable(text):
    """Without what differs between machines, or between `nandiag` and `python -m nandiag`."""
    return re.sub(r"\d+\.\d+|[▁-█]+|python -m (?=nandiag)|\(Pdb\) ", "", text)


def check_console(block):
    """Type the "$" lines into a shell and the "(Pdb)" lines into its input. Expect the others."""
    python = shlex.quote(sys.executable)
    script = [f'python() {{ {python} "$@"; }}', 'nandiag() { python -m nandiag "$@"; }']
    typed, shown = [], []
    for line in block.splitlines():
        if line.startswith("$ "):
            script.append(line.removeprefix("$ "))
        elif line.startswith("(Pdb) "):
            typed.append(line.removeprefix("(Pdb) "))
        elif line != "...":
            shown.append(comparable(line))
    done = subprocess.run(
        ["bash", "-c", "\n".join(script)],
        input="\n".join([*typed, ""]),
        capture_output=True,
        text=True,
        env=environment(),
    )
    printed = iter(comparable(done.stdout).splitlines())
    for line in shown:  # Each search goes on from the last match, so the order counts too.
        assert line in printed, f"Missing: {line}\n{done.stdout}{done.stderr}"


def apply_diff(block, script):
    old, new = (line[1:] for line in block.splitlines())
    assert old in script.read_text()
    script.write_text(script.read_text().replace(old, new))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```console" in page.read_text()], ids=lambda page: page.stem
)
def test_a_reader_who_follows_the_page_sees_what_it_shows(page, project, scratch):
    """In the walk-through, that is the NaN, its report, the fix and a clean replay of the fix."""
    for language, block in blocks(page.read_text()):
        if language == "console":
            check_console(block)
        elif language == "diff":
            apply_diff(block, scratch / "train.py")


def harm_examples():
    """Each example of harm.md's tables as a script, with what it is said to harm or to warn of."""
    section = (ROOT / "docs/reference/harm.md").read_text()
    ((_, setup),) = blocks(section)
    rows = re.findall(r"^\| [^|]+ \| `([^`]+)` \|(?: `(\w+)` \|)?$", section, re.M)
    warned = section.partition("## These are warnings")[2]
    assert rows and warned
    return [
        pytest.param(setup + line, reached or None, line in warned, id=line)
        for line, reached in rows
    ]


@pytest.mark.parametrize(("script", "reached", "warns"), harm_examples())
def test_example_of_harm(script, reached, warns, scratch):
    found = diagnose(script)
    assert found.verdict == ("nonfinite" if reached else "clean")
    assert (found.fault and found.fault.reached) == reached
    assert bool(found.warnings) == warns


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_and_options_exist():
    pages = {page: page.read_text() for page in [*PAGES, ROOT / "CHANGELOG.md"]}
    for page, text in pages.items():
        for link, anchor in re.findall(r'(?:\]\(|src=")(?!http)([^)#"]*)#?([^)"]*)', text):
            target = page.parent / link if link else page
            assert target.exists(), (page, link)
            assert not anchor or anchor in anchors(target), (page, link, anchor)
    options = pages[ROOT / "docs/reference/options.md"]
    for command in ("run", "watch", "probe", "replay", "put-back"):
        help_text = subprocess.check_output(
            [*NANDIAG, command, "--help"], text=True, env=environment()
        )
        for flag in set(re.findall(r"--[a-z][\w-]+", help_text)) - {"--help", "--lr"}:
            assert flag in options, flag
