"""Trains with ZeRO in bfloat16, with two parameter groups and clipping, under `deepspeed`."""

import argparse

import deepspeed
import torch
from common import STEPS, Net, Record, batch, leave
from torch.nn.functional import mse_loss

parser = argparse.ArgumentParser()
parser.add_argument("--stage", type=int, required=True)
stage = parser.parse_known_args()[0].stage

# DeepSpeed would compile its shared-memory collectives as it starts. Without them it uses gloo.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed("gloo")

model = Net()
groups = [
    {"params": [model.body.weight, model.head.weight], "weight_decay": 0.1},
    {"params": [model.body.bias, model.head.bias], "weight_decay": 0.0},
]
config = {
    "train_batch_size": 8,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}},
    "bf16": {"enabled": True},
    "gradient_clipping": 1.0,
    "zero_optimization": {
        "stage": stage,
        "reduce_bucket_size": 1000,
        "allgather_bucket_size": 1000,
        "stage3_param_persistence_threshold": 0,
    },
}
engine, *_ = deepspeed.initialize(model=model, model_parameters=groups, config=config)

# Under ZeRO-3 a parameter is empty between steps, and `ds_tensor` is this rank's part of it.
record = Record(lambda: [getattr(p, "ds_tensor", p) for p in model.parameters()])
for step in range(STEPS):
    x, variance, target = batch(step, torch.distributed.get_rank())
    engine.backward(mse_loss(engine(x.bfloat16(), variance.bfloat16()).float(), target))
    engine.step()
    record.end_step(step)
record.write()
leave()
