"""Every command and snippet in the docs runs, and the code has the shape that they describe."""

import ast
import os
import re
import shlex
import shutil
import subprocess
import sys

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
COMMANDS = sorted(
    {
        " ".join(shlex.split(found[1], comments=True))
        for line in LINES
        if (found := re.match(r"\s*(?:- run: )?((?:nandiag|torchrun) .*)", line))
    }
)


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


@pytest.mark.parametrize("line", COMMANDS)
def test_command(line, project):
    program, *words = line.split()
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


def test_make_targets_links_and_options_exist():
    pages = {page: page.read_text() for page in PAGES}
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    for page, text in pages.items():
        assert set(re.findall(r"(?:`|^)make ([\w-]+)", text, re.M)) <= set(targets), page
        for link in re.findall(r"\]\((?!http)([^)#]+)", text):
            assert (page.parent / link).exists(), (page, link)
    for command in ("run", "replay"):
        help_text = subprocess.check_output(
            [*NANDIAG, command, "--help"], text=True, env=environment()
        )
        for flag in set(re.findall(r"--[a-z][\w-]+", help_text)) - {"--help", "--module"}:
            assert flag in "".join(pages.values()), flag


def test_imports_point_one_way():
    text = (ROOT / "docs/how-it-works.md").read_text()
    order = re.findall(r"`(\w+)`", re.search(r"in this order: (.*?)\.", text)[1])
    for index, layer in enumerate(order):
        for path in (ROOT / "nandiag" / layer).rglob("*.py"):
            nodes = [
                n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.ImportFrom)
            ]
            names = [f"{node.module}.{alias.name}" for node in nodes for alias in node.names]
            used = {name.split(".")[1] for name in names if name.startswith("nandiag.")}
            assert not used & set(order[:index]), path
