"""Trains with one of Lightning's strategies, which starts the second rank by itself."""

import argparse

import lightning
import torch
from common import STEPS, Net, Record, batch, leave
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.functional import mse_loss

parser = argparse.ArgumentParser()
parser.add_argument("--strategy", choices=["ddp", "fsdp", "fsdp2"], required=True)
name = parser.parse_known_args()[0].strategy


class CPUFSDPStrategy(FSDPStrategy):
    """Trainer takes `FSDPStrategy` itself only with a GPU, and FSDP must be told of the CPU."""

    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=self.root_device, **self.kwargs)


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def configure_model(self):
        if name == "fsdp2":
            for module in (self.net.body, self.net):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)

    def train_dataloader(self):
        batches = [batch(step, self.global_rank) for step in range(STEPS)]
        return torch.utils.data.DataLoader(batches, batch_size=None)

    def training_step(self, fields):
        x, variance, target = fields
        loss = mse_loss(self.net(x, variance), target)
        self.log("loss", loss, sync_dist=True)
        return loss

    def on_train_start(self):
        self.record = Record(self.parameters)

    def on_train_batch_end(self, outputs, fields, step):
        self.record.end_step(step)

    def on_train_end(self):
        self.record.write()


if name == "fsdp":
    strategy = CPUFSDPStrategy(auto_wrap_policy={torch.nn.Linear})
elif name == "fsdp2":
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
else:
    strategy = name
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy=strategy,
    max_epochs=1,
    use_distributed_sampler=False,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(Regression())
leave()
