"""A job's folder: the order of its checkpoints, the last clean one, and its logs."""

import json
import math
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from nandiag import saved

pytestmark = pytest.mark.usefixtures("scratch")


def save(path, is_bad=False, **more):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save(
        {"model": {"fc.weight": torch.full((2, 2), math.nan if is_bad else 1.0)}, **more}, path
    )


def scan(folder="job"):
    return saved.scan_job(Path(folder), trust=False)


@pytest.mark.parametrize(
    ("names", "stored", "steps"),
    [
        (["c.pt", "b.pt", "a.pt"], True, [20, 40, 100]),
        (["step-20.pt", "step-40.pt", "step-100.pt"], False, [20, 40, 100]),
        (["iter_20/m.pt", "iter_40/m.pt", "iter_100/m.pt"], False, [20, 40, 100]),
        (["epoch_2.pt", "epoch_4.pt", "epoch_10.pt"], False, [None] * 3),
        (["checkpoint_epoch_2.pt", "checkpoint_epoch_4.pt", "last.pt"], False, [None] * 3),
    ],
)
def test_the_order_of_checkpoints(names, stored, steps):
    for name, step in zip(names, (20, 40, 100)):
        save(f"job/{name}", step == 100, **({"step": step} if stored else {}))
    found = scan().scan
    assert [(own.step, own.finite) for own in found.checkpoints] == list(zip(steps, [1, 1, 0]))
    assert (found.last_clean, found.first_bad) == (f"job/{names[1]}", f"job/{names[2]}")


def test_a_clean_checkpoint_after_the_first_bad_one_is_not_the_last_clean():
    for step in (1, 2, 3):
        save(f"job/step-{step}.pt", step == 2)
    save("job/best.pt")
    found = scan()
    assert (found.scan.last_clean, found.fault.step) == ("job/step-1.pt", 2)


def test_a_save_that_was_cut_off_is_listed_and_the_folder_is_not_called_clean():
    for step in (1, 2):
        save(f"job/step-{step}.pt")
    Path("job/step-2.pt").write_bytes(Path("job/step-2.pt").read_bytes()[:200])
    found = scan()
    assert (found.verdict, found.scan.last_clean) == ("inconclusive", "job/step-1.pt")
    assert [own.finite for own in found.scan.checkpoints] == [True, None]


def test_a_trainers_folder_with_its_final_model_and_its_log():
    history = [{"step": 5, "loss": 1.0, "grad_norm": math.inf}, {"step": 10, "loss": 0.9}]
    history += [{"step": 15, "loss": 0.8, "grad_norm": 1.0}]
    history += [{"step": 20, "loss": 0.0, "grad_norm": math.nan}, {"step": 20, "eval_loss": 1.0}]
    for folder, step in (("job/checkpoint-10", 10), ("job/checkpoint-20", 20), ("job", 20)):
        Path(folder).mkdir(parents=True, exist_ok=True)
        weight = torch.full((2, 2), math.nan if step == 20 else 1.0)
        save_file({"fc.weight": weight}, f"{folder}/model.safetensors")
        state = {"global_step": step, "log_history": [r for r in history if r["step"] <= step]}
        Path(folder, "trainer_state.json").write_text(json.dumps(state))
    found = scan().scan
    assert (found.last_clean, found.first_bad_logged_step) == ("job/checkpoint-10", 20)
    assert len(found.checkpoints) == 3


@pytest.mark.parametrize(
    "text",
    [
        "epoch,step,train_loss,val_loss\n0,10,1.5,\n0,10,,nan\n0,20,1.2,\n0,30,nan,\n",
        "\ufeffStep; Loss\r\n10; 1,5\r\n20; 1,2\r\n30; NaN\r\n",
        "step,loss\n10,1.5\n20,1.2\n30,inf\n40",
    ],
)
def test_a_csv_log_as_people_save_it(text):
    for step in (20, 40):
        save(f"job/step-{step}.pt")
    Path("job/metrics.csv").write_text(text, newline="")
    found = scan()
    assert (found.scan.first_bad_logged_step, found.history.loss[:2]) == (30, (1.5, 1.2))
    assert (found.verdict, found.scan.last_clean) == ("clean", "job/step-20.pt") and found.warnings


def test_tensorboards_events():
    save("job/step-2.pt")
    with pytest.importorskip("torch.utils.tensorboard").SummaryWriter("job/logs") as writer:
        for step, loss in enumerate([2.0, 1.0, 0.5, math.nan]):
            writer.add_scalar("train/loss", loss, step)
    assert scan().scan.first_bad_logged_step == 3


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("value", [1.0, math.nan])
def test_a_distributed_checkpoint_with_metadata_for_each_rank(value):
    state = {"fc.weight": torch.full((2, 2), value)}
    dcp.save(state, checkpoint_id="job/step-5", no_dist=True, use_collectives=False)
    assert [own.finite for own in scan().scan.checkpoints] == [value == 1]


def test_packed_four_bit_weights_are_no_numbers_but_their_scales_are():
    packed = torch.full((8, 1), 255, dtype=torch.uint8).view(-1).view(torch.bfloat16)
    tensors = {"fc.weight": packed, "fc.weight.absmax": torch.tensor([1.0, math.nan])}
    tensors["fc.weight.quant_state.bitsandbytes__nf4"] = torch.zeros(8, dtype=torch.uint8)
    save_file(tensors, "m.safetensors")
    found = saved.scan(saved.open_saved(Path("m.safetensors"))).scan
    assert [own.name for own in found.nonfinite] == ["fc.weight.absmax"]


def test_neither_the_folders_name_nor_an_epoch_is_a_step():
    for number in (1, 2):
        save(f"step_2026/checkpoint_{number}.pt", epoch=number)
    Path("step_2026/log.csv").write_text("step,loss\n1,1.0\n2,nan\n")
    found = scan("step_2026").scan
    assert [own.step for own in found.checkpoints] == [None, None]
    assert found.last_clean == "step_2026/checkpoint_2.pt"
