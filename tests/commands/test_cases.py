"""Every case with a known answer, through every command."""

import pytest
import torch
from known_answers import ANSWERS, assert_answer, use
from running import inside, nandiag, replay, replay_script

from nandiag.verdict.suspects import DIVERGED

SINGLE = [name for name, answer in ANSWERS.items() if answer.get("nproc", 1) == 1]
FAULTY = [name for name in SINGLE if ANSWERS[name]["verdict"] == "nonfinite"]
HEALTHY = [name for name in SINGLE if name not in FAULTY]
DISTRIBUTED = [name for name in ANSWERS if name not in SINGLE]

pytestmark = pytest.mark.usefixtures("scratch")


@pytest.mark.parametrize("name", FAULTY)
def test_run_then_replay_then_fix(name):
    use(name)
    found = inside()
    assert_answer(found, name)
    assert found.fault.confirmed
    assert torch.load("checkpoint.pt", weights_only=True)["nandiag_format"] == 1
    again = replay()
    assert_answer(again, name)
    assert again.replay.outcome == "reproduced"
    unfixed = replay_script()
    assert_answer(unfixed, name)
    assert unfixed.replay.outcome == "reproduced"
    assert unfixed.replay.batch_matched is not False
    use(name, "fixed.py")
    assert inside().verdict == "clean"
    if not ANSWERS[name].get("fix_needs_restart"):
        assert replay_script().replay.outcome == "not_reproduced"


@pytest.mark.parametrize("name", FAULTY)
def test_flags_read_in_batches_give_the_same_answer(name, command, monkeypatch):
    monkeypatch.setenv("NANDIAG_DEFER_CHECKS", "1")
    use(name)
    assert_answer(inside(command=command), name)


@pytest.mark.parametrize("name", FAULTY)
def test_watch(name):
    use(name)
    assert_answer(inside(command="watch"), name)
    assert_answer(replay(), name)
    use(name, "fixed.py")
    assert inside(command="watch").verdict == "clean"


@pytest.mark.parametrize("deferred", ["", "1"])
@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_script_is_clean_and_unchanged(name, command, deferred, capsys, monkeypatch):
    import runpy

    monkeypatch.setenv("NANDIAG_DEFER_CHECKS", deferred)
    use(name)
    runpy.run_path("train.py", run_name="__main__")
    plain_output = capsys.readouterr().out
    found = inside(command=command)
    assert (found.verdict, found.message) == ("clean", None)
    assert not [warning for warning in found.warnings if warning.startswith(DIVERGED)]
    assert capsys.readouterr().out == plain_output


def test_divergence_is_told_from_a_sudden_fault(command):
    use("regression_diverges_on_raw_features")
    assert inside(command=command).fault.trend.kind == "divergence"
    use("triplet_duplicate_positive_sqrt")
    fault = inside(command=command).fault
    assert (fault.trend.kind, fault.sample.rows) == ("sudden", (5,))
    assert fault.sample.dataset_indices == (117,)


@pytest.mark.parametrize("name", DISTRIBUTED)
def test_two_ranks(name, command):
    if "fsdp" in name and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this torch can't run FSDP2 on the CPU")
    use(name)
    result = nandiag(command, "train.py", "--nproc", 2, "--device", "cpu")
    assert_answer(result.report, name)
    assert (result.code, result.report["fault"]["received_by"]) == (1, [0])
    assert_answer(replay("nandiag-out/checkpoint.pt"), name)


def test_memory_that_ctc_leaves_unwritten_is_no_nan():
    name = "ctc_clip_shorter_than_transcript"
    use(name)
    torch.use_deterministic_algorithms(True)  # New memory is then filled with NaN.
    try:
        assert_answer(inside(), name)
        assert_answer(replay(), name)
    finally:
        torch.use_deterministic_algorithms(False)
