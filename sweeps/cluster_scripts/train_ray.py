"""Trains with DDP in two workers of Ray Train, on a Ray that the script starts on loopback."""

import os
import tempfile

os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_TRAIN_ENABLE_STATE_TRACKING="0")
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On any system, this means loopback only.

import ray
import ray.train.torch
import torch
from common import FAULTY, STEPS, Net, Record, batch
from ray._private.node import Node
from torch.nn.functional import mse_loss


def train(config):
    model = ray.train.torch.prepare_model(Net())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    record = Record(model.parameters)
    for step in range(STEPS):
        x, variance, target = batch(step, torch.distributed.get_rank(), config["faulty"])
        loss = mse_loss(model(x, variance), target)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        record.end_step(step)
        ray.train.report({"loss": loss.item()})
    record.write(config["folder"])


# Ray starts this server even with no dashboard and no usage statistics, and the server then asks
# the clouds' metadata addresses where it runs. Without it, PlacementGroupCleaner may log an error.
assert hasattr(Node, "start_api_server")
Node.start_api_server = lambda *args, **kwargs: None

# Not the current folder, whose path may be too long for Ray's sockets.
with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
    ray.init(
        address="local",
        num_cpus=2,
        num_gpus=0,
        include_dashboard=False,
        object_store_memory=80 * 2**20,
        _temp_dir=scratch,
    )
    ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"faulty": FAULTY, "folder": os.getcwd()},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=os.path.abspath("results")),
    ).fit()
    ray.shutdown()
