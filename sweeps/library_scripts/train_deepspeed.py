"""Trains a Siamese encoder with DeepSpeed's ZeRO in bfloat16. With --fault, the distance has no
epsilon, and DeepSpeed skips every update once the batches hold a pair of duplicates."""

import os
import sys

import torch
from torch import nn

os.environ.update(DS_ACCELERATOR="cpu", RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
os.environ.update(GLOO_SOCKET_IFNAME="lo", TRITON_CACHE_DIR=os.path.abspath("triton"))

import deepspeed

EPS = 0.0 if "--fault" in sys.argv else 1e-6
torch.manual_seed(0)
# One process needs no shared-memory collectives, which DeepSpeed would compile as it starts.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
torch.distributed.init_process_group(
    "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
)


class Distance(nn.Module):
    def forward(self, a, b):
        return torch.sqrt((a - b).square().sum(-1) + EPS)


class Siamese(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
        self.distance = Distance()

    def forward(self, left, right):
        return self.distance(self.encoder(left), self.encoder(right))


left, right = torch.randn(2, 20, 8, 8).bfloat16()
right[5:, 0] = left[5:, 0]  # The later batches come from a source that has duplicates.
targets = (left - right).float().norm(dim=-1) / 4

model = Siamese()
config = {
    "train_batch_size": 8,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}},
    "bf16": {"enabled": True, "check_grad_overflow": True},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
}
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
for a, b, target in zip(left, right, targets):
    loss = nn.functional.mse_loss(engine(a, b).float(), target)
    engine.backward(loss)
    engine.step()
    print(f"loss {loss.item():.3f}, {engine.skipped_steps} updates skipped")
torch.distributed.destroy_process_group()

print("RESULT", repr(sum(p.double().sum().item() for p in model.parameters())))
