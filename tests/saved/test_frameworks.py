"""Checkpoints that Lightning and Transformers really wrote."""

import argparse
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from running import environment
from torch import nn
from torch.testing import assert_close

from nandiag.errors import UsageError
from nandiag.saved import load_into, open_saved, scan

pytestmark = pytest.mark.filterwarnings("ignore")


def test_lightning(tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")

    class Task(lightning.LightningModule):
        def __init__(self, args):
            super().__init__()
            self.save_hyperparameters()
            self.model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))

        def training_step(self, batch, _):
            return self.model(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    task = Task(argparse.Namespace(data=Path("data")))
    callbacks = [
        lightning.callbacks.ModelCheckpoint(tmp_path),
        lightning.callbacks.EarlyStopping("loss", strict=False),
    ]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_steps=3, accelerator="cpu", callbacks=callbacks, **quiet)
    trainer.fit(task, torch.utils.data.DataLoader(torch.randn(8, 2), batch_size=2))
    trainer.save_checkpoint(tmp_path / "good.ckpt")
    saved = open_saved(tmp_path / "good.ckpt")
    result = scan(saved)
    assert (result.verdict, result.scan.layout) == ("clean", "Lightning checkpoint")
    assert any("kth_value" in note and "best_score" in note for note in result.notes)

    for model in (Task(None), Task(None).model):
        optimizer = torch.optim.Adam(model.parameters())
        load_into(saved, [model], [optimizer])
        assert_close(list(model.parameters()), list(task.parameters()), rtol=0, atol=0)
        assert_close(optimizer.state_dict()["state"], trainer.optimizers[0].state_dict()["state"])

    trainer.optimizers[0].state[task.model[1].weight]["exp_avg"][0, 0] = float("nan")
    trainer.save_checkpoint(tmp_path / "bad.ckpt")
    fault = scan(open_saved(tmp_path / "bad.ckpt")).fault
    assert (fault.step, fault.harmed) == (3, ("exp_avg of model.1.weight",))


def gpt2():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 11, "n_positions": 4, "n_embd": 8, "n_layer": 1, "n_head": 1}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))


def test_trainer_folder(tmp_path):
    transformers = pytest.importorskip("transformers")
    data = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 4
    args = transformers.TrainingArguments(
        tmp_path, max_steps=2, save_steps=2, use_cpu=True, report_to=[], disable_tqdm=True
    )
    trainer = transformers.Trainer(gpt2(), args, train_dataset=data)
    trainer.train()
    folder = tmp_path / "checkpoint-2"
    saved = open_saved(folder)
    assert (scan(saved).verdict, saved.layout) == ("clean", "Trainer folder")
    assert saved.notes == ()  # Its other files hold no weights.

    fresh = transformers.Trainer(gpt2(), args)
    fresh.create_optimizer()
    wrapped = fresh.accelerator.prepare_optimizer(fresh.optimizer)
    notes = load_into(saved, [fresh.model], [fresh.optimizer, wrapped])
    assert len(notes) == 2
    assert_close(fresh.model.state_dict(), trainer.model.state_dict(), rtol=0, atol=0)
    assert_close(fresh.optimizer.state_dict()["state"], trainer.optimizer.state_dict()["state"])

    trainer.model.transformer.ln_f.bias.data[0] = float("inf")
    trainer.save_model(folder)
    fault = scan(open_saved(folder)).fault
    assert (fault.step, fault.harmed) == (2, ("transformer.ln_f.bias",))


def test_shards(tmp_path):
    old, new = gpt2(), gpt2()
    old.save_pretrained(tmp_path, max_shard_size="2KB")
    load_into(open_saved(tmp_path), [new], [])
    assert_close(new.state_dict(), old.state_dict(), rtol=0, atol=0)
    shard = sorted(tmp_path.glob("model-*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(UsageError, match=f"{shard.name} does not exist"):
        open_saved(tmp_path)


def test_keys_that_transformers_renames(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 4, "intermediate_size": 4, "image_size": 4, "patch_size": 2}
    config = transformers.ViTConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
    old, new = (transformers.ViTForImageClassification(config) for _ in range(2))
    old.save_pretrained(tmp_path)
    saved = open_saved(tmp_path)
    assert saved.content["model"].keys() != new.state_dict().keys()
    load_into(saved, [nn.DataParallel(new)], [])
    assert_close(new.state_dict(), old.state_dict(), rtol=0, atol=0)


SHARDED = """
import rank_exit, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor
dist.init_process_group("gloo")
mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
weight = torch.arange(15.0).view(5, 3)
weight[4, 1] = torch.nan
model = {"weight": distribute_tensor(weight, mesh, [Shard(0)]), "bias": torch.ones(5)}
dcp.save({"model": model, "step": 7, "losses": [0.5, 0.25]}, checkpoint_id="sharded")
rank_exit.leave()
"""


def test_a_distributed_checkpoint(scratch):
    Path("save.py").write_text(SHARDED)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*torchrun, "save.py"], check=True, env=environment())
    saved = open_saved(Path("sharded"))
    origin = scan(saved).fault.origin
    assert (origin.tensor, origin.output.nan, origin.step) == ("weight", 1, 7)
    model = nn.Linear(3, 5)
    load_into(saved, [model], [])
    assert model.weight[:, 0].tolist() == [0, 3, 6, 9, 12]
    del saved
    Path("sharded/__1_0.distcp").write_bytes(b"cut short")
    with pytest.raises(UsageError, match="truncated, damaged"):
        open_saved(Path("sharded"))
    Path("sharded/.metadata").unlink()
    with pytest.raises(UsageError, match="its save was never finished"):
        open_saved(Path("sharded"))
