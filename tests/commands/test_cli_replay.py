"""`nandiag replay` as a user runs it."""

import os
from pathlib import Path

import pytest
import torch
from running import inside, nandiag, write

SCRIPT = """
    import os, sys
    print("arguments", sys.argv[1:])
    {start}
    model = nn.Linear(2, 1)
    data = torch.ones(6, 2)
    data[3] = -1
    for step, x in enumerate(torch.utils.data.DataLoader(data)):
        print("step", step)
        model.zero_grad()
        model(x{fix}.sqrt()).sum().backward()
"""


@pytest.fixture
def captured(scratch):
    """The bytes of checkpoint.pt. `fixed.py` would not have failed."""
    inside(write(SCRIPT.format(start="", fix=""), "roots.py"), args=("--lr", "0.1"))
    write(SCRIPT.format(start="", fix=".abs()"), "fixed.py")
    return Path("checkpoint.pt").read_bytes()


def test_the_tape_needs_no_script_and_opens_the_debugger(captured):
    os.remove("roots.py")
    result = nandiag("replay", "checkpoint.pt", "--pdb", stdin="p 'seen', self.tolist()\nq\n")
    assert (result.code, result.report["replay"]["outcome"]) == (1, "reproduced")
    assert "('seen', [[-1.0, -1.0]])" in result.out
    assert "\nReproduced: NaN at step 3" in result.out
    assert result.out.endswith("replay checkpoint.pt --script roots.py\n")


def test_a_script_gets_the_recorded_arguments_and_cannot_overwrite_the_checkpoint(captured):
    write(SCRIPT.format(start="open('checkpoint.pt', 'w').write('new')", fix=""))
    result = nandiag("replay", "checkpoint.pt", "--script", "train.py", "--out", ".")
    assert result.out.startswith("arguments ['--lr', '0.1']\n")
    assert (result.code, result.report["replay"]["outcome"]) == (1, "reproduced")
    assert Path("checkpoint.pt").read_bytes() == captured
    assert Path("replay/saved-by-script/checkpoint.pt").read_text() == "new"
    assert "Put back as before the test: checkpoint.pt" in result.out


def test_a_fix_is_tested_at_once_and_cannot_delete_the_checkpoint(captured):
    write(SCRIPT.format(start="os.remove('checkpoint.pt')", fix=".abs()"))
    result = nandiag("replay", "checkpoint.pt", "--script", "train.py", "--skip-ahead", "--", "new")
    assert result.out.startswith("arguments ['new']\nstep 0\n") and "step 3\n" not in result.out
    assert (result.code, result.report["replay"]["outcome"]) == (0, "not_reproduced")
    assert result.report["replay"]["batch_matched"]
    assert Path("checkpoint.pt").read_bytes() == captured


def test_a_users_own_checkpoint_is_scanned_and_loaded(captured):
    torch.save({"weight": torch.tensor([[1.0, torch.nan]]), "bias": torch.ones(1)}, "own.pt")
    scan = nandiag("replay", "own.pt")
    assert scan.code == 1 and "weight: float32[1, 2], 1 NaN of 2" in scan.out
    loaded = nandiag("replay", "own.pt", "--script", "fixed.py", "--steps", 2)
    origin = loaded.report["fault"]["origin"]
    assert (loaded.code, origin["phase"], origin["tensor"]) == (1, "state", "weight")
    assert "nandiag-kept" not in loaded.out


def test_a_file_that_does_not_fit_exits_2(captured):
    Path("cut.pt").write_bytes(captured[: len(captured) // 2])
    torch.save({"other.weight": torch.ones(3)}, "own.pt")
    for words, named in (
        (["cut.pt"], "cut.pt"),
        (["own.pt", "--script", "fixed.py"], "own.pt does not fit"),
    ):
        result = nandiag("replay", *words)
        assert (result.code, result.report) == (2, None)
        assert named in result.err and "Traceback" not in result.err
        assert "nandiag-kept" not in result.err
