"""No report holds the command line, and no checkpoint its secrets."""

import shlex
import sys
from pathlib import Path

import pytest
import torch
from running import inside, nandiag, write

from nandiag import redaction

pytestmark = pytest.mark.usefixtures("scratch")

SCRIPT = """
    import sys
    open("../arguments", "w").write(" ".join(sys.argv[1:]))
    nn.Linear(1, 1)(torch.zeros(1).log()).sum().backward()
"""
REPORTS = ("--html", "r.html", "--junit", "r.xml", "--debug")
GITHUB = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": "summary.md"}


@pytest.fixture(autouse=True)
def job(scratch, monkeypatch):
    Path("job").mkdir()
    monkeypatch.chdir("job")


def places_with(word, result):
    found = [str(p) for p in Path().rglob("*") if p.is_file() and word.encode() in p.read_bytes()]
    return found + ["terminal"] * (word in result.out + result.err)


@pytest.mark.parametrize(
    "words",
    [
        "--api-key=SECRET",
        "--wandb_token SECRET",
        "--hfToken SECRET",
        "--db.password SECRET",
        "--client-secret SECRET==",
        "--api-keys SECRET,SECRET",
        "--token-for-upload SECRET",
        "+logger.api_key=SECRET",
        "--set hub_token=SECRET",
        "--opts WANDB.API_KEY SECRET",
        "--opts SOLVER.LR 1 hub_token SECRET",
        "--api-keys SECRET SECRET",
        "--password -SECRETword",
        "--db postgres://me:SECRET@host/runs",
        """--config '{"token": "SECRET"}'""",
        "--header 'Authorization: Bearer SECRET'",
    ],
)
def test_a_secret_is_hidden(words):
    hidden = redaction.hide(["--lr", "0.1", *shlex.split(words), "--fast"])
    assert "SECRET" not in str(hidden) and redaction.hidden_names(hidden)
    assert (hidden[:2], hidden[-1]) == (("--lr", "0.1"), "--fast")


def test_a_secret_is_hidden_however_a_message_quotes_it():
    secret = "pa\\ss/SECRET"
    assert "SECRET" not in redaction.scrub(f"{secret!r} pa%5Css%2FSECRET", ["--password", secret])


def test_ordinary_arguments_are_kept():
    words = "--max-tokens 512 --key-dim=64 --tokenizer gpt2 --use-token --keypoints a lr=0.1 data"
    assert redaction.hide(words.split()) == tuple(words.split())


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("env A=b python -u train.py --lr 1", "env ... python ... train.py ..."),
        ("torchrun --nproc-per-node 2 -m pkg.train x", "torchrun ... -m pkg.train ..."),
        ("sh -c 'TOKEN=x python train.py'", "sh ..."),
        ("./job other.py", "./job ..."),
    ],
)
def test_of_a_command_only_names_are_shown(command, shown):
    assert " ".join(redaction.outline(shlex.split(command))) == shown


def test_the_words_of_exec_are_in_no_file():
    command = ["env", "PLAIN=SECRET-A", sys.executable, write(SCRIPT), "--api-key=SECRET-B"]
    result = nandiag("run", *REPORTS, "--exec", "--", *command, env=GITHUB)
    assert (result.code, result.report["target"]) == (1, "train.py")
    assert places_with("SECRET", result) == []


def test_an_error_that_quotes_a_secret_is_reported_without_it():
    write("import os, sys; raise ValueError(f'{sys.argv[2]} or {os.getenv(\"HF_TOKEN\")} is bad')")
    secret = "SECRET-B" * 100  # Longer than a report quotes.
    for given in ("SECRET-B", secret):
        env = GITHUB | {"HF_TOKEN": "SECRET-A"}
        result = nandiag("run", "train.py", *REPORTS, "--", "--token", given, env=env)
        assert "ValueError: <hidden>" in result.report["message"] and "SECRET" not in result.out
        assert places_with("SECRET", result) == ["terminal"]  # The script's own traceback.


def test_replay_asks_for_the_secrets_and_keeps_the_other_arguments():
    first = nandiag("run", write(SCRIPT), "--", "--lr", "0.1", "--token", "SECRET-A", "data")
    assert places_with("SECRET", first) == []
    replay = ("replay", "nandiag-out/checkpoint.pt")
    assert "lacks --token" in " ".join(nandiag(*replay).report["notes"])
    without = nandiag(*replay, "--script", "train.py")
    assert "lacks --token" in without.err
    saved = Path("nandiag-out/replay")
    assert next(saved.glob("saved-by-script/**/arguments")).read_text() == "--lr 0.1 data"
    given = nandiag(*replay, "--script", "train.py", "--", "--token=SECRET-B")
    arguments = next(saved.glob("saved-by-script-1/**/arguments"))
    assert arguments.read_text() == "--lr 0.1 --token=SECRET-B data" and "lacks" not in given.err
    assert places_with("SECRET", given) == [str(arguments)]


@pytest.mark.parametrize("key", ["args", "exec"])
def test_the_secrets_in_an_older_checkpoint_reach_no_report(key):
    inside(write(SCRIPT))
    content = torch.load("checkpoint.pt")
    content["command"][key] = ["env", "HF_TOKEN=SECRET-A", "python", "a.py", "--key", "SECRET-B"]
    content["diagnosis"]["fault"]["harmed"] = ["ValueError: SECRET-B"]
    torch.save(content, "checkpoint.pt")
    result = nandiag("replay", "checkpoint.pt", *REPORTS, env=GITHUB)
    assert result.code == 1 and places_with("SECRET", result) == ["checkpoint.pt"]
