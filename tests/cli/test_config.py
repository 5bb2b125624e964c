"""Config files, and how they combine with flags."""

import re
from dataclasses import fields
from pathlib import Path

import pytest
from running import ROOT, diagnose, nandiag, write

from nandiag.cli.options import Options, combine
from nandiag.errors import UsageError

pytestmark = pytest.mark.usefixtures("scratch")

CONFIGS = ROOT / "configs"
SHIPPED = {
    "ci-smoke.yaml": Options(steps=20, device="cpu", junit="nandiag.xml", verbose=True),
    "long-watch.yaml": Options(
        out="runs/nandiag", json="runs/nandiag-verdict.json", html="runs/nandiag-verdict.html"
    ),
    "args-and-ignore.yaml": Options(
        steps=100,
        args=("--lr", "3e-4", "--run-name", "first try"),
        ignore=("metrics", "*.best_score", "output*"),
    ),
}
# A layer keeps the log of a number that turns negative. It may also go into the loss.
TRACKING = """
    import sys

    class Metrics(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("last", torch.zeros(()))

        def forward(self, value):
            self.last.copy_(value.log())
            return self.last.clone()

    model = nn.ModuleDict({"head": nn.Linear(2, 1), "metrics": Metrics()})
    print(sys.argv[1:])
    for step in range(4):
        tracked = model.metrics(torch.tensor(1.5 - step))
        loss = model.head(torch.ones(2)).sum()
        loss.backward()
"""


def read(text, **flags):
    Path("c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return combine(Path("c.yaml"), **flags)


@pytest.mark.parametrize("path", sorted(CONFIGS.iterdir()), ids=lambda path: path.name)
def test_the_shipped_files_however_an_editor_saves_them(path):
    text = path.read_text()
    for saved in (text, text.replace("\n", "\r\n").encode("utf-8-sig"), text.encode("utf-16")):
        assert read(saved) == SHIPPED[path.name]


def test_a_config_reaches_the_script_and_the_checks():
    write(TRACKING)
    result = nandiag("run", "train.py", "--config", CONFIGS / "args-and-ignore.yaml", "--steps", 3)
    assert result.out.startswith("['--lr', '3e-4', '--run-name', 'first try']\n")
    assert (result.code, result.report["steps_run"]) == (0, 3)
    assert "ignored as configured: metrics" in result.out


def test_ignore_excuses_only_what_it_names_and_never_the_loss():
    assert diagnose(TRACKING, ignore=("head",)).fault.reached == "buffer"
    assert diagnose(TRACKING, ignore=("*.last",)).verdict == "clean"
    into_loss = TRACKING.replace(".sum()", ".sum() * tracked")
    assert diagnose(into_loss, ignore=("*",)).fault.reached == "loss"


def test_flags_win():
    text = "script: a.py\nsteps: 5\ndevice: CUDA\nargs: [--lr, 1]"
    given = read(text, steps=7, module="b", args=(), device=None)
    assert given == Options(module="b", steps=7, device="cuda", args=())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("# Nothing yet.", Options()),
        ("steps:\nskip-ahead: yes", Options(skip_ahead=True)),
        ("args: [010, no, 1.10, 1e-3]", Options(args=("010", "no", "1.10", "1e-3"))),
        ("args: --name 'two words'", Options(args=("--name", "two words"))),
        ("ignore: head.*", Options(ignore=("head.*",))),
        ("out: ~/runs", Options(out=str(Path.home() / "runs"))),
    ],
)
def test_values_are_read_as_typed(text, expected):
    assert read(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("device: cpu\nstep: 5", "c.yaml, line 2: unknown key 'step'. Did you mean 'steps'?"),
        ("steps: many", "'steps' must be a whole number from 1 up, not 'many'"),
        ("steps: 0", "'steps' must be a whole number from 1 up, not '0'"),
        ("steps: 1\nsteps: 2", "line 2: 'steps' is given twice"),
        ("args: {lr: 1}", "'args' must be a list of the script's arguments"),
        ("args:\n  - --lr 0.1", "Write [--lr, 0.1]"),
        ("ignore: head, tail", "Write [head, tail]"),
        ("ignore: [*.mask]", "Quote a pattern that starts with *"),
        ("ignore:\n\t- head", "Indent with spaces"),
        ("out: ''", "'out' must be text, not ''"),
        ("device: “cpu”", "curly quotes"),
        ("- steps", "must hold `key: value` lines"),
        ("dtype: half", "dtype must be one of float64"),
        ("out: caf\xe9".encode("latin-1"), "Save it as UTF-8"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        read(text)


def test_the_manual_lists_every_key():
    page = (ROOT / "docs/reference/options.md").read_text()
    table = page.partition("## Keys")[2].partition("##")[0]
    listed = re.findall(r"^\| `([a-z-]+)` \|", table, re.MULTILINE)
    assert sorted(listed) == sorted(field.name.replace("_", "-") for field in fields(Options))


def test_every_option_is_a_key():
    assert read("".join(f"{field.name}:\n" for field in fields(Options))) == Options()


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_block_of_arguments_is_read_as_a_shell_would(newline):
    lines = [
        "args: |",
        "  # The user's own notes.",
        "  --lr 0.1 \\",
        "  --tag a#b '#c' \\  ",
        "  # --old 1 \\",
        '  --name "two words" \\ # Why.',
        "  --path a\\ b \\",
    ]
    expected = ("--lr", "0.1", "--tag", "a#b", "#c", "--name", "two words", "--path", "a b")
    assert read(newline.join(lines)).args == expected
    assert read("args: >\n  --lr 0.1 \\\n  --seed 1\n").args == ("--lr", "0.1", "--seed", "1")


def test_a_configs_command_gives_way_to_a_script_in_the_flags():
    text = "exec: true\nargs: sh train.sh\non-fault: Skip\n"
    assert read(text) == Options(exec=True, args=("sh", "train.sh"), on_fault="skip")
    assert read(text, script="train.py") == Options(script="train.py", on_fault="skip")
