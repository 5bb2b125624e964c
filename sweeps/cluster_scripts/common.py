"""What the scripts share: a tiny model, its batches with the fault, and the record of a rank."""

import hashlib
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

STEPS = 6
FAULTY = "--fault" in sys.argv


def variance(step, rank, faulty=FAULTY):
    """Returns a field of the batch, which is negative at the fault. The scripts take its root."""
    return torch.full((4, 1), -1.0 if faulty and (step, rank) == (3, 1) else 1.0)


def batch(step, rank, faulty=FAULTY):
    x = torch.randn(4, 8, generator=torch.Generator().manual_seed(2 * step + rank))
    return x, variance(step, rank, faulty), x[:, :2].sin()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Linear(8, 16)
        self.head = nn.Linear(16, 2)

    def forward(self, x, variance):
        hidden = self.body(x).tanh()
        deviation = variance.sqrt()  # The fault.
        return self.head(hidden / deviation)


class Record:
    """Tells from a rank's own part of the weights in which steps the rank applied an update."""

    def __init__(self, get_weights):
        self.get_weights = get_weights
        self.digest = self._digest()
        self.updates = []

    def end_step(self, step):
        before, self.digest = self.digest, self._digest()
        if self.digest != before:
            self.updates.append(step)

    def write(self, folder="."):
        finite = all(weight.isfinite().all() for weight in self._local_weights())
        result = {"digest": self.digest, "finite": finite, "updates": self.updates}
        Path(folder, f"rank{dist.get_rank()}.json").write_text(json.dumps(result))

    def _local_weights(self):
        for weight in self.get_weights():
            weight = weight.detach()
            yield weight.to_local() if hasattr(weight, "to_local") else weight

    def _digest(self):
        values = [weight.float().numpy().tobytes() for weight in self._local_weights()]
        return hashlib.sha256(b"".join(values)).hexdigest()[:16]


def leave(status=0):
    """Ends this rank without the interpreter's shutdown, during which a gloo thread may abort."""
    dist.barrier()
    dist.destroy_process_group()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
