"""Replays really run the ops: their answers follow the checkpoint's values and the dtype."""

import dataclasses
import json
import math
from pathlib import Path

import pytest
import torch
from running import ROOT, diagnose, line_of, replay, stored
from tape_building import FIXTURE, fixture
from torch.utils._pytree import tree_leaves

import nandiag
from nandiag import diagnosis, plain
from nandiag.diagnosis import Diagnosis
from nandiag.errors import UsageError

pytestmark = pytest.mark.usefixtures("scratch")


def one_step(*lines, before="x = torch.tensor([3.0, 0.0, 5.0])"):
    """Train a weight of ones for a step; the lines turn `x` and `w` into `y`."""
    start = [before, "w = nn.Parameter(torch.ones(3))", "optimizer = torch.optim.SGD([w], 0.1)"]
    found = diagnose("\n".join(["", *start, *lines, "y.sum().backward()", "optimizer.step()", ""]))
    assert found.verdict == "nonfinite" and found.fault.confirmed, found.notes
    return found


def edit(old, new):
    content = torch.load("checkpoint.pt", weights_only=True)
    (leaf,) = (leaf for leaf in content["tape"]["leaves"].values() if leaf["data"].tolist() == old)
    leaf["data"] = torch.tensor(new)
    torch.save(content, "edited.pt")
    return "edited.pt"


def test_the_outcome_follows_an_edited_input():
    one_step("y = (x * w).log()", "y = 1 / y")
    assert replay().replay.outcome == "reproduced"
    harmless = replay(edit([3.0, 0.0, 5.0], [3.0, 2.0, 5.0]))
    assert (harmless.verdict, harmless.replay.outcome) == ("clean", "not_reproduced")
    other = replay(edit([3.0, 0.0, 5.0], [3.0, 1.0, 5.0]))
    assert (other.verdict, other.replay.outcome) == ("nonfinite", "different_fault")
    assert other.fault.origin.line == line_of("1 / y")


def test_bad_data_that_is_mended_is_not_reproduced():
    one_step("y = nn.PReLU()(x) * w", before="x = torch.tensor([3.0, float('inf'), 5.0])")
    assert replay().fault.origin.phase == "input"
    assert replay(edit([3.0, math.inf, 5.0], [3.0, 4.0, 5.0])).replay.outcome == "not_reproduced"


def test_an_edit_that_changes_a_shape_is_inconclusive():
    one_step("y = x * w", "y = y[(y > 1).nonzero()] / 0")
    found = replay(edit([3.0, 0.0, 5.0], [3.0, 2.0, 5.0]))
    assert found.verdict == "inconclusive" and "aten.nonzero" in found.message


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
def test_more_range_clears_an_overflow_and_no_division_by_zero(dtype):
    one_step("y = ((x * w).half() * 4).exp().float()")
    assert replay().fault.origin.op == "aten.exp.default"
    assert replay(dtype=dtype).replay.outcome == "not_reproduced"
    one_step("y = (x * w).half() / x.half()")
    assert replay(dtype=dtype).replay.outcome == "reproduced"


def test_complex_views_widen_with_their_real_parts():
    pairs = "y = torch.view_as_complex(torch.stack([x * w, x], -1))"
    one_step(pairs, "y = torch.view_as_real(y * 1e38)")
    assert replay(dtype="float64").replay.outcome == "not_reproduced"
    assert replay(dtype="bfloat16").verdict == "inconclusive"


def test_bits_read_as_another_type_cannot_change_their_dtype():
    one_step("y = w / (x * w).detach().view(torch.int32)")
    assert replay().replay.outcome == "reproduced"
    assert "bits as another type" in replay(dtype="float64").message


@pytest.mark.parametrize("dtype", [None, "float64", "float32", "bfloat16"])
@pytest.mark.parametrize(
    "draw",
    [
        "F.dropout(ones, 0.5) == 0",
        "torch.randn_like(ones) > 0",
        "torch.rand(200, generator=torch.Generator().manual_seed(5)) > 0.5",
        "ones.multinomial(200) < 100",
    ],
)
def test_random_numbers_are_drawn_again_as_they_were(draw, dtype):
    rest = f"y = (w[0] * ({draw})).log()"
    recorded = one_step("ones = (w[0] * torch.ones(200)).half()", rest).fault.origin
    torch.manual_seed(99)
    state = torch.get_rng_state()
    again = replay(dtype=dtype).fault.origin
    assert 50 < recorded.output.inf < 150
    assert (again.output.inf, again.element) == (recorded.output.inf, recorded.element)
    assert torch.equal(torch.get_rng_state(), state)


def test_the_scripts_default_dtype_is_not_needed():
    torch.set_default_dtype(torch.float64)
    try:
        recorded = one_step("y = w[0] * 2", "y = (y * (torch.randn(200) > 0)).log()")
    finally:
        torch.set_default_dtype(torch.float32)
    assert replay().fault.origin.output == recorded.fault.origin.output


@pytest.mark.parametrize("dtype", [None, "float64", "bfloat16"])
@pytest.mark.parametrize(
    "layer",
    [
        "nn.LSTM(4, 4, 2, dropout=0.2)",
        "nn.TransformerEncoderLayer(4, 2, 8)",
        "nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3), nn.ReLU(True))",
    ],
)
def test_whole_layers_replay_forward_and_backward(layer, dtype):
    found = diagnose(f"""
        model, x = {layer}, torch.randn(2, 3, 4)
        optimizer = torch.optim.Adam(model.parameters())
        gate = nn.Parameter(torch.zeros(()))
        optimizer.add_param_group({{"params": [gate]}})
        model(x + gate.sqrt())[0].square().mean().backward()
        optimizer.step()
    """)
    assert found.fault.origin.grad_fn == "SqrtBackward0"
    assert replay(dtype=dtype).replay.outcome == "reproduced"


@pytest.mark.parametrize(
    "batches",
    [
        "(data[i : i + 8] for i in range(0, 80, 8))",
        "(data[i::2500] for i in range(10))",
        "(data[i : i + 8].mul_(2) for i in range(0, 80, 8))",
        "(data[i].expand(30000, 4)[:, :4].mean(0) + data[-1] for i in range(10))",
        "(data[torch.randint(20000, (8,))] for _ in range(10))",
        "(data.index_select(0, rows) for rows in torch.randperm(20000).split(8))",
        "torch.utils.data.DataLoader(data, 8, shuffle=True)",
    ],
)
def test_the_file_holds_the_batch_and_never_the_dataset(batches, command):
    source = f"""
        data, model = torch.randn(20000, 4), nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step, x in enumerate({batches}):
            (model(x).square().mean() / (3 - step)).backward()
            optimizer.step()
    """
    assert diagnose(source, command).fault.step == 3
    assert replay().replay.outcome == "reproduced"
    content = tree_leaves(torch.load("checkpoint.pt", weights_only=True))
    tensors = [value for value in content if isinstance(value, torch.Tensor)]
    assert max(t.untyped_storage().nbytes() for t in tensors if t.dtype != torch.uint8) <= 8 * 4 * 4
    assert Path("checkpoint.pt").stat().st_size < 20000 * 4 * 4 / 3


def test_operands_are_those_from_before_an_op_that_overwrites_them():
    one_step("y = x * w", "y.div_(x)")
    found = nandiag.operands("checkpoint.pt")
    assert found["self"].tolist() == found["other"].tolist() == [3.0, 0.0, 5.0]
    assert found["result"].isnan().tolist() == [False, True, False]
    with pytest.raises(UsageError, match="not reproduced"):
        nandiag.operands(edit([3.0, 0.0, 5.0], [3.0, 2.0, 5.0]))


def test_operands_of_bad_data_and_of_a_foreign_file():
    one_step("y = x * w", before="x = torch.tensor([3.0, float('inf'), 5.0])")
    assert nandiag.operands("checkpoint.pt")["result"].tolist() == [3.0, math.inf, 5.0]
    torch.save({"weight": torch.ones(2)}, "own.pt")
    with pytest.raises(UsageError, match="not written by nandiag"):
        nandiag.operands("own.pt")


def test_every_field_of_the_report_is_documented():
    page = (ROOT / "docs/reference/formats.md").read_text()
    kinds = filter(dataclasses.is_dataclass, vars(diagnosis).values())
    names = {field.name for kind in kinds for field in dataclasses.fields(kind)}
    assert {name for name in names if f"`{name}`" not in page} == set()


def test_a_checkpoint_of_format_1_opens_whole_and_reproduces():
    report = plain.load(Diagnosis, json.loads((FIXTURE / "report.json").read_text()))
    found = stored(FIXTURE / "checkpoint.pt")
    assert fixture()["nandiag_format"] == report.format == 1
    assert found.diagnosis.fault == report.fault and found.launch.args == ("--rate", "0.01")
    state = found.snapshot
    assert state.position["step"] == 2 and state.complete and state.rng
    assert state.models["model"]["0.weight"].shape == (3, 2)
    assert "exp_avg" in state.optimizers[0]["parameters"][0]["state"]
    assert state.batches[0]["indices"] == [4, 5]
    again = replay(FIXTURE / "checkpoint.pt")
    assert again.replay.outcome == "reproduced"
    assert again.fault.origin.cause == report.fault.origin.cause == "sqrt_gradient_at_zero"
