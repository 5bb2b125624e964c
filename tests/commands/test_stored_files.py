"""The checkpoints and reports of earlier releases, in tests/fixtures, still open and replay."""

import json
import shutil

import pytest
from running import ROOT, nandiag, replay, stored

from nandiag import files, operands, plain
from nandiag.diagnosis import Diagnosis

pytestmark = pytest.mark.usefixtures("scratch")


def use(name):
    """Copy a fixture's script, report and checkpoint into the test's folder."""
    shutil.copytree(ROOT / "tests/fixtures" / f"format-1-{name}", ".", dirs_exist_ok=True)


def assert_keeps(new, old, where="report"):
    """Every old field has its old value. Fields may have been added."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_keeps(new[key], value, f"{where}.{key}")
    elif isinstance(old, list):
        for index, pair in enumerate(zip(new, old, strict=True)):
            assert_keeps(*pair, f"{where}[{index}]")
    else:
        assert new == old, where


@pytest.mark.parametrize(
    ("name", "step", "op", "line"),
    [
        ("witness", 1, "aten.div.Tensor", 10),
        ("small", 2, "aten.exp.default", 9),
        ("optimizer", 2, "aten.addcdiv_.default", 13),
    ],
)
def test_it_opens_whole_and_reproduces(name, step, op, line, scratch):
    use(name)
    written = json.loads((scratch / "report.json").read_text())
    report = plain.load(Diagnosis, written)
    assert_keeps(json.loads(files.as_json(report)), written)
    assert stored().diagnosis.fault.origin == report.fault.origin
    again = replay()
    origin = again.fault.origin
    assert again.replay.outcome == "reproduced"
    assert (origin.step, origin.op, origin.line) == (step, op, line)
    assert origin.cause == report.fault.origin.cause != "unknown"


def test_the_witness_fails_the_script_and_passes_its_fix(scratch):
    use("witness")
    witness = stored().witness
    assert witness.edit.startswith("row 1 of batch[0] made constant")
    assert [len(row.unique()) for row in witness.batch[0]] == [3, 1, 3, 3]
    source = (scratch / "train.py").read_text()
    spread = "x.std(1, keepdim=True)"
    (scratch / "fixed.py").write_text(source.replace(spread, f"({spread} + 1e-3)"))
    for script, code, outcome in (("train.py", 1, "reproduced"), ("fixed.py", 0, "not_reproduced")):
        result = nandiag("replay", "checkpoint.pt", "--script", script)
        assert (result.code, result.report["replay"]["outcome"]) == (code, outcome), result.err


def test_the_small_capture_runs_its_op():
    use("small")
    assert stored().is_small and not stored().snapshot.models
    assert operands("checkpoint.pt")["result"].isposinf().all()
    assert replay(dtype="float64").replay.outcome == "not_reproduced"


def test_the_state_of_the_optimizers_fault_is_known_to_be_overwritten():
    use("optimizer")
    state = stored().snapshot
    assert not state.complete and state.position["step"] == 2
    assert state.models["model"]["weight"].shape == (2, 3)
    assert "exp_avg_sq" in state.optimizers[0]["parameters"][0]["state"]
